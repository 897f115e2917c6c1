"""The motion of a source's wrists, at the robot's rate and in the robot's axes."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.spatial.transform import Rotation

from thinkworld_episodes.embodiments.poses import interpolated, transformed

Values = NDArray[np.float64]


class Track(NamedTuple):
    """The wrists over one episode. What was not measured is NaN."""

    poses: Values
    """`[frames, hands, 7]`: metres, then a quaternion in x y z w order."""
    opening: Values
    """`[frames, hands]`, from 0, closed, to 1."""


def recorded_track(rows: NDArray[Any], times: Values, at: Values, up: tuple[float, ...] | None) -> Track:
    """Resamples an episode's wrists.

    Args:
        rows: The episode's rows of the index.
        times: Each row's seconds.
        at: The seconds to sample.
        up: For poses that come with a head's: they are turned so that x is where the head faces, and z is up.
    """
    poses = rows["poses"].astype(np.float64)
    if up is not None:
        poses = _in_actor_frame(poses, rows["forward"], np.array(up))
    resampled = [interpolated(times, poses[:, hand], at) for hand in range(poses.shape[1])]
    return Track(np.stack(resampled, axis=1), interpolated(times, rows["opening"], at))


def _in_actor_frame(poses: Values, gazes: NDArray[np.floating], up: Values) -> Values:
    ahead = np.nansum(gazes, axis=0, dtype=np.float64)
    ahead -= (ahead @ up) * up
    if not np.linalg.norm(ahead) > 1e-6:
        return np.full_like(poses, np.nan)
    ahead /= np.linalg.norm(ahead)
    return transformed(poses, np.array([ahead, np.cross(up, ahead), up]))


def integrated_track(deltas: NDArray[np.floating]) -> Track:
    """Adds up wrist deltas, `[frames, 6 * hands]`, into a path from the origin. A row of NaN is a gap."""
    steps = deltas.reshape(len(deltas), -1, 6).astype(np.float64)
    known, steps = np.asarray(np.isfinite(steps).all(axis=2)), np.nan_to_num(steps)
    poses = np.empty((*known.shape, 7))
    poses[..., :3] = steps[..., :3].cumsum(axis=0) - steps[..., :3]
    turn = Rotation.identity(known.shape[1])
    for pose, step in zip(poses, steps, strict=True):
        pose[:, 3:] = turn.as_quat()
        turn = Rotation.from_rotvec(step[:, 3:]) * turn
    known[1:] |= known[:-1].copy()  # A step also gives the pose at its end.
    poses[~known] = np.nan
    return Track(poses, np.full(known.shape, np.nan))


def pose_change(before: Values, after: Values) -> Values:
    """The translation and the rotation vector between `[..., 7]` poses, as `[..., 6]`. NaN stays NaN."""
    change = np.full((*before.shape[:-1], 6), np.nan)
    if (known := np.isfinite(before + after).all(axis=-1)).any():
        turn = Rotation.from_quat(after[known, 3:]) * Rotation.from_quat(before[known, 3:]).inv()
        change[known] = np.c_[after[known, :3] - before[known, :3], turn.as_rotvec()]
    return change
