"""Reading images and labels as people really keep them."""

import functools
import gzip
import hashlib
import http.server
import random
import struct
import threading
import unicodedata
from dataclasses import replace

import numpy as np
import pytest
import torch
from photos import phone_photo
from PIL import Image

import preimage
from preimage.data.augmentation import FINE, Augmentation
from preimage.data.pictures import decoder
from preimage.data.pictures.preparation import Preparation
from preimage.data.sources import named

GREY = Preparation((1, 6, 6))
PIXELS = np.random.default_rng(0).integers(0, 256, (12, 6, 6), dtype=np.uint8)
LABELS = np.arange(12, dtype=np.uint8) % 3


def idx_bytes(array):
    return (
        bytes([0, 0, 8, array.ndim])
        + struct.pack(f">{array.ndim}I", *array.shape)
        + array.tobytes()
    )


def csv_text(rows, delimiter=","):
    return "".join(delimiter.join(map(str, row)) + "\n" for row in rows)


ROWS = [[label, *image.ravel()] for label, image in zip(LABELS, PIXELS, strict=True)]
HEADER = ["label", *(f"pixel{i}" for i in range(36))]


def assert_is_the_sample(data, names="012"):
    assert np.array_equal((data.images[:, 0] * 255).round().numpy(), PIXELS)
    assert [data.classes[label] for label in data.labels] == [names[label] for label in LABELS]


