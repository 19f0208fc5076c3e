"""Each defence's defining property, against an independent calculation."""

import io
import itertools
import json
from functools import partial

import numpy as np
import pytest
import torch
from conftest import SAMPLES
from PIL import Image
from scipy import optimize, spatial
from torch import nn
from torch.nn import functional

import preimage
from preimage import attacks, zoo
from preimage.threats import Linf
from preimage.zoo import cascade, distillation, lid, pixel_defend, quilting, total_variation
from preimage.zoo.crop import RandomCrops
from preimage.zoo.resize_pad import ResizePad
from preimage.zoo.sap import Pruning
from preimage.zoo.thermometer import Thermometer


@pytest.fixture(autouse=True)
def _nothing_is_read_or_downloaded(monkeypatch):
    def refuse(*_):
        raise AssertionError("the bundled weights should have been enough")

    monkeypatch.setattr("preimage.data.reader.fetch", refuse)


def accuracy(model, x, y):
    with torch.no_grad():
        return (model(x).argmax(1) == y).float().mean().item()


@pytest.mark.parametrize("name", [*zoo.names(), "bit-depth+jpeg+resize-pad"])
def test_every_defence_is_bundled_and_accurate(name, digits):
    model, data = zoo.load(name), digits.sample(100 if name == "defense-gan" else None)
    assert not model.training
    assert accuracy(model, data.images, data.labels) >= 0.94


@pytest.mark.parametrize("name", zoo.names())
def test_every_defence_keeps_95_percent_of_mnist(name, full_sets):
    data = full_sets["mnist"].sample(300 if name == "defense-gan" else 2000)
    assert accuracy(zoo.load(name), data.images, data.labels) >= 0.95


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("undefended", {}),
        ("defense-gan", {"steps": 50, "starts": 2}),
        ("adversarial-training", {"attack": "fgsm", "epsilon": 0.15}),
        ("adversarial-training", {"attack": "fgsm", "epsilon": 0.3}),
    ],
)
def test_the_papers_fashion_baselines_are_bundled(name, settings):
    data = preimage.read(SAMPLES / "fashion-mnist.npz", "test")
    assert accuracy(zoo.load(name, "fashion-mnist", **settings), data.images, data.labels) > 0.7


@pytest.mark.parametrize("name", zoo.names())
def test_every_defence_wraps_a_users_colour_classifier(name):
    x, y = torch.rand(40, 3, 9, 12), torch.arange(40) % 2
    own = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(280, 2))
    before = [weight.clone() for weight in own.parameters()]
    brief = (
        {"epochs": 0.2}
        if name in ("adversarial-training", "cascade", "distillation", "class-vae")
        else {}
    )
    scores = zoo.defend(name, own, (x, y), **brief)(x[:5])
    assert scores.shape == (5, 2)
    assert scores.isfinite().all()
    assert all(map(torch.equal, before, own.parameters()))
    assert own.training


def test_trained_weights_are_cached(monkeypatch, training_digits):
    data = training_digits.sample(200)
    first = zoo.load("undefended", data)
    monkeypatch.setattr(torch.optim.AdamW, "step", None)
    torch.testing.assert_close(zoo.load("undefended", data).state_dict(), first.state_dict())


@pytest.mark.parametrize("name", ["absent", "thermometer+jpeg", "jpeg+lid"])
def test_impossible_defences_are_refused(name):
    with pytest.raises(preimage.Error):
        zoo.load(name)


def test_adversarial_training_resists_the_attack_that_it_was_trained_on(digits):
    x, y = digits.images[:100], digits.labels[:100]

    def left(model, attack):
        return accuracy(model, attack(model, x, y, "linf:0.3"), y)

    assert left(zoo.load("undefended"), attacks.pgd) < 0.02
    assert left(zoo.load("adversarial-training"), attacks.pgd) > 0.85
    assert left(zoo.load("adversarial-training", attack="fgsm"), attacks.fgsm) > 0.85


def test_the_cascade_loss_on_linear_models():
    own, earlier = (nn.Sequential(nn.Flatten(), nn.Linear(4, 2)) for _ in range(2))
    x, y = torch.full((2, 1, 2, 2), 0.5), torch.zeros(2, dtype=torch.long)
    corners = torch.stack([model[1].weight.diff(dim=0).sign() for model in (own, earlier)])
    clean, attacked = own(x), own(x + 0.1 * corners.view_as(x))
    expected = (functional.cross_entropy(clean, y) + functional.cross_entropy(attacked, y)) / 2
    expected += cascade.EMBEDDING_WEIGHT * (attacked - clean).square().sum() / 2
    torch.testing.assert_close(cascade.cascade_loss(own, earlier, x, y, Linf(0.1)), expected)


