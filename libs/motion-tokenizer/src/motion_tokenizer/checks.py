"""Turns what callers pass into clean arrays, or says what is wrong with it."""

import array
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from motion_tokenizer.errors import InputError

MAX_STEPS = 1024
MAX_CHANNELS = 1024


class Refused(Exception):
    """A codec's refusal of one item of a block; the tokenizer words it with the caller's own index."""

    def __init__(self, index: int, reason: str) -> None:
        self.index, self.reason = index, reason


def as_numbers(data: Any, name: str) -> np.ndarray:
    """An array of real numbers in the caller's own precision, which FAST's rounding depends on."""
    try:
        numbers = np.asarray(data)
    except (ValueError, TypeError, RuntimeError) as error:
        cause = str(error).partition("\n")[0]
        raise ValueError(
            f"{name} is not one array; give numbers of one shape, on the CPU ({cause})"
        ) from None
    if numbers.dtype.kind not in "fiub":
        raise InputError(f"{name} holds {numbers.dtype} data; give real numbers")
    return numbers


def check_shape(steps: Any, channels: Any) -> tuple[int, int]:
    try:
        steps, channels = operator.index(steps), operator.index(channels)
    except TypeError:
        raise ValueError(
            f"give steps and channels as whole numbers, not {steps!r} and {channels!r}"
        ) from None
    if not (0 < steps <= MAX_STEPS and 0 < channels <= MAX_CHANNELS):
        raise InputError(
            f"a window has {steps} steps and {channels} channels; "
            f"give 1 to {MAX_STEPS} steps and 1 to {MAX_CHANNELS} channels"
        )
    return steps, channels


def check_finite(windows: np.ndarray) -> None:
    if np.count_nonzero(np.isfinite(windows)) < windows.size:  # Quicker than `all` on one window.
        index, step, channel = np.argwhere(~np.isfinite(windows))[0]
        raise Refused(index, f"holds NaN or infinity at step {step}, channel {channel}; drop or mend it")


def flatten_ids(sequences: Sequence[Any], vocab_size: int) -> tuple[np.ndarray, np.ndarray]:
    """All ids in one array, and the bounds of each sequence in it."""
    try:
        flat: list[int] = []
        bounds = [0]
        for sequence in sequences:
            flat.extend(sequence.tolist() if hasattr(sequence, "tolist") else sequence)
            bounds.append(len(flat))
        # Unlike numpy, `array` refuses 1.5 instead of truncating it, and it is quicker on lists.
        ids = np.frombuffer(array.array("I", flat), np.uint32)
        if not len(ids) or ids[ids.argmax()] < vocab_size:
            return ids, np.array(bounds, np.int64)
    except (TypeError, OverflowError):
        pass
    for index, sequence in enumerate(sequences):
        if not hasattr(sequence, "__len__") or getattr(sequence, "ndim", 1) != 1:
            raise Refused(index, "is not a list of ids; give a list of sequences, such as [ids]")
        for token in sequence.tolist() if hasattr(sequence, "tolist") else sequence:
            if not isinstance(token, int | np.integer) or not 0 <= token < vocab_size:
                raise Refused(
                    index, f"holds the id {token!r}; ids are whole numbers from 0 to {vocab_size - 1}"
                )
    raise ValueError("these are not sequences of ids; give a list of lists of whole numbers")
