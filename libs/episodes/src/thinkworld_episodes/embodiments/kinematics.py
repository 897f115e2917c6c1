"""Wrist poses of a joints-only robot, from its URDF."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.spatial.transform import Rotation

from thinkworld_episodes.config import AngleUnit
from thinkworld_episodes.embodiments.channels import Channels
from thinkworld_episodes.embodiments.profile import Arm
from thinkworld_episodes.errors import InputError
from thinkworld_episodes.files import read_text
from thinkworld_episodes.readers.contract import Column

# A real joint passes its stated limit by a little. Past this many radians, the unit or the zero is wrong.
LIMIT_MARGIN = 0.5


class ArmPose:
    """The pose of an arm's wrist link in the frame of the URDF's root."""

    def __init__(self, arm: Arm, urdf: Path, unit: AngleUnit, columns: Mapping[str, Column]) -> None:
        # Imported here because it loads matplotlib, which most sources should not wait for.
        from pytransform3d.urdf import UrdfException, parse_urdf

        self._positions = Channels(arm.positions, columns)
        self._names, self._radians = arm.joints, np.pi / 180 if unit == "deg" else 1.0
        self.keys = self._positions.keys
        if self._positions.width != len(arm.joints):
            raise InputError(f"{len(arm.joints)} joints are named for {self._positions.width} positions")
        try:
            joints: list[Any] = parse_urdf(read_text(urdf), strict_check=False)[2]
        except (UrdfException, SyntaxError, AttributeError) as error:
            raise InputError(f"{urdf} is not a URDF that can be read: {error}") from None
        children = {joint.joint_name: joint.child for joint in joints if joint.joint_type != "fixed"}
        if unknown := [name for name in arm.joints if name not in children]:
            raise InputError(f"{urdf.name} has no movable joint {unknown[0]!r}, only {', '.join(children)}")
        parents = {joint.child: joint for joint in joints}
        link = wrist = arm.link or children[arm.joints[-1]]
        self._chain: list[Any] = []
        while link in parents:
            self._chain.insert(0, parents.pop(link))
            link = self._chain[0].parent
        if idle := set(arm.joints) - {joint.joint_name for joint in self._chain}:
            raise InputError(f"joint {min(idle)!r} does not move the link {wrist!r} of {urdf.name}")

    def take(self, columns: Mapping[str, NDArray[Any]], length: int) -> NDArray[np.float64]:
        """`[length, 7]`, with NaN where a joint is unmeasured or far outside its limits."""
        from pytransform3d.trajectories import transforms_from_exponential_coordinates

        positions = self._positions.take(columns, length)
        measured = np.isfinite(positions).all(axis=1)
        positions[~measured] = 0
        transforms = np.broadcast_to(np.eye(4), (length, 4, 4))
        for joint in self._chain:
            transforms = transforms @ joint.child2parent
            if joint.joint_name not in self._names:
                continue
            slides = joint.joint_type == "prismatic"
            amount = positions[:, self._names.index(joint.joint_name)] * (1 if slides else self._radians)
            low, high = joint.limits
            if joint.joint_type != "continuous" and low < high:
                measured &= (low - LIMIT_MARGIN < amount) & (amount < high + LIMIT_MARGIN)
            screw = np.roll(np.r_[joint.joint_axis / np.linalg.norm(joint.joint_axis), 0, 0, 0], 3 * slides)
            transforms = transforms @ transforms_from_exponential_coordinates(amount[:, None] * screw)
        poses = np.c_[transforms[:, :3, 3], Rotation.from_matrix(transforms[:, :3, :3]).as_quat()]
        poses[~measured] = np.nan
        return poses
