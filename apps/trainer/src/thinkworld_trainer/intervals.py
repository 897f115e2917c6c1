"""95% intervals for means of values that come in dependent groups, such as the windows of one episode."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

_RESAMPLES = 2000


def mean_interval(values: ArrayLike, groups: ArrayLike) -> tuple[float, float]:
    """The percentile bootstrap over whole groups. For a paired comparison, pass the differences."""
    _, members = np.unique(np.asarray(groups), return_inverse=True, axis=0)
    sums, counts = np.bincount(members, np.asarray(values, dtype=np.float64)), np.bincount(members)
    rng = np.random.default_rng(0)
    draws = (rng.integers(len(sums), size=len(sums)) for _ in range(_RESAMPLES))
    low, high = np.quantile([sums[drawn].sum() / counts[drawn].sum() for drawn in draws], [0.025, 0.975])
    return float(low), float(high)


class Measure(NamedTuple):
    """A figure before it is averaged. Two that have the same groups are paired."""

    values: list[float]
    groups: list[str]

    @classmethod
    def pooled(cls, parts: Sequence["Measure"]) -> "Measure":
        return cls([v for part in parts for v in part.values], [g for part in parts for g in part.groups])

    @property
    def mean(self) -> float:
        return float(np.mean(self.values))

    def summary(self) -> dict[str, Any]:
        return {"mean": self.mean, "interval": mean_interval(self.values, self.groups)}

    def minus(self, other: "Measure") -> "Measure":
        return Measure(np.subtract(self.values, other.values).tolist(), self.groups)
