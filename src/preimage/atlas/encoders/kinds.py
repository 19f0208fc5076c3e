"""The encoders that a model file can name."""

from preimage.atlas.encoders.base import Encoder
from preimage.atlas.encoders.interval import Interval
from preimage.atlas.encoders.orthogonal import Orthogonal
from preimage.atlas.encoders.pretrained import Pretrained
from preimage.atlas.encoders.tone_curve import ToneCurve

ENCODERS: dict[str, type[Encoder]] = {
    kind.kind: kind for kind in (ToneCurve, Orthogonal, Interval, Pretrained)
}
