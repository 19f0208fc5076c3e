"""Loaders, lists of files, pairs of arrays, deep images, and samples of large files."""

import gzip
import os
import struct
import tracemalloc
import zlib
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from test_data import (
    GREY,
    HEADER,
    LABELS,
    PIXELS,
    ROWS,
    assert_is_the_sample,
    csv_text,
    idx_bytes,
    save,
)
from torch.utils.data import DataLoader, TensorDataset

import preimage
from preimage.data.class_names import match_classes
from preimage.data.sources import memory, stored_array
from preimage.data.validation import check_labels

TENSORS = torch.tensor(PIXELS[:, None]) / 255, torch.tensor(LABELS).long()
LIKE = SimpleNamespace(classes=(), preparation=GREY)


def test_one_hot_labels_are_classes_and_soft_ones_are_refused():
    assert check_labels(np.eye(3)[LABELS], 12).tolist() == LABELS.tolist()
    with pytest.raises(preimage.Error, match="not one-hot"):
        check_labels(np.full((12, 2), 0.5), 12)


def test_loaders_of_pairs_and_of_dictionaries():
    items = [{"pixel_values": x, "label": y} for x, y in zip(*TENSORS, strict=True)]
    for dataset, size in [
        (TensorDataset(*TENSORS), 5),
        (TensorDataset(*TENSORS), None),
        (items, 5),
    ]:
        assert_is_the_sample(preimage.read(DataLoader(dataset, size)))


def test_a_dataset_keeps_its_class_order_and_two_classes_of_one_name():
    dataset = TensorDataset(*TENSORS)
    dataset.classes = ["crane", "Yak", "crane"]
    data = preimage.read(DataLoader(dataset, 5))
    assert data.classes == ("crane (0)", "Yak", "crane (2)")
    like = SimpleNamespace(classes=dataset.classes, preparation=None)
    assert data.labels.tolist() == preimage.read(dataset, like=like).labels.tolist() == [*LABELS]


def test_classes_match_by_number_name_or_synonym():
    names = ["tabby, tabby cat", "crane", "crane", "cardigan", "Cardigan, Welsh corgi"]
    found = ["tabby", "Tabby_cat", "tabby, tabby cat", "2", "01", "cardigan", "Cardigan"]
    assert match_classes(found, names) == [0, 0, 0, 2, 1, 3, 4]
    with pytest.raises(preimage.Error, match=r"'crane' is ambiguous.* 1 .* 2 "):
        match_classes(["crane"], names)


LISTS = {
    "names": [("image", "label"), *((f"{n}.png", y) for n, y in enumerate(LABELS))],
    "no header": [(y, f"train_images\\{n}.png") for n, y in enumerate(LABELS)],
    "no suffix": [("id", "breed"), *enumerate(LABELS)],
    "more columns": [
        ("", "age", "file", "class"),
        *((n, 7, f"{n}.png", y) for n, y in enumerate(LABELS)),
    ],
    "one-hot": [("file", 0, 1, 2), *((f"{n}.png", *np.eye(3)[y]) for n, y in enumerate(LABELS))],
    "split column": [
        ("path", "split", "kind"),
        ("test_images/0.png", "test", 9),
        *((f"train_images/{n}.png", "train", y) for n, y in enumerate(LABELS)),
    ],
}


@pytest.fixture
def two_folders(tmp_path):
    for number, image in enumerate(PIXELS):
        save(tmp_path / f"train_images/{number}.png", image)
        save(tmp_path / f"test_images/{number}.png", 255 - image)
    return tmp_path


@pytest.mark.parametrize("form", LISTS)
def test_a_csv_of_file_names(form, two_folders):
    (two_folders / "train.csv").write_text(csv_text(LISTS[form]))
    assert_is_the_sample(data := preimage.read(two_folders))
    assert data.take(torch.tensor([5])).names == (str(two_folders / "train_images/5.png"),)


@pytest.mark.parametrize(
    ("name", "rows", "cause"),
    [
        ("labels.csv", LISTS["names"], "could be"),
        ("train.csv", [*LISTS["names"], ("99.png", 1)], "line 14: found no image 99.png"),
        ("train.csv", [*LISTS["names"], ("0.png", 1)], "several labels"),
        ("train.csv", [("file", "age", "kind"), ("0.png", 30, "a")], "column named label"),
        ("notes.md", [], "a subfolder for each class"),
    ],
)
def test_an_ambiguous_list_names_the_cause(name, rows, cause, two_folders):
    (two_folders / name).write_text(csv_text(rows))
    with pytest.raises(preimage.Error, match=cause):
        preimage.read(two_folders)


