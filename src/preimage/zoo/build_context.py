"""Where a defence gets its data, its base classifier, and its trained weights."""

import copy
from collections.abc import Callable
from functools import cached_property
from typing import Any, TypeVar

from torch import nn

from preimage.data.dataset import Data, digest
from preimage.data.pictures.preparation import Preparation
from preimage.data.reader import read
from preimage.data.sources.named import NAMED_SETS, cache_folder
from preimage.hardening.training import train_classifier
from preimage.models.catalogue import BUNDLED
from preimage.runtime.model_file import read_model, write_model
from preimage.runtime.seeds import seeded
from preimage.runtime.training_loop import Run
from preimage.zoo.networks import small_classifier

Module = TypeVar("Module", bound=nn.Module)


class BuildContext:
    def __init__(self, source: Any, classifier: nn.Module | None = None) -> None:
        self.source, self.own = source, classifier
        self.run = Run(progress=True)
        if isinstance(source, str) and source in NAMED_SETS:
            named = NAMED_SETS[source]
            self.name, self.classes = source, named.classes
            self.preparation = Preparation((1, 28, 28), named.digits)
        else:
            self.name, self.classes = (
                digest(self.data.images, self.data.labels)[:16],
                self.data.classes,
            )
            self.preparation = self.data.preparation
        self.shape = self.preparation.shape

    @cached_property
    def data(self) -> Data:
        """The training images. They are read only if something has to be trained."""
        return read(self.source, "train", reduce=self.own is None)

    def classifier(self) -> nn.Module:
        """A copy of the caller's classifier, or else the zoo's own."""
        if self.own is not None:
            return copy.deepcopy(self.own).eval()
        epochs = 4 if self.shape[0] == 1 else 14
        return self.trained(
            "undefended",
            lambda: small_classifier(self.shape, len(self.classes)),
            lambda network: train_classifier("undefended", network, self.data, epochs, self.run),
        )

    def trained(
        self,
        key: str,
        make: Callable[[], Module],
        train: Callable[[Module], object],
        around: nn.Module | None = None,
    ) -> Module:
        """`make()`, with the weights that `train` gives it: bundled, cached, or trained now.

        `around` is the classifier that the weights depend on, if there is one.
        """
        if around is not None:
            key += "-" + digest(*around.state_dict().values())[:8]
        with seeded(key):
            module = make()
        file = f"zoo/{self.name}/{key}.safetensors"
        path = next((p for p in (BUNDLED / file, cache_folder() / file) if p.is_file()), None)
        if path is None:
            with seeded(key, "training"):
                train(module.requires_grad_(True).train())
            # Float16 halves the file; what it would turn to infinity stays as it is.
            weights = {
                name: w.half() if w.half().isfinite().all() else w
                for name, w in module.state_dict().items()
            }
            write_model(
                path := cache_folder() / file, {"generator": "zoo", "defence": key}, weights
            )
        module.load_state_dict(read_model(path)[1])
        return module.requires_grad_(False).eval()
