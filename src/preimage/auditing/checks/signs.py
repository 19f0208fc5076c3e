"""The five signs of gradient masking (Athalye et al., 2018), tested with plain attacks."""

from functools import partial

import torch
from torch import Tensor

from preimage import attacks
from preimage.attacks.batches import Attack, propose
from preimage.auditing.checks.check import Check
from preimage.auditing.results.statistics import is_clearly_above
from preimage.auditing.stages.gradient import plain_attack
from preimage.auditing.stages.search import Search
from preimage.targets.target import Access
from preimage.threats import Threat

# Sound models show small differences too, so a sign must clear this share as well as the noise.
_MARGINS = {
    "one step beats many": 0.05,
    "black box beats white box": 0.1,
    "an unbounded attack fails": 0.05,
    "random sampling succeeds where gradients did not": 0.05,
    "a larger radius does not help": 0.05,
}
_STEPS = 20


def run_signs(search: Search) -> list[Check]:
    """On a sample of the images that the model gets right, once plain PGD has run on them.

    Each sign is a failure of PGD, so only its survivors are attacked again.
    """
    referee, threat, model = search.referee, search.threat, search.target
    sample = (referee.clean >= 0.5).nonzero()[: search.effort.sample, 0]
    index, count = sample[referee.accuracy[sample] >= 0.5], len(sample)
    if threat.is_spatial:
        return _not_run("a sweep of poses uses no gradient")
    if model.offers < Access.GRADIENTS:
        return _not_run("the model offers no gradient")
    # A detector is no fault of the gradient, so every mistake counts here.
    index = index[
        referee.measure(search.best.points[index], search.y[index], rejection=None) >= 0.5
    ]
    if not len(index):
        return _not_run(f"none of {count} right answers is left after plain PGD")
    x, y, broken = search.x[index], search.y[index], count - len(index)

    def success(name: str, attack: Attack, within: Threat = threat) -> Tensor:
        found = propose(attack, x, y, within, referee.batch_size)
        if within == threat:
            referee.judge(name, found, index)
        return 1 - referee.measure(found, y, rejection=None)

    def share(values: Tensor) -> float:
        return float(values.sum()) / count

    # These start at the clean image: from a random start, noise alone would do the work.
    def from_clean(x: Tensor, y: Tensor, within: Threat) -> Tensor:
        return plain_attack(search)(x, y, within, start=x, steps=_STEPS)

    queries = 30 if search.diagnosis.is_sound or not search.effort.level else 300
    one = success("FGSM", partial(attacks.fgsm, model))
    black = success("Square", partial(attacks.square, model, queries=queries))
    sampled = success(
        "random sampling", partial(attacks.random_sampling, model, samples=queries // 3)
    )
    everything = threat.unbounded(x.shape[1:].numel())
    wider = [min(threat.scaled(f), everything, key=lambda t: t.radius) for f in (2, 4)]
    twice, fourfold, unbounded = (success("BIM", from_clean, t) for t in (*wider, everything))
    ladder = dict(zip((*wider, everything), (twice, fourfold, unbounded), strict=True))
    signs = [
        (one, f"FGSM broke {share(one):.0%} more"),
        (black, f"Square with {queries} queries broke {share(black):.0%} more"),
        (1 - unbounded, f"gradient ascent with no bound left {share(1 - unbounded):.0%} unbroken"),
        (sampled, f"{queries // 3} random points broke {share(sampled):.0%} more"),
        (
            1 - unbounded if share(unbounded) <= 0.05 else torch.relu(twice - fourfold),
            "gradient ascent broke "
            + ", ".join(f"{share(more):.0%} more at {t.radius:.3g}" for t, more in ladder.items()),
        ),
    ]
    start = f"Of {count} images, PGD broke {broken / count:.0%}; "
    return [
        Check(name, is_clearly_above(share(excess), count, margin), f"{start}{evidence}.")
        for (name, margin), (excess, evidence) in zip(_MARGINS.items(), signs, strict=True)
    ]


def _not_run(reason: str) -> list[Check]:
    return [Check(name, False, f"Not run: {reason}.") for name in _MARGINS]