def save(path, pixels=PIXELS[0], **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(path, **options)
    return path


def seen(path):
    return np.rint(255 * GREY(path)[0, 0])


def test_transparency_gives_the_picture_that_a_person_sees(tmp_path):
    black, white = (np.dstack([np.full((6, 6, 3), v, np.uint8), PIXELS[0]]) for v in (0, 255))
    assert np.array_equal(seen(save(tmp_path / "dark.png", black)), 255 - PIXELS[0])
    assert np.array_equal(seen(save(tmp_path / "light.png", white)), PIXELS[0])
    palette = Image.fromarray(np.eye(6, dtype=np.uint8)).convert("P")
    palette.putpalette([0, 0, 0, 9, 9, 9])
    assert np.array_equal(
        seen(save(tmp_path / "p.png", palette, transparency=0)), 255 - 246 * np.eye(6)
    )


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_sixteen_bits_are_scaled(suffix, tmp_path):
    assert np.array_equal(
        seen(save(tmp_path / f"a.{suffix}", PIXELS[0].astype(np.uint16) * 257)), PIXELS[0]
    )


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_an_exif_rotation_is_applied(suffix, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    assert np.array_equal(
        seen(save(tmp_path / f"a.{suffix}", np.rot90(PIXELS[0]).copy(), exif=exif)), PIXELS[0]
    )


def test_too_many_pixels_are_refused(tmp_path):
    with pytest.raises(preimage.Error, match="limit"):
        decoder.open_image(save(tmp_path / "a.png", Image.new("1", (12_000, 12_000))))


def test_folders_as_people_keep_them(tmp_path):
    for name in [
        "train/1/a b.PNG",
        "train/2/é.png",
        "train/10/c.JPG",
        "test/10/d.png",
        "train/.git/e.png",
    ]:
        save(tmp_path / name)
    for name in ["train/1/Thumbs.db", "train/1/README.md", "train/1/._a.png", "train/notes.txt"]:
        (tmp_path / name).write_text("not an image")
    train = preimage.read(tmp_path)
    assert (train.classes, train.labels.tolist()) == (("1", "2", "10"), [0, 1, 2])
    assert preimage.read(tmp_path, like=train).labels.tolist() == [2]
    save(tmp_path / "test/cat/f.png")
    with pytest.raises(preimage.Error, match="no class 'cat'"):
        preimage.read(tmp_path, like=train)
    (tmp_path / "train/2/broken.png").write_bytes(b"\x89PNG")
    with pytest.raises(preimage.Error, match=r"broken\.png"):
        preimage.read(tmp_path)


def test_train_may_be_a_class_and_accents_may_be_decomposed(tmp_path):
    for name in ("train", unicodedata.normalize("NFD", "vélo")):
        save(tmp_path / name / "a.png")
    assert preimage.read(tmp_path).classes == ("train", "vélo")


def test_large_photos_are_reduced_and_keep_their_aspect(tmp_path):
    for name in "ab":
        save(tmp_path / name / "a.jpg", Image.new("RGB", (1600, 400), "red"))
    assert preimage.read(tmp_path).images.shape == (2, 3, 16, 64)


def test_photos_of_digits_are_prepared_as_mnist_was(mnist, digits, tmp_path):
    random, data = np.random.default_rng(0), digits.sample(100)
    paths = [save(tmp_path / f"{i}.jpg", phone_photo(x, random)) for i, x in enumerate(data.images)]
    labels = torch.tensor([int(p.label) for p in preimage.classify(mnist, paths, prove=False)])
    assert (labels == mnist(data.images).argmax(1)).sum() >= 98


def test_prepared_digits_pass_unchanged_and_inverted_ones_are_restored(mnist, digits):
    levels = (digits.images[:, 0] * 255).round().byte().numpy()
    assert torch.equal(mnist.prepare(map(Image.fromarray, levels)), digits.images)
    restored = mnist.prepare(map(Image.fromarray, 255 - levels))
    assert (mnist(restored).argmax(1) == mnist(digits.images).argmax(1)).float().mean() > 0.99


@pytest.mark.parametrize(
    ("labels", "names"),
    [
        (LABELS + 1, "123"),
        (LABELS[:, None] * 4, "048"),
        (LABELS.astype(float), "012"),
        (np.array(list("xyz"))[LABELS], "xyz"),
        (np.eye(3)[LABELS], "012"),
    ],
)
@pytest.mark.parametrize("keys", [("x_train", "y_train"), ("train_images", "train_labels")])
def test_npz_labels_are_reported_as_written(labels, names, keys, tmp_path):
    np.savez(tmp_path / "a.npz", **dict(zip(keys, (PIXELS[..., None], labels), strict=True)))
    assert_is_the_sample(preimage.read(tmp_path / "a.npz"), names)


def test_npz_faults_are_named(tmp_path):
    np.savez(path := tmp_path / "a.npz", x_train=PIXELS, y_train=np.ones((12, 3)))
    with pytest.raises(preimage.Error, match="several labels"):
        preimage.read(path)
    with pytest.raises(preimage.Error, match="no test part"):
        preimage.read(path, "test")
    np.savez(path, x_train=PIXELS, y_train=np.array([{}] * 12))
    with pytest.raises(preimage.Error, match="pickled"):
        preimage.read(path)


CSV_FILES = {
    "bare": csv_text(ROWS),
    "header": csv_text([HEADER, *ROWS]),
    "label last": csv_text(row[1:] + row[:1] for row in ROWS),
    "semicolons": "\ufeff" + csv_text([HEADER, *ROWS], ";").replace("\n", "\r\n"),
    "title and gaps": "My digits,,\n\n" + csv_text([HEADER, *ROWS]).replace("\n", ",\n,,\n"),
    "pandas": csv_text([["", "label", *range(36)], *([i, *row] for i, row in enumerate(ROWS))]),
    "decimal commas": csv_text(
        ([row[0], *(v / 255 for v in row[1:])] for row in ROWS), ";"
    ).replace(".", ","),
    "savetxt": csv_text([f"{float(value):.18e}" for value in row] for row in ROWS),
}


@pytest.mark.parametrize("form", CSV_FILES)
def test_csv_as_spreadsheets_save_it(form, tmp_path):
    (tmp_path / "a.csv").write_bytes(CSV_FILES[form].encode())
    assert_is_the_sample(preimage.read(tmp_path / "a.csv"))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (csv_text([*ROWS, ROWS[0][:-3]]), "line 13"),
        (csv_text([*ROWS, [1, "n/a", *ROWS[0][2:]]]), "line 13: 'n/a'"),
        (csv_text([*row[:-1], row[0]] for row in ROWS), "which column"),
        (csv_text([HEADER[:-1], *(row[:-1] for row in ROWS)]), "35 pixel columns"),
    ],
    ids=range(4),
)
def test_an_ambiguous_csv_names_the_cause(text, cause, tmp_path):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(preimage.Error, match=cause):
        preimage.read(tmp_path / "a.csv")


def test_numbered_pixel_columns_may_be_shuffled_among_others(tmp_path):
    order = sorted(range(16), key=str)
    header = ",".join(["note", *(f"pixel{i}" for i in order), "label"])
    row = ",".join(["checked", *map(str, order), "7.0E+00"])
    (tmp_path / "a.csv").write_text(f"{header}\n{row}\n")
    data = preimage.read(tmp_path / "a.csv")
    assert ((255 * data.images).round().flatten().tolist(), data.classes) == ([*range(16)], ("7",))


def test_arrays_tensors_and_datasets():
    tensors = torch.tensor(PIXELS[:, None]) / 255, torch.tensor(LABELS)
    pictures = list(map(Image.fromarray, PIXELS)), LABELS.tolist()
    for source in [(PIXELS, LABELS), tensors, pictures, torch.utils.data.TensorDataset(*tensors)]:
        assert_is_the_sample(preimage.read(source))
    with pytest.raises(preimage.Error, match=r"\[0, 1\]"):
        preimage.read((tensors[0] * 255, LABELS))


