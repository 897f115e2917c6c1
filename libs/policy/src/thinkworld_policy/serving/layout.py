"""Translates a client's keys and channel orders into a checkpoint's, and back."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thinkworld_episodes import ActionChannel, Embodiment, InputError, Observation
from thinkworld_policy.inference.checks import checked, checked_actions
from thinkworld_policy.serving.cameras import assign_cameras, short_key
from thinkworld_policy.serving.config import ServerConfig

_INSTRUCTION_KEYS = ("instruction", "prompt", "task_description")
_STATE_KEYS = ("state", "states")
_DROID_KEYS = ("joint_position", "gripper_position")
_OWN_KEYS = ("time", "history", "reset", "remaining", "committed")


class Layout:
    """Reads the requests of any client for one embodiment, and orders the actions as clients want them."""

    def __init__(self, embodiment: Embodiment, config: ServerConfig) -> None:
        if unknown := sorted(set(config.cameras.values()) - {"", *embodiment.cameras}):
            raise InputError(f"{embodiment.name} has no camera {unknown}: use {list(embodiment.cameras)}.")
        states = _order(config.state_order, embodiment.state_names, "state")
        actions = _order(config.action_order, embodiment.action_names, "action")
        self.embodiment = embodiment.model_copy(update={"state_names": states, "action_names": actions})
        """The embodiment as clients see it, with its channels in their order."""
        self._trained, self._config = embodiment, config
        self._cameras = {short_key(key): camera for key, camera in config.cameras.items()}
        self._state_keys = tuple(map(short_key, config.state_keys))
        self._states_in = np.argsort(_positions(states, embodiment.state_names))
        self._actions_out = _positions(actions, embodiment.action_names)

    def observation(self, request: Mapping[Any, Any]) -> Observation:
        """Reads a request as a checked observation, in the checkpoint's names and order."""
        images, fields = self._split(request)
        if not self._trained.state_names:
            state = None
        else:
            state = self._state(fields)
            self._check_arm_order(images, state)
        instruction = _only(fields, _INSTRUCTION_KEYS, self._config.prompt)
        if instruction is None:
            raise InputError("The request has no instruction: send `prompt`, or serve with --prompt.")
        history = fields.get("history", [])
        if not isinstance(history, list) and np.ndim(history) != 4:
            raise InputError("`history` must be a list of earlier main views, oldest first.")
        observation = Observation(
            images=assign_cameras(images, self._trained, self._cameras),
            instruction=_text(instruction),
            state=state,
            history=tuple(history),
            time=fields.get("time"),
        )
        observation = checked(observation, self._trained)
        if observation.state is None or isinstance(state, Mapping):
            return observation
        return replace(observation, state=observation.state[self._states_in])

    def unused_keys(self, request: Mapping[Any, Any]) -> list[str]:
        """Lists the request's keys, other than images, that the server ignores."""
        known = {*_INSTRUCTION_KEYS, *_OWN_KEYS, *(self._state_keys or _STATE_KEYS + _DROID_KEYS)}
        return [key for key in self._split(request)[1] if key not in known]

    def actions_out(self, actions: NDArray[np.float32]) -> NDArray[np.float32]:
        """Puts `[..., channels]` actions in the clients' order."""
        return actions[..., self._actions_out]

    def channels_out(self, channels: Sequence[ActionChannel]) -> list[ActionChannel]:
        """Describes the action channels in the clients' order of actions and of the state."""
        ordered = [channels[index] for index in self._actions_out] if channels else []
        return [
            channel.model_copy(update={"state": int(self._states_in[channel.state])})
            if channel.state is not None
            else channel
            for channel in ordered
        ]

    def actions_in(self, actions: Any) -> NDArray[np.float32]:
        """Checks a client's `[steps, channels]` actions and puts them in the checkpoint's order."""
        return checked_actions(actions, self.embodiment)[:, np.argsort(self._actions_out)]

    def _split(self, request: Mapping[Any, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        images: dict[str, Any] = {}
        fields: dict[str, Any] = {}
        for key, value in request.items():
            name = short_key(str(key))
            if name == "images" and isinstance(value, Mapping):
                images |= {f"images/{camera}": image for camera, image in value.items()}
            elif name in self._cameras or name in self._trained.cameras or _is_image(name, value):
                images[str(key)] = value
            elif name in fields:
                raise InputError(f"The request gives {name!r} under two keys: send it once.")
            elif value is not None:
                fields[name] = value
        return images, fields

    def _state(self, fields: Mapping[str, Any]) -> Any:
        keys = self._state_keys
        if not keys:
            state = _only(fields, _STATE_KEYS, None)
            if state is not None or not all(key in fields for key in _DROID_KEYS):
                return state
            self._check_droid()
            keys = _DROID_KEYS
        if missing := [key for key in keys if key not in fields]:
            raise InputError(f"The request has no {missing}, which --state-keys names: send them.")
        try:
            return np.concatenate([np.atleast_1d(fields[key]) for key in keys])
        except (ValueError, TypeError) as error:
            raise InputError(
                f"Cannot join {list(keys)} into the state: send each as a flat list of numbers."
            ) from error

    def _check_droid(self) -> None:
        embodiment, names = self.embodiment, self.embodiment.state_names
        # Eight numbers could as well be a pose and a gripper.
        if not (all("joint" in name for name in names[:-1]) and "gripper" in names[-1]):
            raise InputError(
                f"The request has joint and gripper positions, but the state of {embodiment.name} is"
                f" {list(names)}: send those as `state`, or name the keys that hold them with --state-keys."
            )
        # Joint positions executed as velocities would drive the arm at full speed.
        if not all(word in (embodiment.control or "") for word in ("joint", "velocit")):
            raise InputError(
                f"openpi's DROID script executes joint velocities, but {embodiment.name} has"
                f" {embodiment.control} control: set the robot to that, then serve with"
                f" --state-keys {','.join(_DROID_KEYS)}."
            )

    def _check_arm_order(self, images: Mapping[str, Any], state: Any) -> None:
        by_position = not isinstance(state, Mapping) and not self._config.state_order
        aloha = (
            any(short_key(key) == "cam_high" for key in images) and "cam_high" not in self._trained.cameras
        )
        if aloha and by_position and "right" in self._trained.state_names[0]:
            raise InputError(
                f"ALOHA clients put the left arm first, but {self._trained.name} begins with"
                f" {self._trained.state_names[0]!r}: serve with --state-order and --action-order."
            )


def _is_image(name: str, value: Any) -> bool:
    return name != "history" and ("image" in name or (isinstance(value, np.ndarray) and value.ndim >= 3))


def _text(instruction: Any) -> Any:
    try:
        return instruction.decode() if isinstance(instruction, bytes) else instruction
    except UnicodeDecodeError as error:
        raise InputError("The instruction is not UTF-8: send it as text.") from error


def _only(fields: Mapping[str, Any], keys: Sequence[str], default: Any) -> Any:
    found = [key for key in keys if key in fields]
    if len(found) > 1:
        raise InputError(f"The request has both {' and '.join(found)}: send one of them.")
    return fields[found[0]] if found else default


def _order(given: tuple[str, ...], trained: tuple[str, ...], kind: str) -> tuple[str, ...]:
    if given and (sorted(given) != sorted(trained) or len(set(given)) < len(given)):
        raise InputError(f"The {kind} order is {list(given)}: name each of {list(trained)} once.")
    return given or trained


def _positions(names: tuple[str, ...], trained: tuple[str, ...]) -> list[int]:
    return list(range(len(names))) if names == trained else [trained.index(name) for name in names]
