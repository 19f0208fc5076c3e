"""Each attack against the analytic optimum on a linear model, and the referee."""

from functools import partial

import pytest
import torch
from disguises import Noise, Rounding
from torch import nn

import preimage
from preimage import Threat, attacks
from preimage.attacks import losses
from preimage.threats import L2, Linf


def linear_case(norm):
    """A two-class model, grey images, and the exact radius at which each can be broken."""
    model = nn.Sequential(nn.Flatten(), nn.Linear(100, 2)).eval()
    x = 0.4 + 0.2 * torch.rand(12, 1, 10, 10)
    with torch.no_grad():
        slope = model[1].weight[1] - model[1].weight[0]
        dual = slope.norm(2 if norm == "l2" else 1)
        radius = 0.3 if norm == "l2" else 0.04
        # Each image is moved to the same distance from the boundary, on either side.
        y = torch.arange(12) % 2
        gap = (2 * y - 1) * radius * dual - model(x).diff()[:, 0]
        return model, x + (gap[:, None] * slope / slope.square().sum()).view_as(x), y, radius


EXACT = {
    "fgsm": (attacks.fgsm, 1.01),
    "bim": (attacks.bim, 1.01),
    "pgd": (attacks.pgd, 1.05),
    "hinge": (partial(attacks.bim, loss=partial(losses.hinge, scale=0.01)), 1.01),
    "lbfgs": (attacks.lbfgs, 1.02),
    "apgd": (attacks.apgd, 1.01),
    "fab": (attacks.fab, 1.06),
    "deepfool": (attacks.deepfool, 1.05),
    "square": (partial(attacks.square, queries=1000), 2.5),
    "hop_skip_jump": (partial(attacks.hop_skip_jump, steps=12), 1.5),
}


def left_by(attack, model, x, y, threat):
    referee = attacks.Referee(model, x, y, threat)
    referee.judge("attack", attack(model, x, y, threat))
    return referee.robust_accuracy


@pytest.mark.parametrize("norm", ["l2", "linf"])
@pytest.mark.parametrize("name", EXACT)
def test_attacks_reach_the_optimum_and_no_further(name, norm):
    model, x, y, radius = linear_case(norm)
    attack, slack = EXACT[name]
    assert left_by(attack, model, x, y, Threat.kind(norm)(slack * radius)) == 0
    assert left_by(attack, model, x, y, Threat.kind(norm)(0.98 * radius)) == 1
    assert all(weight.grad is None for weight in model.parameters())


def test_carlini_wagner_reaches_the_optimum():
    model, x, y, radius = linear_case("l2")
    assert left_by(attacks.carlini_wagner, model, x, y, L2(1.2 * radius)) == 0


@pytest.mark.parametrize("norm", ["l2", "linf"])
def test_random_sampling_finds_what_is_common(norm):
    model, x, y, radius = linear_case(norm)
    assert left_by(attacks.random_sampling, model, x, y, Threat.kind(norm)(7 * radius)) == 0


def test_the_substitute_sees_only_labels(net, digits):
    asked = []

    def labels_only(x):
        asked.append(len(x))
        return nn.functional.one_hot(net(x).argmax(1), 10).float()

    attacks.train_substitute(labels_only, digits.images[:20], rounds=3, epochs=1)
    assert sum(asked) == 20 + 20 + 40
    attack = partial(attacks.substitute, seeds=digits.images[100:160])
    assert left_by(attack, labels_only, digits.images[:50], digits.labels[:50], "linf:0.3") < 0.3


def test_losses_have_their_known_values():
    scores, y, targets = torch.tensor([[2.0, 1.5, -3]]), torch.tensor([0]), torch.tensor([2])
    assert losses.hinge(scores, y).item() == pytest.approx(0.5 / 3)
    assert losses.margin(scores, y).item() == -0.5
    assert losses.margin(scores, y, targets).item() == -5
    assert losses.confident_margin(scores, torch.tensor([1]), targets).item() == -5


def test_the_referee_projects_and_keeps_the_worst_case():
    model, x, y, radius = linear_case("linf")
    cheat = attacks.fgsm(model, x, y, "linf:0.3")
    strict = attacks.Referee(model, x, y, Linf(0.9 * radius))
    strict.judge("cheat", cheat)
    strict.judge("nan", x * torch.nan)
    assert strict.robust_accuracy == 1
    assert torch.equal(strict.adversarials, x)
    referee = attacks.Referee(model, x, y, Linf(1.1 * radius))
    referee.judge("first", cheat[:4], torch.arange(4))
    referee.judge("second", torch.cat([x[:6], cheat[6:]]))
    assert referee.attacks == ["first"] * 4 + [None] * 2 + ["second"] * 6
    assert (referee.adversarials - x).abs().max() <= 1.1 * radius + 1e-6


def test_bpda_changes_only_the_backward_pass_and_combines_with_eot(net, digits):
    x, y = digits.images[:40], digits.labels[:40]
    model = nn.Sequential(Rounding(Noise(nn.Identity())), net)
    remedied = attacks.bpda(model, {"0": "identity"})
    outputs = []
    for call in (model, remedied):
        torch.manual_seed(0)
        outputs.append(call(x.clone().requires_grad_()))
    assert torch.equal(*outputs)
    referee = attacks.Referee(model, x, y, "linf:0.3", draws=8)
    referee.judge("plain", attacks.pgd(model, x, y, "linf:0.3", confidence=None))
    assert referee.robust_accuracy > 0.7
    referee.judge("both", attacks.pgd(attacks.eot(remedied, 4), x, y, "linf:0.3", confidence=None))
    assert referee.robust_accuracy < 0.02
    with pytest.raises(preimage.Error, match="no submodule 'absent'"):
        attacks.bpda(model, {"absent": "identity"})


def test_reparameterisation_searches_the_decoders_images():
    model, x, y, radius = linear_case("l2")
    attack = partial(attacks.reparameterised, decode=torch.sigmoid, latents=x.logit(), rate=0.02)
    assert left_by(attack, model, x, y, L2(1.3 * radius)) == 0


@pytest.mark.parametrize("attack", [attacks.latent_descent, attacks.joint])
def test_latent_attacks_break_an_inversion_classifier(attack, digits):
    model, x, y = preimage.load("mnist-gan"), digits.images[:20], digits.labels[:20]
    assert left_by(attack, model, x, y, "l2:3") <= 0.15
