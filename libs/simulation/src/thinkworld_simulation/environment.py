"""What recording and evaluation need from a simulator, and which scenes each of them gets."""

import zlib
from collections.abc import Sequence
from enum import IntEnum
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from thinkworld_episodes import InputError
from thinkworld_episodes.types import Image
from thinkworld_simulation.shifts import Shift


class Environment(Protocol):
    """One task in one simulator. A step lasts one frame of the world's `fps`."""

    @property
    def instruction(self) -> str: ...

    def reset(self, scene: np.random.Generator, episode: int, /) -> None:
        """Draws a scene, or takes the stored one numbered `episode`. Nothing that came before may affect it."""

    def step(self, action: NDArray[np.floating]) -> bool:
        """Executes one action and tells whether the task succeeded during it."""

    def state(self) -> NDArray[np.float32]:
        """The robot's own state, in the order of the world's `state_names`."""

    def pictures(self) -> dict[str, Image]:
        """What each of the policy's cameras sees."""

    def video_frame(self) -> Image:
        """A picture for people to watch."""

    def close(self) -> None: ...


class World(Protocol):
    """A picklable description of a simulator, from which each worker builds its environments."""

    @property
    def shift(self) -> Shift: ...

    @property
    def fps(self) -> float:
        """Actions in one second of the policy's clock."""

    @property
    def video_fps(self) -> int:
        """Actions in one simulated second."""

    @property
    def action_names(self) -> tuple[str, ...]: ...

    def check_tasks(self, tasks: Sequence[str]) -> None:
        """Raises ValueError unless `tasks` names distinct tasks of this world, at least one."""

    def check_episodes(self, task: str, episodes: int) -> None:
        """Raises ValueError if `task` has fewer different scenes."""

    def step_cap(self, task: str) -> int:
        """Actions after which an episode has failed."""

    def shifted(self, shift: Shift) -> "World":
        """The same world under `shift`, with the same task names."""

    def why_not(self, task: str) -> str | None:
        """Why `task` cannot run under this world's shift, or None if it can."""

    def settings(self) -> dict[str, Any]:
        """All that a score depends on, as JSON."""

    def make(self, task: str) -> Environment: ...

    def mujoco_version(self) -> str: ...


class Stream(IntEnum):
    """The uses of randomness. No seed makes one of them repeat another."""

    RECORDING = 0
    EVALUATION = 1
    NOISE = 2


def check_seed(seed: int) -> None:
    # SeedSequence pads seeds to 128 bits, so below that a seed cannot spill into the stream's key.
    if not 0 <= seed < 2**128:
        raise InputError(f"seed is {seed}; use an integer from 0 to 2**128 - 1")


def generator(stream: Stream, seed: int, task: str, episode: int, attempt: int = 0) -> np.random.Generator:
    """Randomness for one episode, the same whichever other tasks and episodes a run has."""
    key = (int(stream), zlib.crc32(task.encode()), episode, attempt)
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=key))
