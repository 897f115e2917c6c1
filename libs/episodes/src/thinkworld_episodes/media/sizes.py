"""Shrinking to `max_side`. Readers and deployed policies both call this, so that they see the same pixels."""

import numpy as np
from PIL import Image as Pillow

from thinkworld_episodes.types import Image


def shrunk(image: Image, max_side: int | None) -> Image:
    """The same shape with no side over `max_side`, by averaging; never larger than it was."""
    height, width = image.shape[:2]
    if max_side is None or max(width, height) <= max_side:
        return image
    scale = max_side / max(width, height)
    size = max(1, round(width * scale)), max(1, round(height * scale))
    return np.array(Pillow.fromarray(image).resize(size, Pillow.Resampling.BOX))
