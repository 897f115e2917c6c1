"""Recorded poses in any stated convention, as metres and x y z w quaternions. Unmeasured frames are NaN."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.spatial.transform import Rotation

from thinkworld_episodes.embodiments.channels import Channels
from thinkworld_episodes.embodiments.profile import Opening, Pose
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
# Seconds. Trackers round their times to milliseconds.
SAME_TIME = 1e-3


class RecordedPose:
    def __init__(self, pose: Pose, columns: Mapping[str, Column]) -> None:
        self._pose = pose
        self._values = Channels(pose.pose, columns)
        self._confidence = Channels([pose.confidence] if pose.confidence else [], columns)
        self.keys = self._values.keys + self._confidence.keys
        self.cells = self._values.cells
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

    @property
    def units(self) -> NDArray[np.float64]:
        """The recorded units in a metre or a radian, for each channel."""
        units = np.full(self._values.width, 180 / np.pi if self._pose.angle_unit == "deg" else 1.0)
        units[:3] = 1 / METRES[self._pose.length_unit]
        return units

    @property
    def is_invertible(self) -> bool:
        """Whether small changes of the values give valid poses, as those of a matrix do not."""
        return self._pose.rotation != "matrix"

    def forward(self, values: NDArray[np.float64]) -> NDArray[np.float64]:
        """Turns valid values, `[frames, channels]`, into `[frames, 7]`. Only if `is_invertible`."""
        turns = np.broadcast_to(self._quaternions(values[:, 3:]), (len(values), 4))
        return np.c_[values[:, :3] * METRES[self._pose.length_unit], turns]

    def constrained(self, values: NDArray[np.float64]) -> NDArray[np.float64]:
        """The nearest valid values."""
        if not self._pose.rotation.startswith("quaternion"):
            return values
        return np.c_[values[:, :3], values[:, 3:] / np.linalg.norm(values[:, 3:], axis=1, keepdims=True)]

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


class RecordedOpening:
    """An opening as a number from 0, closed, to 1. `state` holds the selection of each state channel by name."""

    def __init__(self, opening: Opening, columns: Mapping[str, Column], state: Mapping[str, str]) -> None:
        self._opening = opening
        if opening.between:
            self._parts = [Channels(tip, columns) for tip in opening.between]
        else:
            self._parts = [Channels([state.get(str(opening.value), str(opening.value))], columns)]
        if [part.width for part in self._parts] not in ([1], [3, 3]):
            raise InputError("an opening's `value` has 1 channel, and each fingertip of `between` has 3")
        self.keys = [key for part in self._parts for key in part.keys]

    def take(self, columns: Mapping[str, NDArray[Any]], length: int) -> NDArray[np.float64]:
        """`[length]`."""
        first, *second = (part.take(columns, length) for part in self._parts)
        values = np.linalg.norm(first - second[0], axis=1) if second else first[:, 0]
        share = (values - self._opening.closed) / (self._opening.open - self._opening.closed)
        return np.where(np.abs(values) < LOST, share.clip(0, 1), np.nan)


def transformed(poses: NDArray[np.floating], transform: ArrayLike) -> NDArray[np.float64]:
    """Applies a 4 x 4 transform or a 3 x 3 rotation to `[..., 7]` poses. Unmeasured ones stay NaN."""
    matrix, moved = np.array(transform), np.full(poses.shape, np.nan)
    rotation, shift = Rotation.from_matrix(matrix[:3, :3]), matrix[:3, 3] if len(matrix) == 4 else 0
    if (measured := np.isfinite(poses).all(axis=-1)).any():
        moved[measured, :3] = rotation.apply(poses[measured, :3]) + shift
        moved[measured, 3:] = (rotation * Rotation.from_quat(poses[measured, 3:])).as_quat()
    return moved


def interpolated(
    times: NDArray[np.float64], values: NDArray[np.floating], at: NDArray[np.float64], max_gap: float = np.inf
) -> NDArray[np.float64]:
    """Interpolates `[samples, channels]` values at other times. Seven channels are a pose.

    The result is NaN outside `times`, beside a NaN, and between samples more than `max_gap` seconds apart.
    """
    after = times.searchsorted(at - SAME_TIME).clip(max=len(times) - 1)
    on_sample = np.abs(times[after] - at) <= SAME_TIME
    before = np.where(on_sample, after, (after - 1).clip(min=0))
    gap = times[after] - times[before]
    first, second = values[before].astype(np.float64), values[after].astype(np.float64)
    is_pose = values.shape[1] == 7
    if is_pose:  # q and -q are one rotation.
        second[(first[:, 3:] * second[:, 3:]).sum(axis=1) < 0, 3:] *= -1
    result = first + (second - first) * ((at - times[before]) / np.maximum(gap, SAME_TIME))[:, None]
    result[~on_sample & ((at < times[0]) | (at > times[-1]) | (gap > max_gap))] = np.nan
    if is_pose:
        result[:, 3:] /= np.linalg.norm(result[:, 3:], axis=1, keepdims=True)
    return result


def nearest_frames(times: NDArray[np.float64], at: NDArray[np.float64]) -> NDArray[np.int64]:
    """The index of the nearest of the ascending `times`, for each of `at`."""
    return np.searchsorted((times[:-1] + times[1:]) / 2, at)


def gaze(head: NDArray[np.float64]) -> NDArray[np.float64]:
    """The +z axis of `[frames, 7]` camera poses."""
    forward = np.full((len(head), 3), np.nan)
    if (measured := np.isfinite(head).all(axis=1)).any():
        forward[measured] = Rotation.from_quat(head[measured, 3:]).apply((0, 0, 1))
    return forward
