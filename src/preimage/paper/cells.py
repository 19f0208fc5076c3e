"""One figure in a table: what is measured, and what that costs."""

from dataclasses import dataclass

from preimage.paper.columns import COLUMNS, DEFENSE_GAN, GAN, PGD_TRAINED, PUBLISHED
from preimage.paper.substitutes import GRADIENT_MILLISECONDS

HOLDOUT, STEPS, STEP_SIZE = 160, 40, 0.01
TEST_IMAGES, BLACK_BOX_PGD_IMAGES = 10_000, 1500

CLEAN, FGSM, PGD, LONG_PGD, MARGIN_PGD = "no attack", "FGSM", "PGD", "long PGD", "margin PGD"
BPDA, AUDIT, PROVED = "BPDA", "audit", "proved"
NO_PRIOR, SOLVER_RUN, LOSSES = "no log P", "solver run", "losses"

_PROOF_MILLISECONDS = 2
# An audit spends its time on the images that resist. It needs more steps to break them in L2.
_L2_AUDIT_FACTOR = 3
_NOTHING_RESISTS = ("fashion-mnist", PGD_TRAINED, "linf:0.3")


@dataclass(frozen=True)
class Cell:
    data: str
    column: str
    measure: str = CLEAN
    threat: str = "linf:0"
    substitute: str | None = None
    """Set for a black-box attack."""
    repeat: int = 0

    @property
    def attacked(self) -> str:
        """The column whose model the attacker sees. Thousands of queries, or forty steps, through
        the published solver would take hours, so the fast one stands in for it.
        """
        is_cheap = self.measure == FGSM and not self.substitute
        return GAN if self.column == PUBLISHED and not is_cheap else self.column

    @property
    def uses_bpda(self) -> bool:
        return self.column == DEFENSE_GAN and self.measure in (BPDA, MARGIN_PGD)

    @property
    def steps(self) -> int:
        """Without BPDA, Defense-GAN's gradient is zero, so an attack stays where it starts."""
        if self.column == DEFENSE_GAN and not (self.uses_bpda or self.substitute):
            return 0
        return 1 if self.measure == FGSM else STEPS

    @property
    def milliseconds(self) -> float:
        """A rough cost for one image, on two cores."""
        column = COLUMNS[self.column]
        if self.measure in (CLEAN, NO_PRIOR, SOLVER_RUN):
            return column.forward
        if self.measure == PROVED:
            return _PROOF_MILLISECONDS
        if self.measure == AUDIT and (self.data, self.column, self.threat) != _NOTHING_RESISTS:
            return column.audit * (_L2_AUDIT_FACTOR if self.threat.startswith("l2") else 1)
        step = GRADIENT_MILLISECONDS.get(self.substitute or "", COLUMNS[self.attacked].gradient)
        return column.forward + self.steps * step

    @property
    def papers_images(self) -> int:
        if not self.substitute:
            return TEST_IMAGES
        return TEST_IMAGES - HOLDOUT if self.measure == FGSM else BLACK_BOX_PGD_IMAGES
