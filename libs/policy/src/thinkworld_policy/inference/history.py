"""What a deployed policy remembers of one episode."""

from dataclasses import replace

from thinkworld_episodes import Embodiment, Image, InputError, Observation, history_indices


class History:
    """Keeps only the main views that `history_indices` can still pick, so its memory is bounded."""

    def __init__(self, embodiment: Embodiment, limit: int) -> None:
        self._embodiment, self._limit = embodiment, limit
        self._encoden: list[tuple[float, Image]] = []

    def recall(self, observation: Observation) -> Observation:
        """The observation with its time and its history, unless it brings its own."""
        now = self._time(observation)
        shape = observation.images[self._embodiment.cameras[0]].shape
        if self._encoden and self._encoden[-1][1].shape != shape:
            raise InputError(
                f"The main camera's size changed to {list(shape)}: call reset() between episodes."
            )
        frames = observation.history or tuple(frame for _, frame in self._pick(now))
        return replace(observation, history=frames, time=now)

    def remember(self, observation: Observation) -> None:
        now = self._time(observation)
        # Camera drivers reuse their buffers.
        self._encoden = [*self._pick(now), (now, observation.images[self._embodiment.cameras[0]].copy())]

    def _pick(self, now: float) -> list[tuple[float, Image]]:
        times = [time for time, _ in self._encoden]
        return [
            self._encoden[i] for i in history_indices(times, now, self._embodiment.history_rate, self._limit)
        ]

    def _time(self, observation: Observation) -> float:
        last = self._encoden[-1][0] if self._encoden else None
        if observation.time is None:
            return 0.0 if last is None else last + self._embodiment.execute_steps / self._embodiment.fps
        if last is not None and observation.time < last:
            raise InputError(
                f"The time went back from {last:g} s to {observation.time:g} s: call reset() between episodes."
            )
        return observation.time
