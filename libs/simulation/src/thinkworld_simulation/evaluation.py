"""Closed-loop evaluation of any policy."""

import pickle
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import cached_property
from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from thinkworld_episodes.types import Observation
from thinkworld_simulation.environment import Stream, World, check_seed, generator
from thinkworld_simulation.scores import Evaluation, Rollout, Score
from thinkworld_simulation.workers import CurrentEnvironment, check_count, run_episodes


class Policy(Protocol):
    def reset(self) -> None:
        """Called before each episode."""

    def infer(self, observation: Observation, /) -> ArrayLike:
        """A chunk of actions, `[steps, channels]`, in the simulator's units."""


class _Evaluator:
    def __init__(self, make_policy: Callable[[], Policy], world: World, seed: int, videos: int) -> None:
        self._make_policy, self._world, self._seed, self._videos = make_policy, world, seed, videos
        self._environments = CurrentEnvironment(world.make)

    @cached_property
    def _policy(self) -> Policy:
        return self._make_policy()

    def _plan(self, observation: Observation) -> NDArray[np.float64]:
        """The first half of the policy's chunk."""
        chunk = np.array(self._policy.infer(observation), dtype=np.float64)
        names = self._world.action_names
        if chunk.ndim != 2 or len(chunk) == 0 or chunk.shape[1] != len(names):
            raise ValueError(
                f"the policy returned actions of shape {chunk.shape}; this simulator takes "
                f"[steps, {len(names)}] ({', '.join(names)}), so use a policy trained for it"
            )
        if not np.isfinite(chunk).all():
            raise ValueError("the policy returned NaN or infinite actions; check whether training diverged")
        return chunk[: max(1, len(chunk) // 2)]

    def run(self, task: str, episode: int) -> Rollout:
        self._policy.reset()
        environment = self._environments.get(task)
        environment.reset(generator(Stream.EVALUATION, self._seed, task, episode))
        frames = [environment.video_frame()] if episode < self._videos else []
        plan: deque[NDArray[np.float64]] = deque()
        success, steps = False, 0
        while not success and steps < self._world.max_steps:
            if not plan:
                observation = Observation(
                    images=environment.pictures(),
                    instruction=environment.instruction,
                    state=environment.state(),
                    time=steps / self._world.fps,
                )
                plan.extend(self._plan(observation))
            success = environment.step(plan.popleft())
            steps += 1
            if frames:
                frames.append(environment.video_frame())
        return Rollout(task, episode, success, steps, np.stack(frames) if frames else None)

    def close(self) -> None:
        self._environments.close()


def evaluate(
    make_policy: Callable[[], Policy],
    world: World,
    *,
    tasks: Sequence[str],
    episodes: int,
    seed: int,
    workers: int = 1,
    videos: int = 0,
    on_episode: Callable[[Rollout], object] | None = None,
) -> Evaluation:
    """Runs `episodes` episodes of each task, executing half of each chunk before asking again.

    No seed gives a scene that recording uses. Each worker calls `make_policy` once; a policy that
    samples should seed itself in `reset`, or its score will depend on `workers`. The first `videos`
    episodes of each task are filmed. `on_episode` is called in this process, in order.
    """
    world.check_tasks(tasks)
    check_seed(seed)
    check_count("episodes", episodes, 1)
    check_count("workers", workers, 1)
    check_count("videos", videos, 0)
    if workers > 1:
        try:
            pickle.dumps(make_policy)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise ValueError(
                "make_policy cannot be sent to workers; pass a top-level function, or a partial of one"
            ) from error
    mujoco_version = world.mujoco_version()

    rollouts: dict[str, list[Rollout]] = {task: [] for task in tasks}
    jobs = ((task, episode) for task in tasks for episode in range(episodes))
    with closing(run_episodes(_Evaluator(make_policy, world, seed, videos), jobs, workers)) as results:
        for rollout in results:
            rollouts[rollout.task].append(rollout)
            if on_episode is not None:
                on_episode(rollout)
    return Evaluation.of(
        [rollout for task in tasks for rollout in rollouts[task]],
        tasks={task: Score.of(rollouts[task]) for task in tasks},
        seed=seed,
        max_steps=world.max_steps,
        mujoco_version=mujoco_version,
        videos={task: tuple(rollouts[task][:videos]) for task in tasks if videos},
    )