@pytest.mark.parametrize(
    "name", ["a.npz", "train-images-idx3-ubyte.gz", "train-images-idx3-ubyte", "a.csv"]
)
def test_damaged_files_give_the_right_result_or_an_error(name, tmp_path):
    path, chance = tmp_path / name, random.Random(0)
    (tmp_path / "train-labels-idx1-ubyte").write_bytes(idx_bytes(LABELS))
    if name == "a.npz":
        np.savez_compressed(path, x_train=PIXELS, y_train=LABELS)
    else:
        content = CSV_FILES["header"].encode() if name == "a.csv" else idx_bytes(PIXELS)
        path.write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    assert_is_the_sample(preimage.read(path))
    whole, refused = path.read_bytes(), 0
    for _ in range(300):
        damaged = bytearray(whole[: chance.choice([len(whole), chance.randrange(1, len(whole))])])
        damaged[chance.randrange(len(damaged))] = chance.randrange(256)
        path.write_bytes(damaged)
        try:
            data = preimage.read(path)
        except preimage.Error:
            refused += 1
            continue
        assert data.images.shape[1:] == (1, 6, 6)
        if name.endswith((".gz", ".npz")):  # Only these formats carry a checksum.
            assert_is_the_sample(data)
    assert refused > 100


def test_a_header_that_promises_too_much_is_refused_at_once(tmp_path):
    (path := tmp_path / "train-images-idx3-ubyte").write_bytes(b"\0\0\x08\x03" + b"\x7f" * 12)
    (tmp_path / "train-labels-idx1-ubyte").write_bytes(idx_bytes(LABELS))
    with pytest.raises(preimage.Error, match="limit"):
        preimage.read(path)


def test_a_sample_is_stratified_and_seeded(training_digits):
    first, again, other = (training_digits.sample(100, seed) for seed in (0, 0, 1))
    assert (first.labels.bincount() - training_digits.labels.bincount() / 10).abs().max() <= 1
    assert torch.equal(first.images, again.images)
    assert not torch.equal(first.images, other.images)


def test_only_symmetric_classes_are_mirrored():
    images, labels = 0.2 * torch.rand(400, 1, 5, 5), torch.arange(400) % 2
    images[labels == 0, :, :, 2] += 0.8
    images[labels == 1, :, :, 0] += 0.8
    assert Augmentation.suited_to(images, labels, None, FINE).mirrored.tolist() == [True, False]


@pytest.fixture
def served(tmp_path, monkeypatch):
    """A small stand-in for MNIST, on a loopback server."""
    (folder := tmp_path / "served").mkdir()
    checksums = {}
    for name, array in [("t10k-images-idx3-ubyte", PIXELS), ("t10k-labels-idx1-ubyte", LABELS)]:
        (folder / f"{name}.gz").write_bytes(gzip.compress(idx_bytes(array)))
        checksums[name] = hashlib.md5(idx_bytes(array)).hexdigest()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/"
        stand_in = replace(named.NAMED_SETS["mnist"], url=url, checksums=checksums)
        monkeypatch.setitem(named.NAMED_SETS, "mnist", stand_in)
        monkeypatch.setenv("PREIMAGE_DATA", str(tmp_path / "data"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield folder
        server.shutdown()


def test_a_named_set_is_downloaded_once_and_checked(served, tmp_path):
    assert_is_the_sample(preimage.read("mnist", "test"))
    for path in served.iterdir():
        path.unlink()
    assert_is_the_sample(preimage.read("mnist", "test"))
    (tmp_path / "data/mnist/t10k-labels-idx1-ubyte.gz").write_bytes(
        gzip.compress(idx_bytes(LABELS[::-1]))
    )
    with pytest.raises(preimage.Error, match="checksum"):
        preimage.read("mnist", "test")


def test_a_bad_download_leaves_nothing_behind(served, tmp_path):
    (images := served / "t10k-images-idx3-ubyte.gz").write_text("<html>")
    with pytest.raises(preimage.Error, match="checksum"):
        preimage.read("mnist", "test")
    images.unlink()
    with pytest.raises(preimage.Error, match=r"cannot download.*404"):
        preimage.read("mnist", "test")
    assert not list((tmp_path / "data/mnist").iterdir())


def test_a_name_that_is_also_a_path_is_ambiguous(tmp_path, monkeypatch):
    (tmp_path / "mnist").mkdir()
    monkeypatch.chdir(tmp_path)
    with pytest.raises(preimage.Error, match=r"write \./mnist"):
        preimage.read("mnist")
