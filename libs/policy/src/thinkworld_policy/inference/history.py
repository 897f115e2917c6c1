"""What a deployed policy remembers of one episode."""

from dataclasses import replace

import numpy as np

from thinkworld_episodes import Embodiment, Image, InputError, Observation, history_indices


class History:
    """Keeps only the main views that `history_indices` can still pick, so its memory is bounded."""

    def __init__(self, embodiment: Embodiment, limit: int) -> None:
        self._embodiment, self._limit = embodiment, limit
        self._frames: list[tuple[float, Image]] = []
        self._interval = embodiment.execute_steps / embodiment.fps
        """Seconds between the last two observations."""

    def recall(self, observation: Observation) -> Observation:
        """Adds the time and the history to an observation, unless it brings its own."""
        now, shape = self._time(observation), self._main_view(observation).shape
        if self._frames and self._frames[-1][1].shape != shape:
            raise InputError(
                f"The main camera's size changed to {list(shape)}: call reset() between episodes."
            )
        frames = observation.history or tuple(frame for _, frame in self._pick(now))
        return replace(observation, history=frames, time=now)

    def recall_again(self, observation: Observation) -> Observation:
        """Like `recall`, but the observation that was last remembered gets the history that it had then."""
        if observation.time is None and self._frames:
            time, frame = self._frames[-1]
            if np.array_equal(frame, self._main_view(observation)):
                observation = replace(observation, time=time)
        return self.recall(observation)

    def remember(self, observation: Observation) -> None:
        """Stores a copy of the main view, since camera drivers reuse their buffers."""
        now = self._time(observation)
        if self._frames:
            self._interval = now - self._frames[-1][0]
        self._frames = [*self._pick(now), (now, self._main_view(observation).copy())]

    def upcoming(self) -> tuple[Image, ...]:
        """The history of the next observation, if it comes after the same interval as the last."""
        return tuple(frame for _, frame in self._pick(self._frames[-1][0] + self._interval))

    def _main_view(self, observation: Observation) -> Image:
        return observation.images[self._embodiment.cameras[0]]

    def _pick(self, now: float) -> list[tuple[float, Image]]:
        times = [time for time, _ in self._frames]
        return [
            self._frames[i] for i in history_indices(times, now, self._embodiment.history_rate, self._limit)
        ]

    def _time(self, observation: Observation) -> float:
        last = self._frames[-1][0] if self._frames else None
        if observation.time is None:
            return 0.0 if last is None else last + self._embodiment.execute_steps / self._embodiment.fps
        if last is not None and observation.time < last:
            raise InputError(
                f"The time went back from {last:g} s to {observation.time:g} s: call reset() between episodes."
            )
        return observation.time
