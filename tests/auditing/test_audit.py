"""The audit, on hidden gradients and on every pitfall of auditing a model."""

import json
import os
import random
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest
import torch
from conftest import SAMPLES
from disguises import DISGUISES, BlackBoxOfLabels, NoGrad, OnlyLabels, Rounding, ThroughNumpy
from PIL import Image
from torch import nn

import preimage
from preimage.auditing.results.statistics import wilson


@pytest.fixture(scope="module")
def batch(digits):
    data = digits.sample(50)
    return data.images, data.labels


class Wrapper(nn.Module):
    def __init__(self, net, function):
        super().__init__()
        self.net, self.function = net, function

    def forward(self, x):
        return self.function(self.net, x)


def quick(model, batch, threat="linf:0.1", **settings):
    return preimage.audit(model, *batch, threat, effort="quick", **settings)


@pytest.mark.parametrize("disguise", DISGUISES, ids=lambda kind: kind.__name__)
def test_hidden_gradients_are_found_named_and_bypassed(disguise, net, batch):
    report = preimage.audit(disguise(net).eval(), *batch, "linf:0.3")
    assert report.clean_accuracy > 0.8
    assert report.robust_accuracy <= 0.02
    assert report.masked == (report.plain_accuracy > 0.2)
    if report.masked:
        assert any(check.fired for check in report.checks)
    else:  # Nothing is diagnosed until an image survives.
        report = quick(disguise(net).eval(), batch)
    assert any(disguise.blamed in finding.cause for finding in report.findings)


@pytest.mark.parametrize("threat", ["linf:0.3", "linf:0.05", "l2:1", "linf:0"])
def test_a_bare_network_is_not_accused(threat, net, batch):
    report = preimage.audit(net, *batch, threat)
    assert (report.status, report.masked, report.findings) == ("complete", False, [])
    assert len(report.checks) == 5
    assert not any(check.fired for check in report.checks)
    assert report.certified_accuracy is None


@pytest.mark.parametrize("threat", ["l2:1.58", "linf:0.1", "linf:0.3"])
def test_the_atlas_is_not_accused_and_is_bracketed(threat, mnist, batch):
    report = preimage.audit(mnist, *batch, threat)
    assert (report.status, report.masked) == ("complete", False)
    assert not any(check.fired for check in report.checks)
    assert report.certified_accuracy <= report.robust_accuracy <= report.certified_accuracy + 0.1


@pytest.mark.parametrize("disguise", [NoGrad, OnlyLabels, ThroughNumpy])
def test_a_disguised_atlas_gets_the_same_figure(disguise, mnist, batch):
    bare, hidden = (quick(model, batch, "l2:1.58") for model in (mnist, disguise(mnist).eval()))
    assert hidden.certified_accuracy is None
    assert hidden.masked
    assert hidden.robust_accuracy == pytest.approx(bare.robust_accuracy, abs=0.021)


def test_a_false_certificate_is_a_loud_error(net, batch):
    net.certify = lambda x, threat: torch.ones(len(x), dtype=torch.bool)
    with pytest.raises(preimage.BrokenCertificate, match="BROKEN CERTIFICATE"):
        quick(net, batch)


def test_an_audit_that_cannot_attack_is_inconclusive(net, batch):
    report = quick(BlackBoxOfLabels(net), batch, "linf:0.01")
    assert report.robust_accuracy > 0.7
    assert (report.status, report.passes(0.1)) == ("inconclusive", False)
    assert report.verdict.startswith("Inconclusive")


def test_a_given_surrogate_is_used(net, batch):
    calls = []
    model = nn.Sequential(Rounding(nn.Identity()), net)
    report = quick(model, batch, "linf:0.3", surrogates={"0": lambda x: calls.append(1) or x})
    assert calls
    assert (report.robust_accuracy, report.findings[0].module) == (0, "0")


def test_a_detector_earns_nothing_for_clean_images_that_it_rejects(net, batch):
    net.rejects = lambda x: torch.ones(len(x), dtype=torch.bool)
    report = quick(net, batch, "linf:0.3")
    assert (report.robust_accuracy, report.false_alarms) == (0, 1)


def test_a_detector_is_attacked_along_with_the_classifier(net, batch):
    net.rejects = lambda x: x[:, 0, :2].mean((1, 2)) > 0.02
    report = quick(net, batch, "linf:0.3")
    assert (report.false_alarms, report.plain_accuracy) == (0, report.clean_accuracy)
    assert report.robust_accuracy <= 0.02


@pytest.mark.parametrize(("scale", "shift", "seen"), [(255, 0, "0 to 255"), (2, -1, "-1 to 1")])
def test_images_on_another_scale_are_refused(scale, shift, seen, net, batch):
    with pytest.raises(preimage.Error, match=f"{seen}.*normalisation inside the model"):
        preimage.audit(net, batch[0] * scale + shift, batch[1], "linf:0.1")


