"""The mapping between a robot's native units and the model's, as a checkpoint stores it."""

from functools import lru_cache
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import NonNegativeInt, SerializerFunctionWrapHandler, model_serializer, model_validator

from thinkworld_episodes.config import Settings
from thinkworld_episodes.errors import InputError

LINEAR = 3.0
"""Normalised values are linear in the native ones up to this size, and logarithmic beyond it."""
# Keeps the exponential of a diverged model's output finite.
_LARGEST_EXPONENT = 50.0


class Scale(Settings):
    """Maps each channel's `low` to -1 and `high` to 1. A constant channel maps to 0, and back to its value.

    `minimum` and `maximum` are the allowed range. Without them, as in version 1, it is `low` to `high`.
    """

    low: tuple[float, ...]
    high: tuple[float, ...]
    minimum: tuple[float, ...] | None = None
    maximum: tuple[float, ...] | None = None

    @model_validator(mode="after")
    def _is_ordered(self) -> Self:
        if (self.minimum is None) != (self.maximum is None):
            raise InputError("a scale needs both `minimum` and `maximum`, or neither")
        for lower, upper in ((self.low, self.high), self.limits):
            if not len(lower) == len(upper) == len(self.low) or np.greater(lower, upper).any():
                raise InputError("a scale needs one `high` for each `low`, and none below it")
        return self

    @model_serializer(mode="wrap")
    def _without_absent_keys(self, handler: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {key: value for key, value in handler(self).items() if value is not None}

    @property
    def limits(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """Each channel's least and greatest allowed value, in native units."""
        if self.minimum is None or self.maximum is None:
            return self.low, self.high
        return self.minimum, self.maximum

    def normalize(self, values: ArrayLike, *, clip: bool = True) -> NDArray[np.float32]:
        """Maps `[..., channels]` in native units to the model's, after clipping them to `limits` if `clip`."""
        middle, _, divisor = _geometry(self.low, self.high)
        native = self._checked(values)
        normal = ((native.clip(*self.limits) if clip else native) - middle) / divisor
        if self.minimum is not None:
            linear = normal.clip(-LINEAR, LINEAR)
            normal = linear + np.sign(normal) * np.log1p(np.abs(normal - linear))
        return normal.astype(np.float32)

    def denormalize(self, values: ArrayLike) -> NDArray[np.float32]:
        """The inverse of `normalize`, for `[..., channels]`. It does not clip."""
        middle, half, _ = _geometry(self.low, self.high)
        normal = self._checked(values)
        if self.minimum is not None:
            linear = normal.clip(-LINEAR, LINEAR)
            normal = linear + np.sign(normal) * np.expm1(np.abs(normal - linear).clip(max=_LARGEST_EXPONENT))
        return (normal * half + middle).astype(np.float32)

    def widened(self, other: "Scale") -> "Scale":
        """Returns the same mapping, with limits that also cover those of `other`."""
        minimum = np.minimum(self.limits[0], other.limits[0])
        maximum = np.maximum(self.limits[1], other.limits[1])
        middle, half, _ = _geometry(self.low, self.high)
        # A channel that was constant has no slope to keep. Its value stays at 0.
        reach = np.where(half > 0, 0, np.maximum(maximum - middle, middle - minimum) / LINEAR)
        return scale_of(self.low - reach, self.high + reach, minimum, maximum)

    def _checked(self, values: ArrayLike) -> NDArray[np.float64]:
        array = np.asarray(values, np.float64)
        if array.shape[-1:] != (len(self.low),):
            raise InputError(
                f"Expected {len(self.low)} channels on the last axis, but the shape is {array.shape}."
            )
        return array


def scale_of(*arrays: NDArray[Any]) -> Scale:
    """Makes a scale from the arrays `low` and `high`, and optionally `minimum` and `maximum`."""
    return Scale(**{key: array.tolist() for key, array in zip(Scale.model_fields, arrays, strict=False)})


@lru_cache(256)
def _geometry(low: tuple[float, ...], high: tuple[float, ...]) -> tuple[NDArray[np.float64], ...]:
    """Each channel's middle and half range, and the latter as a divisor that sends a constant channel to 0."""
    half = np.subtract(high, low) / 2
    return np.add(low, high) / 2, half, np.where(half > 0, half, np.inf)


class ActionChannel(Settings):
    """What one action channel commands."""

    kind: Literal["position", "delta", "other"]
    """An absolute target for a state channel; a delta or a velocity; or anything else, such as a switch."""
    state: NonNegativeInt | None = None
    """For a position, the index of its state channel."""
    relative: bool = False
    """Whether a model with relative actions predicts this position as an offset from the current state."""

    @model_validator(mode="after")
    def _only_positions_have_a_state(self) -> Self:
        if (self.kind == "position") != (self.state is not None) or (self.relative and self.state is None):
            raise InputError(
                "a position needs a state channel, and no other kind may have one or be relative"
            )
        return self


class Statistics(Settings):
    """One embodiment's scales. A scale is None where training saw no such channels."""

    state: Scale | None = None
    actions: Scale | None = None
    """Always of the absolute actions."""
    channels: tuple[ActionChannel, ...] = ()
    """One for each action channel. Version 1 recorded none."""
    offsets: Scale | None = None
    """Of the `relative` channels' actions less the state at the start of their chunk."""
    state_extensions: tuple[Scale, ...] = ()
    """Ever wider state ranges, one from each fine-tuning whose data lay outside the range before it."""

    @model_validator(mode="after")
    def _widths_agree(self) -> Self:
        if self.channels and len(self.channels) != _width(self.actions):
            raise InputError("`channels` must describe each action channel")
        if _width(self.offsets) != sum(channel.relative for channel in self.channels):
            raise InputError("`offsets` must scale each relative channel")
        if any(_width(wider) != _width(self.state) for wider in self.state_extensions):
            raise InputError("`state_extensions` must be as wide as `state`")
        if self.state and any((channel.state or 0) >= _width(self.state) for channel in self.channels):
            raise InputError("a position names a state channel that does not exist")
        return self

    @model_serializer(mode="wrap")
    def _without_absent_keys(self, handler: SerializerFunctionWrapHandler) -> dict[str, Any]:
        # Version 1 statistics are thus written as version 1 wrote them.
        return {key: value for key, value in handler(self).items() if value or key in ("state", "actions")}

    @property
    def state_scales(self) -> tuple[Scale, ...]:
        """`state` and its extensions. The last covers every state that was trained on."""
        return (self.state, *self.state_extensions) if self.state else ()

    def hold_still(self, state: ArrayLike | None, last_command: ArrayLike) -> NDArray[np.float32]:
        """The action that keeps the robot where it is: the baseline for action errors.

        Args:
            state: The current state, `[..., state channels]` in native units, or None if there is none.
            last_command: The action before the chunk, `[..., action channels]`.

        Returns:
            `[..., action channels]`: the state for a position, 0 for a delta or a velocity, and otherwise the
            last command.
        """
        action = np.array(last_command, np.float32)
        for index, channel in enumerate(self.channels):
            if channel.kind == "delta":
                action[..., index] = 0
            elif channel.state is not None and state is not None:
                action[..., index] = np.asarray(state)[..., channel.state]
        return action


def _width(scale: Scale | None) -> int:
    return len(scale.low) if scale else 0
