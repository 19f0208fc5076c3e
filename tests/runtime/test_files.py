"""No file of another's is replaced, and no output lands among the data."""

import io
import os
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
from conftest import SAMPLES
from matplotlib.figure import Figure
from PIL import Image

import preimage
from preimage.reports.curves import accuracy_figure
from preimage.reports.figures import is_figure, save_figure
from preimage.reports.pictures import as_png, is_sheet
from preimage.runtime.file_kinds import is_checkpoint, is_model
from preimage.runtime.files import check_writable, is_own, writing

DIGIT = SAMPLES / "mnist/7/test-0.png"
QUICK = "--limit 60 --epochs 1 --charts 1".split()


def theirs(name):
    """A valid file of the kind that the name says, which preimage did not write."""
    if name.endswith(".png"):
        figure, buffer = Figure(), io.BytesIO()
        figure.subplots().plot([1, 2])
        figure.savefig(buffer, dpi=130)
        return buffer.getvalue()
    if name.endswith(".safetensors"):
        return safetensors.torch.save({"weight": torch.ones(2)}, {"format": "pt"})
    return b'{"format_version": 1}'


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("m.safetensors", ["train", "absent", "-o", "m.safetensors"]),
        ("m.samples.png", ["train", "absent", "-o", "m.safetensors"]),
        ("m.checkpoints", ["train", "absent", "-o", "m"]),
        ("explanation.png", ["explain", "absent.png"]),
        ("p.png", ["evaluate", "mnist", "absent", "--plot", "p.png"]),
        ("m.onnx", ["export", "mnist", "-o", "m.onnx"]),
        ("reproduction.md", ["reproduce", "-o", "."]),
        ("reproduction.json", ["reproduce", "-o", "."]),
        ("figure-4.png", ["reproduce", "-o", "."]),
        ("cells", ["reproduce", "-o", "."]),
        ("obfuscated-gradients.json", ["reproduce", "obfuscated-gradients", "-o", "."]),
    ],
)
def test_a_command_refuses_anothers_file_before_it_reads_any_data(
    name, words, cli, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / name).write_bytes(theirs(name))
    before = contents(tmp_path)
    status, _, err = cli(*words)
    assert (status, err.count("\n"), contents(tmp_path)) == (2, 1, before)
    assert name in err


@pytest.mark.parametrize("name", ["why.png", "why.svg", "why.pdf", "why.jpg", "why.webp"])
def test_a_figure_replaces_only_a_figure_of_ours(name, tmp_path):
    (path := tmp_path / name).write_bytes(DIGIT.read_bytes())
    with pytest.raises(preimage.Error, match="not preimage's"):
        save_figure(Figure(figsize=(1, 1)), path)
    path.unlink()
    save_figure(Figure(figsize=(1, 1)), path)
    first = path.read_bytes()
    save_figure(Figure(figsize=(2, 1)), path)
    assert path.read_bytes() != first


def test_a_sheet_replaces_only_a_sheet(mnist, tmp_path):
    (path := tmp_path / "s.png").write_bytes(DIGIT.read_bytes())
    with pytest.raises(preimage.Error, match="not preimage's"):
        preimage.save_samples(mnist, path)
    path.unlink()
    for columns in (1, 2):
        preimage.save_samples(mnist, path, columns)
    assert Image.open(path).width == 120
    path.write_bytes(as_png(np.asarray(Image.open(path))[None] / 255))
    assert is_sheet(path), "as version 0.1 wrote it, without the mark"


@pytest.mark.parametrize("name", ["old.png", "old.svg"])
def test_the_unmarked_figures_of_version_one_are_recognised(name, mnist, tmp_path):
    curve = accuracy_figure({"proved": [(0, 1), (1, 0)]}, "l2", 1, 10)
    for figure in (curve, preimage.explain(mnist, DIGIT).figure()):
        figure.savefig(tmp_path / name, dpi=130)
        assert is_figure(tmp_path / name)


def test_links_and_pipes_stay_but_an_empty_file_is_filled(tmp_path):
    (tmp_path / "link").symlink_to("nowhere")
    os.mkfifo(tmp_path / "pipe")
    for name in ("link", "pipe"):
        with pytest.raises(preimage.Error, match="not preimage's"):
            check_writable(tmp_path / name, own=is_model)
    (tmp_path / "empty").touch()
    with writing(tmp_path / "empty", is_model) as file:
        file.write(b"new")
    assert (tmp_path / "empty").read_bytes() == b"new"


def test_training_again_replaces_its_own_files_and_deletes_no_other(cli, tmp_path):
    mine = tmp_path / "m.checkpoints/best-20240101.pt"
    mine.parent.mkdir()
    torch.save({"done": 1}, mine)
    for _ in range(2):
        assert cli("train", SAMPLES / "mnist.npz", "-o", tmp_path / "m", *QUICK)[0] == 0
    assert list(mine.parent.iterdir()) == [mine]
    assert not is_own(mine, is_checkpoint)


def test_nothing_is_written_where_it_would_be_read_as_data(cli, tmp_path):
    data = shutil.copytree(SAMPLES / "mnist", tmp_path / "data")
    (data / "7").rename(tmp_path / "sevens")
    (data / "7").symlink_to(tmp_path / "sevens")
    (tmp_path / "alias").symlink_to(data)
    before = contents(tmp_path)
    for folder in ("data/3", "data/new", "alias/new", "sevens"):
        for words in (
            ["train"],
            ["evaluate", "mnist"],
            ["reproduce", "obfuscated-gradients", "--data"],
        ):
            status, _, err = cli(*words, data, "-o", tmp_path / folder / "out.png")
            assert (status, "inside the data folder" in err) == (2, True)
    assert contents(tmp_path) == before
    assert cli("train", data, "-o", data / "m.safetensors", *QUICK)[0] == 0
    assert contents(tmp_path).keys() - before.keys() == {data / "m.safetensors"}
