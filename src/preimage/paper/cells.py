"""One figure in a table: what is measured, and on how many images."""

from dataclasses import dataclass

from preimage.paper.columns import ATLASES, COLUMNS, DEFENSE_GAN, GAN, PUBLISHED
from preimage.paper.substitutes import GRADIENT_MILLISECONDS

HOLDOUT, STEPS, STEP_SIZE = 160, 40, 0.01
TEST_IMAGES, BLACK_BOX_PGD_IMAGES = 10_000, 1500

CLEAN, FGSM, PGD, LONG_PGD, MARGIN_PGD = "no attack", "FGSM", "PGD", "long PGD", "margin PGD"
BPDA, AUDIT, PROVED = "BPDA", "audit", "proved"
NO_PRIOR, SOLVER_RUN, LOSSES = "no log P", "solver run", "losses"

_ROUND_COUNTS = (10, 20, 30, 50, 100, 200, 300, 500, 1000, 2000, 3000, 5000)
_AUDIT_GRADIENTS, _PROOF_MILLISECONDS = 1200, 2
_LEAST_IMAGES = {AUDIT: 50, BPDA: 20, MARGIN_PGD: 20}
# Few cells decide the claims about the solver and the GAN, so they get more time than the rest.
_SOLVER_TURNS, _GAN_TURNS = 6, 2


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
        """Without BPDA, Defense-GAN has no gradient: after one step, PGD would only stand still."""
        is_still = self.column == DEFENSE_GAN and not (self.uses_bpda or self.substitute)
        return 1 if self.measure == FGSM or is_still else STEPS

    @property
    def milliseconds(self) -> float:
        """A rough cost for one image."""
        column = COLUMNS[self.column]
        if self.measure in (CLEAN, NO_PRIOR, SOLVER_RUN):
            return column.forward
        if self.measure in (AUDIT, PROVED):
            is_proof = self.measure == PROVED
            return _PROOF_MILLISECONDS if is_proof else _AUDIT_GRADIENTS * column.gradient
        step = GRADIENT_MILLISECONDS.get(self.substitute or "", COLUMNS[self.attacked].gradient)
        return column.forward + self.steps * step

    @property
    def papers_images(self) -> int:
        if not self.substitute:
            return TEST_IMAGES
        return TEST_IMAGES - HOLDOUT if self.measure == FGSM else BLACK_BOX_PGD_IMAGES


@dataclass(frozen=True)
class Scale:
    """How large a run is."""

    cell_seconds: float = 1.5
    """A cell gets about as many images as two cores manage in this time."""
    full: bool = False
    """The paper's counts, and audits of the GAN models and Defense-GAN."""
    limit: int | None = None

    def images(self, cell: Cell) -> int:
        # At the paper's counts, the published solver and the audits would take days.
        is_sampled = cell.column == PUBLISHED or cell.measure == AUDIT
        is_solver_run = cell.measure in (SOLVER_RUN, NO_PRIOR)
        turns = _SOLVER_TURNS if is_solver_run else _GAN_TURNS if cell.column == GAN else 1
        seconds = max(turns * self.cell_seconds, 300 * self.full)
        affordable = max(1000 * seconds / cell.milliseconds, _LEAST_IMAGES.get(cell.measure, 10))
        count = cell.papers_images
        if affordable < count and (is_sampled or not self.full):
            count = max(size for size in _ROUND_COUNTS if size <= affordable)
        return min(count, self.limit or count)

    def includes(self, cell: Cell) -> bool:
        if cell.measure == PROVED:
            return cell.column in ATLASES
        if cell.measure == AUDIT:
            return cell.column != PUBLISHED and (self.full or cell.column not in (GAN, DEFENSE_GAN))
        return True
