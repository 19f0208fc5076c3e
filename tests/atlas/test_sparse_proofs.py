"""The proofs for L0, L1 and patches, against brute force."""

import itertools

import pytest
import torch
from PIL import Image

import preimage
from preimage.atlas.charts import orthonormal
from preimage.atlas.encoders.tone_curve import ToneCurve
from preimage.data.pictures.preparation import Preparation
from preimage.threats import Threat

SEEDS = 0, 1, 3, 4, 7, 10


def tiny_atlas(seed):
    """Grey 3×3 or colour 2×2, with charts that bend strongly, and images near to them."""
    torch.manual_seed(seed)
    shape = torch.Size(((1, 3, 3), (3, 2, 2))[seed % 2])
    values, charts, rank = shape.numel(), (1, 2, 5)[seed % 3], (3, 1, 0, 4)[seed // 2 % 4]
    dimensions = values - seed // 8 % 2
    centres = torch.rand(2, 1, dimensions).round() - 0.5
    centres[1] = -centres[0]
    centres = (centres + 0.15 * torch.randn(2, charts, dimensions)).flatten(0, 1)
    # Columns that point the same way are the worst case for a bound that treats pixels singly.
    directions = torch.randn(2 * charts, rank, dimensions) * 0.15 + 0.25 * (seed % 5 < 2)
    tensors = {"mean": torch.full((values,), 0.5), "centres": centres, "directions": directions}
    if dimensions < values:
        tensors["basis"] = orthonormal(torch.randn(dimensions, values))
    curve = ToneCurve(*(0.2, 0.7) if seed % 5 == 4 else (0, 1))
    model = preimage.AtlasClassifier(tensors, curve, "ab", Preparation(tuple(shape)))
    x = model.generate(torch.arange(8) % 2) + 0.1 * torch.randn(8, *shape)
    return model, x.clamp(0, 1)


def least_change(model, x, norm):
    """Over every image whose values are each kept, 0 or 1; and for L1, part of the way to those."""
    pixel = [(2,) * x.shape[1], *itertools.product((0, 1), repeat=x.shape[1])]
    choices = torch.cartesian_prod(*[torch.arange(len(pixel))] * x[0, 0].numel())
    choices = torch.tensor(pixel)[choices].view(-1, *x.shape[2:], x.shape[1]).permute(0, 3, 1, 2)
    least = []
    for image, label in zip(x, model.predict(x), strict=True):
        ends = image.where(choices == 2, choices.float())
        points = torch.cat([ends, image.lerp(ends, torch.rand_like(ends) ** 0.3)])
        sizes = Threat.kind(norm)(0).size(points - image)
        least.append(sizes.where(model.predict(points) != label, torch.inf).min())
    return torch.stack(least)


@pytest.mark.parametrize("norm", ["l0", "l1", "patch"])
def test_proofs_are_sound_and_tight_against_brute_force(norm):
    radii, truths = [], []
    for model, x in map(tiny_atlas, SEEDS):
        truth, radius = least_change(model, x, norm), model.radius(x, norm)
        assert (radius < truth).all()
        for size in (0, 1, 2, 20) if norm != "l1" else (0.3, 1.5, 20):
            assert (truth[model.certify(x, f"{norm}:{size}")] > size).all()
        if model.encoder.slope == 1:
            radii.append(radius), truths.append(truth)
    radius, truth = torch.cat(radii), torch.cat(truths)
    assert (radius >= 1).float().mean() > 0.5
    is_tight = radius > 0.8 * truth if norm == "l1" else radius == truth - 1
    assert is_tight.float().mean() > 0.6


def black_or_white():
    centres = torch.tensor([[-0.5] * 25, [0.5] * 25])
    tensors = {"mean": torch.full((25,), 0.5), "centres": centres}
    tensors["directions"] = torch.zeros(2, 0, 25)
    return preimage.AtlasClassifier(
        tensors, ToneCurve(), "ab", Preparation((1, 5, 5), rounded=False)
    )


def test_two_points_give_the_exact_radii():
    model = black_or_white()
    black, grey = torch.zeros(1, 1, 5, 5), torch.full((1, 1, 5, 5), 0.5)
    assert (model.radius(black, "l0").item(), model.radius(black, "patch").item()) == (12, 3)
    assert 12.45 < model.radius(black, "l1").item() < 12.5
    for norm in ("l0", "l1", "patch"):
        assert model.radius(grey, norm).item() == 0
        assert not model.certify(grey, f"{norm}:0").item()


@pytest.mark.parametrize(("threat", "least"), [("l0:8", 0.6), ("patch:3", 0.7), ("l1:8", 0.5)])
def test_the_bundled_model_is_proved_against_threats_it_was_not_trained_for(
    threat, least, mnist, digits
):
    assert preimage.evaluate(mnist, digits.sample(40), threat).certified_accuracy > least


def test_the_curve_of_a_sparse_threat_passes_through_its_figure(mnist, digits):
    result = preimage.evaluate(mnist, digits.sample(5), "l0:8", curve=True)
    assert dict(result.curve)[8] == result.certified_accuracy
    assert (result.curve[0][1], result.curve[-1][1]) == (result.accuracy, 0)


@pytest.mark.parametrize("norm", ["l0", "patch", "l1"])
def test_a_files_radius_follows_its_preparation(norm, tmp_path):
    Image.new("L", (5, 5)).save(tmp_path / "same.png")
    Image.new("L", (1, 1)).save(tmp_path / "small.png")
    same, small = preimage.classify(black_or_white(), tmp_path, norm=norm)
    assert same.radius == same.prepared_radius == small.prepared_radius >= 3
    # Enlarging spreads the one pixel over all 25.
    assert 0.45 < small.radius < 0.5 if norm == "l1" else small.radius is None
