"""From wrist poses to the per-step deltas that the tokenizer reads."""

import numpy as np
from numpy.typing import ArrayLike

from motion_tokenizer.errors import InputError

# Row 4 i + j holds what a[i] * b[j] adds to the quaternion a * conj(b), all in x y z w order.
# One matrix product on this table is several times quicker than scipy's Rotation on a short window.
_X, _Y, _Z, _W = np.eye(4)
_TIMES_CONJUGATE = np.array([_W, -_Z, _Y, _X, _Z, _W, -_X, _Y, -_Y, _X, _W, _Z, -_X, -_Y, -_Z, _W])


def actor_frame(forward: ArrayLike, up: ArrayLike) -> np.ndarray:
    """Build the frame in which a person's wrist motion is expressed: +z is up, and +x is where the head faces.

    A head that looks straight down or up has no heading; the most level world axis then stands in.

    Args:
        forward: [3], the head's viewing direction in the world, of any length. Its vertical part is dropped.
        up: [3], the world's up.

    Returns:
        The [3, 3] world-to-actor rotation, for `wrist_deltas`.
    """
    ahead, z = _direction(forward, "forward"), _direction(up, "up")
    x = ahead - (ahead @ z) * z
    if x @ x < 1e-12:
        axis = np.argmin(np.abs(z))
        x = np.eye(3)[axis] - z[axis] * z
    x /= np.sqrt(x @ x)
    y = (z[1] * x[2] - z[2] * x[1], z[2] * x[0] - z[0] * x[2], z[0] * x[1] - z[1] * x[0])
    return np.array([x, y, z])


def wrist_deltas(poses: ArrayLike, frame: ArrayLike | None = None) -> np.ndarray:
    """Turn wrist (end-effector) poses into per-step deltas: p[t+1] - p[t], and the rotation vector of R[t+1] R[t]^T.

    Example:
        >>> wrist_deltas(poses[:16]).shape  # one hand, one second at 15 Hz
        (15, 6)

    Args:
        poses: [..., steps + 1, hands, 7], as x y z in metres and a unit quaternion qx qy qz qw.
        frame: A world-to-frame rotation [3, 3], or one for each window. By default the poses' own frame.

    Returns:
        [..., steps, 6 * hands]: each hand's translation in metres, then its rotation in radians.
    """
    poses = np.asarray(poses, dtype=np.float64)
    if poses.ndim < 3 or poses.shape[-1] != 7 or poses.shape[-3] < 2:
        raise ValueError(f"poses have shape {poses.shape}; give [steps + 1, hands, 7] with at least 2 poses")
    if not np.isfinite(poses).all():
        raise InputError("poses hold NaN or infinity; drop those frames")
    quaternions = poses[..., 3:]
    if (np.abs(np.einsum("...i,...i", quaternions, quaternions) - 1) > 0.05).any():
        raise InputError("poses hold a quaternion that is not of unit length; give x y z qx qy qz qw")

    before, after = poses[..., :-1, :, :], poses[..., 1:, :, :]
    turn = (after[..., 3:, None] * before[..., None, 3:]).reshape(-1, 16) @ _TIMES_CONJUGATE
    axis, cosine = turn[:, :3], turn[:, 3]
    sine = np.sqrt(np.einsum("ni,ni->n", axis, axis))
    # q and -q are one rotation: take the short way round.
    angle = np.copysign(2 * np.arctan2(sine, np.abs(cosine)), cosine)

    *batch, steps, hands, _ = after.shape
    deltas = np.empty((*batch, steps, hands, 6))
    deltas[..., :3] = after[..., :3] - before[..., :3]
    deltas.reshape(-1, 6)[:, 3:] = axis * (angle / np.maximum(sine, 1e-300))[:, None]
    # Two equal quaternions can leave a product of 1e-17; a wrist that does not turn gives exact zeros.
    deltas.reshape(-1, 6)[sine < 1e-15, 3:] = 0
    if frame is not None:
        deltas = deltas.reshape(*batch, steps * hands * 2, 3) @ _rotation(frame, batch).mT
    return deltas.reshape(*batch, steps, 6 * hands)


def _direction(vector: ArrayLike, name: str) -> np.ndarray:
    vector = np.asarray(vector, dtype=np.float64)
    if vector.shape != (3,) or not 0 < vector @ vector < np.inf:
        raise InputError(f"{name} is no direction; give 3 finite numbers, not all zero")
    return vector / np.sqrt(vector @ vector)


def _rotation(frame: ArrayLike, batch: list[int]) -> np.ndarray:
    frame = np.asarray(frame, dtype=np.float64)
    if (
        frame.shape[-2:] != (3, 3)
        or not (np.abs(frame @ frame.mT - np.eye(3)) < 1e-3).all()
        or (np.linalg.det(frame) < 0).any()
    ):
        raise ValueError("frame is not a [3, 3] rotation matrix; build it with actor_frame(forward, up)")
    if frame.shape[:-2] not in ((), tuple(batch)):
        raise ValueError(f"frame has shape {frame.shape}; give one [3, 3] matrix, or one per window")
    return frame
