"""The audit of one shard of the images, which needs nothing from any other."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from preimage.attacks.referee import Referee
from preimage.auditing.effort import Effort
from preimage.auditing.gradients.diagnosis import Diagnosis
from preimage.auditing.results.png_export import eight_bit
from preimage.auditing.stages.plan import Plan
from preimage.errors import BrokenCertificate
from preimage.protocols import Certifies, Rejects
from preimage.shards.result_store import Result
from preimage.targets.calls import scores_of
from preimage.threats import Threat


@dataclass(frozen=True)
class Job:
    """What all shards of an audit share."""

    model: nn.Module
    threat: Threat
    effort: Effort
    draws: int
    batch_size: int
    prover: Certifies | None

    def referee(self, x: Tensor, y: Tensor) -> Referee:
        return Referee(self.model, x, y, self.threat, draws=self.draws, batch_size=self.batch_size)


def audit_shard(
    job: Job,
    diagnosis: Diagnosis,
    x: Tensor,
    y: Tensor,
    index: Tensor,
    pool: Tensor,
    earlier: Referee | None,
) -> Result:
    """`index` numbers the images for messages. `earlier` has judged the same ones for the checks.

    Each tensor of the result has one row an image.
    """
    referee = job.referee(x, y)
    proved = torch.zeros_like(y, dtype=torch.bool)
    if job.prover:
        parts = [job.prover.certify(part, str(job.threat)) for part in x.split(job.batch_size)]
        proved = torch.cat(parts).to(proved) & (referee.clean == 1)
    plan = Plan(referee, diagnosis, job.effort, proved)
    plan.run_plain()
    plain = referee.outcomes()
    for name in dict.fromkeys(earlier.attacks) if earlier else ():
        if earlier and name:
            rows = torch.tensor([i for i, found in enumerate(earlier.attacks) if found == name])
            referee.judge(name, earlier.adversarials[rows], rows.to(y.device))
    if job.threat.radius:
        plan.run_adaptive(pool)

    if len(broken := (proved & (referee.accuracy < 0.5)).nonzero()[:, 0]):
        first = int(broken[0])
        raise BrokenCertificate(
            f"BROKEN CERTIFICATE: the model certified image {int(index[first])} at {job.threat}, "
            f"but {referee.attacks[first]} changed its label; do not trust this model's proofs"
        )
    levels, has_png = eight_bit(referee, diagnosis.views[0], job.effort.steps)
    columns = {
        "clean": referee.clean,
        "plain": plain,
        "robust": referee.outcomes(),
        "proved": proved,
        "rejected": referee.rejected(x),
        "predictions": scores_of(job.model, referee.adversarials, job.batch_size).argmax(1),
        "adversarials": referee.adversarials,
        "levels": levels,
        "has_png": has_png,
    }
    has_detector = isinstance(job.model, Rejects)
    values = {"attacks": referee.attacks, "tally": plan.tally, "has_detector": has_detector}
    return Result(values, {name: column.cpu() for name, column in columns.items()})
