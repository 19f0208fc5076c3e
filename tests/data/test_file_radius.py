"""A radius beside a file's name is true of that file's pixels."""

import json
import math
from dataclasses import asdict

import numpy as np
import pytest
import torch
from conftest import SAMPLES
from PIL import Image
from torch.nn import functional as F

import preimage
from preimage import Preparation
from preimage.data.pictures.bound import Bound

RANDOM = np.random.default_rng(0)
FLOAT = Preparation.suited_to((1, 8, 8))


def traced(preparation, pixels, order):
    picture = Image.fromarray(pixels) if isinstance(pixels, np.ndarray) else pixels
    return preparation.pixels(picture, bound := Bound(order)), bound


@pytest.mark.parametrize(
    ("preparation", "shape", "l2", "linf"),
    [
        (FLOAT, (8, 8), 1, 1),
        (FLOAT, (8, 8, 3), math.hypot(0.299, 0.587, 0.114), 1),
        (FLOAT, (8, 8, 2), math.sqrt(2), 2),
        (Preparation((3, 8, 8), rounded=False), (8, 8), math.sqrt(3), 1),
        (Preparation((1, 8, 8), rounded=False, resample="box"), (4, 4), 2, 1),
        (Preparation((1, 8, 8), rounded=False, resample="box"), (32, 32), 1 / 4, 1),
    ],
)
def test_each_step_has_its_operator_norm(preparation, shape, l2, linf):
    for order, gain in [(2, l2), (math.inf, linf)]:
        bound = traced(preparation, np.full(shape, 100, np.uint8), order)[1]
        assert bound.gain == pytest.approx(gain, rel=2e-4)
        assert bound.slack < 1e-4


def test_a_stored_preparation_pays_for_each_rounding():
    colour = np.zeros((28, 28, 3), np.uint8)
    assert traced(Preparation((1, 28, 28)), colour, 2)[1].slack == pytest.approx(28 / 255, rel=1e-3)
    bound = traced(Preparation((1, 56, 56)), colour, math.inf)[1]
    assert bound.gain > 1.3
    assert bound.slack > 3 / 255


@pytest.mark.parametrize("rounded", [True, False])
@pytest.mark.parametrize("resample", ["bilinear", "bicubic", "lanczos"])
@pytest.mark.parametrize("shape", [(5, 7), (30, 21, 3), (12, 9, 4), (9, 9, 2), (8, 8, 3)])
def test_no_change_moves_the_prepared_image_past_the_bound(shape, resample, rounded):
    for channels, resize in [(1, None), (3, None), (3, 10)]:
        preparation = Preparation((channels, 8, 8), False, rounded, resize, resample)
        pixels = RANDOM.integers(60, 190, shape, dtype=np.uint8)
        bounds = {order: traced(preparation, pixels, order)[1] for order in (1, 2, math.inf)}
        before, ripple = preparation(Image.fromarray(pixels)), np.indices(shape)[:2].sum(0) % 2
        for change in [1, 9, 18 * ripple - 9, *RANDOM.integers(-1, 2, (4, *shape))]:
            changed = (pixels.astype(int) + change).astype(np.uint8)
            moved = (preparation(Image.fromarray(changed)) - before).ravel()
            for order, bound in bounds.items():
                size = np.linalg.norm((changed / 255 - pixels / 255).ravel(), order)
                assert np.linalg.norm(moved, order) <= bound.gain * size + bound.slack + 1e-6


def test_the_radius_stops_where_the_ground_would_turn_light(mnist, digits):
    pixels = np.maximum(digits.images[0, 0].numpy() * 255, 126).round().astype(np.uint8)
    order = np.argsort(pixels, axis=None)[783 - 392 :]
    light = pixels.copy()
    light.flat[order] = np.maximum(light.flat[order], 128)
    assert not np.allclose(traced(mnist.preparation, light, 2)[0], light / 255, atol=0.1)
    for norm in (2, math.inf):
        distance = np.linalg.norm((light / 255 - pixels / 255).ravel(), norm)
        assert 0.99 * distance < traced(mnist.preparation, pixels, norm)[1].radius(9) < distance
    changed = np.count_nonzero(light != pixels)
    assert 16 <= traced(mnist.preparation, pixels, 0)[1].radius(99) < math.sqrt(changed)


def test_the_radius_stops_where_the_background_would_change():
    pixels = np.zeros((8, 8, 4), np.uint8)
    pixels[2:4] = 255
    before, bound = traced(FLOAT, pixels, 2)
    pixels[0, 0, 3] = 33
    assert (before[0, 7, 7], traced(FLOAT, pixels, 2)[0][0, 7, 7]) == (0, 1)
    assert 32 / 255 < bound.radius(9) < 33 / 255


