"""The orthogonal encoder: no distance grows, and its proofs hold."""

import copy

import pytest
import torch
from torch import nn

import preimage
from preimage.atlas.encoders.orthogonal import Orthogonal
from preimage.atlas.training.orthogonal_steps import OrthogonalDescent, training_features
from preimage.atlas.training.symmetries import SYMMETRIES, find_symmetries


def random_encoder(shape, widths=(8, 16), gain=1.0):
    encoder = Orthogonal(shape, widths, [2] * len(widths), [8]).requires_grad_(False)
    for fold in encoder.folds:
        nn.init.orthogonal_(fold.weight, gain)
        fold.bias.normal_(0, 0.1)
    return encoder


@pytest.mark.parametrize("shape", [(3, 8, 8), (1, 5, 19), (2, 37, 33)])
def test_the_jacobian_never_stretches_by_more_than_the_slope(shape):
    encoder = random_encoder(shape, gain=1.02)
    assert encoder.slope == pytest.approx(1.02 ** len(encoder.folds), rel=1e-4)
    for fold in encoder.folds:
        assert torch.equal(fold.order.sort().values, torch.arange(len(fold.order)))
    jacobian = torch.autograd.functional.jacobian(encoder, torch.rand(1, *shape)).view(8, -1)
    assert 0.3 < torch.linalg.matrix_norm(jacobian, 2) <= encoder.slope


@pytest.mark.parametrize("seed", range(8))
def test_proofs_are_sound_against_brute_force_with_weights_that_stretch(seed, tmp_path):
    torch.manual_seed(seed)
    encoder, charts = random_encoder((1, 1, 2), widths=(4,), gain=1.2), 1 + seed % 3
    # Centres among the features put the boundaries among the images.
    tensors = {"mean": torch.zeros(8), "centres": encoder(torch.rand(2 * charts, 1, 1, 2))}
    tensors["directions"] = 0.3 * torch.randn(2 * charts, seed % 4, 8)
    built = preimage.AtlasClassifier(tensors, encoder, "ab", preimage.Preparation((1, 1, 2)))
    built.save(tmp_path / "model")
    model, x = preimage.load(tmp_path / "model"), torch.rand(60, 1, 1, 2)
    grid = torch.cartesian_prod(*[torch.linspace(0, 1, 80)] * 2)
    is_other = model.predict(grid.view(-1, 1, 1, 2)) != model.predict(x)[:, None]
    least = torch.cdist(x.flatten(1), grid).where(is_other, torch.inf).amin(1)
    radii = model.radius(x)
    assert (radii <= least).all()
    assert (radii / least).max() > 0.3
    for radius in (0.02, 0.1):
        proved = model.certify(x, f"l2:{radius}")
        assert (least[proved] > radius).all()
        assert proved[radii > 1.1 * radius].all()


def test_new_weights_reach_the_slope():
    encoder = random_encoder((1, 8, 8))
    assert encoder.slope == pytest.approx(1, abs=1e-4)
    encoder.load_state_dict({name: 2 * weight for name, weight in encoder.state_dict().items()})
    assert encoder.slope == pytest.approx(2 ** len(encoder.folds), rel=1e-4)


def test_the_allowance_is_far_above_the_real_rounding():
    encoder = random_encoder((3, 32, 32), widths=(32, 64, 128))
    x = torch.cat([torch.rand(8, 3, 32, 32), torch.rand(8, 3, 32, 32).round()])
    x[0], x[1] = 0, 1
    errors = (encoder(x) - copy.deepcopy(encoder).double()(x.double())).norm(dim=1)
    assert 10 * errors.max() < encoder.rounding < 0.001


def test_the_training_pass_has_autograds_values_and_gradients():
    encoder, x = random_encoder((3, 7, 9)).requires_grad_(), torch.rand(5, 3, 7, 9)
    plain, lean, pull = encoder(x), training_features(encoder, x, torch.float32), torch.randn(5, 8)
    torch.testing.assert_close(lean, plain)
    gradients = (torch.autograd.grad(y, list(encoder.parameters()), pull) for y in (lean, plain))
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("shape", [(6, 6), (4, 9), (9, 4)])
def test_the_optimiser_finds_the_nearest_orthogonal_matrix(shape):
    weight = nn.init.orthogonal_(torch.empty(shape))
    wanted = weight + 0.15 * torch.randn(shape)
    optimizer = OrthogonalDescent([weight], 0)
    for step in range(120):
        weight.grad, optimizer.param_groups[0]["lr"] = weight - wanted, 0.03 * (1 - step / 120) ** 2
        optimizer.step()
    left, _, right = torch.linalg.svd(wanted, full_matrices=False)
    torch.testing.assert_close(weight, left @ right, atol=0.02, rtol=0)


def test_only_the_symmetries_of_the_classes_are_found():
    def brighter_side(x):
        return (x[..., :2].sum((1, 2, 3)) > x[..., 2:].sum((1, 2, 3))).long()

    x = torch.rand(400, 3, 4, 4)
    found = find_symmetries(brighter_side, x, brighter_side(x), 2)
    names = [name for name, row in zip(SYMMETRIES, found, strict=True) if row.any()]
    assert names == ["upside down", "colour order", "colour cycle"]
    assert not find_symmetries(brighter_side, x, torch.arange(400) % 2, 2).any()
