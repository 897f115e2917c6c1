"""Between a robot's commands and the numbers that the action expert learns and predicts."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike, NDArray

from thinkworld_episodes import ActionChannel, InputError, Scale


@dataclass(frozen=True)
class ActionSpace:
    """One embodiment's actions, as a model sees them.

    In every method, a chunk is `[steps, action channels]`, and `state` is the robot's `[state channels]` in native
    units at the start of that chunk, or None if there is none.
    """

    scale: Scale
    channels: tuple[ActionChannel, ...]
    offsets: Scale | None
    """The scale of the relative channels. None if the model predicts every channel as it is."""

    def encode(self, actions: ArrayLike, state: ArrayLike | None) -> NDArray[np.float32]:
        """Turns a chunk in native units into the expert's normalised targets."""
        normal = self.scale.normalize(actions)
        if self.offsets:
            targets = self.bounded(actions, state)[:, self._relative]
            normal[:, self._relative] = self.offsets.normalize(targets - self._anchors(state))
        return normal

    def decode(self, normal: ArrayLike, state: ArrayLike | None) -> NDArray[np.float32]:
        """Turns the expert's output into bounded commands in native units."""
        actions = self.scale.denormalize(normal)
        if self.offsets:
            offsets = self.offsets.denormalize(np.asarray(normal)[:, self._relative])
            actions[:, self._relative] = self._anchors(state) + offsets.clip(*self.offsets.limits)
        return self.bounded(actions, state)

    def bounded(self, actions: ArrayLike, state: ArrayLike | None) -> NDArray[np.float32]:
        """Clips a chunk to the demonstrated range, which for a position also reaches to where the robot is.

        Without that, a robot that starts outside the range would be ordered to jump to its edge.
        """
        least, most = np.array(self.scale.limits)
        if state is not None:
            positions, measured = self._positions
            here = np.asarray(state)[measured]
            least[positions] = np.minimum(least[positions], here)
            most[positions] = np.maximum(most[positions], here)
        return np.clip(actions, least, most).astype(np.float32)

    @cached_property
    def _positions(self) -> tuple[list[int], list[int]]:
        """The action channels that are positions, and their state channels."""
        pairs = {i: channel.state for i, channel in enumerate(self.channels) if channel.state is not None}
        return list(pairs), list(pairs.values())

    @cached_property
    def _relative(self) -> list[int]:
        return [index for index, channel in enumerate(self.channels) if channel.relative]

    def _anchors(self, state: ArrayLike | None) -> NDArray[np.float64]:
        if state is None:
            raise InputError("This model predicts actions relative to the robot's state: give the state.")
        return np.asarray(state, np.float64)[[self.channels[index].state or 0 for index in self._relative]]
