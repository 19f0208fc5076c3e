"""The part of an audit that runs on a sample: the checks, and accuracy against the radius."""

from dataclasses import dataclass

from torch import Tensor

from preimage.attacks.referee import Referee
from preimage.auditing.effort import Effort
from preimage.auditing.plan import Attack, adaptive_attack, plain_attack, propose
from preimage.auditing.views import View
from preimage.protocols import Certifies
from preimage.threat import Threat

FRACTIONS = (0.25, 0.5, 0.75, 1.0, 1.5, 2.0)


@dataclass(frozen=True)
class Sweep:
    """Each sampled image's accuracy `[N]` at each radius, from one short attack there."""

    radii: list[float]
    plain: list[Tensor]
    adaptive: list[Tensor]
    proved: list[Tensor] | None


def sweep(referee: Referee, view: View, effort: Effort, prover: Certifies | None) -> Sweep:
    """`referee` keeps whatever is found within its own threat."""
    threat = referee.threat
    limit = threat.unbounded(referee.x.shape[1:].numel()).radius
    fractions = FRACTIONS if effort.restarts else FRACTIONS[1::2]
    threats = [t for t in map(threat.scaled, fractions) if t.radius < limit or t == threat]

    def accuracies(name: str, attack: Attack) -> list[Tensor]:
        rows = [referee.clean]
        for within in threats:
            rows.append(rows[-1].clone())
            index = (rows[-1] > 0).nonzero()[:, 0]
            found = propose(attack, referee.x[index], referee.y[index], within, referee.batch_size)
            if within.radius <= threat.radius:
                referee.judge(name, found, index)
            rows[-1][index] = rows[-1][index].minimum(referee.measure(found, referee.y[index]))
        return rows

    plain = accuracies("plain PGD", plain_attack(referee.model, referee.draws > 1, effort))
    adaptive = accuracies(f"PGD ({view.name})", adaptive_attack(view, effort.steps))
    threats.insert(0, Threat(threat.norm, 0))
    proved = None
    if prover:
        proved = [
            referee.clean * prover.certify(referee.x, exactly(t)).to(referee.clean) for t in threats
        ]
    return Sweep([within.radius for within in threats], plain, adaptive, proved)


def exactly(threat: Threat) -> str:
    """The threat as text, with every digit of its radius."""
    return f"{threat.norm}:{threat.radius!r}"
