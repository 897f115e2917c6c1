"""Runs a checkpoint in a simulator, with the conventions that the checkpoint declares."""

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
    Rollout,
    Shift,
    World,
    libero_tasks,
    run_benchmark,
)
from thinkworld_simulation.metaworld.config import STEP_LIMIT
from thinkworld_simulation.shifts import shift_named

_EPISODES = {METAWORLD: 15, "libero": 50, "libero-pro": 50}
_EPISODES_PER_WORKER = 40
"""With fewer than this, a worker spends longer starting than it saves."""


def evaluate_closed_loop(
    checkpoint: str | Path,
    env: str | World,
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
    """Runs a checkpoint's policy in a simulator, and counts its successes."""
    if env not in _EPISODES:
        raise InputError(f"There is no environment {env}: use {', '.join(_EPISODES)}.")
    device = choose_device(device)
    chosen, episodes = _shifts(env, shifts), episodes or _EPISODES[env]
    folder = locate_whole(checkpoint, future_head=False)
    manifest = load_manifest(folder)
    settings: dict[str, Any] = {"max_steps": max_steps} if max_steps else {}
    world: World
    if env == "metaworld":
        if image_size or embodiment not in (None, "metaworld"):
            raise InputError(
                "--image-size and --embodiment are for LIBERO: Meta-World's are in the checkpoint."
            )
        embodiment, tasks = "metaworld", tasks or trained_tasks(manifest)
        if max_steps and max_steps > STEP_LIMIT:
            raise InputError(
                f"Meta-World ends an episode after {STEP_LIMIT} steps: --max-steps cannot be more."
            )
        world = stored_metaworld(manifest, checkpoint).model_copy(update=settings)
    else:
        embodiment = _libero_embodiment(manifest, embodiment)
        settings |= {"image_size": image_size} if image_size else {}
        world = LiberoConfig.for_embodiment(manifest.embodiments[embodiment], **settings)
        tasks = libero_tasks(tasks) if tasks else libero_tasks()

    # Each worker loads the model, which only the user knows to fit several times on a GPU.
    small = env == "metaworld" and device.type == "cpu"
    workers = workers or (default_workers(len(chosen) * len(tasks) * episodes) if small else 1)
    # LIBERO's start states are fixed, so there the seed goes to the policy's noise too.
    noise = 0 if env == "metaworld" else seed
    with ExitStack() as stack:
        bars: list[Callable[[str], None]] = []

        def show(done: Sequence[Rollout], planned: int) -> None:
            if bars:
                return bars[0](f"{sum(rollout.success for rollout in done)} succeeded")
            if done:
                console.print(f"{len(done)} of {planned} episodes are already in {out}.")
            bars.append(stack.enter_context(progress_bar("evaluation", planned, len(done))))

        return run_benchmark(
            partial(_load_policy, folder, embodiment, str(device), max(1, usable_cores() // workers), noise),
            world,
            tasks=tasks,
            shifts=chosen,
            episodes=episodes,
            seed=seed,
            workers=workers,
            videos=int(out is not None) if videos is None else videos,
            out=out,
            policy_id=f"{embodiment} checkpoint {policy_digest(folder)}" if out else "",
            on_progress=show,
        )


def default_workers(episodes: int) -> int:
    """The number of processes that is worth starting for this many episodes."""
    return max(1, min(usable_cores(), 8, episodes // _EPISODES_PER_WORKER))


def _load_policy(folder: Path, embodiment: str, device: str, threads: int, seed: int) -> Policy:
    torch.set_num_threads(min(threads, torch.get_num_threads()))
    return Policy.from_pretrained(folder, embodiment, device=device, seed=seed)


def _shifts(env: str, names: Sequence[str]) -> list[Shift]:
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
