"""The five signs of hidden gradients (Athalye et al., 2018), tested with plain attacks."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from preimage import attacks
from preimage.attacks.libraries import square_fits
from preimage.attacks.referee import Referee
from preimage.auditing.effort import Effort
from preimage.auditing.results.statistics import is_clearly_above
from preimage.auditing.stages.plan import Attack, plain_attack, propose
from preimage.threats import Threat

# Sound models show small differences too, so a sign must clear this share as well as the noise.
_MARGIN = 0.05
_BLACK_BOX_MARGIN = 0.1


@dataclass(frozen=True)
class Check:
    name: str
    fired: bool
    """True is a sign of hidden gradients; for the self-test, that the attacks failed it."""
    evidence: str


def run_checks(referee: Referee, effort: Effort) -> list[Check]:
    """On the images that `referee`'s model gets right. It keeps whatever the checks find."""
    model, threat, index = referee.model, referee.threat, (referee.clean >= 0.5).nonzero()[:, 0]
    x, y, count = referee.x[index], referee.y[index], len(index)

    def success(name: str, attack: Attack, within: Threat = threat) -> Tensor:
        found = propose(attack, x, y, within, referee.batch_size)
        if within.radius <= threat.radius:
            referee.judge(name, found, index)
        # A detector is no gradient fault, so these count every mistake.
        return 1 - referee.measure(found, y, forgive_rejected=False)

    def mean(values: Tensor) -> float:
        return float(values.sum()) / max(count, 1)

    def check(name: str, excess: Tensor, evidence: str, margin: float = _MARGIN) -> Check:
        if not count:
            return Check(name, False, "not run: the model gets none of the sampled images right")
        return Check(
            name, is_clearly_above(mean(excess), count, margin), f"Of {count} images, {evidence}."
        )

    plain = plain_attack(model, referee.draws > 1, effort)
    many = success("plain PGD", plain)
    one = success("FGSM", partial(attacks.fgsm, model))
    queries = effort.screening_queries
    samples = queries // 3
    sampled = success("random sampling", partial(attacks.random_sampling, model, samples=samples))
    if square_fits(x, threat):
        black_name = f"Square with {queries} queries"
        black = success("Square", partial(attacks.square, model, queries=queries))
    else:
        black_name, black = "random sampling (Square needs square images in L2)", sampled

    # These start at the clean image: from a random start, noise alone would do the work.
    def from_clean(x: Tensor, y: Tensor, within: Threat) -> Tensor:
        return plain(x, y, within, start=x)

    everything = threat.unbounded(x.shape[1:].numel())
    radii = [
        threat,
        *(min(threat.scaled(f), everything, key=lambda t: t.radius) for f in (2, 4)),
    ]
    rising = [success("BIM", from_clean, within) for within in radii]
    unbounded = success("BIM", from_clean, everything)
    ladder = zip([*radii, everything], [*rising, unbounded], strict=True)
    is_flat = mean(unbounded - rising[0]) <= _MARGIN
    setback = 1 - unbounded if is_flat else torch.stack(rising[:-1]).amax(0) - rising[-1]

    by_pgd = f"PGD broke {mean(many):.0%}"
    missed = (sampled - many).clamp(min=0)
    return [
        check("one step beats many", one - many, f"FGSM broke {mean(one):.0%} and {by_pgd}"),
        check(
            "black box beats white box",
            black - many,
            f"{black_name} broke {mean(black):.0%} and {by_pgd}",
            _BLACK_BOX_MARGIN,
        ),
        check(
            "an unbounded attack fails",
            1 - unbounded,
            f"gradient ascent with no bound left {mean(1 - unbounded):.0%} unbroken",
        ),
        check(
            "random sampling succeeds where gradients did not",
            missed,
            f"{samples} random points broke {mean(missed):.0%} that PGD had not",
        ),
        check(
            "a larger radius does not help",
            setback,
            "gradient ascent broke "
            + ", ".join(f"{mean(s):.0%} at {t.radius:.3g}" for t, s in ladder),
        ),
    ]
