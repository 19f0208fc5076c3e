"""What a proof established."""

from dataclasses import dataclass, replace

from torch import Tensor


@dataclass(frozen=True, eq=False)
class Certificate:
    """Where `proved`, every image within `radii` of the subject, in `norm`, gets `labels`."""

    labels: Tensor
    """`[N]`, the model's predictions, right or wrong."""
    proved: Tensor
    """bool `[N]`. False means "not proved", not "attackable"."""
    radii: Tensor
    """`[N]`, 0 where nothing is proved."""
    norm: str
    subject: str = "input"
    """What the radii are measured around: `input` is the tensor that the model was given."""
    confidence: float = 1.0
    """The probability that each image's claim is true."""

    def about(self, labels: Tensor) -> "Certificate":
        """Only the proofs of these `labels [N]`, such as the true ones."""
        is_same = self.labels == labels.to(self.labels)
        return replace(self, proved=self.proved & is_same, radii=self.radii * is_same)
