"""Several reports as one table."""

import csv
import io
import math
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from conftest import SAMPLES

import preimage
from preimage.auditing.results.pairing import median_with_interval
from preimage.auditing.results.report import Outcome
from preimage.auditing.results.statistics import wilson

STORED = Path(__file__).parent.parent / "stored/report-1"


def report_on(data, survivors=(), name="model", distances=None, **changes):
    """As if the images at `survivors` had survived."""
    outcomes = [
        Outcome(i, y, "broken", float(i in survivors), least_distance=distances and distances[i])
        for i, y in enumerate(data.labels.tolist())
    ]
    share, count = len(survivors) / len(data), len(data)
    figures = {"robust_accuracy": share, "robust_interval": list(wilson(share, count))}
    figures |= {"name": name, "images": count, "finished": count, "outcomes": outcomes}
    return replace(preimage.load_report(STORED), originals=data.images, **figures | changes)


@pytest.fixture(scope="module")
def forty(digits):
    return digits.take(torch.arange(40))


def test_the_ranking_and_mcnemars_exact_test(forty):
    weak, strong = report_on(forty, range(9, 21), "weak"), report_on(forty, range(20), "strong")
    first, second = preimage.compare([weak, strong]).entries
    assert (first.name, first.rank, second.rank, second.shared) == ("strong", 1, 2, 40)
    # Nine images against one.
    assert second.p_value == pytest.approx(2 * (1 + 10) / 2**10)


def test_images_are_paired_by_their_pixels_in_any_order(forty):
    backwards = forty.take(torch.arange(29, -1, -1))
    reports = [report_on(forty, range(20)), report_on(backwards, range(20, 30))]
    second = preimage.compare(reports).entries[1]
    assert (second.name, second.shared, second.p_value) == ("model (2)", 30, 2 / 2**10)


def test_another_sample_of_the_same_data_has_no_paired_test(forty, training_digits):
    reports = [report_on(forty, range(20)), report_on(training_digits.sample(40))]
    comparison = preimage.compare(reports)
    assert [(entry.rank, entry.p_value) for entry in comparison.entries] == [(1, None), (2, None)]
    assert "no paired test" in str(comparison)


def test_an_audit_that_is_not_complete_has_no_rank_and_ties_share_one(forty):
    doubtful = report_on(forty, range(39), status="inconclusive")
    entries = preimage.compare([doubtful, report_on(forty, [1]), report_on(forty, [2])]).entries
    assert [entry.rank for entry in entries] == [1, 1, None]


def test_unlike_threats_and_data_are_refused(forty):
    clothes = preimage.read(SAMPLES / "fashion-mnist.npz", "test", limit=20)
    for other, cause in [
        (report_on(forty, threat="linf:0.3"), "threats are"),
        (report_on(forty, target=3), "target classes"),
        (report_on(clothes), "not samples of the same data"),
        (report_on(replace(forty, images=forty.images[..., :20])), "shapes"),
        (report_on(replace(forty, labels=forty.labels.roll(1))), "label the same images"),
    ]:
        with pytest.raises(preimage.Error, match=cause):
            preimage.compare([report_on(forty), other])


def test_with_no_radius_the_median_distance_ranks(forty, tmp_path):
    near, far = ([scale * (1 + i) for i in range(40)] for scale in (0.5, 1.0))
    reports = {str(d[0]): report_on(forty, threat="l2", distances=d) for d in (near, far)}
    comparison = preimage.compare(reports)
    # For 40 values, tables of the median's interval give the 14th and the 27th.
    assert [entry.result for entry in comparison.entries] == [(20, 14, 27), (10, 7, 13.5)]
    assert comparison.entries[1].p_value == pytest.approx(2 / 2**40)
    assert median_with_interval([1, 2, 3]) == (2, 0, math.inf)
    comparison.plot(tmp_path / "plot.svg")


def test_several_threats_get_a_column_each(forty):
    parts = [
        report_on(forty, range(n), threat=threat) for n, threat in [(10, "l0:4"), (30, "l2:2")]
    ]
    first = report_on(forty, range(5), "a", threat="l0:4, l2:2", parts=parts)
    second = report_on(forty, range(4), "b", threat="l2:2, l0:4", parts=parts[::-1])
    rows = csv.DictReader(io.StringIO(preimage.compare([first, second]).table("csv")))
    figures = [[float(row[key]) for key in ("l0:4", "l2:2", "robust to all")] for row in rows]
    assert figures == [[0.25, 0.75, 0.125], [0.25, 0.75, 0.1]]


def test_a_name_stays_text_in_every_format(forty, tmp_path):
    comparison = preimage.compare([report_on(forty, name="=a|<b>_\\input{x}&$^$\x1b")])
    assert "\x1b" not in str(comparison)
    assert ",'=a|" in comparison.table("csv")
    assert r"=a\|&lt;b>\_\\input{x}\&\$^\$" in comparison.table("markdown")
    assert r"\_\textbackslash{}input\{x\}\&\$\textasciicircum{}\$" in comparison.table("latex")
    comparison.plot(tmp_path / "plot.png")


def test_the_command_compares_a_new_report_with_one_of_format_1(cli, tmp_path):
    net = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 10))
    old = preimage.load_report(STORED)
    labels = torch.tensor([outcome.label for outcome in old.outcomes])
    preimage.audit(net, old.originals, labels, old.threat, effort="quick", folder=tmp_path / "new")
    status, out, err = cli("compare", STORED, tmp_path / "new", "--plot", tmp_path / "plot.png")
    assert status == 0, err
    assert {line.split()[1] for line in out.splitlines()[1:3]} == {"AtlasClassifier", "Sequential"}
    assert (tmp_path / "plot.png").exists()
    for arguments in ([tmp_path / "absent"], [STORED, "--format", "word"]):
        status, out, err = cli("compare", *arguments)
        assert (status, out, len(err.splitlines())) == (2, "", 1)
