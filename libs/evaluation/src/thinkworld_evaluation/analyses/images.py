"""Frames, feature maps and attention as small embedded images. Captions are left to the page."""

import base64
import io
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from PIL import Image as Pillow
from PIL import ImageOps

from thinkworld_episodes import Image
from thinkworld_evaluation.analyses.stored import EmbeddedImage

_SIDE = 288
_HEAT = np.array([(0, 0, 4), (87, 16, 110), (188, 55, 84), (249, 142, 9), (252, 255, 164)])


def photo(frame: Image) -> EmbeddedImage:
    return _encode(_shrunk(frame), "jpeg")


def patches(colors: Image) -> EmbeddedImage:
    return _encode(Pillow.fromarray(colors), "png")


def heat_over(frame: Image, heat: NDArray[np.floating]) -> EmbeddedImage:
    """Lays a heat map, from 0 to 1, over a frame. Its hard edges show how coarse the model's view is."""
    grey = ImageOps.autocontrast(_shrunk(frame).convert("L"), cutoff=1).convert("RGB")
    colors = np.stack([np.interp(heat, np.linspace(0, 1, len(_HEAT)), channel) for channel in _HEAT.T], -1)
    tint = Pillow.fromarray(colors.astype(np.uint8)).resize(grey.size, Pillow.Resampling.NEAREST)
    return _encode(Pillow.blend(grey, tint, 0.55), "jpeg")


def _shrunk(frame: Image) -> Pillow.Image:
    image = Pillow.fromarray(frame)
    image.thumbnail((_SIDE, _SIDE))
    return image


def _encode(image: Pillow.Image, kind: Literal["png", "jpeg"]) -> EmbeddedImage:
    file = io.BytesIO()
    image.save(file, kind, **({"quality": 88, "subsampling": 0} if kind == "jpeg" else {}))
    return EmbeddedImage(
        kind=kind, base64=base64.b64encode(file.getvalue()).decode(), width=image.width, height=image.height
    )
