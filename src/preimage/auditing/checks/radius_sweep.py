"""The part of an audit that runs on a sample: the checks, and accuracy against the radius."""

import torch
from torch import Tensor

from preimage.attacks.referee import Referee
from preimage.auditing.effort import Effort
from preimage.auditing.gradients.views import View
from preimage.auditing.stages.plan import Attack, adaptive_attack, plain_attack, propose
from preimage.protocols import Certifies

FRACTIONS = (0.25, 0.5, 0.75, 1.0, 1.5, 2.0)


def sweep(
    referee: Referee, view: View, effort: Effort, prover: Certifies | None
) -> tuple[list[float], dict[str, Tensor]]:
    """Radii, and each image's accuracies `[radii, N]`, from one short attack at each radius.

    `referee` keeps whatever is found within its own threat.
    """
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
    threats.insert(0, threat.scaled(0))
    lines = {"plain": plain, "adaptive": adaptive}
    if prover:
        lines["proved"] = [
            referee.clean * prover.certify(referee.x, str(t)).to(referee.clean) for t in threats
        ]
    curves = {f"{name} by radius": torch.stack(rows).cpu() for name, rows in lines.items()}
    return [within.radius for within in threats], curves
