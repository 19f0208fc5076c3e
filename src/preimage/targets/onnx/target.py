"""An ONNX file as a target: verdicts from onnxruntime, gradients from a torch copy."""

import os
from pathlib import Path
from typing import Any

import torch

from preimage.runtime.files import PathLike
from preimage.targets.target import Access, Target


class OnnxTarget(Target):
    dtypes, fixed_batches = (torch.float32,), ()

    def __init__(self, path: PathLike) -> None:
        # Importing onnx and onnxruntime takes time that other audits need not spend.
        from preimage.targets.onnx.model import load_onnx

        super().__init__(model := load_onnx(path), Path(path).name)
        self.sha256, self.provenance = model.sha256, {"sha256": model.sha256}
        self.shape = model.engines.input.shape
        """Channels, height and width, each None where the graph leaves it free."""
        if reason := model.engines.no_gradient_reason:
            self.offers = Access.SCORES
            self.notes = [f"The audit had no gradients and went on by queries, because {reason}."]

    @staticmethod
    def accepts(model: Any) -> bool:
        return isinstance(model, str | os.PathLike) and os.fspath(model).lower().endswith(".onnx")

    def fingerprint(self) -> str:
        return self.sha256
