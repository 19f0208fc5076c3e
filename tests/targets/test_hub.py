"""Models of transformers, built small and random in a temporary folder."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from hub_models import FAMILIES, write_model
from PIL import Image

from preimage.shards.serialisation import pack, unpack
from preimage.targets.hub import HubModel


@pytest.fixture
def vit(tmp_path):
    return write_model("vit", tmp_path / "vit")


@pytest.fixture
def photos(tmp_path):
    random = np.random.default_rng(0)
    for number, name in enumerate(["Tinca tinca", "1", "man-eater"] * 8):
        (folder := tmp_path / "photos" / name).mkdir(parents=True, exist_ok=True)
        coarse = Image.fromarray(random.integers(256, size=(5, 5, 3), dtype=np.uint8))
        coarse.resize(random.integers(40, 90, 2).tolist()).save(folder / f"{number}.png")
    return tmp_path / "photos"


@pytest.mark.parametrize("family", FAMILIES)
def test_pixels_and_scores_are_those_of_the_pipeline(family, photos, tmp_path):
    folder, files = write_model(family, tmp_path / family), sorted(photos.rglob("*.png"))
    model, pipeline = HubModel(folder), transformers.pipeline("image-classification", str(folder))
    x = torch.from_numpy(model.preparation(files))
    pixels = torch.cat([pipeline.preprocess(str(file))["pixel_values"] for file in files])
    assert torch.allclose(
        x.movedim(1, 3) @ model.mix + model.offset, pixels.movedim(1, 3), atol=1e-4
    )
    assert torch.allclose(model(x), pipeline.model(pixels).logits, atol=1e-4)
    assert torch.equal(unpack(pack(model))(x), model(x))


def test_the_command_matches_folders_by_number_and_synonym_and_resumes(cli, vit, photos, tmp_path):
    command = ["audit", vit, photos, "--threat", "linf:0.2", "--json", "-o", tmp_path / "report"]
    status, out, err = cli(*command)
    assert status == 0, err
    report = json.loads(out)
    labels = {(o["file"].split(os.sep)[-2], o["label"]) for o in report["outcomes"]}
    assert labels == {("Tinca tinca", 0), ("1", 1), ("man-eater", 2)}
    assert report["robust_accuracy"] == 0 < report["clean_accuracy"]
    assert cli(*command)[1] == out


def test_offline_a_cached_model_works_and_another_gets_one_line(vit, tmp_path):
    commit, home = "5" * 40, tmp_path / "cache/models--some--vit"
    shutil.copytree(vit, home / "snapshots" / commit)
    (home / "refs").mkdir()
    (home / "refs/main").write_text(commit)
    script = """
import preimage, torch
x, y = torch.rand(2, 3, 32, 32), torch.tensor([0, 1])
print(preimage.audit("hf:some/vit", x, y, "linf:0.5").provenance["revision"])
try:
    preimage.audit("hf:some/other", x, y, "linf:0.5")
except preimage.Error as error:
    print(error)
"""
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(home.parent)}
    lines = subprocess.check_output([sys.executable, "-c", script], env=offline, text=True)
    assert lines.splitlines() == [
        commit,
        "cannot fetch hf:some/other: the hub cannot be reached, and no copy is cached",
    ]


def configured(**changes):
    def change(folder):
        path = folder / "config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))

    return change


def as_pickle(folder):
    torch.save(
        safetensors.torch.load_file(folder / "model.safetensors"), folder / "pytorch_model.bin"
    )
    (folder / "model.safetensors").unlink()


def without_head(folder):
    weights = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    body = {name: weight for name, weight in weights.items() if "classifier" not in name}
    safetensors.torch.save_file(body, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (configured(auto_map={"AutoModelForImageClassification": "own.Net"}), "remote code"),
        (configured(transformers_weights="adapter_model.bin"), "pickle"),
        (configured(model_type="gpt2"), "no image classifier"),
        (as_pickle, "pickle"),
        (without_head, "no trained weights for classifier"),
        (lambda folder: (folder / "model.safetensors").write_text("<html>"), "HTML"),
        (lambda folder: (folder / "preprocessor_config.json").unlink(), "preprocessor_config"),
    ],
)
def test_a_model_that_is_unsafe_or_unfit_gets_one_line(spoil, cause, cli, vit, photos):
    spoil(vit)
    status, out, err = cli("audit", vit, photos, "--threat", "linf:0.1")
    assert (status, out, len(err.splitlines())) == (2, "", 1)
    assert cause in err


def test_hardened_weights_load_into_the_model_of_transformers(cli, vit, photos, tmp_path):
    path, options = (
        tmp_path / "hard.safetensors",
        ["--epochs", 1, "--steps", 1, "--audit-images", 0],
    )
    status, _, err = cli("harden", vit, photos, "--threat", "linf:0.01", "-o", path, *options)
    assert status == 0, err
    network = transformers.AutoModelForImageClassification.from_pretrained(vit)
    assert not any(network.load_state_dict(safetensors.torch.load_file(path)))
