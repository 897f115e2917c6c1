"""Recorded poses in any stated convention, as metres and x y z w quaternions. Unmeasured frames are NaN."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.spatial.transform import Rotation

from thinkworld_episodes.embodiments.channels import Channels
from thinkworld_episodes.embodiments.profile import Pose
from thinkworld_episodes.errors import InputError
from thinkworld_episodes.readers.contract import Column

WIDTHS = {
    "euler_xyz": 6,
    "rotation_vector": 6,
    "quaternion_xyzw": 7,
    "quaternion_wxyz": 7,
    "matrix": 16,
    "none": 3,
}
METRES = {"m": 1.0, "cm": 0.01, "mm": 0.001}
# Trackers mark a lost hand with huge numbers; EgoVerse uses 1e9.
LOST = 1e6
UNIT_TOLERANCE = 0.05


class RecordedPose:
    def __init__(self, pose: Pose, columns: Mapping[str, Column]) -> None:
        self._pose = pose
        self._values = Channels(pose.pose, columns)
        self._confidence = Channels([pose.confidence] if pose.confidence else [], columns)
        self.keys = self._values.keys + self._confidence.keys
        if self._values.width != WIDTHS[pose.rotation]:
            raise InputError(
                f"a pose with rotation {pose.rotation!r} has {WIDTHS[pose.rotation]} channels, "
                f"but {' + '.join(pose.pose)} has {self._values.width}"
            )

    def take(self, columns: Mapping[str, NDArray[Any]], length: int) -> NDArray[np.float64]:
        """`[length, 7]`."""
        values, rotation = self._values.take(columns, length), self._pose.rotation
        # All zeros is what writers put where they have nothing.
        measured = (np.abs(values) < LOST).all(axis=1) & values.any(axis=1)
        measured &= (self._confidence.take(columns, length) >= self._pose.min_confidence).all(axis=1)
        values[~measured] = 0
        if rotation == "matrix":
            matrices = values.reshape(length, 4, 4)
            position, turn = matrices[:, :3, 3], matrices[:, :3, :3]
            measured &= np.abs(np.linalg.det(turn) - 1) < UNIT_TOLERANCE
            measured &= np.abs(matrices[:, 3] - (0, 0, 0, 1)).max(axis=1) < UNIT_TOLERANCE
        else:
            position, turn = values[:, :3], values[:, 3:]
        if rotation.startswith("quaternion"):
            measured &= np.abs(np.linalg.norm(turn, axis=1) - 1) < UNIT_TOLERANCE
        poses = np.full((length, 7), np.nan)
        if measured.any():
            poses[measured, :3] = position[measured] * METRES[self._pose.length_unit]
            poses[measured, 3:] = self._quaternions(turn[measured])
        return poses

    def _quaternions(self, turn: NDArray[np.float64]) -> Any:
        degrees = self._pose.angle_unit == "deg"
        match self._pose.rotation:
            case "euler_xyz":
                return Rotation.from_euler("xyz", turn, degrees=degrees).as_quat()
            case "rotation_vector":
                return Rotation.from_rotvec(turn, degrees=degrees).as_quat()
            case "quaternion_xyzw" | "quaternion_wxyz" as order:
                return Rotation.from_quat(turn, scalar_first=order == "quaternion_wxyz").as_quat()
            case "matrix":
                return Rotation.from_matrix(turn).as_quat()
            case "none":
                return (0, 0, 0, 1)


def gaze(head: NDArray[np.float64]) -> NDArray[np.float64]:
    """The +z axis of `[frames, 7]` camera poses."""
    forward = np.full((len(head), 3), np.nan)
    if (measured := np.isfinite(head).all(axis=1)).any():
        forward[measured] = Rotation.from_quat(head[measured, 3:]).apply((0, 0, 1))
    return forward
