"""The audit of a model whose proofs hold with some confidence."""

from dataclasses import replace

import pytest
import torch
from torch import nn

import preimage


def smoothed_line(**settings):
    """Its vote is 1 where the first pixel is above 0.5."""
    network = nn.Sequential(nn.Flatten(), nn.Linear(4, 2, bias=True)).requires_grad_(False)
    network[1].weight.copy_(torch.tensor([[-5.0, 0, 0, 0], [5, 0, 0, 0]]))
    network[1].bias.copy_(torch.tensor([2.5, -2.5]))
    return preimage.smooth(network, 0.1, **settings)


def at_distances(distances):
    x = torch.full((len(distances), 1, 2, 2), 0.5)
    x[:, 0, 0, 0] += torch.tensor(distances)
    return x, torch.ones(len(x), dtype=torch.long)


def test_a_proof_counts_only_for_the_true_class_and_a_stray_vote_breaks_none():
    # With three draws a call, the model is often wrong inside its proofs.
    x, y = at_distances([0.4] * 4 + [0.14] * 4 + [0.05] * 4 + [-0.4] * 4)
    report = preimage.audit(smoothed_line(draws=3), x, y, "l2:0.1", effort="quick", progress=False)
    assert report.confidence == 0.999
    assert 6 / 16 <= report.certified_accuracy <= 8 / 16


def test_false_proofs_far_above_their_rate_are_caught():
    model = smoothed_line(draws=8)
    honest = model.certificate

    def certificate(x, threat):
        found = honest(x, "l2:0")
        return replace(found, radii=torch.ones(len(x)) * found.proved)

    model.certificate = certificate
    with pytest.raises(preimage.BrokenCertificate):
        preimage.audit(model, *at_distances([0.1] * 16), "l2:0.2", effort="quick", progress=False)
