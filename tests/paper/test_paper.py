"""The reproduction of the paper, at a tiny size."""

import json

import pytest
import torch
from conftest import SAMPLES
from PIL import Image
from torch import nn

import preimage
from preimage.attacks.gradient import margin_pgd
from preimage.paper import cells, claims, columns, experiment, inversion_paper
from preimage.paper.cells import Cell
from preimage.paper.scale import Scale


@pytest.fixture(scope="module")
def test_sets():
    return {n: preimage.read(SAMPLES / f"{n}.npz", "test") for n in ("mnist", "fashion-mnist")}


@pytest.fixture
def tiny(monkeypatch, test_sets):
    """The real protocols and models, with few images, steps and starts."""
    build, load, audit = columns.build, experiment.load, experiment.audit

    def brief(data, column):
        model = build(data, column)
        if column == columns.PUBLISHED:
            model.configure("paper", steps=3, starts=1)
        if column == columns.DEFENSE_GAN:
            model.defence.steps, model.defence.starts = 3, 1
        return model

    monkeypatch.setattr(columns, "build", brief)
    monkeypatch.setattr(experiment, "load", lambda *name, **given: load(*name, **given, starts=2))
    monkeypatch.setattr(
        experiment, "audit", lambda *a, **given: audit(*a, **given | {"effort": "quick"})
    )
    monkeypatch.setattr(inversion_paper, "SUBSTITUTE_ROUNDS", 1)
    monkeypatch.setattr(inversion_paper, "read", lambda name, _: test_sets[name])


def test_every_target_is_made_and_finished_cells_are_kept(tiny, cli, tmp_path, monkeypatch):
    status, page, _ = cli("reproduce", "-o", tmp_path, "--limit", 2)
    assert (status, page) == (0, (tmp_path / "reproduction.md").read_text("utf-8"))
    assert all(f"## Table {number}:" in page for number in ("I", "II", "III", "IV", "V", "VI"))
    for name in ("figure-3", "figure-4", "figure-5", "losses"):
        assert f"({name}.png)" in page
        assert Image.open(tmp_path / f"{name}.png").width > 500
    assert all(figure in page for figure in ("96.09", "85.77", "36.92", "26.61", "86.71"))
    saved = json.loads((tmp_path / "reproduction.json").read_text())
    assert len(saved["claims"]) == len(claims.CLAIMS)
    assert {cell["images"] for cell in saved["cells"]} == {2}

    monkeypatch.setattr(
        experiment.Experiment, "measure", lambda *_, **__: pytest.fail("measured again")
    )
    monkeypatch.setattr(
        experiment.Experiment, "train_substitute", lambda *_, **__: pytest.fail("trained again")
    )
    again = cli("reproduce", "Table II", "-o", tmp_path, "--limit", 2)[1]
    assert again[again.index("## Table II") :] in page


class Spy(nn.Module):
    def __init__(self, model, change=lambda scores: scores):
        super().__init__()
        self.model, self.change, self.seen = model, change, []

    def forward(self, x):
        assert not x.requires_grad
        self.seen.append(x)
        return self.change(self.model(x))


def black_box(target, test_sets, monkeypatch):
    monkeypatch.setattr(columns, "build", lambda *_: target)
    bench = experiment.Experiment(test_sets, 0, "cpu")
    return bench, bench.train_substitute("mnist", columns.ATLAS_L2, "E", rounds=3).tensors


def test_the_substitute_sees_only_the_targets_labels(mnist, test_sets, monkeypatch):
    def weights(change):
        return black_box(Spy(mnist, change), test_sets, monkeypatch)[1]

    from_scores = weights(lambda scores: scores)
    torch.testing.assert_close(weights(lambda s: torch.eye(10)[s.argmax(1)]), from_scores)
    shifted = weights(lambda scores: scores.roll(1, 1))
    assert not torch.allclose(shifted["5.weight"], from_scores["5.weight"], atol=1e-3)


def test_no_holdout_image_is_scored(mnist, test_sets, monkeypatch):
    bench, weights = black_box(spy := Spy(mnist), test_sets, monkeypatch)
    holdout = spy.seen[0]
    assert (len(holdout), sum(map(len, spy.seen))) == (160, 160 * 2**2)
    spy.seen.clear()
    cell = Cell("mnist", columns.ATLAS_L2, cells.FGSM, "linf:0.01", "E")
    assert bench.measure(cell, 10_000, weights).values["images"] == 300 - 160
    (scored,) = spy.seen

    def distances(images):
        return torch.cdist(scored.flatten(1), images.flatten(1), torch.inf).amin(1)

    assert distances(holdout).min() > 0.1
    assert distances(test_sets["mnist"].images).tolist() == pytest.approx([0.01] * 140, abs=1e-6)


