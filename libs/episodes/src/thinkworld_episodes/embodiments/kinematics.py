"""Wrist poses of a joints-only robot, from its URDF."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.spatial.transform import Rotation

from thinkworld_episodes.embodiments.joints import joint_channels, joint_map
from thinkworld_episodes.embodiments.profile import Profile
from thinkworld_episodes.errors import InputError
from thinkworld_episodes.files import read_text
from thinkworld_episodes.readers.contract import Column

# A real joint passes its stated limit by a little. Past this many radians, the unit or the zero is wrong.
LIMIT_MARGIN = 0.5
# With more of an episode's frames past the limits than a glitch explains, the others are wrong too.
GLITCH_SHARE, GLITCH_FRAMES = 0.05, 3


class ArmPose:
    """The pose of an arm's wrist link in the frame of the URDF's root."""

    is_invertible = True

    def __init__(self, profile: Profile, index: int, columns: Mapping[str, Column]) -> None:
        """For the `index`-th arm of a profile that lacks nothing, as `missing_for_angles` tells."""
        # Imported here because it loads matplotlib, which most sources should not wait for.
        from pytransform3d.urdf import UrdfException, parse_urdf

        arm, urdf = profile.arms[index], Path(str(profile.urdf))
        self._positions, self._names = joint_channels(profile, index, columns), arm.joints
        self._map = joint_map(profile, index)
        self._unit = profile.joint_unit if arm.scale is None else None
        self.keys, self.cells = self._positions.keys, self._positions.cells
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
        moving = [next(joint for joint in self._chain if joint.joint_name == name) for name in arm.joints]
        self._to_si = np.array(
            [1 if joint.joint_type == "prismatic" else self._map.radians for joint in moving]
        )
        self._low, self._high = np.array([_limits(joint) for joint in moving]).T

    def take(self, columns: Mapping[str, NDArray[Any]], length: int) -> NDArray[np.float64]:
        """`[length, 7]`, with NaN where a joint is unmeasured or far outside its limits."""
        positions = self._positions.take(columns, length)
        measured = np.isfinite(positions).all(axis=1)
        positions[~measured] = 0
        if self._looks_like_radians(positions):
            return np.full((length, 7), np.nan)
        amounts = self._amounts(positions)
        within = ((self._low - LIMIT_MARGIN < amounts) & (amounts < self._high + LIMIT_MARGIN)).all(axis=1)
        if self._unit == "normalized":
            within &= (np.abs(positions) < 101).all(axis=1)
        if np.count_nonzero(measured & ~within) > max(GLITCH_SHARE * length, GLITCH_FRAMES):
            within[:] = False
        poses = self.forward(positions)
        poses[~(measured & within)] = np.nan
        return poses

    @property
    def units(self) -> NDArray[np.float64]:
        """The recorded units in a radian or a metre, for each joint."""
        return 1 / np.abs(self._map.scale * self._to_si)

    def forward(self, positions: NDArray[np.float64]) -> NDArray[np.float64]:
        """Forward kinematics, from `[frames, joints]` in the recorded units to `[frames, 7]`."""
        from pytransform3d.trajectories import transforms_from_exponential_coordinates

        amounts = self._amounts(positions)
        transforms = np.broadcast_to(np.eye(4), (len(positions), 4, 4))
        for joint in self._chain:
            transforms = transforms @ joint.child2parent
            if joint.joint_name in self._names:
                slides, amount = (
                    joint.joint_type == "prismatic",
                    amounts[:, self._names.index(joint.joint_name)],
                )
                screw = np.roll(
                    np.r_[joint.joint_axis / np.linalg.norm(joint.joint_axis), 0, 0, 0], 3 * slides
                )
                transforms = transforms @ transforms_from_exponential_coordinates(amount[:, None] * screw)
        return np.c_[transforms[:, :3, 3], Rotation.from_matrix(transforms[:, :3, :3]).as_quat()]

    def constrained(self, positions: NDArray[np.float64]) -> NDArray[np.float64]:
        """The nearest joint positions within the URDF's limits."""
        amounts = self._amounts(positions).clip(self._low, self._high)
        positions = (amounts / self._to_si - self._map.offset) / self._map.scale
        return positions.clip(-100, 100) if self._unit == "normalized" else positions

    def _amounts(self, positions: NDArray[np.float64]) -> NDArray[np.float64]:
        """In radians and metres."""
        return (positions * self._map.scale + self._map.offset) * self._to_si

    def _looks_like_radians(self, positions: NDArray[np.float64]) -> bool:
        """Radians that are taken for a finer unit pass every limit, and would shrink all motion 57-fold."""
        if self._unit in (None, "rad") or len(self._names) < 4:
            return False
        return bool(np.abs(positions).max() < 3.3 and np.ptp(positions, axis=0).max() > 0.5)


def _limits(joint: Any) -> tuple[float, float]:
    low, high = joint.limits
    return (low, high) if joint.joint_type != "continuous" and low < high else (-np.inf, np.inf)
