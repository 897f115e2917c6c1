"""Chooses, from any number of windows, the bounded set that a vocabulary is learnt on."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from motion_tokenizer.checks import Refused, as_numbers, check_finite, check_shape

# Numbers kept of each shape. Past this, more windows cost time and no longer shorten the sequences.
KEPT_PER_SHAPE = 1 << 23


class Sample(NamedTuple):
    """An even sample [n, steps, channels] of the `seen` windows of one shape."""

    windows: np.ndarray
    seen: int


def sample_by_shape(windows: Iterable[ArrayLike]) -> list[Sample]:
    """Check every window and keep a random sample of each shape, in one pass and bounded memory."""
    if not isinstance(windows, Iterable):
        raise ValueError(f"windows are a {type(windows).__name__}; give a list of [steps, channels] arrays")
    random = np.random.default_rng(0)
    kept: dict[tuple[int, ...], list[np.ndarray]] = {}
    seen: dict[tuple[int, ...], int] = {}
    for index, item in enumerate(windows):
        window = as_numbers(item, f"window {index}")
        if window.shape not in kept:
            if window.ndim != 2:
                raise ValueError(f"window {index} has shape {window.shape}; give [steps, channels] windows")
            check_shape(*window.shape)
            kept[window.shape], seen[window.shape] = [], 0
        try:
            check_finite(window[None])
        except Refused as refusal:
            raise ValueError(f"window {index} {refusal.reason}") from None
        reservoir = kept[window.shape]
        seen[window.shape] += 1
        if len(reservoir) * max(window.size, 128) < KEPT_PER_SHAPE:
            reservoir.append(window.astype(np.float64))
        elif (slot := int(random.random() * seen[window.shape])) < len(reservoir):
            reservoir[slot] = window.astype(np.float64)
    if not kept:
        raise ValueError("there are no windows to fit on; give at least one [steps, channels] array")
    return [Sample(np.stack(kept.pop(shape)), seen[shape]) for shape in sorted(kept)]


def vary(rows: np.ndarray, channels: int, count: int, random: np.random.Generator) -> np.ndarray:
    """`count` rows of coefficients: the given ones and, where those are too few, plausible variants."""
    activity = np.log2(1 + (np.abs(rows) > 0.5).sum(axis=1)) * 2
    strata = activity.astype(int)
    weights = np.bincount(strata)[strata] ** -0.5
    picked = rows[random.choice(len(rows), count, p=weights / weights.sum())].reshape(count, -1, channels)
    steps = picked.shape[1]
    picked *= np.exp(random.normal(0, 0.25, (count, 1, 1)))
    picked *= np.exp(random.normal(0, 0.25, picked.shape))
    flip = random.random((count, 1, 1)) < 1
    picked *= np.where(flip, random.choice([-1, 1], (count, 1, channels)), 1)
    picked *= np.where(flip, random.choice([-1, 1], (count, 1, 1)) ** np.arange(steps)[:, None], 1)
    return picked.reshape(count, -1)