def test_distillation_softens_in_training_and_saturates_in_use(digits):
    student, teacher = torch.tensor([[100.0, 0]]), torch.tensor([[0.0, 200]])
    soft, learned = np.exp([0, 2]) / np.exp([0, 2]).sum(), np.exp([1, 0]) / np.exp([1, 0]).sum()
    loss = distillation.distillation_loss(student, teacher, 100)
    assert loss.item() == pytest.approx(-(soft * np.log(learned)).sum())
    assert (zoo.load("distillation")(digits.images).softmax(1).amax(1) == 1).float().mean() > 0.95


def test_the_thermometer_code_of_the_papers_example():
    code = Thermometer(10)(torch.full((1, 1, 1, 1), 0.66))
    assert code.flatten().tolist() == [float(k / 10 < 0.66) for k in range(10)]


def test_bit_depth_takes_the_nearest_of_eight_levels():
    x, levels = torch.rand(2, 1, 28, 28), torch.arange(8) / 7
    nearest = levels[(x[..., None] - levels).abs().argmin(-1)]
    torch.testing.assert_close(zoo.load("bit-depth").defence(x), nearest)


def test_jpeg_is_a_real_file_at_quality_75():
    levels, buffer = np.random.default_rng(0).integers(0, 256, (16, 24, 3), np.uint8), io.BytesIO()
    Image.fromarray(levels).save(buffer, "JPEG", quality=75)
    ours = zoo.load("jpeg").defence(torch.tensor(levels).permute(2, 0, 1)[None] / 255)
    assert np.array_equal(
        (ours[0].permute(1, 2, 0) * 255).round().numpy(), np.asarray(Image.open(buffer))
    )


def test_lid_estimates_the_dimension_and_catches_plain_attacks(digits):
    points, references = torch.rand(200, 3), torch.rand(5000, 3)
    distances, _ = spatial.KDTree(references).query(points, 20)
    expected = -1 / np.log(distances / distances[:, -1:]).mean(1)
    np.testing.assert_allclose(lid.intrinsic_dimension(points, references, 20), expected, rtol=2e-3)
    assert expected.mean() == pytest.approx(3, abs=0.4)
    model, x, y = zoo.load("lid"), digits.images, digits.labels
    assert model.rejects(x).float().mean() < 0.07
    assert model.rejects(attacks.bim(model, x, y, "linf:0.3")).float().mean() > 0.25


def test_crops_average_to_the_mean_over_every_position():
    x = torch.rand(1, 1, 8, 8)
    crops = [x[..., i : i + 6, j : j + 6] for i in range(3) for j in range(3)]
    expected = torch.stack([functional.interpolate(c, 8, mode="bilinear") for c in crops]).mean(0)
    torch.testing.assert_close(
        RandomCrops(nn.Identity(), 50_000, 0.75)(x), expected, atol=0.01, rtol=0
    )


def test_total_variation_reaches_the_minimum_of_a_general_solver():
    x = torch.rand(1, 1, 4, 4, dtype=torch.float64)
    kept = (torch.rand_like(x) < 0.5).double()

    def value(z, smoothing=0.0):
        z = z.reshape(4, 4)
        variation = sum(np.sqrt(np.diff(z, axis=axis) ** 2 + smoothing).sum() for axis in (0, 1))
        return (kept.numpy() * (z - x.numpy()) ** 2).sum() / 2 + 0.03 * variation

    least = value(optimize.minimize(partial(value, smoothing=1e-9), x.flatten().numpy()).x)
    for steps, slack in [(20, 0.1), (500, 1e-3)]:
        ours = total_variation.minimise_variation(x, kept, 0.03, steps)
        assert value(ours.numpy()) == pytest.approx(least, rel=slack)


def test_the_minimum_cut_is_the_best_of_all_paths():
    errors = torch.rand(20, 5, 4)
    paths = torch.tensor(list(itertools.product(range(4), repeat=5)))
    paths = paths[(paths.diff().abs() <= 1).all(1)]
    best = errors[:, torch.arange(5), paths].sum(2).argmin(1)
    assert torch.equal(quilting.minimum_cut(errors), paths[best])


def test_quilting_rebuilds_an_image_from_its_own_patches():
    x = torch.rand(1, 3, 11, 14)
    patches = functional.unfold(x, 5, stride=3)[0].T
    module = quilting.Quilting(3, len(patches))
    module.library.copy_(patches[:, None])
    assert torch.equal(module((x + 0.05 * torch.randn_like(x)).clamp(0, 1)), x)


