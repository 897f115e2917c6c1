"""What a window's channels mean, and how much error each may carry."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from motion_tokenizer.errors import InputError

Kind = Literal["wrist", "values"]
WRIST_CHANNELS = (6, 12)
DEFAULT_TOLERANCE = 0.003

# The paper's fixed scales. Under an error budget only their ratio matters: it sets the default rotation
# tolerance. Rotation is the noisier signal, so it needs 15% less to come out as exact as under FAST.
TRANSLATION_SCALE = 0.3448
ROTATION_SCALE = 0.9119
RADIANS_PER_METRE = 0.85 * ROTATION_SCALE / TRANSLATION_SCALE


@dataclass(frozen=True)
class ErrorBudget:
    """The most RMS error that any one window may have after a round trip.

    `wrist`: `tolerance` (m) and `rotation_tolerance` (rad) bound the two figures of `path_errors`.
    `values`: `tolerance` bounds the error of the values themselves, or of each channel if it is a tuple.

    `value_tolerance` is set when `fit` was left to guess that windows are wrist deltas. It bounds the error of
    the values as well, so that the tolerance holds even if they were joints.
    """

    kind: Kind
    tolerance: float | tuple[float, ...]
    rotation_tolerance: float | None = None
    value_tolerance: float | None = None

    def __post_init__(self) -> None:
        if self.kind not in ("wrist", "values"):
            raise InputError(f"kind is {self.kind!r}; use 'wrist' or 'values'")
        limits = list(self.tolerance) if isinstance(self.tolerance, tuple) else [self.tolerance]
        if self.kind == "wrist":
            if isinstance(self.tolerance, tuple) or self.rotation_tolerance is None:
                raise InputError("wrist deltas take one tolerance and one rotation_tolerance")
            limits.append(self.rotation_tolerance)
        elif self.rotation_tolerance is not None:
            raise InputError("rotation_tolerance is for wrist deltas; give values one tolerance per channel")
        if self.value_tolerance is not None:
            if self.kind != "wrist":
                raise InputError("value_tolerance is for wrist deltas; give values a tolerance")
            limits.append(self.value_tolerance)
        if not limits or not all(1e-30 < limit < 1e30 for limit in limits):
            raise InputError(f"tolerances must be positive and finite, not {limits}")

    def check_channels(self, channels: int) -> None:
        """Raise an `InputError` if the budget does not apply to windows of this width."""
        if self.kind == "wrist" and channels not in WRIST_CHANNELS:
            raise InputError(
                f"wrist deltas have 6 or 12 channels, not {channels}; fit with kind='values' for other chunks"
            )
        if isinstance(self.tolerance, tuple) and channels != len(self.tolerance):
            raise InputError(
                f"there are {len(self.tolerance)} tolerances but {channels} channels; match them"
            )

    def groups(self, channels: int) -> np.ndarray:
        """For each channel, the index of the limit that it draws on."""
        if self.kind == "wrist":
            return np.arange(channels) // 3 % 2
        return np.arange(channels) if isinstance(self.tolerance, tuple) else np.zeros(channels, np.int64)

    def units(self, channels: int) -> np.ndarray:
        """For each channel, its RMS error when its group is at the limit and shares it evenly."""
        if self.kind == "wrist":
            return np.array([self.tolerance, self.rotation_tolerance])[self.groups(channels)] / math.sqrt(3)
        return np.full(channels, self.tolerance, np.float64)


def path_errors(true: ArrayLike, decoded: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """Measure how far a decoded wrist path lies from the true one.

    A path is the running sum of its deltas, and its error is sqrt(mean(|decoded path - true path|^2)) over steps
    and hands.

    Example:
        >>> metres, radians = path_errors(windows, tokenizer.decode(ids, steps=15, channels=6))

    Args:
        true: Wrist deltas [..., steps, 6 * hands], as from `wrist_deltas`.
        decoded: The same shape.

    Returns:
        Each window's translation error in metres and rotation error in radians, both [...].
    """
    true, decoded = np.asarray(true, np.float64), np.asarray(decoded, np.float64)
    if true.shape != decoded.shape or true.ndim < 2 or true.shape[-1] not in WRIST_CHANNELS:
        raise ValueError(f"shapes are {true.shape} and {decoded.shape}; give both as [..., steps, 6 or 12]")
    drift = np.cumsum(decoded - true, axis=-2).reshape(*true.shape[:-1], true.shape[-1] // 6, 2, 3)
    errors = np.sqrt(np.square(drift).sum(axis=-1).mean(axis=(-3, -2)))
    return errors[..., 0], errors[..., 1]
