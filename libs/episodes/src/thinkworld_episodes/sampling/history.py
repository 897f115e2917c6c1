"""Which earlier frames a policy sees. Training and deployment both call this one function."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thinkworld_episodes.errors import InputError

# Times this close are the same instant: `k / rate` and `i / fps` round differently.
SAME_TIME = 1e-6


def history_indices(
    times: Sequence[float] | NDArray[np.floating], now: float, rate: float, limit: int
) -> list[int]:
    """Picks history frames on the grid `k / rate`, oldest first.

    `times` holds the ascending seconds since the episode's start of the frames at hand. Each grid point
    strictly before `now` takes the nearest frame before `now`, the earlier of two equally near. No frame is
    repeated, and the newest `limit` are kept. The cost is `limit` binary searches.
    """
    if not rate > 0:
        raise InputError(f"The history rate must be positive, not {rate}.")
    end = bisect_left(times, now - SAME_TIME)
    point = math.ceil((now - SAME_TIME) * rate) - 1
    picked: list[int] = []
    while end > 0 and point >= 0 and len(picked) < limit:
        target = point / rate
        index = bisect_left(times, target, 0, end)
        if index == end or (index > 0 and target - times[index - 1] <= times[index] - target + SAME_TIME):
            index -= 1
        if not picked or index < picked[-1]:
            picked.append(index)
        if index == 0:
            break
        # Every grid point after the midpoint would pick this frame again.
        midpoint = (times[index - 1] + times[index] + SAME_TIME) / 2
        point = min(point - 1, math.floor(midpoint * rate))
    return picked[::-1]


class _EvenTimes(Sequence[float]):
    """The times of a constant-rate episode's first frames, without an array as long as the episode."""

    def __init__(self, frames: int, fps: float) -> None:
        self._frames, self._fps = frames, fps

    def __len__(self) -> int:
        return self._frames

    def __getitem__(self, frame: Any) -> Any:
        return range(self._frames)[frame] / self._fps


@lru_cache(8192)
def even_history(frame: int, fps: float, rate: float, limit: int) -> tuple[int, ...]:
    """`history_indices` at a frame of a constant-rate episode."""
    return tuple(history_indices(_EvenTimes(frame, fps), frame / fps, rate, limit))
