"""The attacks for L1, L0, patches and poses, against the optima of a linear model."""

import pytest
import torch
from linear_optima import best_leads, least_distances, linear_model

import preimage
from preimage import attacks
from preimage.attacks.losses import margin
from preimage.attacks.sparse.boundary import walk
from preimage.attacks.spatial import pose_grid
from preimage.threats import Threat


def assert_optimal(attack, threat, slack=1e-4, classes=3, **settings):
    """An attack may stop once the label is wrong. Otherwise it must reach the best lead."""
    model, x, y = linear_model(classes=classes)
    best, rivals = best_leads(model, x, y, threat).max(1)
    assert 0 < (best > 0).sum() < len(x)
    settings |= {"targets": rivals} if attack is attacks.pgd else {}
    found = attack(model, x, y, threat, **settings)
    reached = margin(model(found), y)
    assert torch.equal(reached > 0, best > 0)
    assert (reached - best)[best <= 0].abs().max() < slack
    if not (threat := Threat.parse(threat)).is_spatial:
        assert threat.size(found - x).max() <= threat.radius + 1e-4


@pytest.mark.parametrize("threat", ["l0:3", "patch:2", "l1:4"])
def test_pgd_reaches_the_optimum(threat):
    assert_optimal(attacks.pgd, threat, 0.02, loss=margin, decay=True)


@pytest.mark.parametrize(("threat", "slack"), [("l0:3", 1e-4), ("patch:2", 1e-4), ("l1:4", 0.15)])
def test_random_search_reaches_the_optimum(threat, slack):
    def restarted(model, x, y, threat):
        # One run can settle on the wrong rival, or on the wrong place for a patch.
        found = attacks.square(
            model, x.repeat(starts, 1, 1, 1), y.repeat(starts), threat, queries=queries
        )
        best = margin(model(found), y.repeat(starts)).view(starts, -1).argmax(0)
        return found[best * len(x) + torch.arange(len(x))]

    starts, queries = (20, 400) if threat == "patch:2" else (3, 3000)
    assert_optimal(restarted, threat, slack, classes=2)


def test_the_patch_sweep_reaches_the_optimum():
    assert_optimal(attacks.patch_sweep, "patch:2")


@pytest.mark.parametrize("threat", ["rotate:30", "shift:0.7", "rotate:20+shift:0.5"])
def test_the_sweep_of_poses_reaches_the_optimum(threat):
    assert_optimal(attacks.spatial, threat, 0.03, queries=1000)


def test_the_grid_holds_every_whole_degree_and_pixel_nearest_first():
    poses = pose_grid(Threat.parse("rotate:30+shift:3"), 4000) * torch.tensor([30, 3, 3])
    assert len(poses.round().unique(dim=0)) == len(poses) == 61 * 7 * 7
    assert (poses[0].abs().sum(), poses[-1].abs().max() >= 3) == (0, True)


@pytest.mark.parametrize("norm", ["l0", "patch", "l1"])
def test_the_least_distance_is_found_by_gradients_and_by_labels(norm):
    model, x, y = linear_model(6)
    threat, least = Threat.kind(norm)(0), least_distances(model, x, y, norm)
    rivals = [attacks.least_distance(model, x, y, threat, targets=(y + n) % 3) for n in (1, 2)]
    sizes = torch.stack([threat.size(found - x) for found in rivals])
    torch.testing.assert_close(
        sizes.where(sizes > 0, torch.inf).amin(0), least, rtol=0.01, atol=0.04
    )

    referee, rows = attacks.Referee(model, x, y, threat), torch.arange(len(x))
    normal = attacks.boundary.SampledNormal(referee.fools, x, 200)
    found = walk(referee.fools, x, x.roll(1, 0), rows, threat, normal, 8)
    assert referee.fools(found, rows).all()
    assert (threat.size(found - x) / least).median() < 1.3


def test_an_attack_refuses_a_threat_that_it_cannot_serve():
    model, x, y = linear_model()
    for attack, threat in [
        (attacks.pgd, "rotate:5"),
        (attacks.spatial, "l0:1"),
        (attacks.patch_sweep, "l0:1"),
        (attacks.autoattack, "l1:1"),
        (attacks.apgd, "l0:1"),
        (attacks.fab, "patch:1"),
        (attacks.deepfool, "l1:1"),
    ]:
        with pytest.raises(preimage.Error):
            attack(model, x, y, threat)
