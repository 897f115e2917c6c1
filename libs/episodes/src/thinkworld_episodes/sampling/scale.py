"""The mapping between a robot's native units and [-1, 1], as a checkpoint stores it."""

from functools import lru_cache
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import model_validator

from thinkworld_episodes.config import Settings
from thinkworld_episodes.errors import InputError


class Scale(Settings):
    """Maps each channel's `low` to -1 and `high` to 1. A constant one maps to 0, and back to its value."""

    low: tuple[float, ...]
    high: tuple[float, ...]

    @model_validator(mode="after")
    def _is_ordered(self) -> Self:
        if len(self.low) != len(self.high) or any(a > b for a, b in zip(self.low, self.high, strict=True)):
            raise InputError("a scale needs one `high` for each `low`, and none below it")
        return self

    def normalize(self, values: ArrayLike) -> NDArray[np.float32]:
        """`[..., channels]` in native units, clipped to [-1, 1]."""
        middle, _, divisor = _geometry(self.low, self.high)
        normal = (self._checked(values) - middle) / divisor
        return np.maximum(np.minimum(normal, 1.0), -1.0).astype(np.float32)

    def denormalize(self, values: ArrayLike) -> NDArray[np.float32]:
        """The inverse, which does not clip."""
        middle, half, _ = _geometry(self.low, self.high)
        return (self._checked(values) * half + middle).astype(np.float32)

    def _checked(self, values: ArrayLike) -> NDArray[np.float64]:
        array = np.asarray(values, np.float64)
        if array.shape[-1:] != (len(self.low),):
            raise InputError(
                f"Expected {len(self.low)} channels on the last axis, but the shape is {array.shape}."
            )
        return array


@lru_cache(256)
def _geometry(low: tuple[float, ...], high: tuple[float, ...]) -> tuple[NDArray[np.float64], ...]:
    """Each channel's middle and half range, and the latter as a divisor that sends a constant channel to 0."""
    half = np.subtract(high, low) / 2
    return np.add(low, high) / 2, half, np.where(half > 0, half, np.inf)


class Statistics(Settings):
    """One embodiment's scales. None where it has no such channels."""

    state: Scale | None = None
    actions: Scale | None = None
