"""A cap on how far one command may move a robot."""

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thinkworld_episodes import Embodiment, InputError


class MoveLimit:
    """Caps the commands of one episode.

    A position target stays within the cap of the previous command, and the first within the cap of the measured
    state. Following the commands rather than the sensors leaves a gripper its force on what it holds. Under delta
    or velocity control, a command is itself the move, and is clipped.

    Args:
        embodiment: The robot whose actions are capped.
        max_move: The cap in each channel's native unit: a dictionary for some channels, or one number for all.
            Under delta or velocity control, one number leaves out the grippers, whose command is no move.
    """

    def __init__(self, embodiment: Embodiment, max_move: float | Mapping[str, float]) -> None:
        self._embodiment = embodiment
        self._incremental = any(word in (embodiment.control or "").lower() for word in ("delta", "velocit"))
        names = embodiment.action_names
        if not isinstance(max_move, Mapping):
            max_move = {
                name: max_move for name in names if not (self._incremental and "grip" in name.lower())
            }
        if unknown := [name for name in max_move if name not in names]:
            raise InputError(f"max_move names {unknown}, but the actions are {list(names)}.")
        if not all(isinstance(cap, Real) and float(cap) > 0 for cap in max_move.values()):
            raise InputError(f"max_move is {dict(max_move)}: each cap must be positive.")
        self._positions = [] if self._incremental else list(max_move)
        if unmeasured := [name for name in self._positions if name not in embodiment.state_names]:
            raise InputError(
                f"The state of {embodiment.name} has no channels named {unmeasured}, so max_move cannot tell"
                " where they start: give it a dictionary without them."
            )
        self._caps = np.array([max_move.get(name, math.inf) for name in names], np.float32)
        self._origin = np.zeros(len(names), np.float32)

    def start(self, state: Any) -> None:
        """Takes the state before the first command: an array in the embodiment's order, or a dictionary."""
        for name in self._positions:
            key = name if isinstance(state, Mapping) else self._embodiment.state_names.index(name)
            self._origin[self._embodiment.action_names.index(name)] = state[key]

    def apply(self, action: NDArray[np.float32]) -> NDArray[np.float32]:
        """Gives the `[channels]` command to send in place of `action`."""
        command = np.clip(action, self._origin - self._caps, self._origin + self._caps)
        if not self._incremental:
            self._origin = command.copy()
        return command
