"""The commands."""

import csv
import json
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from conftest import SAMPLES
from PIL import Image

import preimage

SEVEN = SAMPLES / "mnist/7/test-0.png"
DIGITS = SAMPLES / "mnist.npz"


def json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


@pytest.mark.parametrize("model", ["mnist", "mnist-linf", "mnist-gan"])
def test_classify_labels_the_bundled_samples(cli, model):
    status, out, _ = cli("classify", "--model", model, "--json")
    rows = json_lines(out)
    assert status == 0
    assert sum(row["label"] == Path(row["path"]).parent.name for row in rows) >= 9
    assert all((row["radius"] is None) == (model == "mnist-gan") for row in rows)


def test_classify_shows_the_proved_radius_rounded_down(cli, mnist):
    radius = mnist.radius(mnist.prepare(Image.open(SEVEN))).item()
    label, _, shown, _ = cli("classify", SEVEN)[1].splitlines()[1].split(maxsplit=3)
    assert label == "7"
    assert radius - 0.001 < float(shown) <= radius


def test_one_corrupt_image_does_not_stop_the_rest(cli, tmp_path):
    for name in ("1.png", "10.png"):
        shutil.copy(SEVEN, tmp_path / name)
    (tmp_path / "2.png").write_bytes(SEVEN.read_bytes()[:60])
    status, out, err = cli("classify", tmp_path, tmp_path / "absent.png", "--json")
    rows = [(Path(row["path"]).name, row["label"]) for row in json_lines(out)]
    assert rows == [("1.png", "7"), ("2.png", None), ("10.png", "7"), ("absent.png", None)]
    assert (status, len(err.splitlines())) == (2, 2)
    assert "2.png" in err


@pytest.mark.skipif(sys.platform == "win32", reason="Windows forbids such names")
def test_names_stay_text(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(SEVEN, name := "=1+1\x1b[31m[bold].png")
    assert "=1+1\\x1b[31m[bold].png" in cli("classify", name)[1]
    (row,) = csv.DictReader(cli("classify", name, "--csv")[1].splitlines())
    assert (row["path"][:5], row["label"]) == ("'=1+1", "7")


def test_explain_draws_a_picture(cli, tmp_path):
    status, out, _ = cli("explain", SEVEN, "-o", tmp_path / "why.png")
    assert (status, out.splitlines()[1].split()[0]) == (0, "7")
    assert Image.open(tmp_path / "why.png").width > 1000


def test_evaluate_reports_confusion_proofs_and_a_plot(cli, mnist, digits, tmp_path):
    status, out, _ = cli(
        "evaluate", "mnist", DIGITS, "--threat", "l2:1", "--json", "--plot", tmp_path / "p.png"
    )
    result, is_right = json.loads(out), mnist(digits.images).argmax(1) == digits.labels
    confusion = torch.tensor(result["confusion"])
    assert (status, confusion.trace()) == (0, is_right.sum())
    assert torch.equal(confusion.sum(1), digits.labels.bincount())
    assert (
        result["certified_accuracy"]
        == int((is_right & mnist.certify(digits.images, "l2:1")).sum()) / 300
    )
    assert result["curve"][0][1] == pytest.approx(result["accuracy"], abs=0.004)
    assert Image.open(tmp_path / "p.png").format == "PNG"


def test_train_writes_a_model_and_a_sheet(cli, tmp_path):
    status, out, _ = cli(
        "train", DIGITS, "-o", tmp_path / "m.safetensors", "--threat", "l2:1", "--epochs", 2
    )
    assert status == 0
    assert "held-out images: accuracy" in out
    assert sorted(path.name for path in tmp_path.iterdir()) == ["m.safetensors", "m.samples.png"]
    assert (
        json_lines(cli("classify", SEVEN, "-m", tmp_path / "m.safetensors", "--json")[1])[0][
            "label"
        ]
        == "7"
    )


def test_models_lists_what_is_bundled(cli):
    rows = cli("models")[1].splitlines()[1:]
    assert [row.split()[0] for row in rows] == [entry.name for entry in preimage.list_models()]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["classify", "--model", "absent"], "found no model"),
        (["classify", "--solver", "paper"], "inverted exactly"),
        (["classify", "--device", "abacus"], "not available"),
        (["explain", DIGITS], "not an image"),
        (["explain", SEVEN, "-o", SEVEN], "is an input"),
        (["evaluate", "mnist", "absent"], "found no data"),
        (["evaluate", "mnist", DIGITS, "--limit", "0"], "limit"),
        (["train", DIGITS, "-o", "."], "is a folder"),
        (["train", DIGITS, "-o", "m", "--charts", "0"], "charts must be"),
        (["train", DIGITS, "-o", "m", "--generator", "gan", "--threat", "l2:1"], "only the atlas"),
        (["audit", "mnist", DIGITS, "--threat", "linf:8"], "linf:8/255"),
        (["audit", "absent.py:build", DIGITS, "--threat", "l2:1"], "found no file"),
        (["audit", "mnist", DIGITS, "--fail-under", "80"], "80%"),
    ],
)
def test_bad_input_gets_one_line(cli, arguments, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status, out, err = cli(*arguments)
    assert (status, out, len(err.splitlines())) == (2, "", 1)
    assert cause in err


def test_help_does_not_import_torch():
    code = "import sys, preimage.cli.app; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_the_wheel_works_outside_the_checkout(tmp_path):
    root = Path(__file__).parents[2]
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", tmp_path, root]
    subprocess.run(build, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {"preimage/py.typed", "preimage/reports/audit.html"} <= set(wheel.namelist())
        wheel.extractall(tmp_path)
    command = [sys.executable, "-m", "preimage", "classify", "--json", "--model", "mnist-gan"]
    rows = json_lines(subprocess.run(command, cwd=tmp_path, check=True, capture_output=True).stdout)
    assert rows[7]["label"] == "7"
    assert Path(rows[7]["path"]).resolve().is_relative_to(tmp_path.resolve())
