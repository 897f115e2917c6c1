"""The robot's side: execute half a chunk, then plan again."""

import copy
import math
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from thinkworld_episodes import Embodiment, InputError, Observation

_DELAYS_KEPT = 8
"""The next call is expected to take as long as the slowest of this many."""
_ABANDONED: dict[int, Future[NDArray[np.float32]]] = {}
"""By the policy's id, a call that an error left running. It must not end up in the next episode's history."""


class Robot(Protocol):
    @property
    def action_names(self) -> Sequence[str]:
        """The channels that `act` takes, in its own order."""

    def observe(self) -> Observation:
        """The newest pictures and state, and the instruction. The loop fills in the time."""

    def act(self, action: NDArray[np.float32], /) -> bool | None:
        """Sends one command, which holds until the next. True ends the episode."""


class Planner(Protocol):
    """`Policy` or `RemotePolicy`."""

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
    steps: int
    calls: int
    late: int
    """Actions sent more than half a period after they were due, because of the policy or the robot."""
    done: bool
    """Whether the robot ended the episode."""


class _Plan:
    """The newest chunk. Its row `i` belongs to the `i`-th action after its observation, whenever it arrives."""

    def __init__(self, policy: Planner, robot: Robot, executor: Executor | None) -> None:
        self._policy, self._robot, self._executor = policy, robot, executor
        self._half = max(1, policy.embodiment.steps // 2)
        self.calls = self._start = self._asked = self.first_delay = 0
        self.pending: Future[NDArray[np.float32]] | None = None
        self._delays: deque[int] = deque(maxlen=_DELAYS_KEPT)
        self._accept(policy.infer(self._observe(0)))

    def action(self, step: int) -> NDArray[np.float32]:
        if self.pending is not None and self.pending.done():
            self._collect(step)
        if self.pending is None and step - self._start >= self._half:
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
        body, actions = self._policy.embodiment, np.asarray(chunk, np.float32)
        shape = (body.steps, len(body.action_names))
        if actions.shape != shape or not np.isfinite(actions).all():
            raise InputError(
                f"The policy gave {list(actions.shape)} actions: they must be finite {list(shape)}."
            )
        self._chunk, self._start = actions, self._asked


def run_episode(
    policy: Planner,
    robot: Robot,
    *,
    max_steps: int | None = None,
    rate: float | None = None,
    asynchronous: bool = False,
    clock: Clock = time,
    executor: Executor | None = None,
) -> EpisodeReport:
    """Resets the policy and drives the robot until it is done or has taken `max_steps` actions.

    Args:
        rate: actions per second; by default the training data's. `math.inf` never sleeps.
        asynchronous: keep executing the old chunk while the next is computed, by real-time chunking.
        clock, executor: stand-ins for `time` and for the thread that makes asynchronous calls.
    """
    rate = policy.embodiment.fps if rate is None else rate
    if not rate > 0 or (max_steps is not None and max_steps < 1):
        raise InputError(f"The rate is {rate} and max_steps {max_steps}: both must be positive.")
    order = _channel_order(tuple(robot.action_names), policy.embodiment)
    period, steps, late, done = 1 / rate, 0, 0, False
    if abandoned := _ABANDONED.pop(id(policy), None):
        abandoned.exception()
    thread, plan = ThreadPoolExecutor(1, "thinkworld-plan"), None
    try:
        policy.reset()
        began = clock.monotonic()
        plan = _Plan(policy, robot, (executor or thread) if asynchronous else None)
        due = clock.monotonic()
        plan.first_delay = math.ceil((due - began) / period) if period else policy.embodiment.steps
        while not done and (max_steps is None or steps < max_steps):
            clock.sleep(max(0.0, due - clock.monotonic()))
            action = plan.action(steps)[order]
            # Catching up after a wait would send a burst of commands, and the arm would jump.
            if period and (now := clock.monotonic()) > due + period / 2:
                due, late = now, late + 1
            done = bool(robot.act(action))
            due, steps = due + period, steps + 1
        if plan.pending is not None:
            plan.pending.exception()
    finally:
        # After an error or Ctrl-C, the caller must get to stop the robot at once.
        thread.shutdown(wait=False)
        if plan is not None and plan.pending is not None and not plan.pending.done():
            _ABANDONED[id(policy)] = plan.pending
    return EpisodeReport(steps, plan.calls, late, done)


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
