"""Exact percentiles of the training split, in memory that does not grow with the data."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thinkworld_episodes.config import MixtureConfig
from thinkworld_episodes.errors import InputError
from thinkworld_episodes.indexing.cache import digest, remembered
from thinkworld_episodes.sampling.scale import Scale, Statistics
from thinkworld_episodes.sampling.windows import in_split
from thinkworld_episodes.source import Source

ROWS_AT_ONCE = 2**16
HALF = 16  # bits of a float32
# A spread this small beside a channel's size is rounding, not motion.
CONSTANT = 1e-6


def training_statistics(sources: Sequence[Source], config: MixtureConfig) -> dict[str, Statistics]:
    """The 1st and 99th percentiles of state and actions by embodiment name, pooled over its sources."""
    groups: dict[str, list[Source]] = {}
    for source in sources:
        group = groups.setdefault(source.embodiment.name, [])
        if group and group[0].embodiment != source.embodiment:
            raise InputError(
                f"{group[0].name} and {source.name} have different embodiments named "
                f"{source.embodiment.name!r}: open them together with `open_sources`."
            )
        group.append(source)
    fraction, result = config.validation_fraction, {}
    for name, group in groups.items():
        acting = [source for source in group if "actions" in source.targets]
        result[name] = Statistics(
            state=_scale(group, "state", fraction) if group[0].embodiment.state_names else None,
            actions=_scale(acting, "actions", fraction) if acting else None,
        )
    return result


def _scale(sources: Sequence[Source], field: str, fraction: float) -> Scale:
    def compute() -> dict[str, list[float]]:
        least, low, high, most = quantiles(partial(_values, sources, field, fraction), (0, 0.01, 0.99, 1))
        # A gripper that moves in under 1% of frames is constant between the percentiles, but must be kept.
        flat = high - low <= CONSTANT * np.maximum(1, np.abs(low))
        return {"low": np.where(flat, least, low).tolist(), "high": np.where(flat, most, high).tolist()}

    key = digest(sorted(source.index.version for source in sources), field, fraction)
    return Scale.model_validate(remembered("statistics", key, compute))


def _values(sources: Sequence[Source], field: str, fraction: float) -> Iterator[NDArray[np.float32]]:
    for source in sources:
        starts, trains = source.index.starts, in_split(source, fraction, "train")
        for start in range(0, int(starts[-1]), ROWS_AT_ONCE):
            stop = min(start + ROWS_AT_ONCE, int(starts[-1]))
            episodes = np.searchsorted(starts, np.arange(start, stop), "right") - 1
            yield source.index.rows(start, stop)[field][trains[episodes]]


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
    places = np.asarray(levels) * (below[0, -1] - 1)
    ranks = np.r_[np.floor(places), np.ceil(places)].astype(np.int64)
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
    return floor + (ceiling - floor) * (places % 1)[:, None]


def _ordered(block: NDArray[np.float32]) -> NDArray[np.uint32]:
    """`[channels, rows]` integers that sort as the floats do."""
    bits = np.ascontiguousarray(block.T).view(np.uint32)
    return np.where(bits >> 31, ~bits, bits | 0x80000000)


percentile_statistics = training_statistics
