"""Runs one episode of a policy in closed loop."""

from collections import deque
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from thinkworld_episodes import InputError
from thinkworld_episodes.types import Image, Observation, default_execute_steps
from thinkworld_simulation.environment import Environment, Stream, World, generator
from thinkworld_simulation.scores import Rollout
from thinkworld_simulation.shifts import Shift
from thinkworld_simulation.workers import CurrentEnvironment


class Policy(Protocol):
    """What evaluation needs of a policy."""

    def reset(self) -> None:
        """Called before each episode."""

    def infer(self, observation: Observation, /) -> ArrayLike:
        """Returns a chunk of actions, `[steps, channels]`, in the simulator's units."""


class RolloutRunner:
    """Runs episodes, each of which depends on its shift, task and number alone."""

    def __init__(
        self,
        make_policy: Callable[[], Policy],
        worlds: Mapping[Shift, World],
        seed: int,
        videos: int,
        execute_steps: int | None,
    ) -> None:
        self._make_policy, self._worlds, self._seed, self._videos = make_policy, worlds, seed, videos
        self._execute_steps = execute_steps
        self._environments = CurrentEnvironment(self._make)

    def _make(self, shift: Shift, task: str) -> Environment:
        return self._worlds[shift].make(task)

    @cached_property
    def _policy(self) -> Policy:
        return self._make_policy()

    def _plan(self, observation: Observation, names: tuple[str, ...]) -> NDArray[np.float64]:
        """Asks the policy for a chunk, and returns the actions to execute before asking again."""
        chunk = np.array(self._policy.infer(observation), dtype=np.float64)
        if chunk.ndim != 2 or len(chunk) == 0 or chunk.shape[1] != len(names):
            raise InputError(
                f"the policy returned actions of shape {chunk.shape}; this simulator takes "
                f"[steps, {len(names)}] ({', '.join(names)}), so use a policy trained for it"
            )
        if not np.isfinite(chunk).all():
            raise InputError("the policy returned NaN or infinite actions; check whether training diverged")
        return chunk[: self._execute_steps or default_execute_steps(len(chunk))]

    def run(self, shift: Shift, task: str, episode: int) -> Rollout:
        self._policy.reset()
        world, environment = self._worlds[shift], self._environments.get(shift, task)
        # The shift is no part of the key, so that its scenes pair with the unshifted ones.
        environment.reset(generator(Stream.EVALUATION, self._seed, task, episode), episode)
        frames = [environment.video_frame()] if episode < self._videos else []
        plan: deque[NDArray[np.float64]] = deque()
        success, steps = False, 0
        while not success and steps < world.step_cap(task):
            if not plan:
                observation = Observation(
                    images=_images(environment),
                    instruction=environment.instruction,
                    state=environment.state(),
                    time=steps / world.fps,
                )
                plan.extend(self._plan(observation, world.action_names))
            success = environment.step(plan.popleft())
            steps += 1
            if frames:
                frames.append(environment.video_frame())
        video = np.stack(frames) if frames else None
        return Rollout(task, episode, bool(success), steps, video, shift, environment.instruction)

    def close(self) -> None:
        self._environments.close()


def _images(environment: Any) -> dict[str, Image]:
    """Calls `images`, or `pictures` on an environment written for the protocol of 0.2.0."""
    return environment.images() if hasattr(environment, "images") else environment.pictures()