def test_pruning_keeps_what_sampling_with_replacement_would_and_is_unbiased():
    x = torch.tensor([0.1, -0.4, 1.5, 0]).repeat(40_000, 1)
    drawn = torch.zeros_like(x).scatter_(1, torch.multinomial(x.abs(), 4, replacement=True), 1)
    pruned = Pruning(1)(x)
    torch.testing.assert_close((pruned != 0).float().mean(0), drawn.mean(0), atol=0.01, rtol=0)
    torch.testing.assert_close(pruned.mean(0), x[0], atol=0.01, rtol=0)


def test_resize_and_pad_covers_the_papers_range():
    canvases = [ResizePad(331 / 299).on_canvas(torch.ones(1, 1, 299, 299)) for _ in range(300)]
    assert {canvas.shape[2:] for canvas in canvases} == {(331, 331)}
    assert {canvas.sum().sqrt().item() for canvas in canvases} == set(range(299, 331))


@pytest.mark.parametrize("shape", [(1, 6, 7), (3, 4, 2)])
def test_pixel_defend_is_greedy_decoding_one_pixel_at_a_time(shape):
    network = pixel_defend.PixelCnn(shape[0]).double().requires_grad_(False)
    for weight in network.parameters():
        weight.normal_(std=0.3)
    levels = torch.randint(256, (2, *shape))
    expected = levels.double() / 255
    for row, column in itertools.product(*map(range, shape[1:])):
        is_far = (torch.arange(256) - levels[:, :, row, column, None]).abs() > 16
        scores = network(expected)[:, :, row, column].masked_fill(is_far, -torch.inf)
        expected[:, :, row, column] = scores.argmax(-1).double() / 255
    torch.testing.assert_close(
        pixel_defend.PixelDefend(network, 16)(levels.double() / 255), expected
    )


@pytest.mark.parametrize("name", ["defense-gan", "ae-gan"])
def test_projection_is_torchs_descent_with_momentum(name, digits):
    projection, x = zoo.load(name, steps=5).defence.double(), digits.images[:1].double()
    z = projection.first_latents(x)[0].requires_grad_()
    optimizer = torch.optim.SGD([z], projection.rate, momentum=0.7)
    for step in range(5):
        optimizer.param_groups[0]["lr"] = projection.rate * (1 if step < 4 else 0.1)
        optimizer.zero_grad()
        (projection.decode(z) - x).square().sum().backward()
        optimizer.step()
    images = projection.decode(z).detach()
    torch.testing.assert_close(
        projection(x)[0], images[(images - x).square().sum((1, 2, 3)).argmin()]
    )


def test_class_vae_scores_and_outlier_test(digits):
    model, x = zoo.load("class-vae"), digits.images
    vae = model.vaes[3]
    mean, log_variance = vae.encoder(x.flatten(1)).chunk(2, 1)
    normal = torch.distributions.Normal
    divergence = torch.distributions.kl_divergence(
        normal(mean, (log_variance / 2).exp()), normal(0, 1)
    )
    pixels = torch.distributions.Bernoulli(logits=vae.decoder(mean), validate_args=False)
    torch.testing.assert_close(model(x)[:, 3], pixels.log_prob(x.flatten(1)).sum(1))
    torch.testing.assert_close(model.judge(x)[1][:, 3], divergence.sum(1), atol=1e-3, rtol=1e-4)
    assert model.rejects(x).float().mean() < 0.04
    assert model.rejects(torch.rand(50, 1, 28, 28)).float().mean() > 0.9


def test_the_table_is_made_and_its_cells_are_kept(cli, digits, tmp_path, monkeypatch):
    from preimage.paper import obfuscated_gradients as table

    monkeypatch.setattr(table, "read", lambda _, split=None, **settings: digits.sample(5))
    rows = ["undefended", "distillation", "thermometer", "lid", "sap", table.STACK, "ae-gan"]
    command = ["reproduce", "obfuscated-gradients", "-o", tmp_path, "--effort", "quick"]
    command += [part for row in rows for part in ("--defence", row)]
    status, out, _ = cli(*command)
    saved = json.loads((tmp_path / "obfuscated-gradients.json").read_text())["rows"]
    assert (status, [row["defence"] for row in saved]) == (0, rows)
    assert all(row["audit"] <= row["chosen"] + 0.11 for row in saved)
    assert saved[2]["plain"] > 0.5 > saved[2]["audit"]
    monkeypatch.setattr(table, "audit", None)
    assert cli(*command)[1] == out == (tmp_path / "obfuscated-gradients.md").read_text("utf-8")
