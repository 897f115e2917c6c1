"""Finds the state channels that put a wrist at given poses, by damped least squares."""

import numpy as np

from thinkworld_episodes.embodiments.kinematics import ArmPose
from thinkworld_episodes.embodiments.poses import RecordedPose
from thinkworld_episodes.retargeting.tracks import Values, pose_change

# The metres that a radian counts for, in each iteration. An arm with five joints cannot match both position
# and orientation, so the last iterations care for the position almost alone.
ORIENTATION_WEIGHTS = (0.2,) * 10 + (0.005,) * 10
DAMPING = 0.02
# These two are in radians or metres.
LONGEST_STEP, PROBE = 0.3, 1e-4
TOLERANCE = 0.01
"""The metres by which a solution may miss its position."""


def solve(wrist: ArmPose | RecordedPose, poses: Values, seed: Values) -> Values:
    """Solves every frame from the same start, so that near poses get near solutions.

    Args:
        wrist: Gives the pose of some state channels: an arm's joints, or a pose in the robot's own convention.
        poses: `[frames, 7]`, all finite.
        seed: `[channels]`, in the recorded units.

    Returns:
        `[frames, channels]` in the recorded units, and NaN where the position is out of reach.
    """
    values, units = np.tile(seed, (len(poses), 1)), wrist.units
    probes = PROBE * np.diag(units)
    for weight in ORIENTATION_WEIGHTS:
        weights, reached = np.repeat([1, weight], 3), wrist.forward(values)
        nearby = wrist.forward((values[:, None] + probes).reshape(-1, len(seed))).reshape(len(poses), -1, 7)
        # [frames, channels, 6]
        slopes = weights * pose_change(np.broadcast_to(reached[:, None], nearby.shape), nearby) / PROBE
        normal = slopes @ slopes.transpose(0, 2, 1) + DAMPING**2 * np.eye(len(seed))
        steps = np.linalg.solve(normal, slopes @ (weights * pose_change(reached, poses))[..., None])[..., 0]
        steps /= np.maximum(1, np.abs(steps).max(axis=1, keepdims=True) / LONGEST_STEP)
        values = wrist.constrained(values + steps * units)
    values[np.linalg.norm(wrist.forward(values)[:, :3] - poses[:, :3], axis=1) > TOLERANCE] = np.nan
    return values
