"""Each encoder, from the choice of it to its export."""

import json
import shutil

import numpy as np
import onnxruntime
import pytest
import torch
import transformers
from PIL import Image
from torch.nn import functional

import preimage
from preimage.atlas.encoders.pretrained import Pretrained
from preimage.atlas.training import defaults, pretrained_trainer
from preimage.models import encoder_choice
from preimage.runtime import training_loop

NETWORKS = {
    "vit": {"image_size": 32, "patch_size": 16, "hidden_size": 16, "intermediate_size": 16}
    | {"num_hidden_layers": 1, "num_attention_heads": 1, "initializer_range": 0.2},
    "resnet": {"embedding_size": 8, "hidden_sizes": [16], "depths": [1], "layer_type": "basic"},
}
PROCESSOR = {"image_processor_type": "ViTImageProcessor", "size": {"height": 32, "width": 32}}
SETTINGS = {
    "orthogonal": {"encoder": "orthogonal", "threat": "l2:0.1", "scale": 0.1, "epochs": 25},
    "interval": {"encoder": "interval", "threat": "linf:0.02", "scale": 0.25, "epochs": 60},
    "smoothed": {"threat": "l2:0.1", "epochs": 3},
    "plain": {"threat": "l2:0"},
}


def write_network(family, folder):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **NETWORKS[family])
    transformers.AutoModel.from_config(config).save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(PROCESSOR))
    return f"hf:{folder}"


def tinted(count, seed=0):
    """Three classes, each with one bright channel."""
    labels = torch.arange(count) % 3
    images = 0.4 * torch.rand(count, 3, 9, 12, generator=torch.Generator().manual_seed(seed))
    images[torch.arange(count), labels] += 0.6
    return images, labels


@pytest.fixture(scope="module", autouse=True)
def _short_denoising():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pretrained_trainer, "_DENOISER_STEPS", 4)
        patch.setattr(pretrained_trainer, "_RADIUS_DRAWS", 24)
        yield


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    return write_network("vit", tmp_path_factory.mktemp("vit"))


@pytest.fixture(scope="module", params=SETTINGS)
def trained(request, tmp_path_factory):
    """A model, and its file. The pretrained network's own folder is gone."""
    folder = tmp_path_factory.mktemp("model")
    source = write_network("resnet" if request.param == "plain" else "vit", folder / "network")
    model = preimage.train(tinted(18), **{"encoder": source} | SETTINGS[request.param])
    model.save(folder / "model.safetensors")
    shutil.rmtree(folder / "network")
    return request.param, model, folder / "model.safetensors"


def test_the_saved_model_is_the_trained_one_and_says_what_it_proves(trained):
    (kind, model, path), (x, y) = trained, tinted(3, seed=1)
    loaded = preimage.load(path)
    torch.testing.assert_close(loaded.query(x), model.query(x))
    result = preimage.evaluate(loaded, (x, y))
    expected = {"smoothed": (1, 0.999), "plain": (None, None)}.get(kind, (1, 1))
    assert (result.accuracy, result.certified_accuracy, result.confidence) == (1, *expected)
    assert loaded.confidence == loaded.record["held_out"]["confidence"] == expected[1]
    assert loaded.proves("linf:0.01") == (kind == "interval")
    with pytest.raises(preimage.Error, match="proves nothing" if kind == "plain" else "l0"):
        loaded.certify(x, "l2:0.1" if kind == "plain" else "l0:1")
    assert loaded(x[:0]).shape == (0, 3)


def test_gradients_explanations_and_unfamiliar_images(trained):
    (kind, model, _), (x, y) = trained, tinted(3, seed=1)
    scores = model(x.requires_grad_())
    assert torch.autograd.grad(scores[:, 0].sum(), x)[0][1:].flatten(1).any(1).all()
    found = preimage.explain(model, x[0])
    assert (found.label, found.images.shape) == ("0", x.shape)
    assert torch.equal(found.seen, x[0])
    if kind in ("orthogonal", "interval"):
        assert (model.query(found.images) - model.query(x)).norm() < (
            model.query(x) - model.query(x)[0]
        ).norm()
    else:
        assert torch.equal(found.images.mean((2, 3)).argmax(1), y)
    assert model.generate(y).shape == x.shape
    novelty = model.novelty(both := torch.cat([x[:1], torch.zeros_like(x[:1])]), model(both))
    assert novelty[0] < min(novelty[1], model.unfamiliar_above)


