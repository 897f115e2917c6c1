"""A policy refuses an observation that it could misread, rather than move a robot."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thinkworld_episodes import Embodiment, Image, InputError, Observation, Statistics
from thinkworld_episodes.media.sizes import shrunk
from thinkworld_episodes.sampling.units import check_state_units

MAX_SIDE = 8192
MAX_INSTRUCTION = 10_000
NO_INSTRUCTION = "."
"""Gives the prompt of an episode without an instruction. An empty text is refused, since it is usually a slip."""


def checked(
    observation: Observation,
    embodiment: Embodiment,
    max_side: int | None = None,
    statistics: Statistics | None = None,
) -> Observation:
    """Returns the observation as the readers would have given it, or raises an `InputError` that names its fault.

    Args:
        observation: From the caller.
        embodiment: The cameras and channels that it must have.
        max_side: Larger images are shrunk to this size.
        statistics: If given, the state must be in their units, and is dropped if training had none.
    """
    if not isinstance(observation, Observation) or not isinstance(observation.images, Mapping):
        raise InputError("Pass Observation(images={camera: image}, instruction=..., state=...).")
    needed = {embodiment.cameras[0], *(set(embodiment.cameras) - set(embodiment.wrist_cameras))}
    if not needed <= set(observation.images) <= set(embodiment.cameras):
        raise InputError(
            f"The observation has the cameras {list(observation.images)}, but {embodiment.name} was trained"
            f" with {list(embodiment.cameras)}: give those, by those names. Only wrist views may be left out."
        )
    instruction, time = observation.instruction, observation.time
    if not isinstance(instruction, str) or not instruction.strip() or len(instruction) > MAX_INSTRUCTION:
        raise InputError(
            f"The instruction must be text of 1 to {MAX_INSTRUCTION} characters. For a policy that was trained"
            f" without instructions, give {NO_INSTRUCTION!r}."
        )
    if time is not None and not (isinstance(time, int | float | np.number) and 0 <= time < math.inf):
        raise InputError(f"The time is {time!r}: give the seconds since the episode began.")
    history = tuple(_image(image, "a history frame", max_side) for image in observation.history)
    if len({frame.shape for frame in history}) > 1:
        raise InputError("The history frames differ in size: give frames of the main camera alone.")
    return replace(
        observation,
        images={
            name: _image(image, f"camera {name!r}", max_side) for name, image in observation.images.items()
        },
        history=history,
        state=_state(observation.state, embodiment, statistics),
    )


def checked_actions(value: Any, embodiment: Embodiment) -> NDArray[np.float32]:
    """Returns the rest of the last chunk as `[steps, channels]`, or raises an `InputError`."""
    actions, channels = _array(value, "The remaining actions"), len(embodiment.action_names)
    if actions.size == 0:
        return np.zeros((0, channels), dtype=np.float32)
    if actions.dtype.kind not in "fiu" or actions.shape[1:] != (channels,) or not np.isfinite(actions).all():
        raise InputError(
            f"The remaining actions are {actions.dtype} {list(actions.shape)}: give finite [steps, {channels}]."
        )
    return actions.astype(np.float32)


def _array(value: Any, name: str) -> NDArray[Any]:
    try:
        return np.asarray(value)
    except (ValueError, TypeError) as error:
        raise InputError(
            f"{name} cannot be read as one array: give numbers, in rows of one length."
        ) from error


def _image(value: Any, name: str, max_side: int | None) -> Image:
    image = _array(value, f"The image of {name}")
    if image.dtype != np.uint8 or image.ndim != 3 or image.shape[2] != 3:
        raise InputError(
            f"The image of {name} is {image.dtype} {list(image.shape)}: give uint8 RGB [height, width, 3]."
        )
    if not all(8 <= side <= MAX_SIDE for side in image.shape[:2]):
        raise InputError(
            f"The image of {name} is {list(image.shape)}: each side must be 8 to {MAX_SIDE} pixels."
        )
    return shrunk(image, max_side)


def _state(value: Any, embodiment: Embodiment, statistics: Statistics | None) -> NDArray[np.float32] | None:
    names = embodiment.state_names
    if value is None and not names:
        return None
    if names and statistics and statistics.state is None:
        return None  # The model was trained without a state, so it must not be shown one.
    wanted = f"{embodiment.name} needs {len(names)} numbers, {list(names)}"
    if value is None:
        raise InputError(f"The observation has no state: {wanted}.")
    if isinstance(value, Mapping):
        if sorted(value, key=str) != sorted(names):
            raise InputError(f"The state has the channels {list(value)}: {wanted}.")
        value = [value[name] for name in names]
    state = _array(value, "The state")
    if state.dtype.kind not in "fiu" or state.shape != (len(names),):
        raise InputError(f"The state is {state.dtype} {list(state.shape)}: {wanted}.")
    if broken := [name for name, number in zip(names, state, strict=True) if not np.isfinite(number)]:
        raise InputError(f"The state is not finite in {broken}: check those sensors.")
    if statistics and statistics.state:
        check_state_units(state, statistics.state_scales[-1].limits, names)
    return state.astype(np.float32)
