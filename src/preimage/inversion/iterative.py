"""A classifier that inverts any conditional generator by iteration."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from preimage.data.pictures.preparation import Preparation
from preimage.errors import Error, first_line, require
from preimage.inversion.classifier import Inversion, InversionClassifier
from preimage.inversion.fast import FastSolver
from preimage.inversion.objective import PAPER_BETA, Problem, objective, prior_weight
from preimage.inversion.paper import PaperSolver
from preimage.runtime.seeds import generator_for

Solver = FastSolver | PaperSolver

# Without an encoder the starts are blind: more are needed, and none can be ruled out at once.
_BLIND_SOLVER = FastSolver(steps=40, starts=4, hope=1.5)
_CHUNK_ELEMENTS = 2_000_000
_MAX_LATENT_SIZE = 2048


class IterativeClassifier(InversionClassifier):
    """Classifies by inverting `generator(z [M, d], c [M]) -> [M, C, H, W]`.

    The optional `encoder(x [N, C, H, W], c [N, k])` returns latents and their spreads, both
    `[N, k, d]`, from which the fast solver starts.
    """

    kind = "custom"

    def __init__(
        self,
        generator: nn.Module,
        latent_size: int,
        classes: Sequence[str],
        preparation: Preparation,
        encoder: nn.Module | None = None,
    ) -> None:
        super().__init__(classes, preparation)
        self.generator, self.encoder, self.latent_size = generator, encoder, latent_size
        self.configure()
        self.eval()

    def configure(
        self,
        solver: str | Solver = "fast",
        *,
        steps: int | None = None,
        starts: int | None = None,
        beta: float = PAPER_BETA,
        seed: int = 0,
    ) -> None:
        """Choose the solver. `steps`, `starts` and `beta` are the paper's T, N and β."""
        named: dict[str, Solver] = {
            "fast": _BLIND_SOLVER if self.encoder is None else FastSolver(),
            "paper": PaperSolver(),
        }
        if not isinstance(solver, Solver):
            require(solver in named, f"unknown solver {solver!r}: use fast or paper")
            solver = named[solver]
        require(0 <= beta < math.inf, f"beta must be 0 or more, not {beta}")
        self.solver: Solver = replace(
            solver,
            steps=solver.steps if steps is None else steps,
            starts=solver.starts if starts is None else starts,
        )
        self.beta, self.seed = beta, seed
        # One draw for each start, so that fewer starts are a prefix of more.
        shape = (len(self.classes), self.latent_size)
        draws = [generator_for(seed, "start", index) for index in range(self.solver.starts)]
        self._random_starts = torch.stack([torch.randn(shape, generator=g) for g in draws], 1)

    def train(self, mode: bool = True) -> "IterativeClassifier":
        # Batch statistics or dropout in the generator would tie an answer to its neighbours.
        super().train(False)
        self.training = mode
        return self

    @property
    def chunk_size(self) -> int:
        per_row = math.prod(self.input_shape) + self.latent_size**2
        return max(1, _CHUNK_ELEMENTS // (per_row * len(self.classes) * self.solver.starts))

    def decode(self, latents: Tensor, labels: Tensor) -> Tensor:
        """`G(z, c)`: `[M, C, H, W]`, differentiable in `latents [M, d]`."""
        return self.generator(latents, labels).reshape(-1, *self.input_shape)

    def generate(self, labels: Tensor, seed: int = 0) -> Tensor:
        latents = torch.randn(len(labels), self.latent_size, generator=generator_for(seed))
        with torch.no_grad():
            return self.decode(latents.to(self._anchor), labels.to(self.device))

    def history(self, x: Tensor, steps: Sequence[int]) -> Tensor:
        """`[N, steps, classes, starts]`: the paper's solver's losses after each of `steps`."""
        solver, problem = self.solver, Problem(self.decode, prior_weight(self.beta))
        if not isinstance(solver, PaperSolver) or max(steps) > solver.steps:
            raise Error(f"a history needs solver='paper', with {max(steps)} steps or more")

        def losses(part: Tensor) -> list[Tensor]:
            return [solver.descend(problem, part, self._starts_for(part), steps)[0]]

        return self._by_chunk(self._checked(x), losses)[0]

    def _starts_for(self, x: Tensor) -> Tensor:
        return self._random_starts.to(x).repeat(len(x), 1, 1, 1)

    def stored(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        raise Error("a wrapped generator is your own code: save its weights, and wrap it again")

    def _quick_networks(self) -> tuple[nn.Module, nn.Module | None]:
        """The generator and encoder that the fast solver searches with."""
        return self.generator, self.encoder

    def _solve(self, x: Tensor) -> Inversion:
        weight = prior_weight(self.beta)
        labels = torch.arange(len(self.classes), device=x.device).expand(len(x), -1)
        starts = self._starts_for(x)
        if isinstance(self.solver, PaperSolver):
            latents = self.solver.solve(Problem(self.decode, weight), x, starts)
        else:
            generator, encoder = self._quick_networks()
            spreads = torch.full_like(starts, 0.5)
            if encoder is not None:
                starts[:, :, 0], spreads[:, :, 0] = encoder(x, labels)
            problem = Problem(lambda z, c: generator(z, c).reshape(-1, *x.shape[1:]), weight)
            latents = self.solver.solve(problem, x, starts, spreads)
        # Whatever precision found the latents, the losses come from the generator itself.
        images = self.decode(latents.flatten(0, 1), labels.flatten()).unflatten(0, labels.shape)
        return Inversion(objective(x[:, None], images, latents, weight), latents, images)


def wrap(
    generator: nn.Module,
    *,
    latent_size: int,
    classes: int | Sequence[str],
    encoder: nn.Module | None = None,
    solver: str | Solver = "fast",
    **solver_settings: Any,
) -> IterativeClassifier:
    """A classifier that inverts your own generator.

    Args:
        generator: `(z [M, latent_size], c [M]) -> [M, C, H, W]` in [0, 1], for standard normal z.
        latent_size: The length of z.
        classes: Their names or their number; c holds their indices.
        encoder: Gives the fast solver its starts, as `IterativeClassifier` describes.
        solver: `fast`, `paper` or a solver.
        solver_settings: `steps`, `starts`, `beta` and `seed`.

    Returns:
        The classifier, in eval mode.

    Raises:
        Error: The generator fails, or its output or a setting is not valid.
    """
    require(isinstance(generator, nn.Module), "the generator must be a torch.nn.Module")
    require(0 < latent_size <= _MAX_LATENT_SIZE, f"latent_size must be 1 to {_MAX_LATENT_SIZE}")
    names = [str(index) for index in range(classes)] if isinstance(classes, int) else list(classes)
    weights = [t for t in (*generator.parameters(), *generator.buffers()) if t.is_floating_point()]
    like = weights[0] if weights else torch.empty(0)
    try:
        with torch.no_grad():
            labels = torch.tensor([0, len(names) - 1], device=like.device)
            sample = generator.eval()(like.new_zeros(2, latent_size), labels)
    except Exception as error:
        raise Error(
            f"the generator fails on z [2, {latent_size}] and classes [2]: {first_line(error)}"
        ) from error
    require(
        isinstance(sample, Tensor) and sample.dim() == 4,
        "the generator must return a tensor of images, [M, C, H, W]",
    )
    if _looks_like_tanh(sample):
        raise Error("the generator's images span [-1, 1]: return (images + 1) / 2")
    _, channels, height, width = sample.shape
    model = IterativeClassifier(
        generator, latent_size, names, Preparation((channels, height, width)), encoder
    )
    model._anchor = like.new_empty(0)
    model.configure(solver, **solver_settings)
    return model


def _looks_like_tanh(images: Tensor) -> bool:
    """A linear generator may overshoot [0, 1]; one that saturates at −1 is on another scale."""
    return bool(images.abs().max() <= 1 and (images < -0.9).float().mean() > 0.05)
