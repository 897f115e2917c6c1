"""Fits a LeRobot robot to a checkpoint, by name and by unit. LeRobot itself is not imported."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from thinkworld_episodes import Embodiment, InputError, Observation

_POSITION_SUFFIXES = (".pos", ".q")
"""What LeRobot's drivers add to a joint's name. Datasets from other recorders have the name alone."""
_UNITS = {
    "deg": "degrees",
    "normalized": "-100 to 100",
    "rad": "radians",
    "ticks": "servo ticks",
    "legacy_deg": "degrees from the zero of LeRobot's old calibration",
}


@runtime_checkable
class LeRobotRobot(Protocol):
    """The part of `lerobot.robots.Robot` that the control loop calls."""

    def get_observation(self) -> dict[str, Any]:
        """Reads a number for each joint and a uint8 RGB `[height, width, 3]` image for each camera."""

    def send_action(self, action: dict[str, Any], /) -> object:
        """Sends a number for each joint."""


class LeRobotAdapter:
    """Gives a connected LeRobot robot the `action_names`, `observe` and `act` of a `Robot`.

    Args:
        robot: The LeRobot robot.
        embodiment: What the checkpoint was trained for. A robot that does not fit it is refused.
        instruction: The task, which a LeRobot robot does not know.
        robot_keys: The robot's key for each of the checkpoint's channels and cameras that it names differently.
    """

    def __init__(
        self, robot: LeRobotRobot, embodiment: Embodiment, instruction: str, robot_keys: Mapping[str, str]
    ) -> None:
        check_joint_unit(embodiment, getattr(robot, "config", None))
        values = robot.get_observation()
        sensors = [key for key, value in values.items() if np.ndim(value) == 0]
        cameras = [key for key, value in values.items() if np.shape(value)[2:] == (3,)]
        motors = list(getattr(robot, "action_features", sensors))
        self._state_keys, self._action_keys = match_channels(embodiment, sensors, motors, robot_keys)
        self._camera_keys = match_cameras(embodiment, cameras, robot_keys)
        self._robot, self._instruction = robot, instruction
        self.action_names = embodiment.action_names

    def observe(self) -> Observation:
        values = self._robot.get_observation()
        images = {camera: values[key] for camera, key in self._camera_keys.items()}
        state = np.array([values[key] for key in self._state_keys]) if self._state_keys else None
        return Observation(images, self._instruction, state)

    def act(self, action: NDArray[np.float32], /) -> None:
        self._robot.send_action(dict(zip(self._action_keys, action.tolist(), strict=True)))


def match_channels(
    embodiment: Embodiment, sensors: Collection[str], motors: Collection[str], robot_keys: Mapping[str, str]
) -> tuple[list[str], list[str]]:
    """Finds the robot's key for each of a checkpoint's channels. Nothing is matched by its position.

    Args:
        embodiment: What the checkpoint was trained for.
        sensors: The keys of the numbers that the robot observes. Spare ones are ignored.
        motors: The keys of the robot's action. The checkpoint must command each of them once.
        robot_keys: The robot's key for each of the checkpoint's names that differs from it.

    Returns:
        The keys of the state, in the order of `state_names`, and of the action, in that of `action_names`.
    """
    names = {*embodiment.state_names, *embodiment.action_names, *embodiment.cameras}
    if unknown := sorted(set(robot_keys) - names):
        raise InputError(f"robot_keys names {unknown}, but {embodiment.name} has only {sorted(names)}.")
    state_keys = _find_keys(embodiment.state_names, sensors, robot_keys, "observes")
    action_keys = _find_keys(embodiment.action_names, motors, robot_keys, "takes the actions")
    if sorted(action_keys) != sorted(motors):
        raise InputError(
            f"The robot takes the actions {list(motors)}, but {embodiment.name} gives {action_keys}:"
            " use a checkpoint that was trained on this robot."
        )
    return state_keys, action_keys


def match_cameras(
    embodiment: Embodiment, cameras: Collection[str], robot_keys: Mapping[str, str]
) -> dict[str, str]:
    """Finds the robot's key for each of a checkpoint's cameras.

    A wrist camera may be absent, unless the robot has a spare camera, which may be that one under another name.
    """
    keys = {camera: robot_keys.get(camera, camera) for camera in embodiment.cameras}
    found = {camera: key for camera, key in keys.items() if key in cameras}
    missing = [camera for camera in keys if camera not in found]
    has_spare = not set(cameras) <= set(found.values())
    if missing and (has_spare or not set(missing) <= set(embodiment.wrist_cameras)):
        raise InputError(
            f"{embodiment.name} was trained with the cameras {list(keys)}, but the robot has {list(cameras)}:"
            " give the robot's cameras those names."
        )
    return found


def check_joint_unit(embodiment: Embodiment, config: object) -> None:
    """Refuses a robot whose LeRobot configuration sets another unit than the checkpoint was trained in.

    Degrees and -100 to 100 share their keys and overlap in range, so no reading of the joints can tell them
    apart. Nothing is checked if the checkpoint does not know its unit or the robot has no `use_degrees`.
    """
    trained = embodiment.joint_unit
    if trained is None:
        return
    # Without degrees, LeRobot's YAM works in radians, and its other arms in -100 to 100.
    other = "rad" if "yam" in str(getattr(config, "type", "")) else "normalized"
    arms = {"": config}
    arms |= {f"{key}.": getattr(config, key, None) for key in ("left_arm_config", "right_arm_config")}
    for prefix, arm in arms.items():
        use_degrees = getattr(arm, "use_degrees", None)
        if use_degrees is None or (unit := "deg" if use_degrees else other) == trained:
            continue
        if trained in ("deg", other):
            remedy = f"set the robot's {prefix}use_degrees to {str(not use_degrees).lower()}"
        else:
            remedy = "this robot has no such setting, so train on episodes that it recorded"
        raise InputError(
            f"The robot's joints are in {_UNITS[unit]}, but {embodiment.name} was trained in"
            f" {_UNITS[trained]}: {remedy}."
        )


def _find_keys(
    names: Sequence[str], keys: Collection[str], robot_keys: Mapping[str, str], verb: str
) -> list[str]:
    found, missing = [], []
    for name in names:
        stem = robot_keys.get(name, name)
        spellings = [stem, *(stem + suffix for suffix in _POSITION_SUFFIXES)]
        if key := next((key for key in spellings if key in keys), None):
            found.append(key)
        else:
            missing.append(name)
    if missing:
        raise InputError(
            f"The robot {verb} {list(keys)}, but the checkpoint needs {missing}. If these are the same joints,"
            f' with the same zero and unit, give robot_keys, as in {{"{missing[0]}": "the robot\'s key"}}.'
        )
    if len(set(found)) < len(found):
        raise InputError(f"The channels {list(names)} would be {found}: give each its own key in robot_keys.")
    return found
