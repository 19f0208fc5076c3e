"""Photos of digits, as a phone takes them."""

import numpy as np
from PIL import Image


def phone_photo(digit, random):
    """Dark ink on uneven light paper, off-centre."""
    side = int(random.integers(250, 520))
    ink = Image.new("L", (600, 800))
    large = Image.fromarray((digit[0] * 255).byte().numpy()).resize(
        (side, side), Image.Resampling.BICUBIC
    )
    ink.paste(large, (int(random.integers(600 - side)), int(random.integers(800 - side))))
    down, across = np.ogrid[-1:1:800j, -1:1:600j]
    paper = 195 + random.uniform(-25, 25) * down + random.uniform(-25, 25) * across - 20 * down**2
    grey = paper * (1 - 0.8 * np.asarray(ink) / 255) + random.normal(0, 4, (800, 600))
    return Image.fromarray(grey.clip(0, 255).astype(np.uint8)).convert("RGB")
