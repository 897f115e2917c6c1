"""Exact percentiles, in memory that does not grow with the data."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

HALF = 16  # bits of a float32


def quantiles(
    blocks: Callable[[], Iterator[NDArray[np.float32]]], levels: Sequence[float]
) -> NDArray[np.float64]:
    """`np.quantile(rows, levels, axis=0)` in two passes over `[rows, channels]` blocks.

    Floats are mapped to integers of the same order. The first pass counts their upper 16 bits, which finds
    the bucket of each wanted rank; the second counts the lower 16 bits inside those buckets.
    """
    upper: Any = 0
    for block in blocks():
        upper += np.stack([np.bincount(keys >> HALF, minlength=1 << HALF) for keys in _ordered(block)])
    below = np.cumsum(upper, axis=1)
    positions = np.asarray(levels) * (below[0, -1] - 1)
    ranks = np.r_[np.floor(positions), np.ceil(positions)].astype(np.int64)
    buckets = np.stack([np.searchsorted(counts, ranks, "right") for counts in below])
    lower = {
        (channel, b): np.zeros(1 << HALF, np.int64) for channel, own in enumerate(buckets) for b in set(own)
    }
    for block in blocks():
        keys = _ordered(block)
        tops = keys >> HALF
        for (channel, bucket), counts in lower.items():
            np.add.at(counts, keys[channel, tops[channel] == bucket] & 0xFFFF, 1)
    found = np.empty(buckets.shape, np.uint32)
    for (channel, column), bucket in np.ndenumerate(buckets):
        inside = ranks[column] - (below[channel, bucket] - upper[channel, bucket])
        found[channel, column] = bucket << HALF | np.searchsorted(
            lower[channel, bucket].cumsum(), inside, "right"
        )
    values = np.where(found >> 31, found & 0x7FFFFFFF, ~found).view(np.float32).astype(np.float64)
    floor, ceiling = np.split(values.T, 2)
    return floor + (ceiling - floor) * (positions % 1)[:, None]


def _ordered(block: NDArray[np.float32]) -> NDArray[np.uint32]:
    """`[channels, rows]` integers that sort as the floats do."""
    bits = np.ascontiguousarray(block.T).view(np.uint32)
    return np.where(bits >> 31, ~bits, bits | 0x80000000)
