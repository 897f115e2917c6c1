"""The range that each channel of a source really covers: every demonstrated value, but no lone glitch."""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from thinkworld_episodes.indexing.cache import digest, remembered
from thinkworld_episodes.sampling.units import is_gripper
from thinkworld_episodes.sampling.windows import in_split
from thinkworld_episodes.source import Source

Field = Literal["state", "actions"]
Values = NDArray[np.float64]

ROWS_AT_ONCE = 2**16
RULES_VERSION = 2
"""Part of the cache keys. Raise it when a rule for ranges, scales or channel kinds changes."""
# Something recurs if it happens in two stretches. A stretch is an episode, or this many frames of a long one.
STRETCH_FRAMES = 256
# White noise holds a range of about 4 times its median step. Motion holds tens to thousands.
NOISE_STEPS = 8
# How many widths of a moving channel's range a brief peak that recurs may lie outside it.
RECURRING_REACH = 10
# A lone excursion that lasts is a glitch only if it is this many times larger than every other value.
ABSURD = 20
# A gripper rests if its range is below this share of its size.
RESTING = 0.05


class Block(NamedTuple):
    """Consecutive training rows. It holds whole episodes, unless one is longer than a block."""

    rows: NDArray[Any]
    frames: NDArray[np.int64]
    """Each row's frame number in its episode."""
    frames_left: NDArray[np.int64]
    """How many later rows of the same episode the block holds."""


class Range(NamedTuple):
    """Each field has one entry for each channel."""

    low: Values
    high: Values
    still: NDArray[np.bool_]
    """Whether the channel holds no level beyond its noise."""
    glitches: NDArray[np.int64]
    """How many values lie outside the range."""


def training_blocks(source: Source, fraction: float) -> Iterator[Block]:
    """Reads the training split of a source, when `fraction` of its episodes is held out."""
    starts, trains = source.index.starts, in_split(source, fraction, "train")
    start = 0
    while start < starts[-1]:
        boundary = int(starts[starts.searchsorted(start + ROWS_AT_ONCE, "right") - 1])
        stop = boundary if boundary > start else start + ROWS_AT_ONCE
        numbers = np.arange(start, stop)
        episodes = starts.searchsorted(numbers, "right") - 1
        if (kept := trains[episodes]).any():
            rows, ends = source.index.rows(start, stop), np.minimum(starts[episodes + 1], stop)
            if source.is_retargeted:  # Its gaps hold NaN, and each ends a stretch as an episode's end does.
                kept &= np.isfinite(rows["actions"]).all(axis=1)
                ends = np.minimum(ends, np.minimum.accumulate(np.where(kept, stop, numbers)[::-1])[::-1])
            if kept.any():
                yield Block(rows[kept], (numbers - starts[episodes])[kept], (ends - numbers - 1)[kept])
        start = stop


def channel_names(source: Source, field: Field) -> tuple[str, ...]:
    return source.embodiment.state_names if field == "state" else source.embodiment.action_names


def source_key(source: Source, fraction: float) -> str:
    """Names the numbers that `training_blocks` reads, for the cache."""
    names = source.embodiment.state_names, source.embodiment.action_names
    return digest(RULES_VERSION, source.index.version, names, fraction)


def demonstrated_range(source: Source, field: Field, fraction: float) -> Range:
    """Finds the range of a source's states or actions in its training split.

    A value counts if the channel holds it for three frames, if it is a brief peak near such values, or if it is
    a brief peak that recurs. What remains is a glitch.
    """

    def compute() -> list[list[Any]]:
        floor, ceiling, still = _fences(source, field, fraction)
        low, high, glitches = ceiling, floor, np.zeros(len(floor), np.int64)
        for block in training_blocks(source, fraction):
            values = block.rows[field]
            real = (floor <= values) & (values <= ceiling)
            low = np.minimum(low, values.min(axis=0, where=real, initial=np.inf))
            high = np.maximum(high, values.max(axis=0, where=real, initial=-np.inf))
            glitches += (~real).sum(axis=0)
        return [array.tolist() for array in (low, high, still, glitches)]

    return Range(*map(np.array, remembered("ranges", digest(source_key(source, fraction), field), compute)))


def _fences(source: Source, field: Field, fraction: float) -> tuple[Values, Values, NDArray[np.bool_]]:
    """The values below and above which a channel has only glitches, and whether the channel is still."""
    # Arrays are [2, channels]: the negated lower side and then the upper, so that one rule serves both.
    (peak, recurring_peak), (held, recurring_held), step = _survey(source, field, fraction)

    if np.isfinite(recurring_held).all():
        moves = recurring_held.sum(axis=0) > NOISE_STEPS * step
        absurd = moves & (held > ABSURD * np.abs(recurring_held).max())
        held = np.where(absurd, recurring_held, held)

    width = held.sum(axis=0)
    still = width <= NOISE_STEPS * step
    width = np.maximum(width, NOISE_STEPS * step / 2)
    recurs = still | (recurring_peak <= held + RECURRING_REACH * width)
    level = np.where(recurs, np.maximum(held, recurring_peak), held)
    fence = level + np.maximum(width, level.sum(axis=0))

    # A constant channel, or a gripper that otherwise rests, has no width to judge a lone peak by. The robot's
    # other values set the size.
    rests = still | (width < RESTING * np.abs(held).max(axis=0))
    idle = (width == 0) | (rests & is_gripper(channel_names(source, field)))
    plausible = idle & (peak <= RECURRING_REACH * max(1.0, np.abs(held).max()))
    fence = np.where(plausible, peak, fence)
    return -fence[0], fence[1], still


def _survey(source: Source, field: Field, fraction: float) -> tuple[Values, Values, Values]:
    """Finds each channel's extremes and its typical step.

    Returns:
        The two greatest of the stretches' peaks, and likewise of the levels that they hold for three frames,
        each `[2, sides, channels]`; and the median change between frames, `[channels]`.
    """
    channels = len(channel_names(source, field))
    peaks = held = np.full((2, 2, channels), -np.inf)
    steps, rows = np.zeros(channels), 0
    for block in training_blocks(source, fraction):
        values = block.rows[field]
        sides = np.stack([-values, values], axis=1)
        lasting = sides
        if len(sides) >= 3:
            lasting = np.minimum(np.minimum(sides[:-2], sides[1:-1]), sides[2:])
            steps += len(values) * np.median(np.abs(np.diff(values.astype(np.float64), axis=0)), axis=0)
        starts = np.union1d(0, np.flatnonzero(block.frames % STRETCH_FRAMES == 0))
        peaks = _two_greatest(peaks, np.maximum.reduceat(sides, starts))
        held = _two_greatest(held, np.maximum.reduceat(lasting, starts[starts < len(lasting)]))
        rows += len(values)
    return peaks, held, steps / rows


def _two_greatest(*arrays: NDArray[Any]) -> Values:
    return np.sort(np.concatenate(arrays), axis=0)[:-3:-1]
