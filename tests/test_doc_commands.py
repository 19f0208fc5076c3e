"""The `$ preimage` commands in the docs, most of which take minutes, run on small stand-ins."""

import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import SAMPLES
from hub_models import write_model
from PIL import Image
from torch import nn

import preimage
from preimage.atlas.training import pretrained_trainer

ROOT = Path(__file__).parent.parent
CLASSES = ["daisy", "man-eater", "tench"]
# A later option wins, so these shorten a command without changing what it does.
SHORTER = {
    "train": "--limit 30 --epochs 1",
    "audit": "--limit 3 --effort quick",
    "harden": "--limit 30 --epochs 1 --steps 1 --audit-images 0",
    "smooth": "--limit 3",
}
# The tests of the paper, of clusters and of services run these, each with its own set-up.
ELSEWHERE = re.compile(r"^reproduce|--scheduler|service\.py")
MINE = """
import safetensors.torch
from torch import nn

def build():
    return nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(12, 3))

def build_noisy():
    (network := build()).load_state_dict(safetensors.torch.load_file("noisy.safetensors"))
    return network
"""


def commands(page):
    text = page.read_text("utf-8").replace("\\\n", "")
    return [c for c in re.findall(r"^\$ preimage (.*)", text, re.M) if not ELSEWHERE.search(c)]


PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if commands(page)]


@pytest.fixture
def _stand_ins(tmp_path, monkeypatch, full_sets):
    monkeypatch.chdir(tmp_path)
    hub = write_model("vit", tmp_path / "hub")
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: hub)
    monkeypatch.setattr(pretrained_trainer, "_DENOISER_STEPS", 2)
    monkeypatch.setattr(pretrained_trainer, "_RADIUS_DRAWS", 8)
    random = np.random.default_rng(0)
    for name in CLASSES:
        for index, split in enumerate(["train"] * 8 + ["test"]):
            (folder := Path("photos", split, name)).mkdir(parents=True, exist_ok=True)
            coarse = Image.fromarray(random.integers(256, size=(4, 4, 3), dtype=np.uint8))
            coarse.resize((70, 70)).save(folder / f"{index}.jpg")
    shutil.copytree("photos", "cifar10-jpeg")
    shutil.copy(SAMPLES / "mnist/4/test-4.png", "four.png")
    Path("mine.py").write_text(MINE)
    Path("classes.txt").write_text("\n".join(CLASSES))


@pytest.mark.usefixtures("_stand_ins")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_commands_run(page, cli):
    for command in commands(page):
        if "model.onnx" in command:
            network = nn.Sequential(nn.Flatten(), nn.Linear(192, 3))
            torch.onnx.export(network, (torch.rand(1, 3, 8, 8),), "model.onnx", dynamo=False)
        words = shlex.split(command, comments=True)
        shorter = SHORTER.get(words[0], "") + " --refine-epochs 1" * ("gan" in words)
        status, out, err = cli(*words, *shorter.split())
        assert (status, bool(out)) == (0, True), (command, err)


@pytest.mark.usefixtures("_stand_ins")
def test_the_example_for_a_hub_model():
    (code,) = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/your-model.md").read_text("utf-8"), re.S
    )
    exec(code, names := {"preimage": preimage})
    assert names["report"].images == 3
