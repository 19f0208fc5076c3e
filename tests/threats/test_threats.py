"""The threats beyond L2 and L∞, against brute force and outside implementations."""

import itertools

import pytest
import torch
from scipy import ndimage, optimize

import preimage
from preimage.threats import Threat
from preimage.threats.spatial import warp


def supports(threat, height, width):
    """Every largest set of pixels that a sparse threat may change, as masks `[S, 1, H, W]`."""
    size, pixels = int(threat.radius), torch.arange(height * width).view(height, width)
    if threat.norm == "l0":
        sets = itertools.combinations(range(height * width), size)
    else:
        corners = itertools.product(range(height), range(width))
        sets = [pixels[i : i + size, j : j + size].flatten().tolist() for i, j in corners]
    return torch.stack([torch.isin(pixels, torch.tensor(chosen)) for chosen in sets])[:, None]


@pytest.mark.parametrize(
    "text", ["l1:10", "l0:4", "patch:3", "rotate:30", "shift:2.5", "rotate:30+shift:3", "l1:1e+20"]
)
def test_a_threat_is_written_as_it_is_read(text):
    assert str(Threat.parse(text)) == text
    assert Threat.parse("shift:3 + rotate:30").scaled(0.5) == Threat.parse("rotate:15+shift:1.5")


@pytest.mark.parametrize(
    "text",
    ["l0:2.5", "patch:1/2", "l0:2+l1:3", "rotate:3+rotate:4", "rotate:0+shift:1", "shift:-1"],
)
def test_a_threat_that_means_nothing_is_refused(text):
    with pytest.raises(preimage.Error):
        Threat.parse(text)


@pytest.mark.parametrize(
    "text", ["l1:0", "l1:2.7", "l1:900", "l0:0", "l0:3", "l0:99", "patch:0", "patch:2", "patch:6"]
)
def test_points_stay_inside_the_threat(text):
    threat, x = Threat.parse(text), torch.rand(200, 3, 5, 8)
    wild = x + torch.randn_like(x) * 10 ** torch.linspace(-3, 3, len(x)).view(-1, 1, 1, 1)
    for points in (wild, threat.random_point(x), threat.random_edge(x)):
        inside = threat.project_exactly(points, x)
        assert (threat.size(inside.double() - x.double()) <= threat.radius).all()
        assert torch.equal(inside, inside.clamp(0, 1))
        torch.testing.assert_close(threat.project(inside, x), inside)


@pytest.mark.parametrize("text", ["l0:2", "patch:2", "patch:4"])
def test_sparse_steps_and_projections_are_the_best_of_all_supports(text):
    threat, x = Threat.parse(text), torch.rand(20, 3, 3, 5)
    masks, gradient = supports(threat, 3, 5)[:, None], torch.randn_like(x)
    corners = (gradient > 0).float().where(masks, x)
    step = threat.radius * threat.steepest(gradient, x)
    best = ((corners - x) * gradient).sum((2, 3, 4)).amax(0)
    torch.testing.assert_close((step * gradient).sum((1, 2, 3)), best)
    assert (threat.size(step) == threat.radius).all()
    far = x + gradient
    least = (far.clamp(0, 1).where(masks, x) - far).square().sum((2, 3, 4)).amin(0)
    torch.testing.assert_close((threat.project(far, x) - far).square().sum((1, 2, 3)), least)


def test_the_l1_step_and_projection_solve_their_programs():
    threat, x = Threat.parse("l1:1.7"), torch.rand(10, 2, 2, 3)
    gradient = torch.randn_like(x)
    step, nearest = 1.7 * threat.steepest(gradient, x), threat.project(x + gradient, x)

    def most(direction, image):
        bounds = [(0, room) for room in torch.cat([1 - image, image]).flatten().tolist()]
        worth = torch.cat([direction, -direction]).flatten()
        return -optimize.linprog(-worth.numpy(), [[1] * 24], [1.7], bounds=bounds).fun

    for image, slope, change, point in zip(x, gradient, step, nearest, strict=True):
        assert float((change * slope).sum()) == pytest.approx(most(slope, image), abs=1e-4)
        # No point of a convex set lies further towards a candidate than its projection does.
        away = image + slope - point
        assert float(((point - image) * away).sum()) == pytest.approx(most(away, image), abs=1e-4)


def test_a_pose_is_scipys_rotation_and_shift():
    x = torch.rand(1, 3, 7, 10, dtype=torch.float64)
    settings = {"order": 1, "mode": "grid-constant"}
    turned = ndimage.rotate(x[0], 25, axes=(1, 2), reshape=False, **settings)
    shifted = ndimage.shift(x[0], (0, -2, 1.5), **settings)
    poses = torch.tensor([[25, 0, 0], [0, 1.5, -2], [25, 2, 1], [0, 0, 0]])
    moved = warp(x.expand(4, -1, -1, -1), poses)
    torch.testing.assert_close(moved[0], torch.from_numpy(turned))
    torch.testing.assert_close(moved[1], torch.from_numpy(shifted))
    torch.testing.assert_close(moved[2, :, 1:, 2:], moved[0, :, :-1, :-2])
    assert torch.equal(moved[3], x[0])


def test_a_model_says_that_it_has_no_proof_for_a_rotation(mnist, digits, cli):
    assert preimage.evaluate(mnist, digits, "rotate:30+shift:3").certified_accuracy is None
    with pytest.raises(preimage.Error, match="no proof for shift"):
        mnist.certify(digits.images, "shift:1")
    status, _, errors = cli("classify", "--norm", "rotate")
    assert status
    assert "no proof for rotate" in errors
