"""Tells when numbers cannot be in the unit of a known range. Datasets do not state their units."""

import math
import re
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from thinkworld_episodes.errors import InputError

Values = NDArray[np.float64]
Limits = tuple[ArrayLike, ArrayLike]
"""Each channel's least and greatest value."""

GRIPPER = re.compile(r"grip|jaw|claw|finger", re.IGNORECASE)
NOT_A_POSE = frozenset(
    {"force", "torque", "wrench", "effort", "current", "load", "fx", "fy", "fz"}
    | {"vel", "qvel", "velocity", "velocities", "speed", "acc", "acceleration"}
)
# An arm has at least this many channels beside its gripper.
ARM_JOINTS = 5
CONVERSIONS = (180 / math.pi, 100.0, 1000.0)
"""Radians to degrees, and metres to centimetres and millimetres."""
# Any pose in radians or metres is within this size, so a smaller number is no sign of another unit.
SMALL = 2 * math.pi
# A channel whose range is below this share of the arm's widest stood still, and says nothing of its unit.
MOVED = 0.05
# How many times larger than the known range a live state, or another dataset's range, must be to be refused.
STATE_RATIO, RANGE_RATIO = 5, 10
# Ranges this many times apart are in different units even if both are small, as deltas in m and mm are.
SMALL_RANGE_RATIO = 300


def name_words(name: str) -> list[str]:
    """Splits a channel's name: `kLeftElbow.pos_2` gives k, left, elbow, pos and 2."""
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[^\W\dA-Z_]+|\d+", name)]


def check_state_units(state: ArrayLike, trained: Limits, names: Sequence[str]) -> None:
    """Raises `InputError` if a live state `[channels]` cannot be in the units of the `trained` range.

    A pose somewhat outside the range passes, and so does any value of a channel that stood still in training.
    """
    values = np.asarray(state, np.float64)
    low, high = np.asarray(trained, np.float64)
    if ((low <= values) & (values <= high)).all():
        return
    too_large = np.abs(values) > np.maximum(STATE_RATIO * _known_size(low, high, names), SMALL)
    wrong = too_large if too_large.any() else _too_small(values, low, high, names)
    if wrong.any():
        found = "; ".join(
            f"{names[i]} is {values[i]:.4g}, and was {low[i]:.4g} to {high[i]:.4g} in training"
            for i in np.flatnonzero(wrong)[:3]
        )
        raise InputError(
            f"The state seems to be in other units than the training data ({found}): send it in the dataset's"
            " units. Check for degrees against radians, and millimetres against metres."
        )


def check_same_units(ranges: tuple[Limits, Limits], owners: tuple[str, str], names: Sequence[str]) -> None:
    """Raises `InputError` if two recordings of the channels `names` cannot be in the same units.

    Args:
        ranges: The range of each recording.
        owners: What to call each in the message.
        names: The channels' names.
    """
    first, second = np.asarray(ranges, np.float64)
    wrong = _dwarfs(first, second, names) | _dwarfs(second, first, names)
    if wrong.any():
        i = int(wrong.argmax())
        raise InputError(
            f"{owners[0]} and {owners[1]} cannot be in the same unit: {names[i]} runs from {first[0, i]:.4g} to"
            f" {first[1, i]:.4g} in the first, and from {second[0, i]:.4g} to {second[1, i]:.4g} in the second."
            " Convert one of them, or if they are different robots, give one an embodiment file of its own."
        )


def _dwarfs(large: Values, small: Values, names: Sequence[str]) -> NDArray[np.bool_]:
    size, known = np.abs(large).max(axis=0), _known_size(small[0], small[1], names)
    return (size > np.maximum(RANGE_RATIO * known, SMALL)) | (size > SMALL_RANGE_RATIO * known)


def _known_size(low: Values, high: Values, names: Sequence[str]) -> Values:
    """How large each channel's values are in its unit. Infinite where the channel moved too little to tell."""
    size, width = np.maximum(np.abs(low), np.abs(high)), high - low
    grippers = is_gripper(names)
    # A force or a speed may peak at any multiple of what training saw.
    poses = np.array([NOT_A_POSE.isdisjoint(name_words(name)) for name in names])
    arm = poses & ~grippers
    if not grippers.any() and len(names) > ARM_JOINTS:
        # An arm's last channel is usually its gripper, which has a unit of its own.
        arm[-1] = False
        arm[len(names) // 2 - 1] &= len(names) <= 2 * ARM_JOINTS
    usual_size, usual_width = (values[arm if arm.any() else slice(None)].max() for values in (size, width))
    # A joint that made small moves about 0 may yet go as far as its neighbours did.
    known = np.where(poses & (width > MOVED * usual_width), np.maximum(size, usual_size), np.inf)

    # These two are recognised by themselves, since their neighbours may be in degrees.
    cartesian = np.array([name_words(name)[-1:] in (["x"], ["y"], ["z"]) for name in names])
    metres = poses & cartesian & (width >= 0.05) & (size <= SMALL) & (size[cartesian].max(initial=0) <= SMALL)
    zero_to_one = poses & grippers & (width >= 0.5) & (size <= 1.05)
    known = np.where(zero_to_one, size, known)
    return np.where(metres, np.minimum(known, size[cartesian].max(initial=0)), known)


def _too_small(values: Values, low: Values, high: Values, names: Sequence[str]) -> NDArray[np.bool_]:
    """The channels that are far outside their range, if one conversion puts the whole arm back inside.

    Ranges that include 0 give no such sign: a state in radians then looks like a pose near 0 degrees.
    """
    size = np.maximum(np.abs(low), np.abs(high))
    margin = np.maximum(high - low, MOVED * size) / 4
    large = ~is_gripper(names) & (size > SMALL)
    outside = large & ((values < low - margin) | (values > high + margin))
    # On a whole arm without a named gripper, one channel may be that gripper, with a unit of its own.
    exceptions = int(large.sum() >= ARM_JOINTS and not is_gripper(names).any())
    for factor in CONVERSIONS:
        fits = large & (low - margin <= factor * values) & (factor * values <= high + margin)
        if fits.sum() >= max(2, large.sum() - exceptions) and (outside & fits).any():
            return outside & fits
    return np.zeros(len(values), bool)


def is_gripper(names: Sequence[str]) -> NDArray[np.bool_]:
    """Which of the channels' names are those of a gripper."""
    return np.array([bool(GRIPPER.search(name)) for name in names])
