"""The atlas classifier: exact inversion, and a proof with every prediction."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor, nn

from preimage.atlas.charts import Charts
from preimage.atlas.encoders.base import Encoder
from preimage.atlas.encoders.kinds import ENCODERS
from preimage.atlas.novelty import PixelNovelty
from preimage.atlas.proofs import PROVERS
from preimage.atlas.proofs.feature_box import FeatureBoxProver
from preimage.atlas.proofs.l2 import FeatureL2Prover
from preimage.atlas.shortlist import Shortlist
from preimage.certificate import Certificate
from preimage.data.pictures.preparation import Preparation
from preimage.errors import require
from preimage.inversion.classifier import Inversion, InversionClassifier
from preimage.inversion.objective import PRIOR_WEIGHT
from preimage.runtime.kernels import full_precision, is_exact
from preimage.runtime.seeds import generator_for
from preimage.threats import L2, Linf, Threat

_PREFIX, _NOVELTY = "encoder.", "pixel_novelty."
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
        encoder: Encoder,
        classes: Sequence[str],
        preparation: Preparation,
    ) -> None:
        super().__init__(classes, preparation)
        self.encoder = encoder
        for name in ("mean", "basis", "centres", "directions"):
            self.register_buffer(name, tensors.get(name))
        own = {k.removeprefix(_NOVELTY): v for k, v in tensors.items() if k.startswith(_NOVELTY)}
        self.pixel_novelty = PixelNovelty(**own) if own else None
        self._charts: Charts | None = None
        self._shortlist: tuple[Charts, Shortlist | None] | None = None
        self.register_load_state_dict_post_hook(AtlasClassifier._forget_charts)
        self.requires_grad_(False).eval()

    @property
    def charts(self) -> Charts:
        """The stored weights, made orthogonal again. Predictions and proofs both use these."""
        # `.to()` replaces the buffers.
        if self._charts is None or self._charts.centres is not self.centres:
            is_precise = self.centres.dtype in (torch.float32, torch.float64)
            require(is_precise, "an atlas runs in float32 or float64, which its proofs cover")
            is_finite = all(weight.isfinite().all() for weight in self.state_dict().values())
            require(is_finite, "the atlas has weights that are NaN or infinite")
            with torch.inference_mode(False), torch.no_grad(), full_precision(self.device):
                parts = self.mean, self.basis, self.centres, self.directions
                self._charts = Charts(len(self.classes), *parts).orthogonalised()
        return self._charts

    def _forget_charts(self, _: object) -> None:
        self._charts = None

    def stored(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        settings, weights = self.encoder.stored()
        tensors = {k: v for k, v in self.state_dict().items() if not k.startswith(_PREFIX)}
        tensors |= {_PREFIX + name: weight for name, weight in weights.items()}
        return {"encoder": {"kind": self.encoder.kind, **settings}}, tensors

    @classmethod
    def restore(
        cls,
        settings: dict[str, Any],
        tensors: dict[str, Tensor],
        classes: Sequence[str],
        preparation: Preparation,
    ) -> "AtlasClassifier":
        # Format 1 has only a curve.
        described = dict(settings.get("encoder") or settings["curve"] | {"kind": "pixels"})
        weights = {k.removeprefix(_PREFIX): v for k, v in tensors.items() if k.startswith(_PREFIX)}
        encoder = ENCODERS[described.pop("kind")].restore(described, weights)
        return cls(tensors, encoder, classes, preparation)

    @property
    def chunk_size(self) -> int:
        return max(32, _CHUNK_ELEMENTS // max(self.charts.offsets.numel(), len(self.charts.mean)))

    def query(self, x: Tensor) -> Tensor:
        return self.encoder(x)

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
            points, lengths = self._by_chunk(x, self._coordinates, _SHORTLIST_IMAGES)
            if self._shortlist is None or self._shortlist[0] is not charts:
                self._shortlist = charts, Shortlist.suited_to(charts, points[:32])
            if shortlist := self._shortlist[1]:
                losses = shortlist.class_scores(points, places, charts.rounding_margin(lengths))
        if losses is None:
            return self._by_chunk(x, lambda part: [self.losses(part)])[0]
        return losses.add_(lengths.square()[:, None])

    def _coordinates(self, x: Tensor) -> list[Tensor]:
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
        return Inversion(losses, latents, self._decode(chosen, along))

    def _decode(self, chosen: Tensor, along: Tensor) -> Tensor:
        """The features μ + Wᵀ `along [..., r]` on the `chosen [...]` charts."""
        charts = self.charts
        points = charts.centres[chosen] + charts.combine(chosen, along)
        features = charts.to_pixels(points).add_(charts.mean)
        return features.unflatten(-1, self.input_shape) if self.encoder.is_pixelwise else features

    def invert(self, x: Tensor) -> Inversion:
        return self._pictured(super().invert(x), self._checked(x))

    def _pictured(self, found: Inversion, x: Tensor) -> Inversion:
        """With images in place of the closest features."""
        if self.encoder.is_pixelwise:
            return found
        count, classes = found.losses.shape
        labels = torch.arange(classes, device=self.device).repeat(count)
        starts = x.detach().repeat_interleave(classes, 0)
        images = self.encoder.images(found.images.flatten(0, 1), labels, starts)
        return replace(found, images=images.unflatten(0, (count, classes)))

    def seen(self, x: Tensor) -> Tensor:
        return self.encoder(x) if self.encoder.is_pixelwise else x

    def novelty(self, x: Tensor, scores: Tensor) -> Tensor:
        if self.pixel_novelty:
            return self.pixel_novelty(x, -scores.amax(1))
        return super().novelty(x, scores) if self.encoder.is_pixelwise else -scores.amax(1)

    def generate(self, labels: Tensor, seed: int = 0) -> Tensor:
        charts, random = self.charts, generator_for(seed)
        chosen = torch.randint(charts.per_class, labels.shape, generator=random).to(self.device)
        chosen += labels.to(self.device) * charts.per_class
        latents = torch.randn(len(labels), charts.rank, generator=random).to(self._anchor)
        along = latents * (PRIOR_WEIGHT / (1 - charts.sigma_squared[chosen])).sqrt()
        features = self._decode(chosen, along)
        return self.encoder.images(features, labels.to(self.device), None).clamp(0, 1)

    @property
    def has_proofs(self) -> bool:
        return self.proves(L2.norm)

    @property
    def confidence(self) -> float | None:
        return 1.0 if self.has_proofs else None

    def proves(self, threat: str | Threat) -> bool:
        """Whether the model has a proof for `threat`, which may be a bare norm such as `l2`."""
        return _kind(threat) in (PROVERS if self.encoder.is_pixelwise else self.encoder.carries)

    def certificate(
        self, x: Tensor, threat: str | Threat, labels: Tensor | None = None
    ) -> Certificate:
        """Prove that no image in [0, 1] near to each of `x` gets another label.

        Args:
            x: Images `[N, C, H, W]` in [0, 1].
            threat: A threat to prove, or a bare norm in which to find the largest radius.
            labels: The model's predictions, if you have them. A random model defends those.

        Returns:
            For each image, its label and what was proved.

        Raises:
            Error: The images or the threat are not valid, or the model has no such proof.
        """
        kind, charts = _kind(threat), self.charts.with_float64
        require(
            self.proves(threat),
            f"this model has no proof for {kind.norm}"
            if self.has_proofs
            else "this model proves nothing: train it for a radius above 0",
        )
        require(
            is_exact(self.device),
            "proofs need true float32 products, which the environment has switched off: "
            "unset NVIDIA_TF32_OVERRIDE and any ONEDNN_ or DNNL_DEFAULT_FPMATH_MODE",
        )
        radius = Threat.parse(threat).radius if ":" in str(threat) else None
        encoder = self.encoder
        of_features = FeatureBoxProver if Linf in encoder.carries else FeatureL2Prover
        make_prover = PROVERS[kind] if encoder.is_pixelwise else of_features
        if isinstance(encoder, nn.Module) and charts.mean.device != self.device:
            encoder = copy.deepcopy(encoder).to(charts.mean.device)

        def prove(part: Tensor) -> list[Tensor]:
            inside = part.clamp(0, 1)
            prover = make_prover(charts, encoder, inside.to(charts.mean))
            found = prover.radius() if radius is None else prover.certify(radius)
            defended = cast(Tensor, prover.labels).to(part.device)
            # A proof covers [0, 1], and an image just outside it may have another label.
            answers = defended if torch.equal(inside, part) else self.predict(part)
            return [answers, found.to(part) * (answers == defended)]

        size = max(32, _PROOF_ELEMENTS // max(len(charts.centres), len(charts.mean)))
        labels, found = self._by_chunk(self._checked(x), prove, size)
        return Certificate(
            labels, found > 0, found if radius is None else found * radius, kind.norm
        )


def _kind(threat: str | Threat) -> type[Threat]:
    return Threat.kind(str(threat).partition(":")[0])
