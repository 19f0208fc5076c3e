"""The audit's attacks, in order. The run, the estimate, the self-test and the report read this.

The rounds on rivals and those of Square are races: each round gives more steps to fewer images.
"""

from preimage.auditing.stages.detector import EIGHT_BITS, evasion
from preimage.auditing.stages.generator import LATENT_DESCENT, joint
from preimage.auditing.stages.gradient import AUTOATTACK, EXPECTED_LOSS, MARGIN, PLAIN, rivals
from preimage.auditing.stages.queries import BOUNDARY, SUBSTITUTE, differences, square
from preimage.auditing.stages.sparse import PATCH_SWEEP, random_search
from preimage.auditing.stages.spatial import POSE_SWEEP
from preimage.auditing.stages.stage import Stage
from preimage.threats import Threat

_ON_PIXELS = [
    PLAIN,
    MARGIN,
    EIGHT_BITS,
    rivals("PGD on 9 rivals", 9, 6, 0.35, starts=1),
    rivals("PGD on 3 rivals", 3, 20, 0.2, starts=1),
    rivals("PGD on the second view", 2, 16, 0.2, starts=1, is_second_view=True, level=1),
    evasion("PGD on the detector too", 0, level=0),
    LATENT_DESCENT,
    joint("joint image and latent", 0, 40, level=0),
    PATCH_SWEEP,
    SUBSTITUTE,
    BOUNDARY,
    rivals("PGD restarts", 2, 30, 0.08, starts=2, noise=1, level=1),
    rivals("long PGD", 1, 60, 0.05, level=1),
    EXPECTED_LOSS,
    *(evasion(f"PGD on the detector, rival {place + 1}", place, level=1) for place in (1, 2, 3)),
    joint("joint image and latent, rival 2", 1, 80, level=1),
    square("Square", 0, 200, 0.1, level=0),
    square("Square to 1,000 queries", 200, 800, 0.08),
    square("Square to 5,000 queries", 1000, 4000, 0.02),
    differences("PGD by finite differences", 0),
    differences("PGD by finite differences, rival 2", 1),
    random_search("random search", 0, 300, 1, level=0),
    random_search("random search to 1,500 queries", 300, 1200, 0.25),
    random_search("random search to 5,000 queries", 1500, 3500, 0.12),
    AUTOATTACK,
]


def stages_for(threat: Threat) -> list[Stage]:
    """The first is the attack that people usually run."""
    return [POSE_SWEEP] if threat.is_spatial else _ON_PIXELS
