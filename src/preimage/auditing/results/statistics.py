"""Margins for sampling noise."""

import math

_Z_95 = 1.959964


def wilson(share: float, count: int, z: float = _Z_95) -> tuple[float, float]:
    """Wilson's interval for a share of `count` trials; by default, the 95% one."""
    if not count:
        return 0.0, 1.0
    middle = share + z * z / (2 * count)
    half = z * math.sqrt(max(share * (1 - share), 0) / count + z * z / (4 * count * count))
    scale = 1 + z * z / count
    return max(0.0, (middle - half) / scale), min(1.0, (middle + half) / scale)


def is_clearly_above(share: float, count: int, limit: float) -> bool:
    """Whether sampling noise alone is unlikely to have put `share` above `limit`."""
    return count > 0 and wilson(max(share, 0), count)[0] > limit
