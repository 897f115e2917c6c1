"""Several suites and shifts in one resumable run."""

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from thinkworld_episodes import InputError
from thinkworld_simulation.environment import World
from thinkworld_simulation.evaluation import Policy, check_run, roll_out
from thinkworld_simulation.journal import open_journal
from thinkworld_simulation.results import Benchmark, summarise
from thinkworld_simulation.scores import Rollout
from thinkworld_simulation.shifts import Shift


def run_benchmark(
    make_policy: Callable[[], Policy],
    world: World,
    *,
    tasks: Sequence[str],
    shifts: Sequence[Shift] = ("none",),
    episodes: int,
    seed: int,
    workers: int = 1,
    videos: int = 0,
    out: str | os.PathLike[str] | None = None,
    policy_id: str = "",
    on_progress: Callable[[Sequence[Rollout], int], object] | None = None,
) -> Benchmark:
    """`evaluate` under each of `shifts`. A task that a shift cannot apply to is left out of it, by name.

    With `out`, episodes, videos and results are saved there, and the same call skips what is finished.
    `policy_id` names the weights, so that two policies' episodes are never mixed. `on_progress` gets the
    finished episodes and the number planned, at the start and after each episode.
    """
    check_run(make_policy, world, tasks, episodes, seed, workers, videos)
    if videos and out is None:
        raise InputError("videos need a folder to be saved in; give one with --out")
    if not shifts or len(set(shifts)) < len(shifts):
        raise InputError(f"the shifts are {list(shifts)}; name at least one, and each once")
    worlds = {shift: world.shifted(shift) for shift in shifts}
    left_out = {
        shift: reasons
        for shift in shifts
        if (reasons := {task: why for task in tasks if (why := worlds[shift].why_not(task))})
    }
    pairs = [(shift, task) for shift in shifts for task in tasks if task not in left_out.get(shift, ())]
    if not pairs:
        raise InputError(f"no task can run under the {shifts[0]} shift: {left_out[shifts[0]][tasks[0]]}")
    if "none" in left_out:
        raise InputError(" cannot run: ".join(next(iter(left_out["none"].items()))))
    for shift, task in pairs:
        worlds[shift].check_episodes(task, episodes)
    jobs = [(shift, task, episode) for shift, task in pairs for episode in range(episodes)]
    mujoco_version = world.mujoco_version()
    settings: dict[str, Any] = {
        "policy": policy_id,
        "shifts": shifts,
        "tasks": tasks,
        "episodes": episodes,
        "seed": seed,
        "videos": videos,
        "mujoco_version": mujoco_version,
        "world": world.settings(),
    }

    with ExitStack() as stack:
        journal = None if out is None else stack.enter_context(open_journal(Path(out).expanduser(), settings))
        saved = {(r.shift, r.task, r.episode): r for r in journal.finished()} if journal else {}
        done = [saved[job] for job in jobs if job in saved]
        remaining = [job for job in jobs if job not in saved]
        report = on_progress or (lambda done, planned: None)
        report(done, len(jobs))
        running = roll_out(make_policy, worlds, remaining, seed, workers, videos)
        for rollout in stack.enter_context(closing(running)):
            if journal:
                journal.add(rollout, world.video_fps)
            done.append(replace(rollout, frames=None))  # LIBERO's films would fill gigabytes.
            report(done, len(jobs))
        order = {job: index for index, job in enumerate(jobs)}
        done.sort(key=lambda rollout: order[rollout.shift, rollout.task, rollout.episode])
        result = summarise(done, world, left_out=left_out, seed=seed, mujoco_version=mujoco_version)
        if journal:
            journal.write("results.json", result.model_dump_json(indent=1).encode())
    return result
