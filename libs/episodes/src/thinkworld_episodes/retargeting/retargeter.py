"""From wrist motion to one robot's states and commands, by its embodiment file and its own demonstrations."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.spatial.transform import Rotation

from thinkworld_episodes.config import MixtureConfig
from thinkworld_episodes.embodiments.kinematics import ArmPose
from thinkworld_episodes.embodiments.layout import Layout
from thinkworld_episodes.embodiments.poses import RecordedPose, transformed
from thinkworld_episodes.errors import InputError
from thinkworld_episodes.opening import survey
from thinkworld_episodes.retargeting.fitting import (
    METRES_PER_RADIAN,
    Fit,
    Motion,
    constant,
    follower,
    linear,
    opening_curve,
    switch,
)
from thinkworld_episodes.retargeting.inverse_kinematics import solve
from thinkworld_episodes.retargeting.tracks import Track, Values
from thinkworld_episodes.sampling.scale import ActionChannel
from thinkworld_episodes.sampling.statistics import pooled_statistics
from thinkworld_episodes.sampling.units import is_gripper
from thinkworld_episodes.sampling.windows import in_split
from thinkworld_episodes.source import Source

FITTED_FRAMES = 30_000
LONGEST_LAG = 0.25
"""The seconds by which a robot may follow its commands."""
# The share of a channel's variance that a fit must explain. Deltas are noisy, and contact blocks them.
ENOUGH_FOR_POSITIONS, ENOUGH_FOR_FINGERS, ENOUGH_FOR_DELTAS = 0.95, 0.7, 0.3


class Retargeted(NamedTuple):
    """One episode in the robot's terms. The rows that cannot be used hold NaN."""

    poses: Values
    opening: Values
    state: Values
    actions: Values


