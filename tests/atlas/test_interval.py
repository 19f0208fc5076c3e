"""The interval encoder: its boxes hold every forward pass, and its proofs hold."""

import pytest
import torch
from torch.nn import functional

import preimage
from preimage.atlas.encoders.interval import Interval
from preimage.atlas.settings import AtlasSettings
from preimage.atlas.training import interval_trainer
from preimage.runtime import kernels


def random_encoder(shape, convolutions=((4, 4, 2), (6, 2, 2), (5, 3, 1)), ramps=2):
    encoder = Interval(shape, ramps, convolutions, 8).requires_grad_(False)
    for layer in encoder.layers:
        layer.weight.normal_(0, 1.5 / layer.weight[0].numel() ** 0.5)
        layer.bias.normal_(0.1, 0.1)
    return encoder


@pytest.mark.parametrize("shape", [(3, 8, 8), (1, 5, 19), (2, 1, 1)])
@pytest.mark.parametrize("radius", [0, 1e-7, 0.01, 0.3])
def test_the_box_holds_the_features_at_every_corner(shape, radius):
    encoder, x = random_encoder(shape), torch.rand(6, *shape)
    centre, widths = (part.double() for part in encoder.box(x, radius))
    for count in (1, 6):
        for _ in range(10):
            corners = (x + radius * torch.randn_like(x).sign()).clamp(0, 1)[:count]
            assert ((encoder(corners) - centre[:count]).abs() <= widths[:count]).all()
    assert radius > 1e-6 or widths.max() < 0.01


def test_the_box_of_a_rising_network_is_exact():
    encoder, x = random_encoder((1, 6, 7)), torch.rand(4, 1, 6, 7)
    for layer in encoder.layers:
        layer.weight.abs_()
    centre, widths = encoder.box(x, 0.1)
    torch.testing.assert_close(centre + widths, encoder((x + 0.1).clamp(max=1)), rtol=1e-3, atol=0)
    torch.testing.assert_close(centre - widths, encoder((x - 0.1).clamp(min=0)), rtol=1e-3, atol=0)


@pytest.mark.parametrize("seed", range(8))
def test_proofs_are_sound_against_brute_force(seed, tmp_path):
    torch.manual_seed(seed)
    encoder, charts = random_encoder((1, 1, 2), [(6, 3, 1)]), 1 + seed % 3
    tensors = {"mean": torch.zeros(8), "centres": encoder(torch.rand(2 * charts, 1, 1, 2))}
    tensors["directions"] = 0.3 * torch.randn(2 * charts, seed % 2, 8)
    built = preimage.AtlasClassifier(tensors, encoder, "ab", preimage.Preparation((1, 1, 2)))
    built.save(tmp_path / "model")
    model, x = preimage.load(tmp_path / "model"), torch.rand(60, 1, 1, 2)
    grid = torch.cartesian_prod(*[torch.linspace(0, 1, 80)] * 2)
    is_other = model.predict(grid.view(-1, 1, 1, 2)) != model.predict(x)[:, None]
    least = torch.cdist(x.flatten(1), grid, torch.inf).where(is_other, torch.inf).amin(1)
    radii = model.radius(x, "linf")
    assert (radii <= least).all()
    assert (radii / least).max() > 0.1
    for radius in (0.003, 0.03):
        found = model.certificate(x, f"linf:{radius}")
        assert torch.equal(found.labels, model.predict(x))
        assert (least[found.proved] > radius).all()
        assert found.proved[radii > 1.1 * radius].all()


def test_the_convolution_is_the_same_without_onednn(monkeypatch):
    x, weight, bias = torch.randn(2, 3, 7, 10), torch.randn(4, 3, 4, 4), torch.randn(4)
    monkeypatch.setattr(kernels, "_has_onednn", lambda: False)
    expected = functional.conv2d(x, weight, bias, 2, (2, 1))
    torch.testing.assert_close(kernels.convolution(x, weight, bias, 2, (2, 1)), expected)


def test_the_lean_relu_has_the_true_gradient():
    centre, widths = (torch.randn(30, dtype=torch.double, requires_grad=True) for _ in "cw")
    relu = interval_trainer._BoxRelu.apply
    assert torch.autograd.gradcheck(lambda c, w: relu(c.clone(), w), (centre, widths))


def test_the_atlas_decides_as_the_trained_head_does(digits, monkeypatch):
    monkeypatch.setattr(interval_trainer, "fast_dtype", lambda _: torch.float32)
    weights = interval_trainer._Weights(digits, AtlasSettings(scale=0.25), 0)
    weights.features(digits.images, is_frozen=False)
    model = interval_trainer._finished(weights, digits, torch.arange(100))
    assert len(weights.predict(digits.images).unique()) > 4
    assert (model.predict(digits.images) == weights.predict(digits.images)).float().mean() > 0.99
