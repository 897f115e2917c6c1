"""Closed-loop evaluation of any policy."""

import pickle
from collections import deque
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import closing
from functools import cached_property
from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from thinkworld_episodes import InputError
from thinkworld_episodes.types import Observation
from thinkworld_simulation.environment import Environment, Stream, World, check_seed, generator
from thinkworld_simulation.scores import Evaluation, Rollout, Score
from thinkworld_simulation.shifts import Shift
from thinkworld_simulation.workers import CurrentEnvironment, check_count, run_episodes


class Policy(Protocol):
    def reset(self) -> None:
        """Called before each episode."""

    def infer(self, observation: Observation, /) -> ArrayLike:
        """A chunk of actions, `[steps, channels]`, in the simulator's units."""


class _Evaluator:
    def __init__(
        self, make_policy: Callable[[], Policy], worlds: Mapping[Shift, World], seed: int, videos: int
    ) -> None:
        self._make_policy, self._worlds, self._seed, self._videos = make_policy, worlds, seed, videos
        self._environments = CurrentEnvironment(self._make)

    def _make(self, shift: Shift, task: str) -> Environment:
        return self._worlds[shift].make(task)

    @cached_property
    def _policy(self) -> Policy:
        return self._make_policy()

    def _plan(self, observation: Observation, names: tuple[str, ...]) -> NDArray[np.float64]:
        """The first half of the policy's chunk."""
        chunk = np.array(self._policy.infer(observation), dtype=np.float64)
        if chunk.ndim != 2 or len(chunk) == 0 or chunk.shape[1] != len(names):
            raise InputError(
                f"the policy returned actions of shape {chunk.shape}; this simulator takes "
                f"[steps, {len(names)}] ({', '.join(names)}), so use a policy trained for it"
            )
        if not np.isfinite(chunk).all():
            raise InputError("the policy returned NaN or infinite actions; check whether training diverged")
        return chunk[: max(1, len(chunk) // 2)]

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
                    images=environment.pictures(),
                    instruction=environment.instruction,
                    state=environment.state(),
                    time=steps / world.fps,
                )
                plan.extend(self._plan(observation, world.action_names))
            success = environment.step(plan.popleft())
            steps += 1
            if frames:
                frames.append(environment.video_frame())
        film = np.stack(frames) if frames else None
        return Rollout(task, episode, bool(success), steps, film, shift, environment.instruction)

    def close(self) -> None:
        self._environments.close()


def roll_out(
    make_policy: Callable[[], Policy],
    worlds: Mapping[Shift, World],
    jobs: Iterable[tuple[Shift, str, int]],
    seed: int,
    workers: int,
    videos: int,
) -> Generator[Rollout, None, None]:
    """Each job is a shift, a task and an episode's number, and its outcome depends on no other job."""
    return run_episodes(_Evaluator(make_policy, worlds, seed, videos), jobs, workers)


def check_run(
    make_policy: Callable[[], Policy],
    world: World,
    tasks: Sequence[str],
    episodes: int,
    seed: int,
    workers: int,
    videos: int,
) -> None:
    world.check_tasks(tasks)
    check_seed(seed)
    check_count("episodes", episodes, 1)
    check_count("workers", workers, 1)
    check_count("videos", videos, 0)
    if workers > 1:
        try:
            pickle.dumps(make_policy)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise InputError(
                "make_policy cannot be sent to workers; pass a top-level function, or a partial of one"
            ) from error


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
    check_run(make_policy, world, tasks, episodes, seed, workers, videos)
    for task in tasks:
        if why := world.why_not(task):
            raise InputError(f"{task} cannot run under the {world.shift} shift: {why}")
        world.check_episodes(task, episodes)
    mujoco_version = world.mujoco_version()

    rollouts: dict[str, list[Rollout]] = {task: [] for task in tasks}
    jobs = ((world.shift, task, episode) for task in tasks for episode in range(episodes))
    with closing(roll_out(make_policy, {world.shift: world}, jobs, seed, workers, videos)) as results:
        for rollout in results:
            rollouts[rollout.task].append(rollout)
            if on_episode is not None:
                on_episode(rollout)
    return Evaluation.of(
        [rollout for task in tasks for rollout in rollouts[task]],
        tasks={task: Score.of(rollouts[task]) for task in tasks},
        seed=seed,
        max_steps=max(map(world.step_cap, tasks)),
        mujoco_version=mujoco_version,
        videos={task: tuple(rollouts[task][:videos]) for task in tasks if videos},
    )
