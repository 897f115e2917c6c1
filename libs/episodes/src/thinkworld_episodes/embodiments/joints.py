"""From recorded joint values to angles: units, LeRobot's calibration files, and scales given by hand."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ValidationError

from thinkworld_episodes.embodiments.channels import Channels
from thinkworld_episodes.embodiments.profile import PRESETS, Arm, Profile
from thinkworld_episodes.errors import InputError
from thinkworld_episodes.files import parse_json, read_text
from thinkworld_episodes.readers.contract import Column

SO_URDF = PRESETS / "so101.urdf"
SIDES = ("left", "right")
# LeRobot's conversion for the 12-bit encoder of the Feetech STS3215.
DEGREES_PER_TICK = 360 / 4095
CALIBRATED_UNITS = ("normalized", "ticks")
# The scale and offset by which LeRobot replays datasets that predate its present calibration.
LEGACY_DEGREES = {"shoulder_lift": (-1.0, 90.0), "elbow_flex": (1.0, -90.0)}
CALIBRATION_PLACE = "~/.cache/huggingface/lerobot/calibration/robots/"
UNIT_CHOICES = '"deg", "normalized" (-100 to 100), "ticks" or "rad"'


class JointMap(NamedTuple):
    """`angle = scale * value + offset` for each joint of an arm."""

    scale: NDArray[np.float64]
    offset: NDArray[np.float64]
    radians: float
    """Radians in one unit of that angle."""


class Motor(BaseModel):
    """One entry of a LeRobot calibration file. The servo applies the homing offset itself."""

    range_min: float
    range_max: float
    drive_mode: int = 0


def has_so_kinematics(profile: Profile) -> bool:
    """Whether the poses come from the SO-101 model that ships with the package."""
    return profile.urdf is not None and Path(profile.urdf).resolve() == SO_URDF.resolve()


def missing_for_angles(profile: Profile, columns: Mapping[str, Column]) -> str:
    """What the user must still set before the profile's arms give poses, or "" if nothing is missing."""
    unit, unscaled = profile.joint_unit, any(arm.scale is None for arm in profile.arms)
    if profile.urdf is None:
        return "set `urdf`" if unit else "set `urdf` and `joint_unit`"
    if has_so_kinematics(profile) and _has_legacy_names(profile, columns):
        if unit is None or (unit == "deg" and unscaled and profile.arms[0].offset is None):
            return (
                'set `joint_unit` to "legacy_deg": channels named main_* come from LeRobot\'s earlier '
                "calibration, whose zero is the stretched arm; for converted data give `offset` under [[arms]]"
            )
    elif unit is None:
        return f'set `joint_unit` to {UNIT_CHOICES}; "normalized" and "ticks" also need `calibration`'
    if unit in CALIBRATED_UNITS and unscaled and not profile.calibration:
        files = "the follower's file" if len(profile.arms) == 1 else "the two followers' files, left first,"
        return f"set `calibration` to {files} in {CALIBRATION_PLACE}, or `scale` and `offset` under [[arms]]"
    return ""


def _has_legacy_names(profile: Profile, columns: Mapping[str, Column]) -> bool:
    names = Channels(profile.arms[0].positions, columns).names
    return all(name.startswith("main_") for name in names)


def joint_channels(profile: Profile, index: int, columns: Mapping[str, Column]) -> Channels:
    """The channels that hold the joints of the `index`-th arm, in the order of its `joints`."""
    arm = profile.arms[index]
    listed = Channels(arm.positions, columns)
    if not arm.by_name:
        return listed
    key, selections = listed.keys[0], []
    for joint in arm.joints:
        found = {name.lower(): i for i, name in enumerate(columns[key].names) if joint in name.lower()}
        if len(profile.arms) == 2:
            found = {name: i for name, i in found.items() if SIDES[index] in name}
        if len(found) != 1:
            return listed
        selections.append(f"{key}[{found.popitem()[1]}]")
    return Channels(selections, columns)


