"""What the page of a report says."""

import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch import nn

import preimage
from preimage.reports.method import next_steps
from preimage.reports.page import audit_page

STORED = Path(__file__).parent.parent / "stored/report-1"


class Brightness(nn.Module):
    """Class 1 if the mean of four pixels is above one half, so each least change is known."""

    def forward(self, x):
        lead = 20 * (x.mean((1, 2, 3)) - 0.5)
        return torch.stack([-lead, lead], 1)


def audit(threat, **options):
    x = torch.tensor([0.1, 0.45, 0.45, 0.55, 0.8, 0.9]).view(-1, 1, 1, 1).repeat(1, 1, 2, 2)
    named = {"classes": ["dark", "light"], "name": "mine", "files": [f"{n}.png" for n in "abcdef"]}
    y = torch.tensor([0, 0, 0, 0, 1, 1])
    return preimage.audit(Brightness(), x, y, threat, effort="quick", **named, **options)


def page_of(report):
    return audit_page(report.summary(), report.originals.numpy(), report.adversarials.numpy())


def section(page, name):
    """The words of the element with that id."""
    content = re.search(rf'<(\w+) id="{name}"[^>]*>(.*?)</\1>\n\n?<(?!td|/td)', page, re.DOTALL)[2]
    return " ".join(re.sub("<[^>]*>", " ", content).split())


@pytest.fixture(scope="module")
def report():
    return audit("linf:0.1")


def test_classes_attacks_examples_and_method(report):
    page = page_of(report)
    assert "<title>Audit of mine at linf:0.1" in page
    assert "dark 4 75.0% 25.0% light light 2 100.0% 100.0%" in section(page, "classes")
    assert re.search(r"plain PGD 5 2 [\d,]+ \d+ 50.0%", section(page, "attacks"))
    assert "b.png, plain PGD" in page
    assert "at most 50.0% (95% Wilson interval 18.8% to 81.2%)" in section(page, "method")
    assert report.curve["adaptive"][report.curve["radii"].index(0.1)] == report.robust_accuracy


@pytest.mark.parametrize(
    ("changes", "banner", "step"),
    [
        ({}, "good", "Audit more images"),
        ({"robust_accuracy": 0}, "bad", "preimage harden"),
        ({"robust_accuracy": 0, "threat": "rotate:30+shift:3"}, "bad", "rotated and shifted"),
        ({"masked": True}, "warning", "hides the gradient"),
        ({"status": "inconclusive"}, "warning", "Do not quote"),
        ({"status": "partial"}, "warning", "same command again"),
    ],
)
def test_the_banner_and_the_first_step_follow_the_result(report, changes, banner, step):
    changed = replace(report, **changes)
    assert f'id="verdict" class="{banner}"' in page_of(changed)
    assert step in next_steps(changed.summary() | {"has_radius": True})[0]


def test_several_threats():
    page = page_of(audit(["linf:0.1", "l2:0.7"]))
    assert re.search("linf:0.1 50.0%.* l2:0.7 33.3%", section(page, "threats"))
    assert page.count('alt="Accuracy against the radius') == 2


def test_no_radius():
    page = page_of(audit("l2"))
    assert re.search(r"dark 4 75.0% 0.1\d* light light 2 100.0% 0.6", section(page, "classes"))
    assert 'class="neutral"' in page


def test_a_target():
    page = page_of(audit("linf:0.1", target=1))
    assert "reach class 1" in section(page, "method")
    assert section(page, "classes").endswith("dark 4 75.0% 25.0% light")


def test_a_report_of_format_1():
    page = page_of(preimage.load_report(STORED))
    assert "We audited AtlasClassifier with preimage 0.1.0" in section(page, "method")
    assert "plain PGD 4 4" in section(page, "attacks")
