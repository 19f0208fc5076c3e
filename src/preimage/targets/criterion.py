"""What counts as fooling a model: any wrong label, or one chosen class.

Either travels as `y`, so that an attack that asks these functions and the losses serves both.
"""

from torch import Tensor

# Far from the −1 or −100 that data sets use for "no label", which must stay an error.
_TARGETED = -(2**40)


def targeted(classes: Tensor) -> Tensor:
    """The `y` for which every answer is right but the given class of each image."""
    return classes + _TARGETED


def aims(y: Tensor) -> Tensor | None:
    """The classes that `targeted` was given; None for plain labels."""
    return y - _TARGETED if len(y) and y[0] < _TARGETED // 2 else None


def is_right(labels: Tensor, y: Tensor) -> Tensor:
    """Whether each of a model's `labels` is one that the attacker does not want."""
    return (labels == y) | ((y < 0) & (labels != y - _TARGETED))
