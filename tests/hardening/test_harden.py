"""Adversarial training of a user's own network."""

import copy
import json

import pytest
import safetensors.torch
import torch
from conftest import SAMPLES
from torch import nn

import preimage
from preimage.hardening import api
from preimage.hardening.guard import Guard
from preimage.runtime import training_loop

BRIEF = {"epochs": 1, "steps": 1, "audit_images": 0, "progress": False}


def same_weights(first, second):
    return all(map(torch.equal, first.state_dict().values(), second.state_dict().values()))


def test_a_copy_becomes_robust_and_the_original_stays(net, training_digits, digits):
    original = copy.deepcopy(net)
    hardened = preimage.harden(
        net, training_digits, "linf:0.15", **BRIEF | {"epochs": 5, "steps": 3}
    )
    x, y = digits.images[:200], digits.labels[:200]
    before, after = (
        (model(preimage.attacks.pgd(model, x, y, "linf:0.15", steps=15)).argmax(1) == y).sum() / 200
        for model in (net, hardened)
    )
    assert after > before + 0.25
    assert same_weights(net, original)
    assert not hardened.training


def test_a_stopped_training_goes_on_to_the_same_weights(net, digits, tmp_path, monkeypatch):
    whole, calls, loss = preimage.harden(net, digits, "linf:0.1", **BRIEF), [], api.pgd_loss

    def interrupted(*arguments):
        calls.append(arguments[3])
        if len(calls) == 6:
            raise KeyboardInterrupt
        return loss(*arguments)

    monkeypatch.setattr(training_loop, "_SECONDS_BETWEEN_CHECKPOINTS", 0)
    monkeypatch.setattr(api, "pgd_loss", interrupted)
    with pytest.raises(KeyboardInterrupt):
        preimage.harden(net, digits, "linf:0.1", checkpoints=tmp_path, **BRIEF)
    resumed = preimage.harden(net, digits, "linf:0.1", checkpoints=tmp_path, **BRIEF)
    assert calls[6] == calls[5] > 0
    assert same_weights(resumed, whole)
    assert resumed.hardening == whole.hardening


def test_the_guard_goes_back_after_overfitting_and_after_a_collapse(net, digits):
    good = copy.deepcopy(net)
    guard = Guard(net, digits.sample(40), preimage.Threat.parse("linf:0.02"), 40)
    guard.review(0)
    net[-1].weight.data = net[-1].weight.data.roll(1, 0)
    assert (guard.review(0.1), guard.step_factor) == (1, 2)
    assert same_weights(net, good)
    net[-1].weight.data.zero_()
    assert (guard.review(0.2), guard.step_factor) == (0.5, 2)
    assert same_weights(net, good)


def test_one_logit_in_float64_with_normalisation(digits):
    pair = digits.take(digits.labels < 2)
    network = nn.Sequential(nn.Flatten(), nn.Linear(784, 1)).double()
    data, settings = (pair.images, pair.labels), BRIEF | {"epochs": 3}
    hardened = preimage.harden(network, data, "l2:0.5", mean=0.1, std=0.3, **settings)
    answers = hardened((pair.images.double() - 0.1) / 0.3)[:, 0] > 0
    assert (answers == pair.labels).float().mean() > 0.95


def test_training_on_noise_for_smoothing(net, training_digits, digits):
    settings = BRIEF | {"epochs": 8, "audit_images": 100}
    hardened = preimage.harden(net, training_digits, sigma=0.75, **settings)
    noisy = digits.images + 0.75 * torch.randn_like(digits.images)
    before, after = ((m(noisy).argmax(1) == digits.labels).float().mean() for m in (net, hardened))
    assert after > before + 0.1
    assert hardened.hardening["after"]["noisy_accuracy"] == pytest.approx(float(after), abs=0.15)


class Rounded(nn.Module):
    def forward(self, x):
        return x.round()


@pytest.mark.parametrize(
    ("network", "settings", "cause"),
    [
        (nn.Sequential(Rounded(), nn.Flatten(), nn.Linear(784, 10)), {}, "no gradient"),
        (nn.Sequential(nn.Flatten(), nn.Linear(784, 3)), {}, "10 classes"),
        (nn.Sequential(nn.Flatten(), nn.Linear(100, 10)), {}, "fails on images"),
        (lambda x: x, {}, "no weights"),
        (nn.Sequential(nn.Flatten(), nn.Linear(784, 10)), {"steps": 0}, "steps must"),
    ],
)
def test_what_cannot_be_hardened_is_refused(network, settings, cause, digits):
    with pytest.raises(preimage.Error, match=cause):
        preimage.harden(network, digits, "linf:0.1", **BRIEF | settings)


def test_the_command_audits_before_and_after_and_replaces_only_its_own(cli, tmp_path):
    source = "from torch import nn\nbuild = lambda: nn.Sequential(nn.Flatten(), nn.Linear(784, 10))"
    (tmp_path / "linear_network.py").write_text(source)
    path = tmp_path / "weights.safetensors"
    command = ["harden", f"{tmp_path}/linear_network.py:build", SAMPLES / "mnist.npz", "-o", path]
    command += [
        "--threat",
        "linf:0.05",
        "--epochs",
        2,
        "--steps",
        2,
        "--audit-images",
        12,
        "--json",
    ]
    status, out, err = cli(*command)
    assert status == 0, err
    record = json.loads(out)
    assert record["after"]["robust_accuracy"] > record["before"]["robust_accuracy"] + 0.3
    assert set(safetensors.torch.load_file(path)) == {"1.weight", "1.bias"}
    assert not list(tmp_path.glob("*.checkpoints"))
    safetensors.torch.save_file({"mine": torch.ones(1)}, path)
    assert cli(*command)[0] == 2
    assert set(safetensors.torch.load_file(path)) == {"mine"}
