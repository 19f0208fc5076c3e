"""Exact inversion, and the proofs against brute force."""

import itertools
import threading

import pytest
import torch

import preimage
from preimage.atlas.charts import orthonormal
from preimage.atlas.encoders.tone_curve import ToneCurve
from preimage.atlas.pair_margins import PairMargins
from preimage.atlas.shortlist import Shortlist
from preimage.data.pictures.preparation import Preparation
from preimage.runtime import kernels


def atlas_of(centres, directions, classes, basis=None, curve=(0, 1)):
    pixels = centres.shape[1] if basis is None else basis.shape[1]
    tensors = {"mean": torch.full((pixels,), 0.5), "centres": centres, "directions": directions}
    tensors |= {} if basis is None else {"basis": basis}
    names, shape = list("abcdef"[:classes]), Preparation((1, 1, pixels))
    return preimage.AtlasClassifier(tensors, ToneCurve(*curve), names, shape)


def random_atlas(seed):
    torch.manual_seed(seed)
    pixels, classes, charts = 2 + seed % 2, 2 + seed % 3 // 2, (1, 2, 5)[seed // 2 % 3]
    dimensions = pixels - (seed % 6 == 5)
    rank = min(seed // 3 % 3, dimensions)
    return atlas_of(
        torch.rand(classes * charts, dimensions) - 0.5,
        torch.randn(classes * charts, rank, dimensions) * (0.3, 3)[seed % 4 == 1],
        classes,
        orthonormal(torch.randn(dimensions, pixels)) if seed % 3 == 2 else None,
        (0.2, 0.7) if seed % 5 == 4 else (0, 1),
    )


def awkward_images(model, count=40):
    x = torch.rand(count, *model.input_shape)
    return torch.where(torch.rand_like(x) < 0.25, x.round(), x)


def brute_force_radius(model, x, norm):
    """The distance to the nearest point of a fine grid that gets another label, and its step."""
    pixels = x[0].numel()
    axis = torch.linspace(0, 1, 301 if pixels == 2 else 51)
    grid = torch.cartesian_prod(*[axis] * pixels)
    is_other = model(grid.view(-1, *x.shape[1:])).argmax(1) != model(x).argmax(1)[:, None]
    order = 2 if norm == "l2" else float("inf")
    distances = torch.cdist(x.flatten(1).double(), grid.double(), order)
    return distances.where(is_other, torch.inf).amin(1).float(), float(axis[1])


@pytest.mark.parametrize("norm", ["l2", "linf"])
@pytest.mark.parametrize("seed", range(36))
def test_proofs_are_sound_against_brute_force(seed, norm, monkeypatch):
    monkeypatch.setattr("preimage.atlas.chart_rows._LEAST_WIDE_ELEMENTS", 100 * (seed % 7 < 4))
    model = random_atlas(seed)
    x = awkward_images(model)
    truth, _ = brute_force_radius(model, x, norm)
    assert (model.radius(x, norm) <= truth).all()
    for radius in (0, 0.02, 0.1, 0.25, 0.6):
        assert (truth[model.certify(x, f"{norm}:{radius}")] > radius).all()


@pytest.mark.parametrize("norm", ["l2", "linf"])
def test_proofs_are_tight_against_brute_force(norm):
    shares = []
    for model in map(random_atlas, [s for s in range(24) if s % 5 != 4]):
        x = awkward_images(model)
        truth, step = brute_force_radius(model, x, norm)
        shares.append(((model.radius(x, norm) + 2 * step) / truth)[truth.isfinite()])
    assert (torch.cat(shares) > 0.9).float().mean() > 0.8


@pytest.mark.parametrize("seed", range(8))
def test_linf_proofs_hold_at_every_corner_in_more_dimensions(seed):
    torch.manual_seed(seed)
    model = atlas_of(torch.rand(6, 10) - 0.5, 0.4 * torch.randn(6, 4, 10), classes=2)
    corners = torch.tensor(list(itertools.product([-1.0, 1.0], repeat=10))).view(-1, 1, 1, 10)
    x = awkward_images(model, 20)
    radii = model.radius(x, "linf")
    assert radii.median() > 0.01
    for image, radius, label in zip(x, radii, model(x).argmax(1), strict=True):
        assert (model((image + radius * corners).clamp(0, 1)).argmax(1) == label).all()


@pytest.mark.parametrize(("norm", "expected"), [("l2", 0.3), ("linf", 0.3 * 5 / 7)])
def test_two_points_give_the_distance_to_their_bisector(norm, expected):
    normal = torch.tensor([0.6, 0.8])
    model = atlas_of(torch.stack([-0.2 * normal, 0.2 * normal]), torch.zeros(2, 0, 2), classes=2)
    x = (0.5 - 0.3 * normal).view(1, 1, 1, 2)
    assert expected - 2e-3 < model.radius(x, norm).item() <= expected


@pytest.mark.parametrize("norm", ["l2", "linf"])
def test_a_tie_has_radius_zero(norm):
    twins = atlas_of(torch.rand(1, 3).repeat(2, 1), 0.4 * torch.randn(1, 1, 3).repeat(2, 1, 1), 2)
    halves = atlas_of(torch.tensor([[-0.25, 0, 0], [0.25, 0, 0]]), torch.zeros(2, 0, 3), 2)
    x = torch.tensor([0.5, 1, 0]).view(1, 1, 1, 3)
    for model in (twins, halves):
        assert model.radius(x, norm).item() == 0
        assert not model.certify(x, f"{norm}:0").item()


@pytest.mark.parametrize("seed", range(12))
def test_inversion_is_the_least_squares_solution(seed):
    model = random_atlas(seed).double()
    x, charts = awkward_images(model, 6).double(), model.charts
    slopes = charts.pixel_directions * (0.49 / (1 - charts.sigma_squared)).sqrt()[..., None]
    offsets = model.query(x).flatten(1)[:, None] - charts.mean - charts.to_pixels(charts.centres)
    gram = slopes @ slopes.mT + 0.49 * torch.eye(charts.rank, dtype=torch.float64)
    z = torch.linalg.solve(gram, slopes @ offsets[..., None])
    losses = (offsets - (slopes.mT @ z)[..., 0]).square().sum(-1) + 0.49 * z.square().sum((-1, -2))
    found = model.invert(x)
    torch.testing.assert_close(found.losses, losses.view(6, charts.classes, -1).amin(2))
    torch.testing.assert_close(model(x), -found.losses)
    distances = (found.images - model.query(x)[:, None]).square().flatten(2).sum(2)
    torch.testing.assert_close(distances + 0.49 * found.latents.square().sum(2), found.losses)
    assert torch.autograd.gradcheck(model, (0.05 + 0.9 * x).requires_grad_())


@pytest.mark.parametrize("least_wide", [0, 10**9], ids=["grouped", "gathered"])
def test_the_training_gradient_of_the_pair_margins_is_autograds(least_wide, monkeypatch):
    monkeypatch.setattr("preimage.atlas.chart_rows._LEAST_WIDE_ELEMENTS", least_wide)
    charts = random_atlas(16).double().charts
    rows = charts.rows.requires_grad_()
    own, rivals = torch.randint(len(rows), (5, 2)), torch.randint(len(rows), (5, 3))
    points = torch.randn(5, 3, 2, rows.shape[2], dtype=torch.float64, requires_grad=True)
    ours = sum(
        s.rival.sin().sum() + s.own.cos().sum()
        for s in PairMargins(charts, own, rivals, is_training=True).at_each(points)
    )
    rival = (
        torch.einsum("bmld,bmrd->bmlr", points, rows[rivals]) + charts.offsets[rivals][:, :, None]
    )
    mine = torch.einsum("bmld,btrd->bmltr", points, rows[own]) + charts.offsets[own][:, None, None]
    plain = rival.sin().sum() + mine.cos().sum()
    torch.testing.assert_close(
        *(torch.autograd.grad(loss, (rows, points)) for loss in (ours, plain))
    )


@pytest.mark.parametrize("name", ["mnist", "mnist-linf", "fashion-mnist"])
def test_the_margin_is_far_above_the_real_rounding(name, digits):
    model, x = preimage.load(name), torch.cat([digits.images, torch.rand(100, 1, 28, 28).round()])
    error = (model(x) - preimage.load(name).double()(x)).abs().amax(1)
    distances = (model.query(x).flatten(1) - model.charts.mean).norm(dim=1)
    assert (10 * error < model.charts.rounding_margin(distances)).all()


@pytest.mark.parametrize("seed", range(12))
def test_the_shortlists_bound_is_below_every_score(seed):
    torch.manual_seed(seed)
    directions = torch.randn(12, 1 + seed % 4, 6) * (0.2, 3)[seed % 2]
    charts = atlas_of(torch.randn(12, 6), directions, 6).double().charts
    points = 2 * torch.randn(2000, 6, dtype=torch.float64)
    slack = charts.scores(points) - Shortlist(charts, 1 + seed % 5).bounds(points)
    assert -1e-9 < slack.min() < 0.5


@pytest.mark.parametrize("places", [1, 2])
def test_many_classes_get_the_same_labels_from_a_shortlist(places):
    scales = 0.3 * 0.95 ** torch.arange(128)
    centres = (torch.randn(400, 1, 128) + 0.3 * torch.randn(400, 3, 128)) * scales
    tensors = {"mean": torch.full((128,), 0.5), "centres": centres.flatten(0, 1)}
    tensors["directions"] = torch.randn(1200, 8, 128) * scales
    model = preimage.AtlasClassifier(tensors, ToneCurve(), range(400), Preparation((1, 1, 128)))
    x = model.generate(torch.arange(400))
    x = (torch.cat([x, (x[:99] + x[99:198]) / 2]) + 0.02 * torch.randn(499, 1, 1, 128)).clamp(0, 1)
    leading, exhaustive = model.leading(x, places), model(x)
    assert leading.isinf().float().mean() > 0.9
    torch.testing.assert_close(leading.topk(places), exhaustive.topk(places), atol=1e-4, rtol=0)
    assert torch.equal(model.predict(x[:5]), exhaustive[:5].argmax(1))


@pytest.mark.parametrize(
    ("name", "norm"), [*itertools.product(["mnist", "mnist-linf"], ["l2", "linf"])]
)
def test_certify_and_radius_agree(name, norm, digits):
    model, x = preimage.load(name), digits.images[:12]
    for image, radius in zip(x.split(1), model.radius(x, norm).tolist(), strict=True):
        assert model.certify(image, f"{norm}:{0.98 * radius}").item()
        assert not model.certify(image, f"{norm}:{1.1 * radius + 0.01}").item()


def test_small_atlases_charge_each_sum_its_worst_case():
    for pixels, roundings in [(100, 100 + 100 + 8), (900, 30 + 30 + 8)]:
        charts = atlas_of(torch.eye(2, pixels), torch.zeros(2, 0, pixels), 2).charts
        margin = charts.rounding_margin(torch.tensor([2.0])).item()
        assert margin == pytest.approx(2 * roundings * 2**-24 * (3**2 + 1))


def test_the_linf_radius_pays_for_rounding_in_the_box_that_it_proves():
    """The margin falls so slowly that the allowance for rounding decides the radius."""
    centres = torch.zeros(2, 400)
    centres[:, 0] = torch.tensor([0.002, -0.002])
    model, x = atlas_of(centres, torch.zeros(2, 0, 400), 2), torch.full((1, 1, 1, 400), 0.5)
    x[..., 0] = 1
    radius = model.radius(x, "linf")
    reach = 399**0.5 * radius
    assert radius > 0.2
    assert 0.008 * (0.5 - radius) > model.charts.rounding_margin(reach)


@pytest.mark.parametrize("norm", ["l2", "linf"])
def test_an_image_just_outside_the_range_gets_no_proof_of_another_label(norm):
    model = atlas_of(torch.tensor([[0.0], [1.001]]), torch.zeros(2, 0, 1), 2)
    x = torch.tensor([1, 1.0003, 1.0009]).view(3, 1, 1, 1)
    assert model.predict(x).tolist() == [0, 0, 1]
    assert model.certify(x, f"{norm}:0.01").tolist() == [True, True, False]
    assert (model.radius(x, norm) > 0).tolist() == [True, True, False]


def test_half_precision_images_are_proved_as_they_are(mnist, digits):
    x = digits.images[:8].half()
    assert torch.equal(mnist.radius(x), mnist.radius(x.float()))


def test_weights_that_are_not_finite_prove_nothing():
    model = atlas_of(torch.tensor([[0.0], [torch.nan]]), torch.zeros(2, 0, 1), 2)
    with pytest.raises(preimage.Error, match="NaN"):
        model.certify(torch.zeros(1, 1, 1, 1), "l2:1")


def test_the_callers_low_precision_does_not_reach_a_proof(mnist, digits):
    x = digits.images[:64]
    expected = mnist(x), mnist.radius(x)
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast("cpu", torch.bfloat16):
            torch.testing.assert_close((mnist(x), mnist.radius(x)), expected, rtol=0, atol=0)
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.skipif(not hasattr(torch.backends.mkldnn, "matmul"), reason="needs PyTorch 2.9")
def test_an_inherited_shortcut_stays_off_until_the_last_thread_is_done():
    switches = torch.backends.mkldnn.matmul, torch.backends.cuda.matmul
    for switch in switches:
        switch.fp32_precision = "none"
    entered, left, seen = threading.Event(), threading.Event(), []

    def outlast():
        with kernels.full_precision(torch.device("cpu")):
            entered.set()
            left.wait()
            seen.extend(switch.fp32_precision for switch in switches)

    with torch.backends.flags(fp32_precision="tf32"):
        with kernels.full_precision(torch.device("cpu")):
            (thread := threading.Thread(target=outlast)).start()
            entered.wait()
        left.set()
        thread.join()
        assert seen == ["ieee", "ieee"]
        assert [switch.fp32_precision for switch in switches] == ["tf32", "tf32"]
    assert [switch.fp32_precision for switch in switches] == ["none", "none"]


def test_a_product_that_drops_bits_is_noticed():
    cpu = torch.device("cpu")
    assert kernels.is_exact(cpu)
    assert not kernels.is_exact(cpu, lambda x, weight, _: x.half().float() @ weight.T)


@pytest.mark.parametrize("threat", ["l2", "linf", "l2:0.25", "linf:0.25"])
def test_a_certificate_names_its_class_subject_and_confidence(threat):
    model = atlas_of(torch.tensor([[-0.2], [0.2]]), torch.zeros(2, 0, 1), classes=2)
    found = model.certificate(torch.tensor([0.1, 0.6, 0.8]).view(3, 1, 1, 1), threat)
    radii = [0.25, 0, 0.25] if ":" in threat else [0.4, 0.1, 0.3]
    assert found.radii.tolist() == pytest.approx(radii, abs=1e-3)
    assert (found.labels.tolist(), found.proved.tolist()) == ([0, 1, 1], [r > 0 for r in radii])
    assert (found.norm, found.subject) == (threat.partition(":")[0], "input")
    assert found.confidence == model.confidence == 1


def test_new_weights_reach_the_proofs():
    model = atlas_of(torch.tensor([[-0.2], [0.2]]), torch.full((2, 1, 1), 0.1), classes=2)
    x = torch.zeros(1, 1, 1, 1)
    assert model.radius(x).item() == pytest.approx(0.5, abs=0.01)
    model.load_state_dict(model.state_dict() | {"centres": torch.tensor([[-0.4], [0.0]])})
    assert model.radius(x).item() == pytest.approx(0.3, abs=0.01)
    assert model.double().radius(x).dtype == torch.float64


def test_half_precision_proves_nothing(digits):
    with pytest.raises(preimage.Error, match="float32"):
        preimage.load("mnist").half().certify(digits.images[:1], "l2:1")
