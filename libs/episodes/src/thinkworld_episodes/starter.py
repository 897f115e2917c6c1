"""Writes a starting embodiment file for a dataset, with what is known filled in and the rest as comments."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from thinkworld_episodes.atomic import write_atomically
from thinkworld_episodes.errors import InputError
from thinkworld_episodes.hub import TooLargeToFetch
from thinkworld_episodes.inspection import DOWNLOAD_LIMIT
from thinkworld_episodes.opening import SourceLike, as_config, open_unchecked, survey
from thinkworld_episodes.source import Source

if TYPE_CHECKING:
    from thinkworld_episodes.embodiments.layout import Layout

POSE_TEMPLATE = """
# Wrist poses train the Chain-of-Dynamics. If the dataset records them, fill in this table for each arm:
# [[wrists]]
# pose = "COLUMN[0:6]"          # x y z, then the rotation, in the robot's base frame
# rotation = "euler_xyz"        # or rotation_vector, quaternion_xyzw, quaternion_wxyz, matrix, none
# length_unit = "m"             # or cm, mm
# angle_unit = "rad"            # or deg
"""
ARM_TEMPLATE = """
# If it records only joints, give a URDF, and this table for each arm:
# urdf = "arm.urdf"
# joint_unit = "rad"            # or deg
# [[arms]]
# positions = "COLUMN[0:6]"
# joints = ["...", "..."]       # the URDF's name for each of those channels
"""
UNIT_TEMPLATE = """# Wrist poses need the unit of the joints:
#   "deg"          LeRobot with use_degrees=true
#   "normalized"   -100 to 100: LeRobot with use_degrees=false
#   "ticks"        0 to 4095, as the servos count
#   "legacy_deg"   LeRobot's earlier calibration, with channels named main_*
#   "rad"          simulators"""


def write_embodiment(source: SourceLike, path: str | Path) -> Path:
    """Writes an embodiment file that reads the dataset as it is read now, for the user to complete.

    Args:
        source: A dataset's folder, file or hub id, or a `SourceConfig`, whose settings are carried over.
        path: The TOML file to create.

    Returns:
        That path.

    Raises:
        FileExistsError: If the file exists. It is never overwritten.
        InputError: If the source cannot be read, or is a collection of several datasets.
    """
    from thinkworld_episodes.embodiments.layout import Layout

    path, config = Path(path).expanduser(), as_config(source)
    if path.exists():
        raise FileExistsError(f"{path} exists: edit it, or name a new file.")
    if config.embodiment and Path(config.embodiment).expanduser().is_file():
        raise InputError(f"{config.embodiment} already describes this dataset: copy it, or leave it out.")
    try:
        found = survey(config, DOWNLOAD_LIMIT)
    except TooLargeToFetch as large:
        if large.metadata is None:
            raise
        found = survey(config.model_copy(update={"path": str(large.metadata)}))
    opened, contents = open_unchecked(config, found)
    assert opened.profile is not None
    layout = Layout(opened.profile, contents)
    lines = ["# A starting point. Check every line, and name this file as the source's `embodiment`."]
    if contents.columns:
        widths = [f"{key} ({column.width})" for key, column in list(contents.columns.items())[:40]]
        lines.append(_comment(f"The dataset's columns and their widths: {', '.join(widths)}"))
    lines += [*_known(opened, layout), *_poses(opened, layout)]
    write_atomically(path, "\n".join([*lines, ""]).encode())
    return path


def _setting(key: str, value: Any) -> str:
    """JSON's strings, numbers and lists are also TOML."""
    return f"{key} = {json.dumps(value, ensure_ascii=False)}"


def _comment(text: str) -> str:
    return "# " + "".join(letter if letter.isprintable() else " " for letter in text)


def _known(source: Source, layout: "Layout") -> Iterable[str]:
    embodiment, profile = source.embodiment, layout.profile
    is_preset = profile.name != "generic" and source.match.startswith(("preset", "embodiment"))
    if is_preset:
        yield _setting("extends", profile.name)
    yield _setting("name", embodiment.name)
    yield _setting("setup", embodiment.setup) + '  # completes the prompt\'s "The setup is ..."'
    if not is_preset:
        yield '# control = "absolute joint"  # completes "with ... control"'
        yield _setting("hands", embodiment.hands)
    yield _setting("cameras", embodiment.cameras) + "  # the main view first"
    yield _setting("wrist_cameras", embodiment.wrist_cameras)
    if not is_preset:
        yield _setting("state", layout.state.selections)
        yield _setting("state_names", embodiment.state_names)
        yield _setting("actions", layout.actions.selections)
        yield _setting("action_names", embodiment.action_names)
    for key in ("fps", "horizon", "up", "urdf"):
        if getattr(source.config, key, None):
            yield _setting(key, getattr(profile, key))


def _poses(source: Source, layout: "Layout") -> Iterable[str]:
    from thinkworld_episodes.embodiments.joints import CALIBRATION_PLACE, has_so_kinematics

    profile = layout.profile
    if has_so_kinematics(profile):
        yield f"\n{UNIT_TEMPLATE}"
        if profile.joint_unit:
            yield _setting("joint_unit", profile.joint_unit)
        elif unit := layout.evident_unit(source.index.first_states()):
            yield _setting("joint_unit", unit) + "  # the recorded values lie on this unit's grid"
        else:
            yield '# joint_unit = "deg"'
        yield '\n# "normalized" and "ticks" also need the calibration that the follower was recorded with.'
        if profile.calibration:
            yield _setting("calibration", profile.calibration)
        else:
            names = ["my_arm"] if len(profile.arms) == 1 else ["my_arms_left", "my_arms_right"]
            yield "# " + _setting("calibration", [f"{CALIBRATION_PLACE}so_follower/{n}.json" for n in names])
        yield "\n# Without that file, give each joint's conversion: degrees = scale * value + offset."
        for arm in profile.arms:
            yield "# [[arms]]"
            yield "# " + _setting("positions", arm.positions)
            yield "# " + _setting("joints", arm.joints)
            yield "# by_name = true"
            yield "# " + _setting("scale", [1.0] * len(arm.joints))
            yield "# " + _setting("offset", [0.0] * len(arm.joints))
        return
    if source.config.joint_unit:
        yield _setting("joint_unit", source.config.joint_unit)
    if profile.arms and not profile.urdf:
        yield '\n# Wrist poses need the robot\'s model, which needs no meshes.\n# urdf = "robot.urdf"'
    elif profile.head and not profile.up:
        yield '\n# Wrist poses need the axis that points against gravity.\n# up = "+z"'
    elif not profile.arms and not profile.wrists and layout.state.width + layout.actions.width:
        yield POSE_TEMPLATE + ARM_TEMPLATE.rstrip()
