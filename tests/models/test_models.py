"""Training, saving, loading, and bad input."""

import random

import pytest
import safetensors.torch
import torch

import preimage
from preimage.gan.settings import PRESETS
from preimage.gan.wgan import gradient_penalty
from preimage.models.catalogue import BUNDLED
from preimage.runtime import kernels, training_loop

TINY = {
    "atlas": {"charts": 2, "rank": 2, "dimensions": 12, "epochs": 12},
    "gan": {"generator": "gan", "width": 32, "latent_size": 3, "epochs": 8, "refine_epochs": 150},
}


def stripes(count=90, shape=(3, 5, 9)):
    """Three classes, each with one bright column."""
    labels = torch.arange(count) % 3
    images = 0.3 * torch.rand(count, *shape)
    images[torch.arange(count), :, :, 1 + 3 * labels] += 0.7
    return images, labels


@pytest.mark.parametrize("kind", TINY)
def test_any_shape_trains_saves_and_loads(kind, tmp_path):
    data, (x, y) = stripes(), stripes(30)
    state = torch.get_rng_state()
    model = preimage.train(data, **TINY[kind])
    assert torch.equal(state, torch.get_rng_state())
    assert torch.equal(model(x).argmax(1), y)
    model.save(tmp_path / "model.safetensors")
    loaded = preimage.load(tmp_path / "model.safetensors")
    assert torch.equal(loaded(x), model(x))
    assert (loaded.classes, loaded.training) == (["0", "1", "2"], False)
    assert loaded.unfamiliar_above == model.unfamiliar_above
    assert loaded.record["held_out"]["accuracy"] == 1
    assert loaded.generate(y).shape == x.shape


@pytest.mark.parametrize(("kind", "stop_at"), [("atlas", 7), ("gan", 10), ("gan", 45)])
def test_a_stopped_training_resumes_to_the_same_weights(kind, stop_at, tmp_path, monkeypatch):
    data, settings = stripes(), TINY[kind] | ({"refine_epochs": 30} if kind == "gan" else {})
    calls, real_step = [], torch.optim.Adam.step

    def step(optimizer):
        calls.append(None)
        if len(calls) == limit:
            raise KeyboardInterrupt
        real_step(optimizer)

    monkeypatch.setattr(torch.optim.Adam, "step", step)
    monkeypatch.setattr(training_loop, "_SECONDS_BETWEEN_CHECKPOINTS", 0)
    limit = None
    unbroken, total = preimage.train(data, **settings), len(calls)
    calls, limit = [], stop_at
    with pytest.raises(KeyboardInterrupt):
        preimage.train(data, checkpoints=tmp_path, **settings)
    calls, limit = [], None
    resumed = preimage.train(data, checkpoints=tmp_path, **settings)
    assert len(calls) <= total - stop_at + 4
    torch.testing.assert_close(resumed.state_dict(), unbroken.state_dict(), rtol=0, atol=0)
    other = preimage.train(data, checkpoints=tmp_path, seed=1, **settings)
    assert not torch.equal(other(data[0]), resumed(data[0]))


@pytest.mark.parametrize("threat", ["l2:1.5", "linf:0.2"])
def test_training_for_a_threat_raises_the_proved_accuracy(threat, training_digits):
    data = training_digits.sample(200)
    before, after = (
        preimage.evaluate(preimage.train(data, threat, rank=3, epochs=n, warp=0), data)
        for n in (0, 60)
    )
    assert after.threat == threat
    assert after.certified_accuracy > before.certified_accuracy + 0.05


def test_five_images_a_class_are_enough(training_digits, digits):
    model = preimage.train(training_digits.sample(50))
    assert preimage.evaluate(model, digits).accuracy > 0.65


def test_the_papers_architecture():
    preset = PRESETS["paper"]
    weights = sum(w.numel() for w in preset.generator((1, 28, 28), 10).parameters())
    assert weights == pytest.approx(9.4e6, rel=0.01)
    labels = torch.tensor([0, 2])
    images = preset.generator((3, 9, 14), 3)(torch.randn(2, 100), labels)
    assert images.shape == (2, 3, 9, 14)
    assert preset.critic((3, 9, 14), 3)(images, labels).shape == (2,)


def test_the_gradient_penalty_of_a_linear_critic():
    real, fake = torch.rand(2, 6, 1, 2, 2)
    # On pixels in [-1, 1], this critic's slope is 3.
    penalty = gradient_penalty(lambda x, _: 3 * (2 * x[:, 0, 0, 0] - 1), real, fake, None)
    assert penalty.item() == pytest.approx(4)


def test_low_precision_sees_new_weights_inside_another_autocast():
    layer, x = torch.nn.Linear(4, 4), torch.zeros(1, 4)
    with torch.autocast("cpu", enabled=False):
        for value in (1, 2):
            torch.nn.init.constant_(layer.bias, value)
            with kernels.low_precision(x.device):
                assert (layer(x) == value).all()


