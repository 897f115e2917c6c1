"""Turns HDR video, which recent phones record by default, into the colours of ordinary video.

The steps follow ITU-R BT.2100 and BT.2408: decode the signal to display light, scale HDR's reference white
(203 cd/m²) to 1, change the primaries from BT.2020 to BT.709, compress the highlights, and encode for a
gamma 2.4 display. They are the same for every frame, so they are applied as one lookup table.
"""

from functools import cache

import numpy as np
from numpy.typing import NDArray
from PIL import Image as Pillow
from PIL.ImageFilter import Color3DLUT

from thinkworld_episodes.types import Image

# The codes of transfer functions and primaries, as ITU-T H.273 numbers them.
PQ, HLG = 16, 18
BT709 = 1
HDR_TRANSFERS = (PQ, HLG)

REFERENCE_WHITE = 203
HLG_PEAK, HLG_GAMMA = 1000, 1.2
BT2020_LUMINANCE = np.array([0.2627, 0.6780, 0.0593])
BT2020_TO_BT709 = np.array(
    [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]]
)
# Light below this share of reference white is kept as it is.
KNEE = 0.75
# 255 / 51 is whole, so the table's nodes fall on 8-bit codes.
TABLE_SIZE = 52


def tone_mapped(signal: NDArray[np.uint16], transfer: int, primaries: int) -> Image:
    """Gives the ordinary image for an HDR frame's 16-bit R'G'B' signal, `[height, width, 3]`."""
    # FFmpeg's own reduction to 8 bits rounds down, and one level of PQ is 4% of the light.
    levels = ((np.minimum(signal, 0xFF7F) + 0x80) >> 8).astype(np.uint8)
    return np.array(Pillow.fromarray(levels).filter(_table(transfer, primaries != BT709)))


@cache
def _table(transfer: int, is_wide_gamut: bool) -> Color3DLUT:
    blue, green, red = np.meshgrid(*[np.linspace(0, 1, TABLE_SIZE)] * 3, indexing="ij")
    signal = np.stack([red, green, blue], axis=-1)
    light = (_pq_light(signal) if transfer == PQ else _hlg_light(signal)) / REFERENCE_WHITE
    if is_wide_gamut:
        light = np.maximum(light @ BT2020_TO_BT709.T, 0)
    # Each channel rolls off by itself, so that bright colours fade to white, as they do in an ordinary camera.
    excess = np.maximum(light - KNEE, 0) / (1 - KNEE)
    light = np.minimum(light, KNEE) + (1 - KNEE) * excess / (1 + excess)
    return Color3DLUT(TABLE_SIZE, (light ** (1 / 2.4)).astype(np.float32))


def _pq_light(signal: NDArray[np.float64]) -> NDArray[np.float64]:
    """In cd/m²."""
    m1, m2, c1, c2, c3 = 2610 / 16384, 2523 / 32, 3424 / 4096, 2413 / 128, 2392 / 128
    power = signal ** (1 / m2)
    return 10_000 * (np.maximum(power - c1, 0) / (c2 - c3 * power)) ** (1 / m1)


def _hlg_light(signal: NDArray[np.float64]) -> NDArray[np.float64]:
    """In cd/m², on the reference display."""
    a, b, c = 0.17883277, 0.28466892, 0.55991073
    scene = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - c) / a) + b) / 12)
    return HLG_PEAK * scene * (scene @ BT2020_LUMINANCE)[..., None] ** (HLG_GAMMA - 1)