def joint_map(profile: Profile, index: int) -> JointMap:
    """The conversion for the `index`-th arm. A scale given by hand wins over the calibration file."""
    arm, unit = profile.arms[index], profile.joint_unit
    count = len(arm.joints)
    scale, offset = np.ones(count), np.zeros(count)
    if arm.scale is not None:
        scale = np.array(arm.scale)
    elif unit == "legacy_deg":
        if not has_so_kinematics(profile):
            raise InputError('`joint_unit = "legacy_deg"` is for the built-in SO-101 model: remove `urdf`')
        scale, offset = np.array([LEGACY_DEGREES.get(joint, (1.0, 0.0)) for joint in arm.joints]).T
    elif unit in CALIBRATED_UNITS:
        motors = _motors(profile, index, arm)
        low, high = np.array([(motor.range_min, motor.range_max) for motor in motors]).T
        if unit == "ticks":
            scale, offset = scale * DEGREES_PER_TICK, -(low + high) / 2 * DEGREES_PER_TICK
        else:
            signs = np.array([-1 if motor.drive_mode else 1 for motor in motors])
            scale = signs * (high - low) / 200 * DEGREES_PER_TICK
    if arm.offset is not None:
        offset = offset + arm.offset
    return JointMap(scale, offset, 1.0 if unit == "rad" else np.pi / 180)


def _motors(profile: Profile, index: int, arm: Arm) -> list[Motor]:
    """Reads an arm's entries from its own file, or from one file whose names begin with the side."""
    if len(profile.calibration) > len(profile.arms):
        raise InputError("`calibration` names two files for one arm: give the follower's alone")
    shared = len(profile.calibration) < len(profile.arms)
    path = Path(profile.calibration[0 if shared else index])
    if not path.is_file():
        raise InputError(
            f"`calibration` is {path}, which is no file; LeRobot keeps it in {CALIBRATION_PLACE}"
        )
    entries = parse_json(read_text(path), path)
    if not isinstance(entries, dict) or "motor_names" in entries:
        raise InputError(
            f"{path} does not hold a `range_min` and `range_max` for each motor; "
            'data from LeRobot\'s earlier calibration needs no file, only `joint_unit = "legacy_deg"`'
        )
    motors = []
    for joint in arm.joints:
        name = f"{SIDES[index]}_{joint}"
        if name not in entries and not shared:
            name = joint
        if name not in entries:
            remedy = "give one file for each arm, left first" if shared else "give this arm's file"
            raise InputError(f"{path} has no motor {name!r}, only {', '.join(entries)}: {remedy}")
        try:
            motor = Motor.model_validate(entries[name])
        except ValidationError:
            raise InputError(f"{name} in {path} needs the numbers `range_min` and `range_max`") from None
        if not 0 <= motor.range_min < motor.range_max <= 4095:
            raise InputError(
                f"{name} in {path} ranges from {motor.range_min:g} to {motor.range_max:g}, "
                "not upwards within 0 to 4095: calibrate the arm again"
            )
        motors.append(motor)
    return motors


def evident_unit(values: NDArray[np.floating]) -> str | None:
    """The unit that an SO arm's measured joints, `[frames, joints]`, leave no doubt about, if any.

    An encoder counts whole ticks, and each unit puts them on a grid of its own.
    """
    levels = np.unique(values[np.isfinite(values)]).astype(np.float64)
    if len(levels) < 50:
        return None

    def on_grid(step: float) -> bool:
        return bool(np.abs(levels / step - np.rint(levels / step)).max() < 0.01)

    if on_grid(1) and levels[0] >= 0 and 360 < levels[-1] <= 4095:
        return "ticks"
    if on_grid(DEGREES_PER_TICK / 2) and np.abs(levels).max() > 20:
        return "deg"
    if on_grid(360 / 4096) and np.abs(levels).max() > 20:
        return "legacy_deg"
    return None