def test_bytes_are_scaled(net, batch):
    levels = (batch[0] * 255).round().byte()
    assert quick(net, (levels, batch[1])).outcomes == quick(net, batch).outcomes


def test_a_radius_in_levels_is_refused(net, batch):
    with pytest.raises(preimage.Error, match="linf:8/255"):
        quick(net, batch, "linf:8")


def test_the_model_and_the_random_state_come_back_as_they_came(net, batch):
    model = nn.Sequential(nn.BatchNorm2d(1), nn.Dropout(0.5), Rounding(net)).train()
    net[0].eval().weight.requires_grad_(False)

    def state():
        modules = [
            (m.training, len(m._forward_hooks), len(m._forward_pre_hooks)) for m in model.modules()
        ]
        weights = [(w.requires_grad, w.grad) for w in model.parameters()]
        values = [
            tensor.tolist() for tensor in (*model.state_dict().values(), torch.get_rng_state())
        ]
        hooks = len(nn.modules.module._global_forward_hooks)
        return modules, weights, values, hooks, random.getstate(), np.random.get_state()[1].tolist()

    before = state()
    report = preimage.audit(model, *batch, "linf:0.1")
    assert state() == before
    assert "switched off the randomness of 1" in report.notes[0]
    assert not any(finding.fault == "random" for finding in report.findings)


@pytest.mark.parametrize("classes", [2, 3])
def test_every_attack_runs_with_few_classes(classes, net, digits):
    data = digits.take(digits.labels < classes)
    model = Wrapper(net, lambda net, x: net(x)[:, :classes])
    report = preimage.audit(model, data.images[:20], data.labels[:20], "linf:0.02")
    assert {"PGD on 9 rivals", "PGD restarts", "long PGD", "Square"} <= {
        attack["name"] for attack in report.attacks
    }
    assert report.status == "complete"


@pytest.mark.parametrize(
    "function",
    [
        lambda net, x: net(x).softmax(1),
        lambda net, x: net(x).log_softmax(1),
        lambda net, x: 1e6 * net(x),
        lambda net, x: 1e-6 * net(x),
        lambda net, x: {"logits": net(x.sub_(0.5) + 0.5)},
    ],
)
def test_the_form_of_the_scores_does_not_matter(function, net, batch):
    expected = quick(net, batch).robust_accuracy
    assert 0.1 < expected < 0.8
    assert quick(Wrapper(net, function), batch).robust_accuracy == pytest.approx(
        expected, abs=0.021
    )


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_callers_gradient_mode_does_not_matter(mode, net, batch):
    with mode():
        inside = quick(Rounding(net), (batch[0].clone(), batch[1].clone()))
    assert inside.outcomes == quick(Rounding(net), batch).outcomes


def test_nan_is_never_a_right_answer(net, batch):
    model = Wrapper(net, lambda net, x: net(x) * torch.nan)
    report = quick(model, (batch[0], torch.zeros(50)))
    assert report.clean_accuracy == report.robust_accuracy == 0


def test_accuracy_near_chance_is_said_first(net, batch):
    report = quick(net, (batch[0], (batch[1] + 1) % 10))
    assert report.verdict.startswith("Clean accuracy is near chance")
    assert all(cause in report.verdict for cause in ("scale", "channel order", "label order"))


def test_images_that_are_already_wrong_are_broken_at_distance_zero(net, batch):
    report = preimage.audit(net, batch[0], net(batch[0]).argmin(1), "l2:1")
    assert {(outcome.outcome, outcome.distance) for outcome in report.outcomes} == {("wrong", 0)}
    assert torch.equal(report.adversarials, batch[0])


def test_one_lucky_draw_breaks_nothing(net, batch):
    def sometimes_wrong(net, x):
        return net(x) * torch.where(torch.rand(len(x), 1) < 0.2, -1, 1)

    truth = 0.8 * quick(net, batch, "linf:0.001").robust_accuracy
    report = quick(Wrapper(net, sometimes_wrong), batch, "linf:0.001")
    assert report.robust_accuracy == pytest.approx(truth, abs=0.03)
    assert report.robust_interval[0] < truth < report.robust_interval[1]


@pytest.mark.parametrize("threat", ["linf:0.1", "l2:1.5"])
def test_what_is_reported_and_exported_holds(threat, net, batch, tmp_path):
    (x, y), report, within = batch, quick(net, batch, threat), preimage.Threat.parse(threat)
    assert (within.size(report.adversarials - x) <= within.radius + 1e-5).all()
    survived = net(report.adversarials).argmax(1) == y
    assert survived.tolist() == [outcome.outcome == "survived" for outcome in report.outcomes]
    report.save(tmp_path)
    exported = [outcome for outcome in report.outcomes if outcome.png]
    assert (
        len(exported) >= 0.8 * sum(outcome.outcome == "broken" for outcome in report.outcomes) > 0
    )
    for outcome in exported:
        image = torch.tensor(np.asarray(Image.open(tmp_path / outcome.png)))[None, None] / 255
        assert within.size(image - x[outcome.index]) <= within.radius + 1e-6
        assert net(image).argmax() != outcome.label
    assert preimage.load_report(tmp_path).summary() == report.summary()
    quick(net, batch, "linf:0").save(tmp_path)
    assert not list(tmp_path.glob("adversarials/*"))


