"""Finds where a recording's own timestamps say that its rows are not evenly spaced."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

# One step may be off by this share of a window, or by this share of a step if that is more.
WINDOW_SHARE, STEP_SHARE = 0.05, 0.6
# Many small delays, such as single dropped frames, may together stretch a window by this share.
DRIFT_SHARE = 0.15


class Clock(NamedTuple):
    period: float | None
    """The usual seconds between rows. None if the timestamps are of no use."""
    breaks: list[int]
    """The frames that follow a stall or a jump."""
    steady: NDArray[np.bool_]
    """`[frames]`: whether the window that begins at each frame lasts as long as its rows suggest."""


def read_clock(timestamps: NDArray[np.floating] | None, length: int, steps: int) -> Clock:
    """Judges the windows of `steps` rows against the episode's own usual rate, whatever is declared."""
    unknown = Clock(None, [], np.ones(length, bool))
    if timestamps is None or length < 3:
        return unknown
    stamps = np.asarray(timestamps, np.float64)
    intervals = np.diff(stamps)
    if intervals.min() > 0.95 * intervals.max():  # The usual case, which is worth finding cheaply.
        return unknown._replace(period=float(stamps[-1] - stamps[0]) / (length - 1))
    median = np.median(intervals)
    broken = np.abs(intervals - median) > max(WINDOW_SHARE * steps, STEP_SHARE) * median
    broken |= intervals < 0
    if not median > 0 or broken.mean() >= 0.5:
        return unknown
    first = np.arange(length)
    last = np.minimum(first + steps, length - 1)
    breaks_before = np.r_[0, np.cumsum(broken)]
    unbroken = breaks_before[last] == breaks_before
    spans, rows = stamps[last] - stamps, last - first
    # Whole windows even out jitter and regular dropped frames, which the median interval would not.
    whole = unbroken & (rows == rows[0])
    period = float(np.median(spans[whole]) / rows[0] if whole.any() else median)
    steady = unbroken & (np.abs(spans - rows * period) <= max(DRIFT_SHARE * steps, STEP_SHARE) * period)
    return Clock(period, (np.flatnonzero(broken) + 1).tolist(), steady)
