"""Recording demonstrations and evaluating a checkpoint in a simulator."""

from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path

import torch
from pydantic import NonNegativeInt

from thinkworld_episodes import SourceConfig
from thinkworld_policy import Policy
from thinkworld_policy.checkpoint import load_manifest, locate
from thinkworld_policy.model import Manifest
from thinkworld_simulation import (
    DEMO_TASKS,
    INSTRUCTIONS,
    Evaluation,
    MetaWorldConfig,
    RecordConfig,
    Rollout,
    evaluate,
    record_demonstrations,
)
from thinkworld_trainer.machine import Machine
from thinkworld_trainer.progress import progress_bar
from thinkworld_trainer.settings import Settings

_EPISODES_PER_WORKER = 40
"""With fewer than this, a worker spends longer starting than it saves."""


class SimulationConfig(Settings):
    """A run with no other data records its own. A policy for Meta-World is evaluated at the end."""

    world: MetaWorldConfig = MetaWorldConfig()
    demonstrations: RecordConfig = RecordConfig()
    episodes: NonNegativeInt = 15
    """Evaluation episodes of each task."""
    videos: NonNegativeInt = 1
    """How many of them are filmed for the report."""


def record(config: SimulationConfig, folder: Path, seed: int, machine: Machine) -> tuple[SourceConfig, ...]:
    if not folder.exists():
        total = sum(config.demonstrations.counts.values())
        with progress_bar("recording", total) as advance:
            record_demonstrations(
                folder,
                config.world,
                config.demonstrations,
                seed=seed,
                workers=default_workers(total, machine),
                on_episode=lambda _: advance(""),
            )
    return (SourceConfig(path=str(folder)),)


def with_metaworld(
    manifest: Manifest, config: SimulationConfig | None, instructions: Iterable[str]
) -> Manifest:
    """Notes how Meta-World was drawn, and which of its tasks the data has."""
    seen = set(instructions)
    notes = {"metaworld_tasks": {task: text for task, text in INSTRUCTIONS.items() if text in seen}}
    world = {"metaworld": config.world.model_dump(mode="json")} if config else {}
    return manifest.model_copy(update={"environments": manifest.environments | world | notes})


def trained_tasks(manifest: Manifest) -> Sequence[str]:
    return list(manifest.environments.get("metaworld_tasks") or DEMO_TASKS)


def stored_metaworld(manifest: Manifest, checkpoint: str | Path) -> MetaWorldConfig:
    if "metaworld" not in manifest.acts_for:
        raise ValueError(
            f"{checkpoint} was not trained on Meta-World: train one that is with `thinkworld demo`."
        )
    return MetaWorldConfig.model_validate(manifest.environments.get("metaworld", {}))


def evaluate_checkpoint(
    checkpoint: str | Path,
    machine: Machine,
    *,
    tasks: Sequence[str] | None,
    episodes: int,
    seed: int,
    videos: int = 0,
) -> Evaluation:
    folder = locate(checkpoint, future_head=False)
    manifest = load_manifest(folder)
    world, tasks = stored_metaworld(manifest, checkpoint), tasks or trained_tasks(manifest)
    world.check_tasks(tasks)
    workers = default_workers(len(tasks) * episodes, machine)
    outcomes: list[bool] = []
    with progress_bar("evaluation", len(tasks) * episodes) as advance:

        def count(rollout: Rollout) -> None:
            outcomes.append(rollout.success)
            advance(f"{sum(outcomes)} succeeded")

        policy = partial(
            load_policy, folder, "metaworld", str(machine.device), max(1, machine.cores // workers)
        )
        return evaluate(
            policy,
            world,
            tasks=tasks,
            episodes=episodes,
            seed=seed,
            workers=workers,
            videos=videos,
            on_episode=count,
        )


def load_policy(folder: Path, embodiment: str, device: str, threads: int, seed: int = 0) -> Policy:
    torch.set_num_threads(min(threads, torch.get_num_threads()))
    return Policy.from_pretrained(folder, embodiment, device=device, seed=seed)


def default_workers(episodes: int, machine: Machine) -> int:
    return max(1, min(machine.cores, 8, episodes // _EPISODES_PER_WORKER))
