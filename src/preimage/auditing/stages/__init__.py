"""The audit's attacks, in order. The run, the estimate, the self-test and the report read this.

The rounds on rivals and those of Square are races: each round gives more steps to fewer images.
"""

from preimage.auditing.stages.detector import EIGHT_BITS, evasion
from preimage.auditing.stages.generator import LATENT_DESCENT, joint
from preimage.auditing.stages.gradient import AUTOATTACK, EXPECTED_LOSS, MARGIN, PLAIN, rivals
from preimage.auditing.stages.queries import BOUNDARY, SUBSTITUTE, differences, square

STAGES = [
    PLAIN,
    MARGIN,
    EIGHT_BITS,
    rivals("PGD on 9 rivals", 9, 6, 0.35, starts=1),
    rivals("PGD on 3 rivals", 3, 20, 0.2, starts=1),
    rivals("PGD on the second view", 2, 16, 0.2, starts=1, is_second_view=True, level=1),
    evasion("PGD on the detector too", 0, level=0),
    LATENT_DESCENT,
    joint("joint image and latent", 0, 40, level=0),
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
    AUTOATTACK,
]
