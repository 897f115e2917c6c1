"""The few ways in which a robot's channel can follow from its wrists, each fitted on its demonstrations."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from thinkworld_episodes.retargeting.tracks import Values, pose_change

METRES_PER_RADIAN = 0.1
# A feature that varies much less than the largest gets no weight. Otherwise the slight tilt of a gripper that
# never turns would become a large command when a hand does.
RIDGE = 1e-3
REWEIGHTINGS = 8
CURVE_BINS = 8
# A hand that holds something is not fully closed, so closed begins at the first of these openings.
SWITCH_OPENINGS = 0.6, 0.8


@dataclass(frozen=True)
class Motion:
    """Episodes of a robot's wrists and state, end to end."""

    poses: Values
    opening: Values
    state: Values
    lengths: Sequence[int]

    @cached_property
    def _bounds(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        stops = np.repeat(np.cumsum(self.lengths), self.lengths)
        return stops - np.repeat(self.lengths, self.lengths), stops - 1

    def later(self, frames: int) -> NDArray[np.int64]:
        """For each row, the row that many frames later within its episode."""
        return (np.arange(len(self.poses)) + frames).clip(*self._bounds)

    def step(self, frames: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """For each row, the two rows of the step that many frames later. An episode's last step goes on."""
        stop = self.later(frames + 1)
        return self.later(-1)[stop], stop

    def wrist_steps(self, offsets: Iterable[int]) -> Values:
        """`[rows, offsets * hands * 6]`: the steps around each row, in metres."""
        weights = np.repeat([1, METRES_PER_RADIAN], 3)
        changes = [pose_change(*(self.poses[rows] for rows in self.step(offset))) for offset in offsets]
        return (np.stack(changes, axis=1) * weights).reshape(len(self.poses), -1)

    def positions(self, lag: int) -> Values:
        """`[rows, 3 * hands]`."""
        return self.poses[self.later(lag), :, :3].reshape(len(self.poses), -1)


class Fit(NamedTuple):
    predict: Callable[[Motion], Values]
    """Gives the channel, `[rows]`."""
    explained: float
    """The share of the channel's variance in the demonstrations."""
    moves_wrist: bool = True


def constant(value: float) -> Fit:
    return Fit(lambda motion: np.full(len(motion.poses), value), 0, moves_wrist=False)


def linear(features: Callable[[Motion], Values], shown: Motion, values: Values, *, through_zero: bool) -> Fit:
    """A regression over the rows without NaN. With `through_zero`, for deltas, no motion gives no command."""
    inputs = features(shown)
    known = np.isfinite(inputs).all(axis=1) & np.isfinite(values)
    if not known.any():
        return constant(0)
    centre, mean = (0, 0) if through_zero else (inputs[known].mean(axis=0), values[known].mean())
    centred = inputs[known] - centre
    weights = _robust_weights(centred, values[known] - mean, RIDGE if through_zero else RIDGE**2)
    return Fit(
        lambda motion: (features(motion) - centre) @ weights + mean,
        _explained(centred @ weights + mean, values[known]),
    )


def follower(channel: int, lag: int, shown: Motion, values: Values) -> Fit:
    """A position target: what the state will be `lag` frames later, plus the usual sag."""
    sag = np.median(values - shown.state[shown.later(lag), channel])

    def predict(motion: Motion) -> Values:
        return motion.state[motion.later(lag), channel] + sag

    return Fit(predict, _explained(predict(shown), values))


def opening_curve(hand: int, lag: int, shown: Motion, values: Values) -> Fit:
    """A gripper's or a finger's channel: its median at each opening, `lag` frames later."""
    opening = shown.opening[shown.later(lag), hand]
    bins = np.floor(opening * CURVE_BINS).clip(max=CURVE_BINS - 1)
    filled = [bins == index for index in range(CURVE_BINS) if (bins == index).any()]
    if len(filled) < 2:
        return constant(float(np.median(values)))
    knots = np.array([(np.median(opening[rows]), np.median(values[rows])) for rows in filled]).T
    usual = np.median(values)

    def predict(motion: Motion) -> Values:
        own = motion.opening[motion.later(lag), hand]
        return np.full(len(own), usual) if np.isnan(own).all() else np.interp(own, *knots)

    return Fit(predict, _explained(predict(shown), values), moves_wrist=False)


def switch(hand: int, lag: int, commands: tuple[float, float], usual: float) -> Fit:
    """A gripper whose commands for closed and for open are stated. It follows the opening `lag` frames later."""

    def predict(motion: Motion) -> Values:
        own = motion.opening[motion.later(lag), hand]
        return np.full(len(own), usual) if np.isnan(own).all() else np.interp(own, SWITCH_OPENINGS, commands)

    return Fit(predict, 0, moves_wrist=False)


def _robust_weights(inputs: Values, values: Values, ridge: float) -> Values:
    """Ridge regression that discounts outliers, by Cauchy's weights.

    Where the robot presses against something, a large command moves it little, or sideways. Plain least squares
    takes that for the robot's usual response, and a retargeted path then drifts by centimetres.
    """
    trust = np.ones(len(values))
    for _ in range(REWEIGHTINGS):
        trusted = inputs.T * trust
        gram = trusted @ inputs
        penalty = ridge * gram.diagonal().max() + 1e-12
        weights = np.linalg.solve(gram + penalty * np.eye(len(gram)), trusted @ values)
        errors = np.abs(inputs @ weights - values)
        # A robot that mostly rests would otherwise have a usual error of zero, and every motion for an outlier.
        usual = max(np.median(errors), 0.05 * values.std(), 1e-12)
        trust = 1 / (1 + (errors / (2 * usual)) ** 2)
    return weights


def _explained(predicted: Values, values: Values) -> float:
    return float(1 - np.nanmean((predicted - values) ** 2) / values.var()) if values.var() else 0.0
