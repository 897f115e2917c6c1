"""Chooses, from any number of windows, the bounded set that a vocabulary is learnt on."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from motion_tokenizer.checks import Refused, as_numbers, check_finite, check_shape
from motion_tokenizer.coding.alphabet import FINENESS, MAX_VALUE
from motion_tokenizer.coding.quantiser import Quantiser
from motion_tokenizer.errors import InputError

# The most numbers in the sample, and again in the corpus: this bounds a fit's time and memory.
MAX_NUMBERS = 1 << 24
# What a small array costs to keep, in numbers, whatever its size.
MIN_WINDOW_COST = 128
# Windows per token of the vocabulary. Fewer give noisy counts; more no longer shorten the sequences.
MIN_PER_TOKEN, MAX_PER_TOKEN = 16, 48
MAX_VARIANTS = 128
# The standard deviation of the log of a variant's overall gain, and of each coefficient's.
SPREAD = 0.25


class Sample(NamedTuple):
    """An even sample [n, steps, channels] of the `seen` windows of one shape."""

    windows: np.ndarray
    seen: int


class Rows(NamedTuple):
    """Coefficients [n, steps * channels], in quantiser steps."""

    values: np.ndarray
    channels: int


def sample_by_shape(windows: Iterable[ArrayLike]) -> list[Sample]:
    """Check every window and keep a reservoir sample of each shape, in one pass."""
    if not isinstance(windows, Iterable):
        raise ValueError(f"windows are a {type(windows).__name__}; give a list of [steps, channels] arrays")
    random = np.random.default_rng(0)
    kept: dict[tuple[int, ...], list[np.ndarray]] = {}
    seen: Counter[tuple[int, ...]] = Counter()
    for index, item in enumerate(windows):
        window = as_numbers(item, f"window {index}")
        if window.shape not in kept:
            if window.ndim != 2:
                raise ValueError(f"window {index} has shape {window.shape}; give [steps, channels] windows")
            check_shape(*window.shape)
            kept[window.shape] = []
            for shape, reservoir in kept.items():
                if len(reservoir) > (room := _room(shape, len(kept))):
                    reservoir[:] = [reservoir[i] for i in random.permutation(len(reservoir))[:room]]
        try:
            check_finite(window[None])
        except Refused as refusal:
            raise InputError(f"window {index} {refusal.reason}") from None
        reservoir = kept[window.shape]
        seen[window.shape] += 1
        if len(reservoir) < _room(window.shape, len(kept)):
            reservoir.append(window.astype(np.float64))
        elif (slot := int(random.random() * seen[window.shape])) < len(reservoir):
            reservoir[slot] = window.astype(np.float64)
    if not kept:
        raise InputError("there are no windows to fit on; give at least one [steps, channels] array")
    return [Sample(np.stack(kept.pop(shape)), seen[shape]) for shape in sorted(kept)]


def build_corpus(samples: list[Sample], quantiser: Quantiser, vocab_size: int) -> list[Rows]:
    """A shape's weight is the root of its count, so that one large source does not crowd out others."""
    random = np.random.default_rng(0)
    seen = np.array([sample.seen for sample in samples])
    weights = np.sqrt(seen) / np.sqrt(seen).sum()
    total = min(
        np.clip(seen.sum(), MIN_PER_TOKEN * vocab_size, MAX_PER_TOKEN * vocab_size),
        MAX_VARIANTS * seen.sum(),
        MAX_NUMBERS / (weights @ [sample.windows[0].size for sample in samples]),
    )
    corpus = []
    for (windows, _), weight in zip(samples, weights, strict=True):
        count = int(total * weight) + 1
        rows = quantiser.analyse(windows[np.resize(random.permutation(len(windows)), count)])
        _vary(rows.reshape(count, *windows.shape[1:])[min(len(windows), count // 2) :], random)
        corpus.append(Rows(rows, windows.shape[2]))
    return corpus


def _room(shape: tuple[int, ...], shapes: int) -> int:
    return 1 + MAX_NUMBERS // (shapes * max(shape[0] * shape[1], MIN_WINDOW_COST))


def _vary(coefficients: np.ndarray, random: np.random.Generator) -> None:
    """Mirror, reverse in time and rescale in place, so that tokens suit motion that the data lacks."""
    count, steps, channels = coefficients.shape
    coefficients *= random.choice([-1, 1], (count, 1, channels))
    coefficients *= random.choice([-1, 1], (count, 1, 1)) ** np.arange(steps)[:, None]
    coefficients *= random.lognormal(0, SPREAD, (count, 1, 1))
    coefficients *= random.lognormal(0, SPREAD, coefficients.shape)
    # A variant of a window that only just fits must not be what makes the fit fail.
    np.clip(coefficients, -MAX_VALUE / FINENESS[-1], MAX_VALUE / FINENESS[-1], out=coefficients)