def test_one_hot_columns_beside_pixels(tmp_path):
    header = [*HEADER[1:], "label_a", "label_b", "label_c"]
    rows = [[*row[1:], *np.eye(3, dtype=int)[row[0]]] for row in ROWS]
    (tmp_path / "a.csv").write_text(csv_text([header, *rows]))
    assert_is_the_sample(preimage.read(tmp_path / "a.csv"), "abc")


@pytest.mark.parametrize(
    "names", [("images", "labels"), ("X_train", "y_train"), ("trainX", "trainY"), ("fog", "labels")]
)
def test_an_npy_of_images_beside_one_of_labels(names, tmp_path):
    images, labels = (tmp_path / f"{name}.npy" for name in names)
    np.save(images, PIXELS), np.save(labels, LABELS)
    if "train" in names[0]:
        (
            np.save(tmp_path / "x_test.npy", PIXELS[::-1]),
            np.save(tmp_path / "y_test.npy", LABELS[::-1]),
        )
    for source in (tmp_path, images, (images, labels)):
        assert_is_the_sample(preimage.read(source))


def test_emnist_is_turned_upright_and_its_sets_are_kept_apart(tmp_path):
    def write(name):
        (tmp_path / f"{name}-train-images-idx3-ubyte").write_bytes(idx_bytes(PIXELS.swapaxes(1, 2)))
        (tmp_path / f"{name}-train-labels-idx1-ubyte").write_bytes(idx_bytes(LABELS))

    write("emnist-digits")
    assert_is_the_sample(preimage.read(tmp_path))
    rows = ([y, *image.T.ravel()] for y, image in zip(LABELS, PIXELS, strict=True))
    (tmp_path / "emnist-digits-train.csv").write_text(csv_text(rows))
    assert_is_the_sample(preimage.read(tmp_path / "emnist-digits-train.csv"))
    write("emnist-letters")
    with pytest.raises(preimage.Error, match="several train parts"):
        preimage.read(tmp_path)


def write_png(path, samples, significant_bits=None):
    """Pillow writes neither 16-bit colour nor the sBIT chunk."""
    channels = samples[0, 0].size
    chunks = {
        b"IHDR": struct.pack(">2I5B", 6, 6, 16, {1: 0, 2: 4, 3: 2, 4: 6}[channels], 0, 0, 0),
        **({b"sBIT": bytes([significant_bits] * channels)} if significant_bits else {}),
        b"IDAT": zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in samples)),
        b"IEND": b"",
    }
    content = (
        struct.pack(">I", len(body)) + name + body + struct.pack(">I", zlib.crc32(name + body))
        for name, body in chunks.items()
    )
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(content))
    return path


TWELVE_BITS = np.rint(PIXELS * (4095 / 255)).astype(np.uint16)


def test_the_depth_comes_from_metadata(tmp_path):
    (tmp_path / "a.pgm").write_bytes(b"P5 6 6 4095\n" + TWELVE_BITS[0].astype(">u2").tobytes())
    files = [
        tmp_path / "a.pgm",
        save(tmp_path / "a.tif", TWELVE_BITS[0], tiffinfo={281: 4095}),
        write_png(tmp_path / "plain.png", TWELVE_BITS[0], 12),
        write_png(tmp_path / "shifted.png", TWELVE_BITS[0] << 4, 12),
        write_png(tmp_path / "colour.png", np.dstack([TWELVE_BITS[0]] * 3), 12),
        write_png(tmp_path / "alpha.png", np.dstack([TWELVE_BITS[0], np.full((6, 6), 65535)]), 12),
    ]
    assert np.abs(255 * GREY(files)[:, 0] - PIXELS[0]).max() < 0.01


def test_the_depth_comes_from_the_training_set_or_is_refused(tmp_path):
    samples = TWELVE_BITS.copy()
    samples[0] //= 20
    for number, image in enumerate(samples):
        save(tmp_path / f"{number // 4}/{number}.png", image)
    for source in (tmp_path, (samples, LABELS)):
        data = preimage.read(source)
        assert data.preparation.bits == 12
        for found in (
            data,
            preimage.read(source, like=data),
            preimage.read(source, like=LIKE, bits=12),
        ):
            assert np.allclose(found.images[:, 0], samples / 4095, atol=0.002)
        with pytest.raises(preimage.Error, match="how many bits"):
            preimage.read(source, like=LIKE)
    assert np.allclose(data.preparation(tmp_path / "0/0.png"), samples[0] / 4095, atol=1e-6)
    for dark in (tmp_path / "0/0.png", write_png(tmp_path / "a.png", np.dstack([samples[0]] * 3))):
        with pytest.raises(preimage.Error, match="how many bits"):
            GREY(dark)
    with pytest.raises(preimage.Error, match="0 to 4095"):
        data.preparation(Image.fromarray(samples[1] * 16))