def test_classify_and_export(trained, cli, tmp_path):
    (_, model, path), (x, y) = trained, tinted(3, seed=1)
    Image.fromarray((255 * x[2]).byte().permute(1, 2, 0).numpy()).save(tmp_path / "blue.png")
    row = json.loads(cli("classify", tmp_path / "blue.png", "-m", path, "--json")[1])
    assert (row["label"], row["confidence"]) == ("2", model.confidence)
    assert bool(row["radius"]) == model.has_proofs
    preimage.export(model, tmp_path / "model.onnx")
    x = torch.cat([x, torch.zeros_like(x[:1])])
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    scores, labels, unfamiliar = session.run(None, {"images": x.numpy()})
    assert (labels[:3].tolist(), unfamiliar.tolist()) == (
        y.tolist(),
        model.is_unfamiliar(x).tolist(),
    )
    if model.confidence != 0.999:
        np.testing.assert_allclose(scores, model(x), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("kind", ["orthogonal", "interval", "smoothed"])
def test_a_stopped_training_resumes_to_the_same_weights(kind, network, tmp_path, monkeypatch):
    settings = {"encoder": network} | SETTINGS[kind] | {"epochs": 3 if kind == "smoothed" else 12}
    steps, real = [], training_loop.seeded

    def seeded(*parts):
        steps.append(parts)
        if len(steps) == limit:
            raise KeyboardInterrupt
        return real(*parts)

    monkeypatch.setattr(training_loop, "seeded", seeded)
    monkeypatch.setattr(training_loop, "_SECONDS_BETWEEN_CHECKPOINTS", 0)
    limit = None
    unbroken, total = preimage.train(tinted(9), **settings), len(steps)
    steps, limit = [], 6
    with pytest.raises(KeyboardInterrupt):
        preimage.train(tinted(9), checkpoints=tmp_path, **settings)
    steps, limit = [], None
    resumed = preimage.train(tinted(9), checkpoints=tmp_path, **settings)
    assert len(steps) == total - 5
    torch.testing.assert_close(resumed.state_dict(), unbroken.state_dict(), rtol=0, atol=0)


def test_each_feature_is_computed_once_in_the_estimator(network, monkeypatch):
    seen, real = [], Pretrained.raw_features
    monkeypatch.setattr(Pretrained, "raw_features", lambda s, x: seen.append(len(x)) or real(s, x))
    x, y = (part.numpy() for part in tinted(18))
    estimator = preimage.Estimator("l2:0", encoder=network).fit(x.transpose(0, 2, 3, 1), y)
    assert sum(seen) == 18 + 1  # One image tells the size of the features.
    assert estimator.score(x.transpose(0, 2, 3, 1), y) == 1


def test_photographs_that_are_too_many_to_hold_give_the_same_model(network, tmp_path, monkeypatch):
    for index, (image, label) in enumerate(zip(*tinted(9), strict=True)):
        (folder := tmp_path / str(int(label))).mkdir(exist_ok=True)
        picture = Image.fromarray((255 * image).byte().permute(1, 2, 0).numpy())
        picture.resize((90, 80)).save(folder / f"{index}.png")
    held = preimage.train(tmp_path, "l2:0.1", encoder=network, epochs=1)
    monkeypatch.setattr(encoder_choice, "_MOST_HELD_VALUES", 0)
    data, _ = encoder_choice.read_with_encoder(tmp_path, network, None, "atlas", {})
    assert data.images[0].numel() < 4000
    streamed = preimage.train(tmp_path, "l2:0.1", encoder=network, epochs=1)
    assert (streamed.preparation, streamed.record) == (held.preparation, held.record)
    torch.testing.assert_close(streamed.state_dict(), held.state_dict())


def clutter(count, side):
    images = functional.interpolate(torch.rand(count, 3, 4, 4), side)
    return images, torch.arange(count) % 3


@pytest.mark.parametrize(
    ("make", "threat", "name", "side"),
    [
        (lambda: clutter(1200, 8), None, "orthogonal", 8),
        (lambda: clutter(1200, 8), "linf:0.01", "interval", 8),
        (lambda: clutter(60, 8), "linf:0.01", "pixels", 8),
        (lambda: clutter(60, 8), None, "pixels", 8),
        (lambda: clutter(30, 80), "l2:0.5", "hf:facebook/dinov2-small", 80),
        (lambda: clutter(12, 240), None, "hf:facebook/dinov2-small", 224),
        (lambda: clutter(30, 80), "linf:0.01", "pixels", 32),
        (lambda: (functional.interpolate(tinted(30)[0], 80), tinted(30)[1]), None, "pixels", 32),
    ],
)
def test_the_default_follows_the_data_and_the_threat(make, threat, name, side):
    parsed = threat and preimage.Threat.parse(threat)
    data, choice = encoder_choice.read_with_encoder(make(), None, parsed, "atlas", {})
    assert (choice.name, data.images.shape[2:]) == (name, (side, side))


def test_a_failed_download_names_the_encoder_that_needs_none(monkeypatch):
    def offline(*_, **__):
        raise OSError("no route")

    monkeypatch.setattr("huggingface_hub.snapshot_download", offline)
    with pytest.raises(preimage.Error, match=r"cannot fetch.*orthogonal needs no download"):
        preimage.train(clutter(12, 80))


def test_poor_accuracy_gets_advice(capsys):
    model = preimage.train(clutter(90, 8), epochs=1)
    assert "try --encoder hf:" in model.record["advice"]
    said = capsys.readouterr().err
    assert model.record["advice"] in said
    assert model.record["encoder"]["reason"] in said


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"encoder": "resnet"}, "unknown encoder"),
        ({"encoder": "orthogonal", "threat": "linf:0.1"}, "L2 alone"),
        ({"encoder": "interval", "threat": "l2:0.1"}, "L∞ alone"),
        ({"encoder": "interval", "rank": 3}, "no setting rank"),
        ({"encoder": "orthogonal", "threat": "l2:0"}, "above 0"),
        ({"encoder": "pixels", "sigma": 0.5}, "no setting sigma"),
        ({"encoder": "orthogonal", "generator": "gan"}, "only the atlas"),
    ],
)
def test_what_an_encoder_cannot_do_is_refused(settings, message):
    with pytest.raises(preimage.Error, match=message):
        preimage.train(tinted(6), **settings)


def test_rare_classes_are_repeated_and_even_ones_are_not():
    labels = torch.tensor([0] * 100 + [1] * 60 + [2] * 9 + [3])
    assert labels[defaults.balanced(labels)].bincount().tolist() == [100, 60, 99, 50]
