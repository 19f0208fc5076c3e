"""The atlas classifier: exact inversion, and a proof with every prediction."""

import math
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from preimage.atlas.charts import Charts
from preimage.atlas.encoders.tone_curve import ToneCurve
from preimage.atlas.proofs.prover import Prover
from preimage.atlas.proofs.quick_bounds import combine_rows
from preimage.atlas.shortlist import Shortlist
from preimage.data.pictures.preparation import Preparation
from preimage.errors import require
from preimage.inversion.classifier import Inversion, InversionClassifier
from preimage.inversion.objective import PRIOR_WEIGHT
from preimage.runtime.kernels import full_precision, is_exact
from preimage.runtime.seeds import generator_for
from preimage.threats import Threat

_CHUNK_ELEMENTS = 2_000_000
_PROOF_ELEMENTS = 1_000_000
# Below these sizes, the exhaustive search is over before a shortlist has paid for itself.
_SHORTLIST_CLASSES, _SHORTLIST_WEIGHTS, _SHORTLIST_IMAGES = 50, 1_000_000, 256
_SHORTLIST_SCORES = 4_000_000


class AtlasClassifier(InversionClassifier):
    """A class is a union of flat charts, and the closest image on each has a closed form."""

    kind = "atlas"
    mean: Tensor
    basis: Tensor | None
    centres: Tensor
    directions: Tensor

    def __init__(
        self,
        tensors: dict[str, Tensor],
        curve: ToneCurve,
        classes: Sequence[str],
        preparation: Preparation,
    ) -> None:
        super().__init__(classes, preparation)
        self.curve = curve
        for name in ("mean", "basis", "centres", "directions"):
            self.register_buffer(name, tensors.get(name))
        self._charts: Charts | None = None
        self._shortlist: tuple[Charts, Shortlist | None] | None = None
        self.eval()

    @property
    def charts(self) -> Charts:
        """The stored weights, made orthogonal again. Predictions and proofs both use these."""
        if self._charts is None:
            is_precise = self.centres.dtype in (torch.float32, torch.float64)
            require(is_precise, "an atlas runs in float32 or float64, which its proofs cover")
            is_finite = all(weight.isfinite().all() for weight in self.buffers())
            require(is_finite, "the atlas has weights that are NaN or infinite")
            with torch.inference_mode(False), torch.no_grad(), full_precision(self.device):
                parts = self.mean, self.basis, self.centres, self.directions
                self._charts = Charts(len(self.classes), *parts).orthogonalised()
        return self._charts

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self._charts = None
        return super()._apply(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._charts = None
        super()._load_from_state_dict(*args, **kwargs)

    def stored(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        return {"curve": asdict(self.curve)}, self.state_dict()

    @classmethod
    def restore(
        cls,
        settings: dict[str, Any],
        tensors: dict[str, Tensor],
        classes: Sequence[str],
        preparation: Preparation,
    ) -> "AtlasClassifier":
        return cls(tensors, ToneCurve(**settings["curve"]), classes, preparation)

    @property
    def chunk_size(self) -> int:
        return max(32, _CHUNK_ELEMENTS // max(self.charts.offsets.numel(), len(self.charts.mean)))

    def query(self, x: Tensor) -> Tensor:
        return self.curve(x)

    def losses(self, x: Tensor) -> Tensor:
        charts = self.charts
        centred = x.flatten(1) - charts.mean
        scores = charts.scores(charts.to_basis(centred)).unflatten(1, (charts.classes, -1))
        return scores.amin(2).add_(centred.square_().sum(1, keepdim=True))

    def leading(self, x: Tensor, places: int) -> Tensor:
        charts = self.charts
        is_large = (
            charts.classes >= _SHORTLIST_CLASSES and charts.rows.numel() >= _SHORTLIST_WEIGHTS
        )
        if not (is_large and charts.rank and places < charts.classes):
            return super().leading(x, places)
        size = max(_SHORTLIST_IMAGES, _SHORTLIST_SCORES // len(charts.centres))
        x = self.query(self._checked(x))
        return self._by_chunk(x, lambda part: [self._leading_losses(part, places)], size)[0].neg_()

    def _leading_losses(self, x: Tensor, places: int) -> Tensor:
        charts, losses = self.charts, None
        if len(x) >= _SHORTLIST_IMAGES:
            points, lengths = self._by_chunk(x, self._placed, _SHORTLIST_IMAGES)
            if self._shortlist is None or self._shortlist[0] is not charts:
                self._shortlist = charts, Shortlist.suited_to(charts, points[:32])
            if shortlist := self._shortlist[1]:
                losses = shortlist.class_scores(points, places, charts.rounding_margin(lengths))
        if losses is None:
            return self._by_chunk(x, lambda part: [self.losses(part)])[0]
        return losses.add_(lengths.square()[:, None])

    def _placed(self, x: Tensor) -> list[Tensor]:
        """The coordinates `[N, D]` of `query` images, and their distances `[N]` from the mean."""
        centred = x.flatten(1) - self.charts.mean
        return [self.charts.to_basis(centred), torch.linalg.vector_norm(centred, dim=1)]

    def _solve(self, x: Tensor) -> Inversion:
        charts = self.charts
        centred = x.flatten(1) - charts.mean
        projected = charts.project(charts.to_basis(centred))
        scores = projected[:, -1] - projected[:, :-1].square().sum(1)
        least, best = scores.view(len(x), charts.classes, -1).min(2)
        chosen = best + charts.per_class * torch.arange(charts.classes, device=x.device)
        along = projected[:, :-1].gather(2, chosen[:, None].expand(-1, charts.rank, -1)).mT
        latents = along * ((1 - charts.sigma_squared[chosen]) / PRIOR_WEIGHT).sqrt()
        losses = least + centred.square_().sum(1, keepdim=True)
        return Inversion(losses, latents, self._draw(chosen, along))

    def _draw(self, chosen: Tensor, along: Tensor) -> Tensor:
        """The images μ + Wᵀ `along [..., r]` on the `chosen [...]` charts."""
        charts = self.charts
        points = charts.centres[chosen] + combine_rows(charts, chosen, along)
        return charts.to_pixels(points).add_(charts.mean).unflatten(-1, self.input_shape)

    def generate(self, labels: Tensor, seed: int = 0) -> Tensor:
        charts, random = self.charts, generator_for(seed)
        chosen = torch.randint(charts.per_class, labels.shape, generator=random).to(self.device)
        chosen += labels.to(self.device) * charts.per_class
        latents = torch.randn(len(labels), charts.rank, generator=random).to(self._anchor)
        along = latents * (PRIOR_WEIGHT / (1 - charts.sigma_squared[chosen])).sqrt()
        return self._draw(chosen, along).clamp(0, 1)

    @property
    def has_proofs(self) -> bool:
        return True

    def certify(self, x: Tensor, threat: str | Threat) -> Tensor:
        """bool `[N]`: True only where no image in [0, 1] within `threat` of x gets another label.

        The label is this model's prediction, right or wrong. False means "not proved".
        """
        parsed = Threat.parse(threat)
        return self._prove(x, parsed.norm, lambda prover: prover.certify(parsed.radius))

    def radius(self, x: Tensor, norm: str = "l2") -> Tensor:
        """`[N]`: the largest radius in `norm` at which the guarantee of `certify` is proved."""
        return self._prove(x, Threat.kind(norm).norm, Prover.radius)

    def _prove(self, x: Tensor, norm: str, ask: Callable[[Prover], Tensor]) -> Tensor:
        def prove(part: Tensor) -> list[Tensor]:
            require(
                is_exact(self.device),
                "proofs need true float32 products, which the environment has switched off: "
                "unset NVIDIA_TF32_OVERRIDE and any ONEDNN_ or DNNL_DEFAULT_FPMATH_MODE",
            )
            charts, inside = self.charts.with_float64, part.clamp(0, 1)
            proved = ask(Prover(charts, self.curve, norm, inside.flatten(1).to(charts.mean)))
            proved = proved.to(part.device)
            # A proof covers [0, 1], and an image just outside it may have another label.
            if not torch.equal(inside, part):
                proved *= self.predict(inside) == self.predict(part)
            return [proved]

        width = max(len(self.charts.centres), math.prod(self.input_shape))
        return self._by_chunk(self._checked(x), prove, max(32, _PROOF_ELEMENTS // width))[0]
