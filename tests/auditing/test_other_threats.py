"""Audits in L1, L0, patches and poses, of a linear model whose true figures are known."""

import pytest
import torch
from linear_optima import best_leads, least_distances, linear_model
from torch import nn

import preimage
from preimage.errors import BrokenCertificate
from preimage.threats import Threat

THREATS = ["l0:3", "patch:2", "l1:4", "rotate:20+shift:0.5"]


class Wrapped(nn.Module):
    def __init__(self, model, call):
        super().__init__()
        self.model, self.call = model, call

    def forward(self, x):
        return self.call(self.model, x)


def audited(model, x, y, threat, **settings):
    return preimage.audit(model, x, y, threat, **{"effort": "quick"} | settings)


def survivors(report):
    return torch.tensor([outcome.outcome == "survived" for outcome in report.outcomes])


@pytest.mark.parametrize("threat", THREATS)
def test_an_audit_finds_the_true_figure_with_examples_inside_the_threat(threat, capsys):
    model, x, y = linear_model()
    report = audited(model, x, y, threat, progress=True)
    assert "Estimate" in capsys.readouterr().err
    assert torch.equal(survivors(report), best_leads(model, x, y, threat).amax(1) <= 0)
    assert (report.status, report.masked, report.certified_accuracy) == ("complete", False, None)
    threat, is_broken = Threat.parse(threat), ~survivors(report)
    assert all(o.png and 0 < o.distance <= threat.radius for o in report.outcomes if o.attack)
    for images in (report.adversarials, report.eight_bit / 255):
        assert (model(images).argmax(1) != y)[is_broken].all()
        if not threat.is_spatial:
            assert threat.size(images - x)[is_broken].max() <= threat.radius + 1e-5


def test_a_rounded_input_is_repaired():
    (model, x, y), threat = linear_model(), "l0:3"
    report = audited(Wrapped(model, lambda net, x: net((255 * x).round() / 255)), x, y, threat)
    assert torch.equal(survivors(report), best_leads(model, x, y, threat).amax(1) <= 0)
    assert report.masked
    assert "round" in report.findings[0].summary


@pytest.mark.parametrize("threat", ["l0:3", "shift:0.7"])
@pytest.mark.parametrize("answer", ["scores", "labels"])
def test_a_model_that_only_answers_queries(answer, threat):
    model, x, y = linear_model()

    def function(images):
        scores = model(torch.from_numpy(images)).numpy()
        return scores if answer == "scores" else scores.argmax(1)

    report = audited(function, x, y, threat, queries=4000)
    missed = survivors(report) & (best_leads(model, x, y, threat).amax(1) > 0)
    assert missed.sum() <= 2 * (report.status != "complete")
    assert report.queries <= 4000 * len(x)
    # A search by labels cannot vouch for a sparse threat. A sweep of poses needs nothing more.
    assert (report.status == "complete") == (answer == "scores" or threat == "shift:0.7")


@pytest.mark.parametrize("threat", ["l0:3", "patch:2"])
def test_scores_that_lead_away_from_the_boundary_do_not_pass(threat):
    def deceptive(net, x):
        scores = net(x)
        top = scores.topk(2).values
        return nn.functional.one_hot(scores.argmax(1), 3) * (-top[:, :1] + top[:, 1:]).exp()

    model, x, y = linear_model()
    report = audited(Wrapped(model, deceptive), x, y, threat)
    is_right = torch.equal(survivors(report), best_leads(model, x, y, threat).amax(1) <= 0)
    assert is_right or report.status == "inconclusive"


def test_a_target_under_several_threats_and_again_from_the_folder(tmp_path):
    model, x, y = linear_model()
    given = model, x[y != 2], y[y != 2], ["l0:3", "rotate:30"]
    report, again = (audited(*given, target=2, folder=tmp_path) for _ in range(2))
    assert again.outcomes == report.outcomes
    for part in report.by_threat.values():
        assert (model(part.adversarials).argmax(1) == 2).equal(~survivors(part))
    assert 0 < report.by_threat["l0:3"].robust_accuracy < 1


@pytest.mark.parametrize("norm", ["l0", "l1"])
def test_an_audit_with_no_radius_finds_the_least_distances(norm):
    model, x, y = linear_model(6)
    report = audited(model, x.double(), y, norm)
    least = least_distances(model, x, y, norm)
    torch.testing.assert_close(report.distances.float(), least, rtol=0.01, atol=0.04)
    with pytest.raises(preimage.Error, match="needs a radius"):
        audited(model, x, y, "rotate")


@pytest.mark.parametrize("threat", ["l0:3", "shift:0.7"])
def test_a_false_proof_is_caught(threat):
    model, x, y = linear_model()
    model.certify = lambda x, threat: torch.ones(len(x), dtype=torch.bool)
    with pytest.raises(BrokenCertificate):
        audited(model, x, y, threat)
