"""Evaluates any policy in closed loop. `run_benchmark` is the driver, and `evaluate` its short form."""

import os
import pickle
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

from thinkworld_episodes import InputError
from thinkworld_simulation.environment import World, check_seed
from thinkworld_simulation.journal import open_journal
from thinkworld_simulation.results import Benchmark, summarise
from thinkworld_simulation.rollouts import Policy, RolloutRunner
from thinkworld_simulation.scores import Evaluation, Rollout
from thinkworld_simulation.shifts import Shift
from thinkworld_simulation.workers import check_count, run_episodes


def run_benchmark(
    make_policy: Callable[[], Policy],
    world: World,
    *,
    tasks: Sequence[str],
    shifts: Sequence[Shift] = ("none",),
    episodes: int,
    seed: int,
    execute_steps: int | None = None,
    workers: int = 1,
    videos: int = 0,
    out: str | os.PathLike[str] | None = None,
    policy_id: str = "",
    on_episode: Callable[[Rollout], object] | None = None,
    on_progress: Callable[[Sequence[Rollout], int], object] | None = None,
) -> Benchmark:
    """Runs a policy on each task under each shift, and scores it.

    Args:
        make_policy: Called once in each worker. A policy that samples should seed itself in `reset`, or
            its score will depend on `workers`.
        world: The simulator.
        tasks: Names of the world's tasks.
        shifts: A task that a shift cannot apply to is left out of it, and named in the result.
        episodes: For each task and shift.
        seed: Draws the scenes, which are the same under every shift. Recording never uses them.
        execute_steps: Actions executed before the policy is asked again. By default, half of each chunk.
        workers: Processes. With more than one, `make_policy` and `world` must be picklable.
        videos: How many of each task's first episodes are filmed, for `out` or `on_episode`.
        out: A folder in which each episode is saved as it ends. The same call resumes there, and a call
            with other settings is refused.
        policy_id: Names the weights, so that two policies' episodes are never mixed in `out`.
        on_episode: Called in this process with each new episode and its frames. Episodes come in order,
            or with `out` as they end.
        on_progress: Called with the finished episodes and the number planned, at the start and after each.

    Returns:
        Success rates with their intervals, by shift, suite and task.
    """
    world.check_tasks(tasks)
    check_seed(seed)
    check_count("episodes", episodes, 1)
    check_count("workers", workers, 1)
    check_count("videos", videos, 0)
    if execute_steps is not None:
        check_count("execute_steps", execute_steps, 1)
    if videos and out is None and on_episode is None:
        raise InputError("videos need a folder to be saved in; give one with --out")
    if not shifts or len(set(shifts)) < len(shifts):
        raise InputError(f"the shifts are {list(shifts)}; name at least one, and each once")
    worlds = {shift: world if shift == world.shift else world.shifted(shift) for shift in shifts}
    runner = RolloutRunner(make_policy, worlds, seed, videos, execute_steps)
    if workers > 1:
        _check_picklable(runner)
    jobs, left_out = _plan(worlds, tasks, episodes)
    mujoco_version = world.mujoco_version()

    with ExitStack() as stack:
        journal = None
        if out is not None:
            settings = {
                "policy": policy_id,
                "shifts": shifts,
                "tasks": tasks,
                "episodes": episodes,
                "seed": seed,
                "execute_steps": execute_steps,
                "videos": videos,
                "mujoco_version": mujoco_version,
                "world": world.settings(),
            }
            journal = stack.enter_context(open_journal(Path(out).expanduser(), settings))
        saved = {_job(rollout): rollout for rollout in journal.finished()} if journal else {}
        done = [saved[job] for job in jobs if job in saved]
        if on_progress:
            on_progress(done, len(jobs))
        # An episode that waited for an earlier one before it was saved would be lost to Ctrl-C.
        running = run_episodes(
            runner, [job for job in jobs if job not in saved], workers, ordered=not journal
        )
        for rollout in stack.enter_context(closing(running)):
            if journal:
                journal.add(rollout, world.video_fps)
            done.append(replace(rollout, frames=None))  # LIBERO's videos would fill gigabytes.
            if on_episode:
                on_episode(rollout)
            if on_progress:
                on_progress(done, len(jobs))
        by_job = {_job(rollout): rollout for rollout in done}
        rollouts = [by_job[job] for job in jobs]
        result = summarise(rollouts, world, left_out=left_out, seed=seed, mujoco_version=mujoco_version)
        if journal:
            journal.write("results.json", result.model_dump_json(indent=1).encode())
    return result


def evaluate(
    make_policy: Callable[[], Policy],
    world: World,
    *,
    tasks: Sequence[str],
    episodes: int,
    seed: int,
    execute_steps: int | None = None,
    workers: int = 1,
    videos: int = 0,
    on_episode: Callable[[Rollout], object] | None = None,
) -> Evaluation:
    """Runs `run_benchmark` under the world's own shift, and keeps the videos in memory.

    The arguments are those of `run_benchmark`. A task that cannot run is refused instead of left out.

    Returns:
        The success rate with its interval, overall and by task, and the filmed episodes.
    """
    world.check_tasks(tasks)
    for task in tasks:
        if why := world.why_not(task):
            raise InputError(f"{task} cannot run under the {world.shift} shift: {why}")
    filmed: dict[str, list[Rollout]] = {}

    def keep_video(rollout: Rollout) -> None:
        if rollout.frames is not None:
            filmed.setdefault(rollout.task, []).append(rollout)
        if on_episode:
            on_episode(rollout)

    result = run_benchmark(
        make_policy,
        world,
        tasks=tasks,
        shifts=[world.shift],
        episodes=episodes,
        seed=seed,
        execute_steps=execute_steps,
        workers=workers,
        videos=videos,
        on_episode=keep_video,
    )
    return Evaluation(
        **result.model_dump(include={"success", "interval", "episodes", "tasks", "seed", "mujoco_version"}),
        max_steps=max(map(world.step_cap, tasks)),
        videos={task: tuple(rollouts) for task, rollouts in filmed.items()},
    )


_Job = tuple[Shift, str, int]
"""An episode's shift, task and number."""


def _job(rollout: Rollout) -> _Job:
    return rollout.shift, rollout.task, rollout.episode


def _plan(
    worlds: Mapping[Shift, World], tasks: Sequence[str], episodes: int
) -> tuple[list[_Job], dict[Shift, dict[str, str]]]:
    """Lists the episodes to run, and the reason for each task that a shift leaves out."""
    jobs: list[_Job] = []
    left_out: dict[Shift, dict[str, str]] = {}
    for shift, world in worlds.items():
        for task in tasks:
            if why := world.why_not(task):
                left_out.setdefault(shift, {})[task] = why
            else:
                world.check_episodes(task, episodes)
                jobs += [(shift, task, episode) for episode in range(episodes)]
    if not jobs:
        shift = next(iter(worlds))
        raise InputError(f"no task can run under the {shift} shift: {left_out[shift][tasks[0]]}")
    if "none" in left_out:
        task, why = next(iter(left_out["none"].items()))
        raise InputError(f"{task} cannot run: {why}")
    return jobs, left_out


def _check_picklable(runner: RolloutRunner) -> None:
    try:
        pickle.dumps(runner)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise InputError(
            f"make_policy or the world cannot be sent to workers ({error}); use top-level functions and"
            " classes, or one worker"
        ) from error
