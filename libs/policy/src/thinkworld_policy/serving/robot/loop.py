"""The control loop: execute part of an action chunk, then ask the policy for the next one."""

import copy
import math
import time
from collections import deque
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from thinkworld_episodes import Embodiment, InputError, Observation
from thinkworld_policy.serving.robot.lerobot import LeRobotAdapter, LeRobotRobot
from thinkworld_policy.serving.robot.limits import MoveLimit

_DELAYS_KEPT = 8
"""The next call is expected to take as long as the slowest of this many."""
_ABANDONED: dict[int, Future[NDArray[np.float32]]] = {}
"""Calls that an error left running, by the policy's id. The next episode waits, to keep them out of its history."""


class Robot(Protocol):
    """What `run_episode` needs of a robot that is not one of LeRobot's."""

    @property
    def action_names(self) -> Sequence[str]:
        """The channels that `act` takes, in its own order."""

    def observe(self) -> Observation:
        """Reads the newest images and state, and gives the instruction. The loop fills in the time."""

    def act(self, action: NDArray[np.float32], /) -> object:
        """Sends one `[channels]` command, which holds until the next. Only a result of `True` ends the episode."""


class ChunkPolicy(Protocol):
    """`Policy` or `RemotePolicy`. `max_move` also reads their `action_channels`."""

    @property
    def embodiment(self) -> Embodiment: ...

    def reset(self) -> None: ...

    def infer(
        self, observation: Observation, *, remaining: ArrayLike | None = None, committed: int = 0
    ) -> NDArray[np.float32]: ...


class Clock(Protocol):
    def monotonic(self) -> float: ...

    def sleep(self, seconds: float, /) -> None: ...


@dataclass(frozen=True)
class EpisodeReport:
    """What happened in one episode."""

    steps: int
    """Actions sent."""
    calls: int
    """Chunks asked for."""
    late: int
    """Actions sent more than half a period after they were due, because of the policy or the robot."""
    done: bool
    """Whether the robot ended the episode."""


class _ActionQueue:
    """Holds the newest chunk, and asks for the next one when it is due.

    Row `i` of a chunk is the `i`-th action after its observation, however late the chunk arrives.
    """

    def __init__(
        self, policy: ChunkPolicy, robot: Robot, execute_steps: int, executor: Executor | None
    ) -> None:
        self._policy, self._robot, self._executor = policy, robot, executor
        self._execute_steps = execute_steps
        self.calls = self._start = self._asked = self.first_delay = 0
        self.pending: Future[NDArray[np.float32]] | None = None
        self._delays: deque[int] = deque(maxlen=_DELAYS_KEPT)
        first = self._observe(0)
        self.first_state = first.state
        self._accept(policy.infer(first))

    def action(self, step: int) -> NDArray[np.float32]:
        if self.pending is not None and self.pending.done():
            self._collect(step)
        if self.pending is None and step - self._start >= self._execute_steps:
            self._ask(step)
        if step - self._start == len(self._chunk):
            self._collect(step)
        return self._chunk[step - self._start]

    def _ask(self, step: int) -> None:
        observation = self._observe(step)
        if self._executor is None:
            self._accept(self._policy.infer(observation))
            return
        remaining = self._chunk[step - self._start :]
        committed = min(len(remaining), max(self._delays, default=self.first_delay))
        # Drivers reuse their buffers while the policy reads.
        self.pending = self._executor.submit(
            self._policy.infer, copy.deepcopy(observation), remaining=remaining.copy(), committed=committed
        )

    def _collect(self, step: int) -> None:
        if self.pending is not None:
            pending, self.pending = self.pending, None
            self._accept(pending.result())
            self._delays.append(step - self._start)

    def _observe(self, step: int) -> Observation:
        self.calls, self._asked = self.calls + 1, step
        # Time on the demonstrations' scale: running slower, or waiting, must not thin the history.
        return replace(self._robot.observe(), time=step / self._policy.embodiment.fps)

    def _accept(self, chunk: ArrayLike) -> None:
        embodiment, actions = self._policy.embodiment, np.asarray(chunk, np.float32)
        shape = (embodiment.steps, len(embodiment.action_names))
        if actions.shape != shape or not np.isfinite(actions).all():
            raise InputError(
                f"The policy gave {list(actions.shape)} actions: they must be finite {list(shape)}."
            )
        self._chunk, self._start = actions, self._asked


