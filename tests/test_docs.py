"""The commands and the code in the docs, run as they are written."""

import json
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from photos import phone_photo
from PIL import Image
from torch import nn

import preimage

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def blocks(page, language):
    text = (ROOT / "docs" / f"{page}.md").read_text("utf-8")
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def run_commands(page, cli):
    lines = "".join(blocks(page, "sh")).splitlines()
    assert lines
    for line in lines:
        status, _, err = cli(*shlex.split(line)[1:])
        assert status == 0, err


def recipe(*arguments):
    """The labels from the documented script, in a process that cannot import PyTorch."""
    script = "import sys; sys.modules['torch'] = None\n" + blocks("deploying", "python")[0]
    output = subprocess.check_output([sys.executable, "-c", script, *arguments], text=True)
    return [line.split()[0] for line in output.splitlines()]


def write_photos():
    random = np.random.default_rng(0)
    for name in ("daisy", "rose", "tulip"):
        pattern = random.integers(60, 200, (4, 4, 3)).repeat(8, 0).repeat(8, 1)
        for split, count in [("train", 12), ("test", 4)]:
            (folder := Path("photos", split, name)).mkdir(parents=True)
            for index in range(count):
                levels = pattern + random.integers(-40, 40, pattern.shape)
                Image.fromarray(levels.astype(np.uint8)).save(folder / f"{index:04d}.jpg")


def test_the_tutorial(cli):
    write_photos()
    run_commands("tutorial", cli)
    report = json.loads(Path("report/report.json").read_text())
    assert (report["threat"], report["certified_accuracy"]) == ("l2:0.5", 1)
    files = sorted(Path("photos/test").rglob("*.jpg"))
    assert recipe("model.onnx", *files) == [file.parent.name for file in files]


def test_the_recipe_agrees_with_classify_on_photos(cli, digits):
    files = [f"{index}.jpg" for index in range(20)]
    for index, file in enumerate(files):
        phone_photo(digits.images[index], np.random.default_rng(index)).save(file)
    run_commands("deploying", cli)
    assert recipe("model.onnx", *files) == [p.label for p in preimage.classify("mnist", files)]


def test_comparing(cli, full_sets, capsys):
    run_commands("comparing", cli)
    exec(blocks("comparing", "python")[0], {})
    assert "| mnist-linf |" in capsys.readouterr().out


def test_auditing_your_own_checkpoint(cli, full_sets):
    Path("mine.py").write_text(blocks("audit", "python")[0])
    torch.save(nn.Sequential(nn.Flatten(), nn.Linear(784, 10)).state_dict(), "weights.pt")
    run_commands("audit", cli)
    assert preimage.load_report("report").masked
    mine = preimage.load_report("my-report")
    assert mine.name == "mine.py:build"
    assert mine.provenance["settings"]["normalisation"][1] == pytest.approx([0.3081])


@pytest.mark.parametrize(
    ("page", "printed"),
    [
        ("classifying", r"^0\.[78]\d*\n$"),
        ("hardening", r"'threat': 'linf:0.1'"),
        ("training", r"'images': 83, 'accuracy': 0\.[89]"),
        ("encoders", r"^tensor\((0\.[89]|1\.)\d*\) 0.999\n$"),
        ("audit", r"(?s)hides its gradients.* True\n0\.\d+\n$"),
        ("gan", r"^tensor\(\[\d, \d\]\)\ntensor\(\[\["),
        ("zoo", r"'thermometer'.*Size\(\[200, 10\]\)"),
        ("threats", r"^tensor\(\[[ \d.,]+\]\)\nFalse\n$"),
    ],
    ids=lambda value: value if value.isalpha() else "",
)
def test_the_python_examples_print_what_they_should(page, printed, full_sets, capsys):
    exec("\n".join(blocks(page, "python")), {"__name__": "example"})
    assert re.search(printed, capsys.readouterr().out)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_references_are_up_to_date():
    for name, text in runpy.run_path(str(ROOT / "docs/reference.py"))["PAGES"].items():
        assert (ROOT / "docs" / name).read_text("utf-8") == text(), "run docs/reference.py"


@pytest.mark.parametrize("page", ["training", "threats"])
def test_the_short_commands_run(page, cli, full_sets):
    write_photos()
    run_commands(page, cli)


def test_the_estimators_example(capsys):
    exec(blocks("deploying", "python")[1], {})
    assert float(capsys.readouterr().out.split()[0]) > 0.96


def test_the_readme_shows_the_real_audit(cli, full_sets):
    command, shown = re.search(
        r"\$ preimage (audit .*?)\n(.*?)\.\.\.", PAGES[0].read_text("utf-8"), re.S
    ).groups()
    # The figures depend on the processor, by an image or so.
    written, real = (
        re.sub(r"[\d.]+%", "%", " ".join(text.split()))
        for text in (shown, cli(*command.split())[1])
    )
    assert real.startswith(written)


def test_the_readmes_example(full_sets, capsys):
    exec(blocks("../README", "python")[0], {})
    assert "100 images at l2:1.58" in capsys.readouterr().out


def test_the_readme_shows_the_real_output(cli):
    shown = re.search(r"\$ preimage classify\n(.*?)(\.\.\.|```)", PAGES[0].read_text("utf-8"), re.S)
    assert shown[1].count("\n") > 3
    for written, real in zip(shown[1].splitlines(), cli("classify")[1].splitlines(), strict=False):
        # The last digit of a radius depends on the processor.
        assert re.sub(r"(\.\d)\d+", r"\1", written) == re.sub(r"(\.\d)\d+", r"\1", real)
