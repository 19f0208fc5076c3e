"""The bundled models reach the figures that are published for them."""

import os
import tarfile
from pathlib import Path

import pytest
import torch

import preimage
from preimage.models.catalogue import BUNDLED

ENTRIES = [entry for entry in preimage.list_models() if entry.name != "cifar10"]


def test_the_models_fit_in_50_megabytes():
    sets, kinds = ("mnist", "fashion-mnist"), ("", "-linf", "-gan")
    assert {entry.name for entry in ENTRIES} == {s + kind for s in sets for kind in kinds}
    assert sum(path.stat().st_size for path in BUNDLED.rglob("*.safetensors")) < 50e6


@pytest.mark.parametrize("entry", ENTRIES, ids=lambda entry: entry.name)
def test_accuracy_on_the_bundled_sample(entry):
    result = preimage.evaluate(entry.name, BUNDLED / "samples" / f"{entry.data}.npz")
    # Three standard errors of a sample of this size.
    assert result.accuracy == pytest.approx(entry.accuracy, abs=0.06)
    assert result.certified_accuracy == pytest.approx(entry.certified_accuracy, abs=0.08)


@pytest.mark.parametrize("entry", ENTRIES, ids=lambda entry: entry.name)
def test_published_figures_on_the_full_test_set(entry, full_sets):
    result = preimage.evaluate(entry.name, full_sets[entry.data])
    assert (result.images, result.threat) == (entry.images, entry.threat)
    assert result.accuracy == pytest.approx(entry.accuracy, abs=0.002)
    assert result.certified_accuracy == pytest.approx(entry.certified_accuracy, abs=0.002)


@pytest.mark.parametrize("entry", [e for e in ENTRIES if e.threat], ids=lambda entry: entry.name)
def test_apgd_breaks_no_certified_image(entry):
    model = preimage.load(entry.name)
    data = preimage.read(BUNDLED / "samples" / f"{entry.data}.npz", like=model, limit=100)
    x = data.images[model.certify(data.images, entry.threat)]
    referee = preimage.attacks.Referee(model, x, model(x).argmax(1), entry.threat)
    referee.judge("APGD", preimage.attacks.apgd(model, x, referee.y, entry.threat, steps=50))
    assert len(x) > 50
    assert referee.robust_accuracy == 1


def test_cifar10_has_its_published_figures(tmp_path):
    archive = Path(os.environ.get("PREIMAGE_DATA", ""), "cifar10-jpeg.tar.xz")
    if not archive.exists():
        pytest.skip("put cifar10-jpeg.tar.xz in PREIMAGE_DATA")
    with tarfile.open(archive) as files:
        files.extractall(tmp_path, (f for f in files if "/test/" in f.name), filter="data")
    (entry,) = (entry for entry in preimage.list_models() if entry.name == "cifar10")
    result = preimage.evaluate("cifar10", tmp_path / "cifar10-jpeg")
    assert (result.images, result.threat) == (entry.images, entry.threat)
    assert result.accuracy == pytest.approx(entry.accuracy, abs=0.002)
    assert result.certified_accuracy == pytest.approx(entry.certified_accuracy, abs=0.002)


@pytest.mark.parametrize("name", ["cifar10", "fashion-mnist-linf"])
def test_noise_is_unfamiliar_behind_an_encoder(name):
    model = preimage.load(name)
    assert model.is_unfamiliar(torch.rand(50, *model.input_shape)).all()


def test_unfamiliar_images(mnist, full_sets):
    def share(x):
        return mnist.is_unfamiliar(x).float().mean()

    assert share(full_sets["mnist"].images) <= 0.01
    assert share(full_sets["fashion-mnist"].images) >= 0.95
    assert share(torch.rand(500, 1, 28, 28)) >= 0.95


def test_a_gan_model_calls_noise_unfamiliar(digits):
    model = preimage.load("mnist-gan")
    assert model.is_unfamiliar(torch.rand(20, 1, 28, 28)).all()
    assert model.is_unfamiliar(digits.images).float().mean() < 0.03
