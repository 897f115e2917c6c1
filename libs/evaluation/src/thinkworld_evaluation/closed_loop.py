"""Runs a checkpoint in a simulator, with the conventions that the checkpoint declares."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch

from thinkworld_episodes import InputError
from thinkworld_evaluation.hardware import choose_device, usable_cores
from thinkworld_evaluation.metaworld import METAWORLD, stored_metaworld, trained_tasks
from thinkworld_evaluation.progress import console, progress_bar
from thinkworld_policy import Manifest, Policy
from thinkworld_policy.checkpoint.folders import locate_whole
from thinkworld_policy.checkpoint.storage import load_manifest, policy_digest
from thinkworld_simulation import (
    SHIFTS,
    Benchmark,
    LiberoConfig,
    MetaWorldConfig,
    Rollout,
    Shift,
    World,
    default_workers,
    libero_tasks,
    load_world,
    run_benchmark,
)
from thinkworld_simulation.metaworld.config import STEP_LIMIT
from thinkworld_simulation.shifts import shift_named

_LIBERO = ("libero", "libero-pro")


def evaluate_closed_loop(
    checkpoint: str | Path,
    env: str | World | Callable[..., World],
    *,
    tasks: Sequence[str] = (),
    shifts: Sequence[str] = (),
    episodes: int | None = None,
    seed: int = 0,
    workers: int | None = None,
    videos: int | None = None,
    out: str | Path | None = None,
    embodiment: str | None = None,
    max_steps: int | None = None,
    image_size: int | None = None,
    execute_steps: int | None = None,
    device: torch.device | str | None = None,
    backbone: Any = None,
) -> Benchmark:
    """Runs a checkpoint's policy in a simulator, and counts its successes.

    Args:
        checkpoint: A checkpoint's folder, a run's folder or a hub id.
        env: `metaworld`, `libero`, `libero-pro`, or a `World` of your own: the object, its class or `module:Name`.
        tasks: By default the Meta-World tasks that the checkpoint learned, or else all of the world's.
        shifts: Names of shifts, or `all`. By default none, or all for `libero-pro`.
        episodes: For each task and shift. By default the world's number: 15, or LIBERO's 50.
        seed: Draws the scenes. No seed gives a scene that was recorded.
        workers: Processes, each with its own model. By default several for Meta-World on a CPU, otherwise 1.
        videos: How many episodes of each task are filmed. By default 1 with `out`.
        out: A folder for the results and the videos. The same call resumes there.
        embodiment: Which of the checkpoint's robots acts, if several fit the world.
        max_steps: Replaces the world's step cap.
        image_size: The side of the rendered images, in pixels. Meta-World's is in the checkpoint.
        execute_steps: The actions executed before the policy is asked again. By default half a chunk.
        device: By default a GPU if there is one.
        backbone: The class, or its `module:Name`, of a backbone that is not ThinkWorld's own.

    Returns:
        Success rates with their 95% intervals, by shift, suite and task.
    """
    if isinstance(env, str) and env not in (METAWORLD, *_LIBERO) and ":" not in env:
        raise InputError(
            f"There is no environment {env}: use metaworld, libero, libero-pro, or a World as module:Name."
        )
    if isinstance(tasks, str) or isinstance(shifts, str):
        raise InputError("tasks and shifts are lists of names: put a single name in a list.")
    device, chosen = choose_device(device), _shifts(env, shifts)
    folder = locate_whole(checkpoint, future_head=False)
    manifest = load_manifest(folder)
    settings = {"max_steps": max_steps, "image_size": image_size}
    settings = {name: value for name, value in settings.items() if value is not None}
    world: World
    if env == METAWORLD:
        world, robot = _metaworld(manifest, checkpoint, embodiment, settings), METAWORLD
        tasks = tasks or trained_tasks(manifest)
    elif env in _LIBERO:
        robot = _libero_embodiment(manifest, embodiment)
        world = LiberoConfig.for_embodiment(manifest.embodiments[robot], **settings)
        tasks = libero_tasks(tasks) if tasks else world.tasks
    else:
        world = _own_world(env, settings)
        robot, tasks = _own_embodiment(manifest, world, embodiment), tasks or world.tasks
    episodes = world.episodes if episodes is None else episodes

    if workers is None:
        # Each worker loads the model, and only the user knows whether several fit on a GPU.
        small = env == METAWORLD and device.type == "cpu"
        workers = default_workers(len(chosen) * len(tasks) * episodes) if small else 1
    # LIBERO's start states are fixed, so there the seed goes to the policy's noise too.
    noise_seed = seed if env in _LIBERO else 0
    threads = max(1, usable_cores() // max(1, workers))
    make_policy = partial(
        _load_policy, folder, robot, threads, device=str(device), seed=noise_seed, backbone=backbone
    )
    with ExitStack() as stack:
        bars: list[Callable[[str], None]] = []

        def show(done: Sequence[Rollout], planned: int) -> None:
            if bars:
                return bars[0](f"{sum(rollout.success for rollout in done)} succeeded")
            if done:
                console.print(f"{len(done)} of {planned} episodes are already in {out}.")
            bars.append(stack.enter_context(progress_bar("evaluation", planned, len(done))))

        return run_benchmark(
            make_policy,
            world,
            tasks=tasks,
            shifts=chosen,
            episodes=episodes,
            seed=seed,
            execute_steps=execute_steps,
            workers=workers,
            videos=int(out is not None) if videos is None else videos,
            out=out,
            policy_id=f"{robot} checkpoint {policy_digest(folder)}" if out else "",
            on_progress=show,
        )


def _load_policy(folder: Path, embodiment: str, threads: int, **options: Any) -> Policy:
    torch.set_num_threads(min(threads, torch.get_num_threads()))
    return Policy.from_pretrained(folder, embodiment, **options)


def _metaworld(
    manifest: Manifest, checkpoint: str | Path, embodiment: str | None, settings: dict[str, Any]
) -> MetaWorldConfig:
    if "image_size" in settings or embodiment not in (None, METAWORLD):
        raise InputError("--image-size and --embodiment are for LIBERO: Meta-World's are in the checkpoint.")
    if not 1 <= settings.get("max_steps", 1) <= STEP_LIMIT:
        raise InputError(
            f"Meta-World ends an episode after {STEP_LIMIT} steps: give --max-steps from 1 to that."
        )
    return stored_metaworld(manifest, checkpoint).model_copy(update=settings)


def _own_world(env: Any, settings: dict[str, Any]) -> World:
    if isinstance(env, str) or callable(env):
        return load_world(env, **settings)
    if settings:
        raise InputError(
            f"{' and '.join(settings)} cannot change a world that is already built: pass its class."
        )
    return env


def _own_embodiment(manifest: Manifest, world: World, name: str | None) -> str:
    """Chooses the robot that acts in a user's world, and refuses one whose actions would mean something else."""
    robot = manifest.robot(name or world.embodiment)
    if robot.action_names != tuple(world.action_names) or not math.isclose(
        robot.fps, world.fps, rel_tol=0.01
    ):
        raise InputError(
            f"{type(world).__name__} takes the actions {list(world.action_names)} at {world.fps:g} fps, but"
            f" {robot.name} gives {list(robot.action_names)} at {robot.fps:g}: use a checkpoint that was trained on"
            " recordings of this world, or correct its action_names and fps."
        )
    return robot.name


def _shifts(env: object, names: Sequence[str]) -> list[Shift]:
    if not names:
        names = ["all"] if env == "libero-pro" else ["none"]
    chosen = {shift_named(name) for name in names if name.lower() != "all"}
    if any(name.lower() == "all" for name in names):
        chosen |= set(SHIFTS) - {"none"}
        if env != "libero-pro":  # Its unshifted suites are LIBERO's, and take as long again as a shift.
            chosen.add("none")
    if env == "libero" and chosen != {"none"}:
        raise InputError("LIBERO has no shifts: use --env libero-pro.")
    return [shift for shift in SHIFTS if shift in chosen]


def _libero_embodiment(manifest: Manifest, name: str | None) -> str:
    robots = manifest.acts_for
    if not robots:
        raise InputError(
            "This checkpoint's expert is untrained: post-train it with `thinkworld train libero`."
        )
    fitting = [robot for robot in robots if not LiberoConfig.misfit(manifest.embodiments[robot])]
    if name is None and len(fitting) <= 1:
        return (fitting or robots)[0]
    if name not in robots:
        raise InputError(f"This checkpoint acts for {', '.join(robots)}: name one with --embodiment.")
    return name
