"""The mapping between a robot's native units and [-1, 1], as a checkpoint stores it."""

from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import model_validator

from .config import Settings


class Scale(Settings):
    """Maps each channel's `low` to -1 and `high` to 1. A constant one maps to 0, and back to its value."""

    low: tuple[float, ...]
    high: tuple[float, ...]

    @model_validator(mode="after")
    def _is_ordered(self) -> Self:
        if len(self.low) != len(self.high) or any(a > b for a, b in zip(self.low, self.high, strict=True)):
            raise ValueError("a scale needs one `high` for each `low`, and none below it")
        return self

    def normalize(self, values: ArrayLike) -> NDArray[np.float32]:
        """`[..., channels]` in native units, clipped to [-1, 1]."""
        native, middle, half = self._parts(values)
        return ((native - middle) / np.where(half > 0, half, np.inf)).clip(-1, 1).astype(np.float32)

    def denormalize(self, values: ArrayLike) -> NDArray[np.float32]:
        """The inverse, which does not clip."""
        normal, middle, half = self._parts(values)
        return (normal * half + middle).astype(np.float32)

    def _parts(self, values: ArrayLike) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
        array, low, high = np.asarray(values, np.float64), np.array(self.low), np.array(self.high)
        if array.shape[-1:] != low.shape:
            raise ValueError(
                f"Expected {len(low)} channels on the last axis, but the shape is {array.shape}."
            )
        return array, (low + high) / 2, (high - low) / 2


class Statistics(Settings):
    """One embodiment's scales. None where it has no such channels."""

    state: Scale | None = None
    actions: Scale | None = None
