"""`thinkworld eval`: a checkpoint on a benchmark, with the conventions that the checkpoint declares."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from thinkworld_episodes import InputError
from thinkworld_policy.checkpoint.manifest import Manifest
from thinkworld_policy.checkpoint.storage import load_manifest, locate, policy_digest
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
from thinkworld_trainer.machine import Machine
from thinkworld_trainer.progress import console, progress_bar
from thinkworld_trainer.simulate import default_workers, load_policy, stored_metaworld, trained_tasks

_EPISODES = {"metaworld": 15, "libero": 50, "libero-pro": 50}


def benchmark_checkpoint(
    checkpoint: str | Path,
    machine: Machine,
    env: str,
    *,
    tasks: Sequence[str] = (),
    shifts: Sequence[str] = (),
    episodes: int | None = None,
    seed: int = 0,
    workers: int | None = None,
    videos: int | None = None,
    out: Path | None = None,
    embodiment: str | None = None,
    max_steps: int | None = None,
    image_size: int | None = None,
) -> Benchmark:
    if env not in _EPISODES:
        raise InputError(f"There is no environment {env}: use {', '.join(_EPISODES)}.")
    chosen, episodes = _shifts(env, shifts), episodes or _EPISODES[env]
    folder = locate(checkpoint, future_head=False)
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
    small = env == "metaworld" and machine.device.type == "cpu"
    workers = workers or (default_workers(len(chosen) * len(tasks) * episodes, machine) if small else 1)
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
            partial(
                load_policy, folder, embodiment, str(machine.device), max(1, machine.cores // workers), noise
            ),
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


def _shifts(env: str, names: Sequence[str]) -> list[Shift]:
    named: set[Shift] = set()
    for name in names or ["all" if env == "libero-pro" else "none"]:
        # LIBERO-PRO's unshifted suites are LIBERO's, and take as long again as a shift.
        named.update(SHIFTS[env == "libero-pro" :] if name.lower() == "all" else [shift_named(name)])
    if env == "libero" and named != {"none"}:
        raise InputError("LIBERO has no shifts: use --env libero-pro.")
    return [shift for shift in SHIFTS if shift in named]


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
