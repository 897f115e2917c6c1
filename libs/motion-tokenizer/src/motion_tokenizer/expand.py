"""The compiled decoders: token ids to DCT coefficients."""

from typing import Any

import numpy as np
from numpy import uint64

from motion_tokenizer.alphabet import AMOUNTS, FINENESS, FIRST_CARRY, FIRST_FINER
from motion_tokenizer.jit import compiled


@compiled
def expand(
    ids: np.ndarray,
    bounds: np.ndarray,
    symbols: np.ndarray,
    starts: np.ndarray,
    step_sizes: np.ndarray,
    rows: np.ndarray,
) -> int:
    """Add each sequence's coefficients to its row. Returns the first sequence that does not fit, or -1."""
    for row in range(len(rows)):
        position, scale = 0, 1.0
        for token in ids[bounds[row] : bounds[row + 1]]:
            for index in range(starts[token], starts[token + 1]):
                symbol = symbols[uint64(index)]
                if position == rows.shape[1]:
                    return row
                if symbol >= FIRST_FINER:
                    scale = 1 / FINENESS[symbol - FIRST_FINER + 1]
                rows[row, uint64(position)] += AMOUNTS[symbol] * scale * step_sizes[uint64(position)]
                position += symbol < FIRST_CARRY
    return -1


@compiled
def expand_utf8(
    ids: np.ndarray,
    bounds: np.ndarray,
    symbols: np.ndarray,
    starts: np.ndarray,
    offset: int,
    rows: np.ndarray,
) -> int:
    """FAST's: fill each row with code points plus `offset`. Returns the first malformed row, or -1."""
    for row in range(len(rows)):
        position, code, missing, least = 0, 0, 0, 0
        for token in ids[bounds[row] : bounds[row + 1]]:
            for index in range(starts[token], starts[token + 1]):
                byte: Any = np.int64(symbols[uint64(index)])
                if (byte >> 6 == 2) != (missing > 0):
                    return row
                if missing:
                    code, missing = code << 6 | (byte & 0x3F), missing - 1
                elif byte < 0x80:
                    code, least = byte, 0
                elif byte < 0xE0:
                    code, missing, least = byte - 0xC0, 1, 0x80
                elif byte < 0xF0:
                    code, missing, least = byte - 0xE0, 2, 0x800
                else:
                    code, missing, least = byte - 0xF0, 3, 0x10000
                if not missing:
                    if position == rows.shape[1] or not least <= code <= 0x10FFFF or 0xD800 <= code < 0xE000:
                        return row
                    rows[row, uint64(position)] = code + offset
                    position += 1
        if missing or position < rows.shape[1]:
            return row
    return -1