def test_products_come_in_few_shapes_so_that_cached_kernels_stay_few(monkeypatch):
    rows, real, weight = set(), kernels._product, torch.randn(2, 3)
    monkeypatch.setattr(kernels, "_product", lambda x, *rest: rows.add(len(x)) or real(x, *rest))
    for count in range(16, 1025):
        x = torch.randn(count, 3)
        torch.testing.assert_close(kernels.linear(x, weight), x @ weight.T)
    assert len(rows) == 39


def test_the_fast_kernel_is_a_linear_layer():
    inputs = [torch.randn(size, requires_grad=True) for size in [(40, 7), (33, 7), (33,)]]
    ours, theirs = (f(*inputs).sin().sum() for f in (kernels.linear, torch.nn.functional.linear))
    torch.testing.assert_close(
        *(torch.autograd.grad(v, inputs) for v in (ours, theirs)), atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize("name", ["mnist", "mnist-gan"])
@pytest.mark.parametrize(
    ("x", "cause"),
    [
        (torch.rand(2, 3, 28, 28), r"shape \[N, 1, 28, 28\], not \[2, 3, 28, 28\]"),
        (torch.rand(28, 28), "shape"),
        (torch.full((1, 1, 28, 28), torch.nan), "NaN"),
        (torch.full((1, 1, 28, 28), 255.0), r"\[0, 1\].*255"),
        (torch.full((1, 1, 28, 28), -0.4), r"\[0, 1\].*-0.4"),
        (torch.ones(1, 1, 28, 28, dtype=torch.long), "int64"),
        ("seven.png", "tensor"),
    ],
)
def test_bad_images_are_named(name, x, cause):
    with pytest.raises(preimage.Error, match=cause) as error:
        preimage.load(name)(x)
    assert "\n" not in str(error.value)


@pytest.mark.parametrize("name", ["mnist", "mnist-gan"])
def test_an_empty_batch_gives_an_empty_result(name):
    model = preimage.load(name)
    x = model.prepare([])
    assert model(x).shape == model(x.clone().requires_grad_()).shape == (0, 10)
    assert model.invert(x).images.shape == (0, 10, 1, 28, 28)
    if model.has_proofs:
        assert model.certify(x, "l2:1").shape == model.radius(x, "linf").shape == (0,)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "found no model"),
        (b"", "empty"),
        (b"<!DOCTYPE html><title>404</title>", "HTML page"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ((BUNDLED / "mnist-gan.safetensors").read_bytes()[:99_999], "cut short"),
        (safetensors.torch.save({"w": torch.ones(1)}), "not a preimage model"),
        (safetensors.torch.save({}, {"format": "preimage", "format_version": "9"}), "upgrade"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_model_files_are_named(content, cause, tmp_path):
    if content is not None:
        (tmp_path / "model").write_bytes(content)
    with pytest.raises(preimage.Error, match=cause):
        preimage.load(tmp_path / "model")


def test_a_damaged_model_file_never_loads_wrongly(tmp_path):
    x, _ = data = stripes()
    model, path, chance = preimage.train(data, **TINY["atlas"]), tmp_path / "m", random.Random(0)
    model.save(path)
    whole, refused = path.read_bytes(), 0
    for _ in range(200):
        damaged = bytearray(whole)
        damaged[chance.randrange(chance.choice([1200, len(whole)]))] ^= 1 << chance.randrange(8)
        path.write_bytes(damaged)
        try:
            assert torch.equal(preimage.load(path)(x), model(x))
        except preimage.Error:
            refused += 1
    assert refused > 150


def test_a_failed_save_leaves_the_old_file(mnist, tmp_path, monkeypatch):
    def full_disk(_):
        raise OSError(28, "No space left on device")

    preimage.load("mnist-linf").save(path := tmp_path / "model")
    earlier = path.read_bytes()
    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(preimage.Error, match="No space left"):
        mnist.save(path)
    assert [p.read_bytes() for p in tmp_path.iterdir()] == [earlier]


@pytest.mark.parametrize("text", ["l3:1", "l2", "l2:-1", "l2:nan", "l2:inf", "linf:1/0", "0.3"])
def test_bad_threats_are_refused(text):
    with pytest.raises(preimage.Error):
        preimage.Threat.parse(text)


@pytest.mark.parametrize(
    ("text", "radius"), [("l2:1.58", 1.58), ("linf:8/255", 8 / 255), ("linf:0.2", 0.2)]
)
def test_threats_read_and_print(text, radius):
    threat = preimage.Threat.parse(text)
    assert (threat.radius, str(threat)) == (radius, text)
