"""The open questions of a proof: can this rival chart overtake this image's class?"""

from dataclasses import dataclass

from torch import Tensor

from preimage.atlas.charts import Charts
from preimage.atlas.pair_margins import PairMargins


@dataclass(frozen=True)
class Pairs:
    charts: Charts
    pixels: Tensor
    """`[P, n]`, the image of each pair."""
    own: Tensor
    """`[P, T]`, its class's best charts."""
    rival: Tensor
    """`[P]`."""

    def __len__(self) -> int:
        return len(self.rival)

    def __getitem__(self, index: Tensor) -> "Pairs":
        parts = (self.pixels, self.own, self.rival)
        return Pairs(self.charts, *(part.index_select(0, index) for part in parts))

    def pair_margins(self, own_count: int) -> PairMargins:
        return PairMargins(self.charts, self.own[:, :own_count], self.rival[:, None])