def run_episode(
    policy: ChunkPolicy,
    robot: Robot | LeRobotRobot,
    *,
    instruction: str | None = None,
    robot_keys: Mapping[str, str] | None = None,
    max_steps: int | None = None,
    rate: float | None = None,
    execute_steps: int | None = None,
    max_move: float | Mapping[str, float] | None = None,
    asynchronous: bool = False,
    clock: Clock = time,
    executor: Executor | None = None,
) -> EpisodeReport:
    """Resets the policy and drives the robot until it is done or has taken `max_steps` actions.

    Args:
        policy: A `Policy` or a `RemotePolicy`.
        robot: A `Robot`, or a connected LeRobot robot.
        instruction: For a LeRobot robot, the task.
        robot_keys: For a LeRobot robot, its key for each channel or camera that the checkpoint names differently.
        max_steps: The most actions to send. By default, there is no limit.
        rate: Actions per second. By default, the training data's. `math.inf` never sleeps.
        execute_steps: Actions executed before the policy is asked again. By default, half a chunk.
        max_move: How far one command may move the robot, in native units: one number, or a dictionary by channel.
        asynchronous: Keep executing the old chunk while the next is computed, by real-time chunking.
        clock: A stand-in for the `time` module.
        executor: A stand-in for the thread that makes asynchronous calls.

    Returns:
        The numbers of actions, calls and late actions, and whether the robot ended the episode.

    Raises:
        InputError: A setting is wrong, or the robot does not fit the checkpoint.
    """
    embodiment = policy.embodiment
    rate = embodiment.fps if rate is None else rate
    if not rate > 0 or (max_steps is not None and max_steps < 1):
        raise InputError(f"The rate is {rate} and max_steps {max_steps}: both must be positive.")
    execute_steps = embodiment.execute_steps if execute_steps is None else execute_steps
    if execute_steps not in range(1, embodiment.steps + 1):
        raise InputError(
            f"execute_steps is {execute_steps}: give 1 to {embodiment.steps}, the chunk's length."
        )
    limit = MoveLimit(
        embodiment, getattr(policy, "action_channels", ()), {} if max_move is None else max_move
    )
    robot = _as_robot(robot, embodiment, instruction, robot_keys)
    order = _channel_order(tuple(robot.action_names), embodiment)
    period, steps, late, done = 1 / rate, 0, 0, False
    if abandoned := _ABANDONED.pop(id(policy), None):
        abandoned.exception()
    thread, queue = ThreadPoolExecutor(1, "thinkworld-policy"), None
    try:
        policy.reset()
        began = clock.monotonic()
        queue = _ActionQueue(policy, robot, execute_steps, (executor or thread) if asynchronous else None)
        limit.start(queue.first_state)
        due = clock.monotonic()
        queue.first_delay = math.ceil((due - began) / period) if period else embodiment.steps
        while not done and (max_steps is None or steps < max_steps):
            clock.sleep(max(0.0, due - clock.monotonic()))
            action = limit.apply(queue.action(steps))[order]
            # Catching up after a wait would send a burst of commands, and the arm would jump.
            if period and (now := clock.monotonic()) > due + period / 2:
                due, late = now, late + 1
            result = robot.act(action)
            # Drivers return all sorts of things, such as the command that they sent.
            done = isinstance(result, bool | np.bool_) and bool(result)
            due, steps = due + period, steps + 1
        if queue.pending is not None:
            queue.pending.exception()
    finally:
        # After an error or Ctrl-C, the caller must get to stop the robot at once.
        thread.shutdown(wait=False)
        if queue is not None and queue.pending is not None and not queue.pending.done():
            _ABANDONED[id(policy)] = queue.pending
    return EpisodeReport(steps, queue.calls, late, done)


def _as_robot(
    robot: Any, embodiment: Embodiment, instruction: str | None, robot_keys: Mapping[str, str] | None
) -> Robot:
    if all(hasattr(robot, name) for name in ("action_names", "observe", "act")):
        if instruction is not None or robot_keys:
            raise InputError(
                "This robot gives its own instruction and names: leave out instruction and robot_keys."
            )
        return robot
    if not isinstance(robot, LeRobotRobot):
        raise InputError(
            f"{type(robot).__name__} is not a robot: give it action_names, observe() and act(), or LeRobot's"
            " get_observation() and send_action()."
        )
    if instruction is None:
        raise InputError('A LeRobot robot does not know its task: pass instruction="...".')
    return LeRobotAdapter(robot, embodiment, instruction, robot_keys or {})


def _channel_order(wanted: tuple[str, ...], embodiment: Embodiment) -> list[int]:
    names = embodiment.action_names
    if wanted == names:
        return list(range(len(names)))
    if sorted(wanted) != sorted(set(names)):
        raise InputError(
            f"The robot takes the actions {list(wanted)}, but {embodiment.name} gives {list(names)}:"
            " name the robot's channels as the checkpoint does."
        )
    return [names.index(name) for name in wanted]