class Retargeter:
    """Learns from the training split of a robot's demonstrations what it would do to move as a track does.

    Args:
        sources: The robot's, with actions and wrist poses.
        config: Decides the split.

    Raises:
        InputError: If the wrists explain none of its commands.
    """

    def __init__(self, sources: Sequence[Source], config: MixtureConfig) -> None:
        self.embodiment = embodiment = sources[0].embodiment
        self._shown, actions = _demonstrations(sources, config.validation_fraction)
        self._measured = np.isfinite(self._shown.poses).all(axis=(1, 2))
        self._transform = sources[0].profile and sources[0].profile.to_robot_frame
        self._wrists = _wrists_in_state(sources[0])
        self._lags = range(max(1, round(LONGEST_LAG * embodiment.fps)) + 1)
        solved = {channel for _, channels in self._wrists.values() for channel in channels}
        others = [channel for channel in range(len(embodiment.state_names)) if channel not in solved]
        self._states = {channel: fit for channel in others if (fit := self._fit_state(channel))}
        self._follow_wrist = solved | {channel for channel, fit in self._states.items() if fit.moves_wrist}
        statistics = pooled_statistics(sources, config)
        assert statistics.actions is not None
        self._kinds, self._limits = statistics.channels, np.array(statistics.actions.limits)
        self._commands = [self._fit_command(i, kind, actions[:, i]) for i, kind in enumerate(self._kinds)]
        self._stated = self._stated_grippers(sources[0], actions)
        if not any(fit.moves_wrist for fit in self._commands):
            raise InputError(
                f"The wrist motion of {sources[0].name} explains none of its commands, so nothing can be retargeted"
                " to it: give its embodiment [[arms]] and a `urdf`, or check its poses."
            )

    def problems(self) -> Iterator[str]:
        """Names the commands that the robot's own wrists explain badly, or not at all."""
        fits = dict(zip(self.embodiment.action_names, self._commands, strict=True))
        start = f"in {self.embodiment.name}'s own demonstrations, the wrists explain"
        if poor := [name for name, fit in fits.items() if fit.explained and fit.explained < 0.5]:
            yield f"{start} less than half of the variance of these commands: {', '.join(poor)}"
        unstated = [pair for channel, pair in enumerate(fits.items()) if channel not in self._stated]
        if idle := [name for name, fit in unstated if not fit.explained and not fit.moves_wrist]:
            yield f"{start} nothing of these channels, which are held: {', '.join(idle)}"

    def retarget(self, track: Track, arms: Sequence[int], shares_position: bool, reach: float) -> Retargeted:
        """Gives the states and commands with which the robot's wrists follow a track.

        Args:
            track: At the robot's rate, and in its axes.
            arms: The robot's arm for each hand of the track. Another arm holds still.
            shares_position: Whether the track also has the robot's origin. If not, it is moved to the middle of
                the demonstrations.
            reach: The metres by which a wrist may leave the box around the demonstrations.
        """
        arms, positions = list(arms), track.poses[..., :3].copy()
        shown = self._shown.poses[self._measured][:, arms, :3]
        usable = np.isfinite(track.poses).all(axis=(1, 2))
        if not shares_position and usable.any():
            positions += shown.mean(axis=0) - positions[usable].mean(axis=0)
        outside = np.abs(positions - positions.clip(shown.min(axis=0), shown.max(axis=0)))
        usable &= (outside < reach).all(axis=(1, 2))
        shapes = self._shown.poses, self._shown.opening, self._shown.state, self._limits
        result = Retargeted(*(np.full((len(usable), *like.shape[1:]), np.nan) for like in shapes))
        if not usable.any():
            return result

        # A hand and a gripper have no common orientation. So at the track's middle the robot takes the posture
        # that it demonstrated nearest to there, and from then on it turns as the hand does.
        positions, turns = positions[usable], track.poses[usable][..., 3:]
        middle = _nearest(positions, positions.mean(axis=0))
        seed = np.flatnonzero(self._measured)[_nearest(shown, positions[middle])]
        result.poses[usable], result.state[usable] = self._shown.poses[seed], self._shown.state[seed]
        for hand, arm in enumerate(arms):
            turn = Rotation.from_quat(turns[:, hand])
            turn = turn * turn[middle].inv() * Rotation.from_quat(self._shown.poses[seed, arm, 3:])
            poses = np.c_[positions[:, hand], turn.as_quat()]
            result.poses[usable, arm], result.opening[:, arm] = poses, track.opening[:, hand]
            if arm in self._wrists:
                wrist, channels = self._wrists[arm]
                own = transformed(poses, np.linalg.inv(self._transform)) if self._transform else poses
                result.state[np.ix_(usable, channels)] = solve(wrist, own, self._shown.state[seed, channels])
        result.poses[np.isnan(result.state).any(axis=1)] = np.nan
        self._apply_fits(result)
        return result

    def _apply_fits(self, result: Retargeted) -> None:
        """Fills in the state channels that inverse kinematics does not give, and then the commands."""
        motion = Motion(result.poses, result.opening, result.state, [len(result.poses)])
        for channel, fit in self._states.items():
            result.state[:, channel] = fit.predict(motion)
        for channel, (kind, fit) in enumerate(zip(self._kinds, self._commands, strict=True)):
            commands = self._stated.get(channel, fit).predict(motion)
            # A position may be new, but nothing may be faster or stronger than was demonstrated or stated.
            is_free = channel in self._stated or (kind.kind == "position" and fit.moves_wrist)
            result.actions[:, channel] = commands if is_free else commands.clip(*self._limits[:, channel])

    def _stated_grippers(self, source: Source, actions: Values) -> dict[int, Fit]:
        """The gripper channels whose commands the embodiment file states."""
        assert source.profile is not None
        openings, fits = source.profile.openings, {}
        channels = np.flatnonzero(is_gripper(self.embodiment.action_names)).tolist()
        channels = channels or [actions.shape[1] - 1]  # As under [gripper], an unnamed one comes last.
        for hand, opening in enumerate(openings):
            if opening.commands:
                if len(channels) != len(openings):
                    raise InputError(
                        f"The `commands` under [[openings]] of {source.name} need one action channel named as a"
                        " gripper for each wrist, left first: set `action_names`."
                    )
                values = actions[:, channels[hand]]
                explained = [opening_curve(hand, lag, self._shown, values).explained for lag in self._lags]
                lag = int(np.argmax(explained))
                fits[channels[hand]] = switch(hand, lag, opening.commands, float(np.median(values)))
        return fits

    def _fit_state(self, channel: int) -> Fit | None:
        """None for a channel that keeps the value of the nearest demonstrated posture."""
        values = self._shown.state[:, channel]
        candidates = [(self._by_opening(values, range(1)), ENOUGH_FOR_FINGERS)]
        if not is_gripper(self.embodiment.state_names)[channel]:
            candidates.append((self._by_position(values, range(1)), ENOUGH_FOR_POSITIONS))
        return _best(candidates)

    def _fit_command(self, channel: int, kind: ActionChannel, values: Values) -> Fit:
        shown, state = self._shown, kind.state
        rest = constant(0 if kind.kind == "delta" else float(np.median(values)))
        if state in self._follow_wrist:
            return max((follower(state, lag, shown, values) for lag in self._lags), key=_explained)
        if is_gripper(self.embodiment.action_names)[channel] or state in self._states:
            by_opening = self._by_opening(values, self._lags)
            return by_opening if by_opening.explained > 0 else rest
        if state is not None:
            return Fit(lambda motion: motion.state[:, state], 0, moves_wrist=False)
        # An episode ends before its last commands have moved anything.
        lag = self._lags[-1]
        carried_out = np.where(shown.later(lag) - shown.later(0) == lag, values, np.nan)
        candidates = [(linear(self._steps, shown, carried_out, through_zero=True), ENOUGH_FOR_DELTAS)]
        if kind.kind == "other":
            candidates.append((self._by_position(values, self._lags), ENOUGH_FOR_POSITIONS))
            candidates.append((self._by_opening(values, self._lags), ENOUGH_FOR_FINGERS))
        return _best(candidates) or rest

    def _steps(self, motion: Motion) -> Values:
        """The steps of the wrists and of the arms' joints around each row, which together undo the robot's lag."""
        offsets = range(-1, len(self._lags) - 1)
        features = [motion.wrist_steps(offsets)]
        for wrist, channels in self._wrists.values():
            if isinstance(wrist, ArmPose):
                joints = motion.state[:, channels] / wrist.units * METRES_PER_RADIAN
                features += [joints[stop] - joints[start] for start, stop in map(motion.step, offsets)]
        return np.hstack(features)

    def _by_position(self, values: Values, lags: range) -> Fit:
        features = (partial(Motion.positions, lag=lag) for lag in lags)
        return max((linear(own, self._shown, values, through_zero=False) for own in features), key=_explained)

    def _by_opening(self, values: Values, lags: range) -> Fit:
        hands = range(self.embodiment.hands)
        return max(
            (opening_curve(hand, lag, self._shown, values) for hand in hands for lag in lags),
            key=_explained,
        )


