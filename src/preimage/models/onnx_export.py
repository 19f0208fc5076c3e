"""`export`: an atlas model as one ONNX file."""

import copy
import json
import logging
import math
import warnings
from contextlib import ExitStack
from dataclasses import asdict

import torch
from torch import Tensor, nn

import preimage
from preimage.atlas.model import AtlasClassifier
from preimage.atlas.smoothed import SmoothedAtlas
from preimage.errors import Error, needing, require
from preimage.inversion.classifier import InversionClassifier
from preimage.models.loader import as_model
from preimage.runtime.file_kinds import ONNX_FORMAT_VERSION, is_onnx_export
from preimage.runtime.files import PathLike, check_writable, writing

_OPSET = 18
# Without a limit, PyTorch 2.6 cannot trace a free batch size, and silently fixes it instead.
_LARGEST_BATCH = 2**31 - 1


class _Graph(nn.Module):
    def __init__(self, model: AtlasClassifier) -> None:
        super().__init__()
        # As plain functions, they leave the file with only the weights that they use.
        self.losses, self.is_unfamiliar, self.encoder = (
            model.losses,
            model.is_unfamiliar,
            model.encoder,
        )
        self.vote = model.vote if isinstance(model, SmoothedAtlas) else None
        self.limit = math.inf if model.unfamiliar_above is None else model.unfamiliar_above

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        if self.vote is None:
            scores = -self.losses(self.encoder(images))
            return scores, scores.argmax(1), self.is_unfamiliar(images, scores)
        # The first copy has no noise, and tells whether the image is familiar.
        copies = images[:, None].expand(-1, 1 + self.vote.draws, -1, -1, -1)
        sigmas = torch.tensor([0] + [self.vote.sigma] * self.vote.draws).view(-1, 1, 1, 1)
        features = self.encoder((copies + sigmas * torch.randn_like(copies)).flatten(0, 1))
        losses = self.losses(features).unflatten(0, (-1, len(sigmas)))
        scores = self.vote.tally(-losses[:, 1:])
        return scores, scores.argmax(1), losses[:, 0].amin(1) > self.limit


def export(model: InversionClassifier | PathLike, path: PathLike) -> None:
    """Write `model` as ONNX: `images [N, C, H, W]` to `scores`, `label` and `unfamiliar`.

    The metadata holds `classes`, `preparation` and `unfamiliar_above`, each as JSON.

    Args:
        model: An atlas model, its file, or a bundled name.
        path: The file to write. It replaces only an earlier export.

    Raises:
        Error: The model is no atlas, or `path` holds another file or cannot be written.
    """
    source = as_model(model)
    if not isinstance(source, AtlasClassifier):
        raise Error("only an atlas model can be exported: a GAN model needs its iterative solver")
    with needing("onnx"):
        import onnx
        import onnxscript  # noqa: F401
    check_writable(path, [model], is_onnx_export)
    atlas = copy.deepcopy(source).to("cpu", torch.float32)
    example = torch.zeros(2, *atlas.input_shape)
    atlas.losses(
        atlas.query(example)
    )  # What the charts cache must be computed now, to be stored as constants.

    with ExitStack() as quiet:
        quiet.enter_context(warnings.catch_warnings(action="ignore"))
        for log in map(logging.getLogger, ("torch.onnx", "onnxscript", "onnx_ir")):
            quiet.callback(log.setLevel, log.level)
            log.setLevel(logging.ERROR)
        program = torch.onnx.export(
            _Graph(atlas).eval(),
            (example,),
            input_names=["images"],
            output_names=["scores", "label", "unfamiliar"],
            dynamic_shapes=[{0: torch.export.Dim("batch", max=_LARGEST_BATCH)}],
            opset_version=_OPSET,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    graph = program.model_proto
    require(
        graph.graph.input[0].type.tensor_type.shape.dim[0].dim_param,
        f"PyTorch {torch.__version__} fixed the batch size of the export: upgrade torch",
    )
    # The exporter notes the Python source of each node, with this machine's paths.
    for part in (graph.graph, *graph.graph.node, *graph.graph.input, *graph.graph.output):
        del part.metadata_props[:]
    del graph.graph.value_info[:]
    graph.producer_name, graph.producer_version = "preimage", preimage.__version__
    metadata = {
        "format_version": ONNX_FORMAT_VERSION,
        "classes": atlas.classes,
        "preparation": asdict(atlas.preparation),
        "unfamiliar_above": atlas.unfamiliar_above,
    }
    onnx.helper.set_model_props(graph, {key: json.dumps(value) for key, value in metadata.items()})
    with writing(path, is_onnx_export) as file:
        file.write(graph.SerializeToString())
