"""The protocols through which a simulator is evaluated, and the seeding of its scenes."""

import difflib
import inspect
import zlib
from abc import abstractmethod
from collections import Counter
from collections.abc import Collection, Sequence
from enum import IntEnum
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from thinkworld_episodes import InputError
from thinkworld_episodes.plugins import resolve
from thinkworld_episodes.types import Image
from thinkworld_simulation.shifts import Shift


class Environment(Protocol):
    """One task in one simulator. A subclass sets `instruction` and writes the abstract methods."""

    instruction: str
    """What the policy is told. `reset` may change it."""

    @abstractmethod
    def reset(self, scene: np.random.Generator, episode: int, /) -> None:
        """Starts an episode, which must not depend on any earlier one.

        Args:
            scene: The source of all the episode's randomness.
            episode: Its number from 0, for simulators that store their start states.
        """

    @abstractmethod
    def step(self, action: NDArray[np.floating]) -> bool:
        """Executes one action, `[channels]`, for `1 / fps` seconds. Returns whether the task succeeded."""

    @abstractmethod
    def images(self) -> dict[str, Image]:
        """Each of the policy's cameras by name, as uint8 RGB `[height, width, 3]`."""

    def state(self) -> NDArray[np.float32] | None:
        """The robot's own state, `[channels]`, in the units and order of its training data."""
        return None

    def video_frame(self) -> Image:
        """An image for people to watch. By default, the first camera's."""
        return next(iter(self.images().values()))

    def close(self) -> None:
        """Frees the simulator."""
        return None


class World(Protocol):
    """A picklable description of a simulator, from which each worker builds its environments.

    A subclass sets `tasks`, `fps` and `action_names` as class attributes, and writes `step_cap` and `make`.
    Everything else has a default.
    """

    @property
    @abstractmethod
    def tasks(self) -> Sequence[str]:
        """The tasks that `thinkworld eval` runs unless it is given others."""

    @property
    @abstractmethod
    def fps(self) -> float:
        """Actions in one second of the policy's clock."""

    @property
    @abstractmethod
    def action_names(self) -> tuple[str, ...]:
        """The action's channels, in order."""

    @abstractmethod
    def step_cap(self, task: str) -> int:
        """The number of actions after which an episode of `task` has failed."""

    @abstractmethod
    def make(self, task: str) -> Environment:
        """Builds the environment of `task`, which the caller closes."""

    @property
    def embodiment(self) -> str | None:
        """The checkpoint's embodiment that acts here. None means the only one that the checkpoint acts for."""
        return None

    @property
    def episodes(self) -> int:
        """The episodes of each task that `thinkworld eval` runs unless it is given another number."""
        return 15

    @property
    def video_fps(self) -> float:
        """Actions in one simulated second, which is the rate of rollout videos."""
        return self.fps

    @property
    def shift(self) -> Shift:
        """How this world differs from the one that the policy was trained in."""
        return "none"

    def shifted(self, shift: Shift) -> "World":
        """Returns the same world under another shift, with the same task names."""
        raise InputError(f"{type(self).__name__} has no {shift} shift; leave it out, or write `shifted`")

    def why_not(self, task: str) -> str | None:
        """The reason that `task` cannot run under this world's shift, or None if it can."""
        return None

    def check_tasks(self, tasks: Sequence[str]) -> None:
        """Raises InputError unless `tasks` names at least one task of this world, and each only once."""
        check_task_names(tasks, self.tasks, type(self).__name__)

    def check_episodes(self, task: str, episodes: int) -> None:
        """Raises InputError if `task` has fewer than `episodes` different scenes."""
        return None

    def settings(self) -> dict[str, Any]:
        """Everything that a score depends on, as JSON. A benchmark resumes only if it has not changed."""
        return {
            "class": f"{type(self).__module__}:{type(self).__qualname__}",
            "fps": self.fps,
            "action_names": self.action_names,
            "step_caps": {task: self.step_cap(task) for task in self.tasks},
        }

    def mujoco_version(self) -> str | None:
        """For the results of a world that runs on MuJoCo. None for any other."""
        return None


def load_world(name: str, **settings: Any) -> World:
    """Imports a user's simulator.

    Args:
        name: `module:Name` of a `World` subclass, or of a function that returns a world.
        **settings: Passed to that class or function, such as `max_steps`.

    Returns:
        The world. An error in the user's own code keeps its traceback.
    """
    make = resolve(name)
    if inspect.isabstract(make):
        missing = ", ".join(sorted(make.__abstractmethods__))
        raise InputError(f"{name} lacks {missing}; define them in the class")
    try:
        inspect.signature(make).bind(**settings)
    except TypeError as error:
        raise InputError(f"{name} cannot be built with the settings {settings}: {error}") from error
    world: World = make(**settings)
    if lacking := [member for member in vars(World) if member[0] != "_" and not hasattr(world, member)]:
        raise InputError(
            f"{name} lacks {', '.join(lacking)}; make it a subclass of thinkworld_simulation.World"
        )
    return world


def check_task_names(tasks: Sequence[str], known: Collection[str], simulator: str) -> None:
    """Raises InputError unless `tasks` is a non-empty list of distinct names from `known`."""
    if isinstance(tasks, str) or not tasks:
        raise InputError(f"tasks is {tasks!r}; give a list of names, such as {list(known)[:2]}")
    for task, count in Counter(tasks).items():
        if task not in known:
            nearest = difflib.get_close_matches(task, known) or known
            raise InputError(f"{simulator} has no task {task!r}; try {', '.join(nearest)}")
        if count > 1:
            raise InputError(f"the task {task!r} is listed twice; name each task once")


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
    """Returns one episode's randomness, which is the same whichever other tasks and episodes a run has."""
    key = (int(stream), zlib.crc32(task.encode()), episode, attempt)
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=key))