def test_smaller_runs_of_the_published_solver_are_a_prefix(digits):
    x = digits.images[:2]
    history = preimage.load("mnist-gan", solver="paper", steps=8, starts=3).history(x, [4, 8])
    shorter = preimage.load("mnist-gan", solver="paper", steps=4, starts=2)(x)
    torch.testing.assert_close(history[:, 0, :, :2].amin(2), -shorter, atol=1e-2, rtol=1e-3)


def test_full_uses_the_papers_counts_and_audits_the_gans():
    full, default = Scale(full=True), Scale()
    assert full.images(Cell("mnist", columns.DEFENSE_GAN, cells.FGSM, substitute="B")) == 9840
    assert full.images(Cell("mnist", columns.GAN, cells.PGD, substitute="A")) == 1500
    assert full.images(Cell("mnist", columns.GAN, cells.PGD)) == 10_000
    audit = Cell("mnist", columns.GAN, cells.AUDIT)
    assert (full.includes(audit), default.includes(audit)) == (True, False)


def test_full_within_gives_the_papers_count_to_exactly_the_cells_that_fit():
    cell = Cell("mnist", columns.GAN, cells.PGD)
    seconds = cell.milliseconds * 10_000 / 1000
    assert Scale(full_within=seconds + 1).images(cell) == 10_000
    assert Scale(full_within=seconds - 1).images(cell) == Scale().images(cell) < 100
    assert Scale(full_within=seconds + 1, limit=70).images(cell) == 70
    assert Scale(full_within=1).includes(Cell("mnist", columns.DEFENSE_GAN, cells.AUDIT))


def test_full_audits_the_gan_and_defense_gan(tiny, test_sets):
    bench = experiment.Experiment(test_sets, 0, "cpu")
    for column in (columns.GAN, columns.DEFENSE_GAN):
        values = bench.measure(Cell("mnist", column, cells.AUDIT, "linf:0.5"), 2, None).values
        assert (values["accuracy"], values["images"]) == (0, 2)


def test_skipping_the_steps_against_defense_gan_changes_nothing(tiny, digits):
    model, x, y = columns.build("mnist", columns.DEFENSE_GAN), digits.images[:4], digits.labels[:4]
    assert Cell("mnist", columns.DEFENSE_GAN, cells.FGSM).steps == 0
    assert torch.equal(preimage.attacks.bim(model, x, y, "linf:0.3", steps=2), x)


def test_the_central_idea_faces_an_attack_that_stays_familiar(mnist, test_sets):
    data, threat = test_sets["mnist"].sample(50, 0), preimage.Threat.parse("linf:0.3")
    straying = margin_pgd(mnist, data.images, data.labels, threat, confidence=None)
    assert mnist.is_unfamiliar(straying).float().mean() > 0.7
    cell = Cell("mnist", columns.ATLAS_L2, cells.LOSSES, str(threat))
    values = experiment.Experiment(test_sets, 0, "cpu").measure(cell, 50, None).values
    assert values["accuracy"] < 0.1
    own, rival = torch.tensor(values["attacked"])
    is_reached = (rival < own) & ~torch.tensor(values["unfamiliar"])
    assert values["accuracy"] == pytest.approx(1 - float(is_reached.float().mean()), abs=1e-6)


@pytest.mark.parametrize(
    ("at_half", "at_whole", "images", "verdict"),
    [
        (0.99, 0.98, 5000, "holds at both radii"),
        (0.99, 0.50, 5000, "holds only at 0.15"),
        (0.90, 0.50, 5000, "does not hold at either radius"),
        (0.99, 0.98, 50, "undecided at either radius"),
    ],
)
def test_a_verdict_follows_the_intervals(at_half, at_whole, images, verdict):
    measured = {
        Cell("mnist", columns.GAN, cells.FGSM, threat, name): {"accuracy": share, "images": images}
        for threat, share in [("linf:0.15", at_half), ("linf:0.3", at_whole)]
        for name in "BE"
    }
    assert [row["verdict"] for row in claims.verdicts(measured)] == [verdict]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["table-7"], "table-6"),
        (["--cell-seconds", "nan"], "seconds"),
        (["--full-within", "-1"], "0 seconds or more"),
        (["--full", "--full-within", "60"], "choose one"),
    ],
)
def test_bad_arguments_get_one_line(cli, tmp_path, arguments, cause):
    status, _, err = cli("reproduce", *arguments, "-o", tmp_path)
    assert (status, len(err.splitlines())) == (2, 1)
    assert cause in err