def test_a_sample_is_scaled_as_the_whole_set_is(tmp_path):
    samples = np.full((12, 6, 6), 200, np.uint16)
    samples[11] = 65535
    np.savez(tmp_path / "a.npz", images=samples, labels=LABELS)
    assert preimage.read(tmp_path / "a.npz", limit=2).images.min() == pytest.approx(200 / 65535)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes and links")
def test_odd_files_do_not_stop_the_good_ones(mnist, tmp_path):
    save(tmp_path / "a.png")
    save(tmp_path / "b.tif", Image.new("LAB", (28, 28)))
    save(tmp_path / "c.tif", np.full((6, 6), np.nan, np.float32))
    os.mkfifo(tmp_path / "d.png")
    for name in ("loop", "e.png"):
        (tmp_path / name).symlink_to(name)
    found = preimage.classify(mnist, tmp_path, prove=False)
    assert [prediction.error is None for prediction in found] == [True, True, False, False, False]


def test_own_output_and_folders_without_images_are_no_data(mnist, tmp_path):
    for name in ["train/a/0.png", "train/b/0.png", "train/audit/adversarials/0.png"]:
        save(tmp_path / name)
    for name in ("report.json", "images.safetensors"):
        (tmp_path / "train/audit" / name).touch()
    preimage.save_samples(mnist, tmp_path / "train/a/samples.png")
    data = preimage.read(tmp_path)
    assert (len(data), data.classes) == (2, ("a", "b"))


@pytest.mark.parametrize("form", ["a.npz", "x.npy", "fortran.npy", "images-ubyte.gz", "a.csv"])
def test_a_limit_loads_only_the_sample(form, tmp_path, monkeypatch):
    monkeypatch.setattr(stored_array, "_BLOCK_BYTES", 50_000)
    count, side = (6000, 16) if form == "a.csv" else (2000, 64)
    labels = (np.arange(count) % 3).astype(np.uint8)
    images = np.zeros((count, side, side), np.uint8)
    images[:, 0, 1], images[:, 2, 0] = divmod(np.arange(count), 256)
    path = tmp_path / form
    if form == "a.npz":
        np.savez_compressed(path, images=images, labels=labels)
    elif form.endswith(".npy"):
        np.save(path, images if form == "x.npy" else np.asfortranarray(images))
        np.save(tmp_path / "labels.npy", labels)
    elif form == "a.csv":
        path.write_text(csv_text(np.c_[labels, images.reshape(count, -1)].tolist()))
    else:
        path.write_bytes(gzip.compress(idx_bytes(images), 1))
        (tmp_path / "labels-ubyte").write_bytes(idx_bytes(labels))
    expected = preimage.read((images, labels)).sample(9)
    tracemalloc.start()
    data = preimage.read(path, limit=9)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert torch.equal(data.images, expected.images)
    assert torch.equal(data.labels, expected.labels)
    assert peak < (4 * images.size if form == "a.csv" else images.size / 4)


def test_a_sample_of_a_large_shuffled_loader_keeps_its_labels(monkeypatch):
    monkeypatch.setattr(memory, "_KEPT_VALUES", 50)
    dataset = TensorDataset(*TENSORS)
    for source in (dataset, DataLoader(dataset, 5, shuffle=True)):
        data = preimage.read(source, limit=6)
        rows = torch.cdist(data.images.flatten(1), TENSORS[0].flatten(1)).argmin(1)
        assert len(rows.unique()) == 6
        assert torch.equal(TENSORS[1][rows], data.labels)


def labelled_rows(path, labels):
    path.write_text(
        "label,a,b,c,d\n" + "".join(f"{label},0,9,200,3\n" for label in labels), "utf-8"
    )
    return path


def test_a_number_is_one_label_however_it_is_written(tmp_path):
    data = preimage.read(labelled_rows(tmp_path / "a.csv", ["1", "1E+00", "１", "1.0", "a", "A"]))
    assert [data.classes[label] for label in data.labels] == ["1", "1", "1", "1", "a", "A"]


@pytest.mark.parametrize(
    ("odd", "cause"),
    [("NaN", "line 4"), ("#DIV/0!", "line 4"), ("CAT", "'CAT' and 'cat'"), ("cat.", "'cat.'")],
)
def test_a_missing_or_misspelt_label_makes_no_class(odd, cause, tmp_path):
    with pytest.raises(preimage.Error, match=cause):
        preimage.read(labelled_rows(tmp_path / "a.csv", ["cat", "dog", odd]))
