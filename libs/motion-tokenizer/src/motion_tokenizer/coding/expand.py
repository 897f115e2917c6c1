"""The compiled decoders: token ids to DCT coefficients."""

import numpy as np
from numpy import uint64

from motion_tokenizer.coding.alphabet import AMOUNTS, FINENESS, FINER_PER_LANE, FIRST_CARRY, FIRST_FINER
from motion_tokenizer.coding.jit import compiled

# UTF-8, by the number of continuation bytes: the first lead byte, and the first code point.
LEADS = np.array([0, 0xC0, 0xE0, 0xF0])
LEAST_CODES = np.array([0, 0x80, 0x800, 0x10000])


@compiled
def expand(
    ids: np.ndarray,
    bounds: np.ndarray,
    symbols: np.ndarray,
    starts: np.ndarray,
    step_sizes: np.ndarray,
    lanes: np.ndarray,
    rows: np.ndarray,
) -> int:
    """Add each sequence's coefficients to its row. Returns the first sequence that does not fit, or -1."""
    for row in range(len(rows)):
        position, scale, rotation_scale = 0, 1.0, 1.0
        for token in ids[bounds[row] : bounds[row + 1]]:
            for index in range(starts[token], starts[token + 1]):
                symbol, here = symbols[uint64(index)], uint64(position)
                if position == rows.shape[1]:
                    return row
                if symbol >= FIRST_FINER + FINER_PER_LANE:
                    rotation_scale = 1 / FINENESS[symbol - FIRST_FINER - FINER_PER_LANE + 1]
                elif symbol >= FIRST_FINER:
                    scale = 1 / FINENESS[symbol - FIRST_FINER + 1]
                rows[row, here] += (
                    AMOUNTS[symbol] * step_sizes[here] * (rotation_scale if lanes[here] else scale)
                )
                position += symbol < FIRST_CARRY
    return -1


@compiled
def expand_utf8(
    ids: np.ndarray,
    bounds: np.ndarray,
    symbols: np.ndarray,
    starts: np.ndarray,
    offset: int,
    scale: float,
    text: np.ndarray,
    rows: np.ndarray,
) -> int:
    """FAST's: fill each row with (code point + offset) / scale. Returns the first malformed row, or -1.

    `text` is room for one row's UTF-8: four bytes a character, and one more.
    """
    for row in range(len(rows)):
        length = 0
        for token in ids[bounds[row] : bounds[row + 1]]:
            start, count = starts[token], starts[token + 1] - starts[token]
            if length + count >= len(text):
                return row
            for index in range(count):
                text[uint64(length + index)] = symbols[uint64(start + index)]
            length += count
        text[length], read = 0, 0  # The zero ends an unfinished character.
        for position in range(rows.shape[1]):
            if read == length:
                return row
            code, read = np.int64(text[uint64(read)]), read + 1
            if code >= 0x80:
                more = 1 if code < 0xE0 else 2 if code < 0xF0 else 3
                code -= LEADS[more]
                for _ in range(more):
                    if text[uint64(read)] >> 6 != 2:
                        return row
                    code, read = code * 64 + (text[uint64(read)] & 0x3F), read + 1
                if not LEAST_CODES[more] <= code <= 0x10FFFF or 0xD800 <= code < 0xE000:
                    return row
            rows[row, position] = (code + offset) / scale
        if read < length:
            return row
    return -1
