"""Randomised smoothing, against a linear model, whose vote is known exactly."""

import json

import numpy as np
import pytest
import torch
from conftest import SAMPLES
from scipy import stats
from torch import nn

import preimage
from preimage.smoothing import bounds


class Threshold(nn.Module):
    """Class 1 where the first pixel is above 0.5. So is its vote, whatever the noise."""

    images = 0

    def forward(self, x):
        self.images += len(x)
        return torch.stack([0.5 - x[:, 0, 0, 0], x[:, 0, 0, 0] - 0.5], 1)


def at_distance(distance, count):
    return torch.full((count, 1, 1, 1), 0.5 + distance)


def allowed(count, rate):
    return stats.binom.isf(1e-4, count, rate)


@pytest.mark.parametrize("confidence", [0.9, 0.999])
def test_false_claims_stay_within_the_stated_rate(confidence):
    model = preimage.smooth(
        Threshold(), 0.2, confidence=confidence, radius_draws=200, max_draws=500
    )
    x = at_distance(0.2, 4000)
    assert model.certify(x, "l2:0.20001").sum() <= allowed(len(x), 1 - confidence)
    radii = model.radius(x)
    assert (radii > 0.2).sum() <= allowed(len(x), 1 - confidence)
    assert radii.mean() > 0.12


def test_the_sequential_test_is_valid_by_exact_calculation():
    """The chance that any look succeeds, at a true share that is just too small."""
    share, chances, drawn, total = stats.norm.cdf(1.25), torch.ones(1).double(), 0, 0
    for draws in (looks := bounds.looks(share, 0.001, 2000)):
        more = stats.binom.pmf(range(draws - drawn + 1), draws - drawn, share)
        chances, drawn = torch.from_numpy(np.convolve(chances, more)), draws
        succeeds = (
            bounds.proved_radius(torch.arange(draws + 1), draws, 0.001 / len(looks), 1) > 1.25
        )
        assert succeeds[-1]
        total, chances = total + chances[succeeds].sum(), chances * ~succeeds
    assert 0.0002 < total <= 0.001


def test_the_bound_is_clopper_and_pearsons():
    found = bounds.least_share(torch.tensor([0, 7, 50]), 50, 0.001)
    intervals = [stats.binomtest(hits, 50).proportion_ci(0.998) for hits in (0, 7, 50)]
    assert found.tolist() == pytest.approx([interval.low for interval in intervals])


def test_stopping_early_proves_as_much_as_1000_draws_in_a_third_of_them():
    x = 0.5 + 0.5 * torch.rand(1000, 1, 1, 1)
    model = preimage.smooth(network := Threshold(), 0.1)
    proved = model.certify(x, "l2:0.1").float().mean()
    assert network.images < 333 * len(x)
    assert proved > (model.radius(x) > 0.1).float().mean() - 0.01 > 0.7


def test_a_certificate_names_its_class_and_confidence():
    model, x = preimage.smooth(Threshold(), 0.1), torch.tensor([0.0, 0.5, 1]).view(3, 1, 1, 1)
    found = model.certificate(x, "l2:0.1")
    assert (found.proved.tolist(), found.labels[::2].tolist()) == ([True, False, True], [0, 1])
    assert found.confidence == model.confidence == 0.999
    assert found.about(torch.ones(3)).proved.tolist() == [False, False, True]
    assert model.predict(x).tolist() == [0, -1, 1]
    assert not model.certify(x, "l2:0.45").any()
    assert model(x[:0]).shape == (0, 2)
    assert model.radius(x[:0]).shape == model.certify(x[:0], "l2:0.1").shape == (0,)


def test_forward_counts_fresh_draws_and_has_a_gradient():
    model, x = preimage.smooth(network := Threshold(), 0.2, draws=50), at_distance(0.1, 200)
    scores = model(x.requires_grad_())
    before, again = network.images, model(x)
    assert network.images - before == 50 * len(x)
    assert scores.exp()[:, 1].mean().item() == pytest.approx(stats.norm.cdf(0.5), abs=0.02)
    assert len(scores[:, 1].exp().round(decimals=2).unique()) > 5
    assert not torch.equal(scores, again)
    assert (torch.autograd.grad(scores[:, 1].sum(), x)[0] > 0).all()


def test_noise_comes_before_normalising_and_batch_norm_stays_in_eval_mode():
    network = nn.Sequential(nn.BatchNorm2d(1), Threshold()).train()
    model = preimage.smooth(network, 0.1, mean=0.25, std=0.5)
    radii = model.radius(at_distance(0.1, 20))
    assert 0.07 < radii.mean() < 0.1
    assert network.training
    assert network[0].num_batches_tracked == 0


@pytest.mark.parametrize(
    "settings", [{"sigma": 0}, {"sigma": float("nan")}, {"draws": 0}, {"confidence": 1.0}]
)
def test_bad_settings_are_refused(settings):
    with pytest.raises(preimage.Error, match=next(iter(settings))):
        preimage.smooth(Threshold(), **{"sigma": 1} | settings)


def test_only_l2_is_proved():
    model = preimage.smooth(Threshold(), 0.1)
    assert not model.proves("linf:0.1")
    with pytest.raises(preimage.Error, match="L2 alone"):
        model.certify(at_distance(0.1, 1), "linf:0.01")


def test_the_command(cli):
    arguments = "mnist", SAMPLES / "mnist.npz", "--sigma", 0.2, "--clip", "--limit", 10, "--json"
    status, out, _ = cli("smooth", *arguments)
    figures = json.loads(out)
    assert (status, figures["threat"], figures["confidence"]) == (0, "l2:0.2", 0.999)
    assert 0.8 <= figures["certified_accuracy"] <= figures["accuracy"]
