"""Box-constrained L-BFGS (Szegedy et al., 2014)."""

from typing import Any

import torch
from torch import Tensor

from preimage.attacks.best import Best
from preimage.attacks.gradient import climb
from preimage.attacks.losses import Loss, margin
from preimage.targets.calls import Model, checked, scores_of
from preimage.threats import Threat


def lbfgs(
    model: Model,
    x: Tensor,
    y: Tensor,
    threat: str | Threat,
    *,
    loss: Loss = margin,
    targets: Tensor | None = None,
    steps: int = 20,
    searches: int = 8,
) -> Tensor:
    """Minimise c ‖δ‖² − loss with pixels in [0, 1], and search for the c that fills the threat.

    An L∞ threat is itself a box, so it needs neither the penalty nor the search.
    """
    from scipy import optimize

    x, y, threat = checked(x, y, threat)
    if not len(x) or not threat.radius:
        return x
    reach = threat.radius if threat.is_box else 1
    low, high = (x - reach).clamp(min=0), (x + reach).clamp(max=1)
    # SciPy's L-BFGS-B solves one problem, so the batch is one sum; the images stay independent.
    bounds = optimize.Bounds(*(side.flatten().double().numpy(force=True) for side in (low, high)))

    def solve(weights: Tensor) -> Tensor:
        def value_and_gradient(flat: Any) -> tuple[float, Any]:
            point = torch.tensor(flat).to(x).view_as(x)
            scores, gradient = climb(model, point, lambda s: loss(s, y, targets))
            change = point - x
            pull = weights.view(-1, 1, 1, 1) * change
            value = (pull * change).sum() - loss(scores, y, targets).nan_to_num().sum()
            return float(value), (2 * pull - gradient).flatten().double().numpy(force=True)

        start = x.flatten().double().numpy(force=True)
        options = {"maxiter": steps}
        found = optimize.minimize(
            value_and_gradient, start, jac=True, method="L-BFGS-B", bounds=bounds, options=options
        )
        return torch.tensor(found.x).to(x).view_as(x)

    if threat.is_box:
        return threat.project(solve(x.new_zeros(len(x))), x)
    _, gradient = climb(model, x, lambda s: loss(s, y, targets))
    weights = threat.size(gradient).clamp(min=1e-6) / (2 * threat.radius)
    best = Best(x, y)
    best.offer(x, scores_of(model, x))
    for _ in range(searches):
        point = solve(weights)
        weights = weights * (threat.size(point - x) / threat.radius).clamp(0.25, 4)
        point = threat.project(point, x)
        best.offer(point, scores_of(model, point))
    return best.points
