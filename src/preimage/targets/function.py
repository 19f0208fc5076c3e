"""A function from NumPy images to scores or labels, such as the client of a service."""

from collections.abc import Callable
from typing import Any

import tenacity
import torch
from torch import Tensor, nn

from preimage.errors import Error, first_line
from preimage.runtime import deadline
from preimage.targets.target import Access, Target

# With waits that double from 20 ms, this rides out about 20 seconds of failures.
_ATTEMPTS = 11
# A function that has never answered is more likely wrong than down.
_FIRST_ATTEMPTS = 6


class Unavailable(BaseException):
    """The model has failed again and again. It ends an audit as Ctrl-C does."""


class FunctionTarget(Target):
    offers, dtypes, fixed_batches = Access.SCORES, (torch.float32,), ()

    def __init__(self, function: Callable[[Any], Any], name: str | None = None) -> None:
        super().__init__(nn.Module(), name or getattr(function, "__name__", None) or "function")
        self.function, self.has_answered = function, False
        self.names = [str(name) for name in getattr(function, "classes", ())]

    @staticmethod
    def accepts(model: Any) -> bool:
        return callable(model)

    def send(self, x: Tensor) -> Any:
        def attempt() -> Any:
            deadline.check()
            # A request that fails may still have been paid for.
            self.count(len(x))
            return self.function(x.numpy(force=True).copy())

        retry = tenacity.Retrying(
            stop=tenacity.stop_after_attempt(_ATTEMPTS if self.has_answered else _FIRST_ATTEMPTS),
            wait=tenacity.wait_exponential(0.02),
            reraise=True,
            retry=tenacity.retry_if_exception_type(Exception),
        )
        try:
            output = retry(attempt)
        except Exception as error:
            cause = f"{type(error).__name__}: {first_line(error)}"
            if self.has_answered:
                raise Unavailable(cause) from error
            raise Error(f"{cause} (a function is given a NumPy array [N, C, H, W])") from error
        self.has_answered = True
        return output