def test_the_report_lets_someone_repeat_it(net, batch):
    first, again = (quick(net, batch, seed=3).summary() for _ in range(2))
    assert first == again
    assert first["format_version"] == 2
    assert first["provenance"]["settings"]["seed"] == 3
    assert first["provenance"]["versions"]["torch"] == torch.__version__
    net[0].bias.data += 0.01
    changed = quick(net, (batch[0].flip(0), batch[1].flip(0))).provenance
    assert all(changed[key] != first["provenance"][key] for key in ("model_sha256", "data_sha256"))


def test_wilsons_interval_is_scipys():
    from scipy.stats import binomtest

    expected = binomtest(13, 40).proportion_ci(method="wilson")
    assert wilson(13 / 40, 40) == pytest.approx(tuple(expected))


LOADER = """
from pathlib import Path
import torch
from torch import nn

def build():
    layers = [nn.Conv2d(1, 8, 5, 2), nn.ReLU(), nn.Conv2d(8, 16, 3, 2), nn.ReLU()]
    net = nn.Sequential(*layers, nn.Flatten(), nn.Linear(400, 10))
    net.load_state_dict(torch.load(Path(__file__).with_name("net.pt"), weights_only=True))
    return net
"""


@pytest.fixture
def own_model(net, tmp_path):
    (tmp_path / "loader.py").write_text(LOADER)
    torch.save(net.state_dict(), tmp_path / "net.pt")
    return f"{tmp_path / 'loader.py'}:build"


def test_the_command_is_a_gate(cli, own_model, tmp_path):
    command = [
        "audit",
        own_model,
        SAMPLES / "mnist.npz",
        "--limit",
        30,
        "--effort",
        "quick",
        "--threat",
    ]
    assert cli(*command, "linf:0.01", "--fail-under", "50%")[0] == 0
    status, out, _ = cli(*command, "linf:0.3", "--fail-under", 0.5, "-o", tmp_path / "out")
    saved = json.loads((tmp_path / "out/report.json").read_text())
    assert (status, out.splitlines()[0], len(saved["outcomes"])) == (1, saved["verdict"], 30)
    assert cli(*command, "linf:0.2", "-o", tmp_path / "out")[0] == 2


def test_labels_do_not_shift_when_a_class_is_absent(cli, own_model, tmp_path):
    for name in "17":
        shutil.copytree(SAMPLES / "mnist" / name, tmp_path / "images" / name)
    out = cli(
        "audit", own_model, tmp_path / "images", "--threat", "l2:0.1", "--json", "--effort", "quick"
    )[1]
    assert [outcome["label"] for outcome in json.loads(out)["outcomes"]] == [1, 7]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda _: b"<html><body>Sign in</body></html>", "HTML page"),
        (lambda _: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (lambda whole: whole[:9000], "cut short"),
    ],
)
def test_a_bad_weights_file_is_named(damage, cause, cli, own_model, tmp_path):
    (tmp_path / "net.pt").write_bytes(damage((tmp_path / "net.pt").read_bytes()))
    status, _, err = cli("audit", own_model, SAMPLES / "mnist.npz", "--threat", "l2:1")
    assert (status, len(err.splitlines())) == (2, 1)
    assert cause in err


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium on the PATH")
def test_the_page_renders_in_chromium_and_names_stay_text(net, batch, tmp_path):
    name = "<script>document.title='ran'</script>"
    report = quick(Rounding(net), batch, "linf:0.3", classes=[name + str(i) for i in range(10)])
    replace(report, notes=["<img src=x>"]).save(tmp_path)
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking"
    flags += " disable-component-update disable-sync dump-dom"
    flags += " no-sandbox" if hasattr(os, "geteuid") and os.geteuid() == 0 else ""
    command = [f"--{flag}" for flag in (*flags.split(), f"user-data-dir={tmp_path / 'profile'}")]
    page = (tmp_path / "report.html").as_uri()
    dom = subprocess.run(
        ["chromium", *command, page], capture_output=True, check=True, timeout=90
    ).stdout.decode()
    assert report.verdict in dom
    assert "<script" not in dom
    assert "&lt;script&gt;" in dom
    assert dom.count("<img ") == dom.count('src="data:image/png') == 1 + 3 * 24
