"""The two ways to run a graph on any number of images: onnxruntime, and the torch copy."""

import warnings
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from functools import cached_property
from itertools import product
from typing import Any, Self

import onnx.inliner
import onnxruntime
import torch
from onnx import ModelProto, NodeProto, TensorProto
from torch import Tensor

from preimage.errors import Error, first_line, require
from preimage.runtime.seeds import generator_for
from preimage.targets.onnx.graph import Form, Graph
from preimage.targets.onnx.image_input import ImageInput
from preimage.targets.onnx.reader import parts_in

_USUAL_SIDES = (32, 28, 224, *range(8, 65), 96, 128, 160, 192, 240, 256, 260, 288, 299, 384, 512)
_PROBE_IMAGES = 3
_SCORE_TYPES = [f"tensor({kind})" for kind in ("float", "float16", "double", "uint8", "int8")]
_LABEL_TYPES = ["tensor(int64)", "tensor(int32)"]
# Shares of the scores' spread. One level that rounds the other way moves all later layers.
_TOLERANCE, _HALF_TOLERANCE, _QUANTISED_TOLERANCE = 2e-3, 0.05, 0.2


class Engines:
    """It never changes, so copies share it; a pickle holds only the graph and what was found."""

    def __init__(self, model: ModelProto) -> None:
        self.input = ImageInput.of(model.graph)
        self.content: bytes = model.SerializeToString()
        self._copies: dict[torch.device, Graph] = {}
        operators = {node.op_type for node in parts_in(model, NodeProto)}
        # Dynamic quantisation takes its range from the whole batch, so images go one at a time.
        is_dynamic = any(name.startswith("DynamicQuantize") for name in operators)
        self.batch = self.input.batch or (1 if is_dynamic else None)
        x = self._find_outputs()
        self.tolerance = _TOLERANCE
        if any(tensor.data_type == TensorProto.FLOAT16 for tensor in parts_in(model, TensorProto)):
            self.tolerance = _HALF_TOLERANCE
        if any("uantize" in name or name.startswith("QLinear") for name in operators):
            self.tolerance = _QUANTISED_TOLERANCE
        self.form: Form = "vmap" if self.batch else "plain"
        self.no_gradient_reason = self._check_copy(x)
        if self.batch == 1 and not (is_dynamic or self.no_gradient_reason):
            self._try_widening(x)

    def __deepcopy__(self, _: Any) -> Self:
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {name: v for name, v in vars(self).items() if name != "_session"} | {"_copies": {}}

    @cached_property
    def _session(self) -> Any:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
        # Threads that spin while they wait would take the cores from PyTorch.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        try:
            return onnxruntime.InferenceSession(
                self.content, options, ["CPUExecutionProvider"], enable_fallback=False
            )
        except Exception as error:
            raise Error(f"onnxruntime rejects it: {first_line(error)}") from error

    def run(self, x: Tensor) -> list[Tensor]:
        """The chosen outputs of onnxruntime, each `[N, K]`."""
        batches = self._batches(x.detach().cpu())
        parts = zip(*(self._call(batch, self.outputs) for batch in batches), strict=True)
        rows = (torch.cat(part).view(batches.shape[:2].numel(), -1)[: len(x)] for part in parts)
        return [(part if self.gives_labels else part.to(x.dtype)).to(x.device) for part in rows]

    def run_copy(self, x: Tensor) -> list[Tensor]:
        """The same from the torch copy, with gradients."""

        def call(batch: Tensor) -> tuple[Tensor, ...]:
            return self._copies[x.device]({self.input.name: self.input.arrange(batch)})

        batches = self._batches(x.float()) if self.form == "vmap" else x.float()[None]
        with nullcontext() if x.is_cpu else x.device:
            if x.device not in self._copies:
                self._copies[x.device] = self._build_copy()
            # A graph with a fixed batch has that size in its constants, and `vmap` hides the rest.
            outputs = torch.vmap(call)(batches) if self.form == "vmap" else call(batches[0])
        count = batches.shape[:2].numel()
        return [output.reshape(count, -1)[: len(x)].to(x.dtype) for output in outputs]

    def _build_copy(self) -> Graph:
        model = ModelProto.FromString(self.content)
        model = onnx.inliner.inline_local_functions(model) if model.functions else model
        opset = max(
            (o.version for o in model.opset_import if o.domain in ("", "ai.onnx")), default=1
        )
        return Graph(model.graph, self.outputs, opset, self.form)

    def _batches(self, x: Tensor) -> Tensor:
        """`[batches, size, C, H, W]`, with the last one filled up."""
        size = self.batch or len(x)
        if spare := -len(x) % size:
            x = torch.cat([x, x[-1:].expand(spare, -1, -1, -1)])
        return x.unflatten(0, (-1, size))

    def _call(self, batch: Tensor, outputs: Sequence[str]) -> list[Tensor]:
        feed = self.input.arrange(batch).to(self.input.dtype).contiguous().numpy()
        try:
            results = self._session.run(outputs, {self.input.name: feed})
        except Exception as error:
            cause = first_line(error)
            raise Error(f"onnxruntime fails on images {list(batch.shape)}: {cause}") from error
        return [torch.from_numpy(result) for result in results]

    def _find_outputs(self) -> Tensor:
        """Choose the outputs that can be scores, or else labels. Returns images that it takes."""
        kinds = {output.name: output.type for output in self._session.get_outputs()}
        names = [name for name, kind in kinds.items() if kind in _SCORE_TYPES + _LABEL_TYPES]
        require(names, "none of its outputs holds scores or class numbers")
        x, results = self._first_call(names)
        size = self.batch or 1
        rows = {
            name: result.numel() // size
            for name, result in zip(names, results, strict=True)
            if (size == 1 or result.shape[:1] == (size,))
            and sum(side > 1 for side in result.shape[size > 1 :]) <= 1
        }
        scores = [name for name in rows if kinds[name] in _SCORE_TYPES]
        self.outputs = [name for name in scores if name in ("logits", "scores")][:1] or scores
        self.gives_labels = not scores
        self.outputs = self.outputs or [name for name, width in rows.items() if width == 1][:1]
        shapes = [list(result.shape) for result in results]
        require(self.outputs, f"it is no classifier: its outputs have the shapes {shapes}")
        if not self.batch:
            # Many graphs declare a free batch, and have a batch of 1 in their constants.
            self.batch = 1
            with suppress(Error):
                found = [part.numel() for part in self._call(x, self.outputs)]
                self.batch = None if found == [len(x) * rows[n] for n in self.outputs] else 1
        return x

    def _first_call(self, outputs: list[str]) -> tuple[Tensor, list[Tensor]]:
        shapes = [
            [fixed or tried for fixed, tried in zip(self.input.shape, (c, s, s), strict=True)]
            for s, c in product(_USUAL_SIDES, (3, 1))
        ]
        if len(self.input.sides) == 2:
            shapes = [[1, 1, self.input.sides[1] or 1]]
        failures = []
        for shape in dict.fromkeys(map(tuple, shapes)):
            x = _probe_images(shape)
            try:
                return x, self._call(self._batches(x[:1])[0], outputs)
            except Error as error:
                failures.append(error)
        raise failures[0]

    def _try_widening(self, x: Tensor) -> None:
        """Without `vmap` the copy is faster, and gradient repair can see inside it."""
        wanted, copies = self.run_copy(x), self._copies
        self.form, self._copies = "widened", {}
        with suppress(Error, RuntimeError):
            if max(map(_relative_gap, self.run_copy(x), wanted)) <= _TOLERANCE:
                return
        self.form, self._copies = "vmap", copies

    def _check_copy(self, x: Tensor) -> str | None:
        if self.gives_labels:
            return "the graph returns only labels"
        wanted, live = self.run(x), x.clone().requires_grad_()
        try:
            with torch.enable_grad(), warnings.catch_warnings(action="ignore"):
                found = self.run_copy(live)
                torch.autograd.grad(sum(part.sum() for part in found), live)  # type: ignore[arg-type]
            pairs = zip(found, wanted, strict=True)
            gap = max(_relative_gap(copied.detach(), true) for copied, true in pairs)
        except Error as error:
            return str(error)
        except Exception as error:
            return f"the torch copy gives no gradient: {first_line(error)}"
        if gap <= self.tolerance:
            return None
        return f"the torch copy differs from onnxruntime by {gap:.1%} of the scores' spread"


def _probe_images(shape: Sequence[int]) -> Tensor:
    """Noise at a fine, a medium and a coarse scale."""
    random, (channels, *size) = generator_for("probe"), shape
    grids = [[-(-side // 4**level) for side in size] for level in range(_PROBE_IMAGES)]
    noise = [torch.rand(1, channels, *grid, generator=random) for grid in grids]
    return torch.cat([torch.nn.functional.interpolate(n, size, mode="bilinear") for n in noise])


def _relative_gap(found: Tensor, wanted: Tensor) -> float:
    spread = wanted.std() + 1e-3 * wanted.abs().max() + 1e-30
    return float(((found - wanted).square().mean().sqrt() / spread).nan_to_num(torch.inf))