def _best(candidates: Sequence[tuple[Fit, float]]) -> Fit | None:
    """The best of the fits that explain as much as is asked of each."""
    return max((fit for fit, enough in candidates if fit.explained >= enough), key=_explained, default=None)


def _explained(fit: Fit) -> float:
    return fit.explained


def _nearest(positions: Values, wanted: Values) -> int:
    return int(((positions - wanted) ** 2).sum(axis=(1, 2)).argmin())


def _demonstrations(sources: Sequence[Source], fraction: float) -> tuple[Motion, Values]:
    """The motion and the actions of training episodes from all over the sources, about `FITTED_FRAMES` in all."""
    stride = 1 + sum(int(source.index.starts[-1]) for source in sources) // FITTED_FRAMES
    episodes: list[NDArray[Any]] = []
    for source in sources:
        starts = source.index.starts
        for episode in np.flatnonzero(in_split(source, fraction, "train"))[::stride]:
            episodes.append(
                source.index.rows(starts[episode], min(starts[episode + 1], starts[episode] + FITTED_FRAMES))
            )
    rows = np.concatenate(episodes)
    poses, opening, state, actions = (
        rows[key].astype(np.float64) for key in ("poses", "opening", "state", "actions")
    )
    if not np.isfinite(poses).all(axis=(1, 2)).any():
        raise InputError(
            f"No training episode of {sources[0].name} has wrist poses: see `thinkworld inspect`."
        )
    return Motion(poses, opening, state, list(map(len, episodes))), actions


def _wrists_in_state(source: Source) -> dict[int, tuple[ArmPose | RecordedPose, list[int]]]:
    """Each wrist whose pose is a function of state channels, with those channels."""
    assert source.profile is not None
    layout = Layout(source.profile, survey(source.config).reader(source.config).contents)
    # Pooling and fine-tuning may have reordered the channels.
    cell_of = dict(zip(layout.embodiment.state_names, layout.state.cells, strict=True))
    cells = [cell_of[name] for name in source.embodiment.state_names]
    return {
        arm: (wrist, [cells.index(cell) for cell in wrist.cells])
        for arm, wrist in enumerate(layout.wrists)
        if wrist.is_invertible and set(wrist.cells) <= set(cells)
    }
