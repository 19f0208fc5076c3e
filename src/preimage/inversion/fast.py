"""The fast solver: quasi-Newton steps from good starts, for the classes that can still win."""

from dataclasses import dataclass

import torch
from torch import Tensor

from preimage.errors import require
from preimage.inversion.objective import Problem
from preimage.inversion.paper import best_start

_LONGEST_STEP = 2.0


@dataclass(frozen=True)
class FastSolver:
    steps: int = 10
    """The most steps that a start gets."""
    starts: int = 1
    """For each class. The encoder's guess, if there is an encoder, is the first."""
    hope: float = 0.35
    """The share of its loss that a start might still shed, at first; it shrinks with each step.

    A start is dropped when even that would not make it the winner. `inf` drops none.
    """

    def __post_init__(self) -> None:
        require(self.steps >= 0 and self.starts >= 1, "steps must be 0 or more, starts 1 or more")
        require(self.hope >= 0, "hope must be 0 or more")

    def solve(self, problem: Problem, x: Tensor, starts: Tensor, spreads: Tensor) -> Tensor:
        """The best latent `[N, classes, d]` for `x [N, C, H, W]`, from `[N, classes, S, d]`.

        `spreads`, shaped like `starts`, is the scale of each coordinate.
        """
        count, classes, tries, size = starts.shape
        rows = torch.arange(count * classes * tries, device=x.device)
        images, labels = rows // (classes * tries), rows // tries % classes
        latents = starts.reshape(-1, size).clone()
        losses = problem.losses(x[images], latents, labels).nan_to_num(torch.inf)

        def contenders(rows: Tensor, step: int) -> Tensor:
            lead = losses.view(count, -1).amin(1)[images[rows]]
            hope = self.hope * (1 - step / (self.steps + 1)) ** 2
            return (losses[rows] * (1 - hope) <= lead).nonzero()[:, 0]

        rows = contenders(rows, 0)
        spreads = spreads.reshape(-1, size)[rows]
        search = _Bfgs(problem, x[images[rows]], latents[rows], labels[rows], spreads)
        for step in range(1, self.steps + 1):
            search.step()
            losses[rows], latents[rows] = search.losses, search.latents
            if len(kept := contenders(rows, step)) < len(rows):
                rows = rows[kept]
                search.keep(kept)
        return best_start(losses.view(starts.shape[:3]), latents.view(starts.shape))


class _Bfgs:
    """BFGS on every row at once. A step that does not help is shortened, so no loss ever rises."""

    def __init__(self, problem: Problem, x: Tensor, z: Tensor, c: Tensor, spreads: Tensor) -> None:
        self.problem, self.x, self.latents, self.labels = problem, x, z, c
        self.losses, self.gradients = problem.losses_and_gradients(x, z, c)
        self.lengths = torch.ones_like(self.losses)
        # At a variational optimum, the squared spreads are the inverse of the Hessian's diagonal.
        self.inverse_hessians = torch.diag_embed(spreads.square())

    def keep(self, rows: Tensor) -> None:
        for name, value in vars(self).items():
            if isinstance(value, Tensor):
                setattr(self, name, value[rows])

    def _apply(self, vectors: Tensor) -> Tensor:
        return (vectors[:, None] @ self.inverse_hessians)[:, 0]

    def step(self) -> None:
        move = self._apply(self.gradients)
        limit = _LONGEST_STEP / torch.linalg.vector_norm(move, dim=1).clamp(min=_LONGEST_STEP)
        move *= -(self.lengths * limit)[:, None]
        tried = self.latents + move
        losses, gradients = self.problem.losses_and_gradients(self.x, tried, self.labels)

        change = gradients - self.gradients
        curvature = (move * change).sum(1, keepdim=True)
        is_convex = curvature > 0.02 * move.square().sum(1, keepdim=True) + 1e-30
        inverse = curvature.reciprocal().where(is_convex, 0)
        change = change.where(is_convex, 0)
        scaled = self._apply(change)
        other = inverse * (
            (1 + inverse * (change * scaled).sum(1, keepdim=True)) / 2 * move - scaled
        )
        self.inverse_hessians.baddbmm_(torch.stack([move, other], 2), torch.stack([other, move], 1))

        is_better = losses <= self.losses
        self.lengths = torch.where(is_better, (2 * self.lengths).clamp(max=1), self.lengths / 2)
        self.losses = losses.where(is_better, self.losses)
        self.latents = tried.where(is_better[:, None], self.latents)
        self.gradients = gradients.where(is_better[:, None], self.gradients)