def test_steps_without_a_bound_give_no_radius(cli, mnist, tmp_path):
    seven = Image.open(SAMPLES / "mnist/7/test-0.png")
    seven.resize((56, 56)).save(tmp_path / "ink.png")
    seven.point(lambda level: 255 - level).save(tmp_path / "inverted.png")
    seven.save(tmp_path / "keyed.png", transparency=77)
    for found in preimage.classify(mnist, tmp_path):
        assert (found.label, found.radius) == ("7", None)
        assert found.prepared_radius > 1
    row = cli("classify", tmp_path / "ink.png")[1].splitlines()[1]
    assert row.split()[2] == "none"
    assert "prepared image only" in row
    seven.resize((960, 960)).save(tmp_path / "large.jpg")
    assert not traced(FLOAT, tmp_path / "large.jpg", 2)[1].holds
    assert not traced(FLOAT, np.zeros((9, 9), np.uint8), 0)[1].holds


@pytest.mark.parametrize("name", ["mnist", "mnist-linf", "fashion-mnist"])
def test_the_bundled_samples_keep_their_whole_radius(name):
    for found in preimage.classify(name, SAMPLES / name.removesuffix("-linf")):
        assert found.radius == found.prepared_radius


@pytest.mark.parametrize(("side", "channels"), [(14, 1), (56, 3)])
def test_files_survive_an_attack_within_their_radius(side, channels, tmp_path):
    model = preimage.load("fashion-mnist")
    x = preimage.read(SAMPLES / "fashion-mnist.npz", "test", limit=20).images
    x = F.interpolate(x, side, mode="bilinear", antialias=True).expand(-1, channels, -1, -1)
    x = (255 * x).round()

    def classified(images):
        for number, image in enumerate(images.byte().permute(0, 2, 3, 1).squeeze(3).numpy()):
            Image.fromarray(image).save(tmp_path / f"{number}.png")
        return preimage.classify(model, tmp_path)

    def flipped(radii):
        labels = torch.tensor([model.classes.index(found.label) for found in clean])
        luma = torch.tensor([0.299, 0.587, 0.114] if channels == 3 else [1])[:, None, None]
        change, radii = torch.zeros_like(x), 255 * torch.tensor(radii)[:, None, None, None]
        for _ in range(25):
            grey = ((x + change.requires_grad_()) * luma).sum(1, keepdim=True) / 255
            scores = model(F.interpolate(grey, 28, mode="bicubic", antialias=True).clamp(0, 1))
            rival = scores.scatter(1, labels[:, None], -torch.inf).amax(1)
            (slope,) = torch.autograd.grad(rival.sum() - scores[range(20), labels].sum(), change)
            step = change.detach() + radii / 3 * F.normalize(slope, dim=(1, 2, 3))
            step = (x + step).clamp(0, 255) - x
            change = step * (radii / step.norm(2, (1, 2, 3), True).clamp(min=1e-9)).clamp(max=1)
        attacked = classified(x + change.trunc())
        return sum(a.label != b.label for a, b in zip(clean, attacked, strict=True))

    clean = classified(x)
    assert np.median([found.radius for found in clean]) > 0.2
    assert flipped([found.radius for found in clean]) == 0
    assert flipped([3 * found.radius for found in clean]) >= 10


def test_a_new_model_prepares_in_float_and_its_metadata_rebuilds_that(training_digits):
    preparation = preimage.read(training_digits, size=(14, 14)).preparation
    levels = 255 * preparation(SAMPLES / "mnist/7/test-0.png")
    assert np.abs(levels - levels.round()).max() > 0.3
    for original in (preparation, Preparation((3, 8, 8), resize=(9, 10), bits=12)):
        assert Preparation(**json.loads(json.dumps(asdict(original)))) == original


@pytest.mark.parametrize(
    ("resize", "size", "corner"), [(32, (53, 32), (12, 2)), ((30, 31), (31, 30), (1, 1))]
)
def test_a_resize_and_centre_crop_is_pillows(resize, size, corner):
    image = Image.fromarray(RANDOM.integers(0, 256, (60, 100, 3), dtype=np.uint8))
    box = (*corner, corner[0] + 28, corner[1] + 28)
    expected = np.asarray(image.resize(size, Image.Resampling.BILINEAR).crop(box))
    prepared = Preparation((3, 28, 28), resize=resize, resample="bilinear")(image)
    assert np.array_equal((255 * prepared[0]).round(), expected.transpose(2, 0, 1))
