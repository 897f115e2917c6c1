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


def tone_mapped(signal: Image, transfer: int, primaries: int) -> Image:
    """Gives the ordinary image for an HDR frame's R'G'B' signal, both uint8 `[height, width, 3]`."""
    return np.array(Pillow.fromarray(signal).filter(_table(transfer, primaries != BT709)))


@cache
def _table(transfer: int, is_wide_gamut: bool) -> Color3DLUT:
    blue, green, red = np.meshgrid(*[np.linspace(0, 1, TABLE_SIZE)] * 3, indexing="ij")
    signal = np.stack([red, green, blue], axis=-1)
    light = (_pq_light(signal) if transfer == PQ else _hlg_light(signal)) / REFERENCE_WHITE
    if is_wide_gamut:
        light = np.maximum(light @ BT2020_TO_BT709.T, 0)
    # Scaling all three channels by the brightest one's factor keeps the hue.
    brightest = np.maximum(light.max(axis=-1, keepdims=True), KNEE)
    excess = (brightest - KNEE) / (1 - KNEE)
    light *= (KNEE + (1 - KNEE) * excess / (1 + excess)) / brightest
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
