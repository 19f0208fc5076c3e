"""Files of every format version keep opening. Never write those in `stored` again: add new ones."""

import json
from pathlib import Path

import pytest
import torch

import preimage

STORED = Path(__file__).parent / "stored"
EXPECTED = json.loads((STORED / "expected.json").read_text())


def test_a_report_of_version_1_opens_whole(tmp_path):
    report = preimage.load_report(STORED / "report-1")
    assert report.summary() == json.loads((STORED / "report-1/report.json").read_text())
    report.save(tmp_path)
    assert torch.equal(preimage.load_report(tmp_path).adversarials, report.adversarials)


def test_an_atlas_of_version_1_gives_the_same_scores():
    model = preimage.load(STORED / "atlas-1.safetensors")
    scores = model(preimage.load_report(STORED / "report-1").originals)
    torch.testing.assert_close(scores, torch.tensor(EXPECTED["atlas"]), atol=1e-3, rtol=0)
    assert (model.classes[3], model.record["threat"]) == ("3", "linf:0.05")


def test_a_gan_of_version_1_generates_the_same_image():
    image = preimage.load(STORED / "gan-1.safetensors").decode(torch.zeros(1, 2), torch.tensor([3]))
    torch.testing.assert_close(image.flatten(), torch.tensor(EXPECTED["gan"]), atol=1e-4, rtol=0)


def test_a_report_of_version_2_opens_whole():
    report = preimage.load_report(STORED / "report-2")
    assert report.summary() == json.loads((STORED / "report-2/report.json").read_text())
    assert [part.robust_accuracy for part in report.by_threat.values()] == [0, 1]
    assert (report.adversarials - report.originals).abs().amax((1, 2, 3)).min() > 0


@pytest.mark.parametrize("kind", ["pixels", "orthogonal", "interval", "smoothed"])
def test_a_model_of_version_2_gives_the_same_scores(kind):
    model = preimage.load(STORED / f"{kind}-2.safetensors")
    x = preimage.load_report(STORED / "report-2").originals
    found = {"scores": model.feature_scores(model.query(x)), "novelty": model.novelty(x, model(x))}
    for name, values in json.loads((STORED / "expected-2.json").read_text())[kind].items():
        torch.testing.assert_close(found[name], torch.tensor(values), atol=1e-3, rtol=1e-3)
