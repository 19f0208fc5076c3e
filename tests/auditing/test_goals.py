"""Targets, several threats and least changes, against answers that are known exactly."""

import json
import math

import pytest
import torch
from conftest import SAMPLES
from disguises import OnlyLabels, Rounding
from linear import distances, halfway, problem
from scipy.optimize import linprog

import preimage


def least_linf_to(model, image, target):
    """By a linear program over the change and its size."""
    weights, scores = model[1].weight.double(), model(image[None])[0].double()
    eye, ones = torch.eye(image.numel()), torch.ones(image.numel(), 1)
    rivals = torch.cat([weights - weights[target], torch.zeros(len(weights), 1)], 1)
    rows = torch.cat([rivals, torch.cat([eye, -ones], 1), torch.cat([-eye, -ones], 1)])
    limits = torch.cat([scores[target] - scores, torch.zeros(2 * len(eye))])
    return linprog([0] * len(eye) + [1], rows, limits, bounds=(None, None)).fun


@pytest.mark.parametrize("each", [False, True])
def test_a_targeted_audit_finds_what_a_linear_program_does(each):
    model, x, y = problem(count=20)
    targets = (y + torch.arange(20) % 3) % 4 if each else torch.full((20,), 2)
    least = torch.tensor([least_linf_to(model, *pair) for pair in zip(x, targets, strict=True)])
    ranked = least[y != targets].sort().values
    place = int((ranked[1:] / ranked[:-1])[3:-3].argmax()) + 3
    radius = float(ranked[place : place + 2].mean())
    report = preimage.audit(model, x, y, f"linf:{radius}", target=targets if each else 2)
    kinds = torch.where(y == targets, 0, torch.where(least < radius, 1, 2)).tolist()
    assert [o.outcome for o in report.outcomes] == [
        ("excluded", "broken", "survived")[k] for k in kinds
    ]
    assert (report.status, report.images, report.clean_accuracy) == ("complete", len(ranked), 1)
    assert report.robust_accuracy == pytest.approx(kinds.count(2) / len(ranked))
    assert torch.equal(model(report.adversarials).argmax(1) == targets, least < radius)


def test_a_wrong_label_that_is_not_the_target_is_no_success():
    model, x, y = problem()
    report = preimage.audit(model, x, (y + 1) % 4, "l2:0", target=(y + 2) % 4)
    assert (report.clean_accuracy, report.robust_accuracy) == (0, 1)


@pytest.mark.parametrize(
    ("target", "cause"), [(4, "no class 4"), (-1, "class indices"), ([1, 2], "one for each image")]
)
def test_a_bad_target_is_refused(target, cause):
    with pytest.raises(preimage.Error, match=cause):
        preimage.audit(*problem(), "l2:1", target=target)


def test_an_image_must_survive_every_threat(tmp_path):
    model, x, y = problem(count=30)
    x[::2, :, :3] = x[::2, :, :3].round()
    y = model(x).argmax(1)
    threats = ["l2:0.15", "linf:5/255"]
    report = preimage.audit(model, x, y, threats, folder=tmp_path)
    alone = [preimage.audit(model, x, y, threat) for threat in threats]
    assert [report.by_threat[t].summary() for t in threats] == [r.summary() for r in alone]
    assert report.by_threat["L2:0.150"].threat == "l2:0.15"
    survived = [[o.outcome == "survived" for o in r.outcomes] for r in alone]
    both = torch.tensor(survived).all(0)
    assert survived[0] != survived[1]
    assert report.robust_accuracy == pytest.approx(float(both.float().mean()))
    assert torch.equal(model(report.adversarials).argmax(1) == y, both)
    assert preimage.load_report(tmp_path).summary() == report.summary()
    assert preimage.audit(model, x, y, threats, folder=tmp_path).summary() == report.summary()
    for others in (threats[0], [threats[0], "l2:1"]):
        with pytest.raises(preimage.Error, match="--overwrite"):
            preimage.audit(model, x, y, others, folder=tmp_path)


@pytest.mark.parametrize("norm", ["l2", "linf"])
@pytest.mark.parametrize("disguise", [None, OnlyLabels])
def test_with_no_radius_each_least_change_is_the_analytic_one(norm, disguise):
    model, x, y = problem(classes=10)
    least, y[0] = distances(model, x, y, norm).amin(1), (y[0] + 1) % 10
    least[0] = 0
    report = preimage.audit(disguise(model).eval() if disguise else model, x, y, norm)
    assert (report.status, report.threat, report.masked) == ("complete", norm, bool(disguise))
    assert report.distances.tolist() == pytest.approx(least.tolist(), rel=0.01)
    assert (report.distances >= least * (1 - 1e-4)).all()
    sizes = preimage.Threat.kind(norm)(0).size(report.adversarials.double() - x)
    assert torch.allclose(sizes, report.distances)
    assert (model(report.adversarials).argmax(1) != y).all()
    radius = float(least.median()) * 1.02
    assert report.accuracy_at(radius) == pytest.approx(float((least > radius).float().mean()))


def test_the_proved_curve_lies_under_the_attacked_one(mnist, digits):
    data = digits.sample(10)
    report = preimage.audit(mnist, data.images, data.labels, "l2", effort="quick")
    proved = torch.tensor([outcome.proved_distance or 0 for outcome in report.outcomes])
    assert (proved <= report.distances).all()
    assert (proved / report.distances).nanmedian() > 0.9
    assert all(
        a <= b for a, b in zip(report.curve["proved"], report.curve["adaptive"], strict=True)
    )


def test_a_false_radius_is_a_loud_error():
    model, x, y = problem()
    model.certify = lambda x, threat: torch.zeros(len(x), dtype=torch.bool)
    model.radius = lambda x, norm: torch.ones(len(x))
    with pytest.raises(preimage.BrokenCertificate):
        preimage.audit(model, x, y, "l2")


def test_a_constant_model_has_no_distances_and_passes_no_gate():
    model, x, y = problem(count=3)
    model[1].bias[0] = 1e4
    report = preimage.audit(model, x, 0 * y, "l2", effort="quick")
    assert (report.distances.tolist(), report.passes(0)) == ([math.inf] * 3, False)


def test_the_curve_ends_at_the_headline_figure_and_says_nothing_beyond():
    model, x, y = problem()
    report = preimage.audit(Rounding(model).eval(), x, y, threat := halfway(model, x, y, "l2"))
    radius = preimage.Threat.parse(threat).radius
    assert (report.curve["radii"][-1], report.curve["adaptive"][-1]) == (
        radius,
        report.robust_accuracy,
    )
    assert report.accuracy_at(radius) == report.robust_accuracy
    with pytest.raises(preimage.Error, match="says nothing"):
        report.accuracy_at(1.1 * radius)


def test_the_command_takes_threats_a_target_and_a_bare_norm(cli, tmp_path):
    command = "audit", "mnist", SAMPLES / "mnist.npz", "--limit", 10, "--effort", "quick"
    status, out, _ = cli(*command, "--threat", "l2:1", "--threat", "linf:0.1", "--target", 3)
    assert (status, "9 images at all of l2:1, linf:0.1 stay out of class 3" in out) == (0, True)
    status, out, _ = cli(*command, "--threat", "l2", "-o", tmp_path)
    assert (status, json.loads((tmp_path / "report.json").read_text())["verdict"]) == (
        0,
        out.splitlines()[0],
    )
    assert cli(*command, "--threat", "l2", "--fail-under", "0.5")[0] == 2
