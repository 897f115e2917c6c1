"""95% intervals for means of values that come in dependent groups, such as the windows of one episode."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

_RESAMPLES = 2000


def mean_interval(values: ArrayLike, groups: ArrayLike) -> tuple[float, float]:
    """Gives the 95% percentile bootstrap interval of a mean, by resampling whole groups.

    Args:
        values: `[n]`. For a paired comparison, pass the differences.
        groups: `[n]`: the group, such as the episode, of each value.

    Returns:
        The interval's ends. With a single group, both are the mean.
    """
    from scipy.stats import bootstrap  # Importing it takes a second.

    _, members = np.unique(np.asarray(groups), return_inverse=True, axis=0)
    sums, counts = np.bincount(members, np.asarray(values, dtype=np.float64)), np.bincount(members)
    if len(sums) == 1:
        return float(sums[0] / counts[0]), float(sums[0] / counts[0])
    low, high = bootstrap(
        (sums, counts),
        lambda sums, counts, axis: sums.sum(axis) / counts.sum(axis),
        paired=True,
        n_resamples=_RESAMPLES,
        method="percentile",
        rng=np.random.default_rng(0),
    ).confidence_interval
    return float(low), float(high)


class Measure(NamedTuple):
    """A figure before it is averaged: its values and the group of each. Two with the same groups are paired."""

    values: list[float]
    groups: list[str]

    @classmethod
    def pooled(cls, parts: Sequence["Measure"]) -> "Measure":
        return cls([v for part in parts for v in part.values], [g for part in parts for g in part.groups])

    @property
    def mean(self) -> float:
        return float(np.mean(self.values))

    def summary(self) -> dict[str, Any]:
        """Gives the `mean` and its 95% `interval`."""
        return {"mean": self.mean, "interval": mean_interval(self.values, self.groups)}

    def minus(self, other: "Measure") -> "Measure":
        """Gives the paired differences."""
        return Measure(np.subtract(self.values, other.values).tolist(), self.groups)
