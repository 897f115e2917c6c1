"""A cap on how far one command may move a robot."""

import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thinkworld_episodes import ActionChannel, Embodiment, InputError
from thinkworld_episodes.sampling.kinds import DELTA_CONTROL
from thinkworld_episodes.sampling.units import is_gripper


class MoveLimit:
    """Caps the commands of one episode.

    A position target stays within the cap of the previous command, and the first within the cap of the measured
    state. Following the commands rather than the sensors leaves a gripper its force on what it holds. A delta or
    a velocity is itself the move, and is clipped.

    Args:
        embodiment: The robot whose actions are capped.
        channels: What each action channel commands. If it is empty, the embodiment's control mode decides.
        max_move: The cap in each channel's native unit: a dictionary for some channels, or one number for all.
            One number leaves out a gripper that is commanded as open or closed.
    """

    def __init__(
        self, embodiment: Embodiment, channels: Sequence[ActionChannel], max_move: float | Mapping[str, float]
    ) -> None:
        names = embodiment.action_names
        by_name = dict(zip(names, channels or _declared_channels(embodiment), strict=True))
        if not isinstance(max_move, Mapping):
            switches = [name for name in _grippers(names) if by_name[name].kind == "other"]
            max_move = {name: max_move for name in names if name not in switches}
        if unknown := [name for name in max_move if name not in names]:
            raise InputError(f"max_move names {unknown}, but the actions are {list(names)}.")
        if not all(isinstance(cap, Real) and float(cap) > 0 for cap in max_move.values()):
            raise InputError(f"max_move is {dict(max_move)}: each cap must be positive.")
        if unclear := [name for name in max_move if by_name[name].kind == "other"]:
            raise InputError(
                f"The checkpoint does not say whether {unclear} are positions or deltas, so their moves cannot be"
                " capped: give max_move a dictionary without them."
            )
        self._state_names = embodiment.state_names
        states = [by_name[name].state if name in max_move else None for name in names]
        self._positions = {index: state for index, state in enumerate(states) if state is not None}
        """The index in the state of each capped position target."""
        self._caps = np.array([max_move.get(name, math.inf) for name in names], np.float32)
        self._origin = np.zeros(len(names), np.float32)

    def start(self, state: Any) -> None:
        """Takes the state before the first command: an array in the embodiment's order, or a dictionary."""
        for index, measured in self._positions.items():
            self._origin[index] = state[
                self._state_names[measured] if isinstance(state, Mapping) else measured
            ]

    def apply(self, action: NDArray[np.float32]) -> NDArray[np.float32]:
        """Gives the `[channels]` command to send in place of `action`."""
        command = np.clip(action, self._origin - self._caps, self._origin + self._caps)
        positions = list(self._positions)
        self._origin[positions] = command[positions]
        return command


def _declared_channels(embodiment: Embodiment) -> list[ActionChannel]:
    """Reads the channels' kinds from the control mode, for a checkpoint that did not record them."""
    control, grippers = embodiment.control or "", _grippers(embodiment.action_names)
    channels = []
    for name in embodiment.action_names:
        if DELTA_CONTROL.search(control):
            channels.append(ActionChannel(kind="other" if name in grippers else "delta"))
        elif "absolute" in control and name in embodiment.state_names:
            channels.append(ActionChannel(kind="position", state=embodiment.state_names.index(name)))
        else:
            channels.append(ActionChannel(kind="other"))
    return channels


def _grippers(names: Sequence[str]) -> list[str]:
    return [name for name, gripper in zip(names, is_gripper(names), strict=True) if gripper]
