"""Recording demonstrations and evaluating a checkpoint in a simulator."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Literal, Self
from zlib import crc32

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, model_validator

from thinkworld_episodes import InputError, SourceConfig
from thinkworld_policy import Policy
from thinkworld_policy.checkpoint.manifest import Manifest
from thinkworld_simulation import (
    DEMO_TASKS,
    INSTRUCTIONS,
    SKILLS,
    MetaWorldConfig,
    RecordConfig,
    Shift,
    record_demonstrations,
)
from thinkworld_trainer.machine import Machine
from thinkworld_trainer.progress import progress_bar
from thinkworld_trainer.run_folder import RunFolder
from thinkworld_trainer.settings import Settings

_EPISODES_PER_WORKER = 40
"""With fewer than this, a worker spends longer starting than it saves."""

Name = Annotated[str, Field(pattern=r"^[a-z0-9][a-z0-9_-]{0,63}$")]
"""Also names a folder."""


class Recording(RecordConfig):
    """What to record, and how training uses it: `withhold` and `weight` are those of any source."""

    withhold: tuple[Literal["future", "wrists", "actions", "state"], ...] = ()
    weight: NonNegativeFloat | None = None


class SimulationConfig(Settings):
    """A run with no other data records its own. A policy for Meta-World is evaluated at the end."""

    world: MetaWorldConfig = MetaWorldConfig()
    demonstrations: Recording = Recording()
    recordings: dict[Name, Recording | None] = Field(default={})
    """Further sources by name, each in scenes of its own. None drops one of a recipe that this one extends."""
    tasks: tuple[str, ...] | None = None
    """Those to evaluate. By default the demonstrations'."""
    episodes: NonNegativeInt = 15
    """Evaluation episodes of each task."""
    shifts: tuple[Shift, ...] = ()
    """Evaluates under each of these too, in the same scenes."""
    videos: NonNegativeInt = 1
    """How many of the episodes are filmed for the report."""

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        if "demonstrations" in self.recordings:
            raise InputError("the name demonstrations is taken: give that recording another")
        if self.tasks is not None:
            self.world.check_tasks(self.tasks)
        return self

    def planned(self, run: RunFolder) -> dict[Path, Recording]:
        others = {run.recordings / name: wanted for name, wanted in self.recordings.items() if wanted}
        return {run.demonstrations: self.demonstrations} | others


def record(config: SimulationConfig, run: RunFolder, seed: int, machine: Machine) -> tuple[SourceConfig, ...]:
    """Records what the run does not have yet."""
    for folder, recording in config.planned(run).items():
        if not folder.exists():
            total = sum(recording.counts.values())
            with progress_bar(f"recording {folder.name}", total) as advance:
                record_demonstrations(
                    folder,
                    config.world,
                    recording,
                    seed=seed if folder == run.demonstrations else seed + (crc32(folder.name.encode()) << 32),
                    # These workers import no torch, so they pay for their start in half the episodes.
                    workers=default_workers(2 * total, machine),
                    on_episode=lambda _: advance(""),
                )
    return recorded_sources(config, run)


def recorded_sources(config: SimulationConfig, run: RunFolder) -> tuple[SourceConfig, ...]:
    # The preset would put `main` first, and so imagine that camera's future.
    order = None if config.world.cameras[0] == "main" else config.world.cameras
    return tuple(
        SourceConfig(
            path=str(folder),
            withhold=recording.withhold,
            weight=recording.weight,
            cameras=order if recording.body == "robot" else None,
        )
        for folder, recording in config.planned(run).items()
    )


def with_metaworld(
    manifest: Manifest, config: SimulationConfig | None, instructions: Iterable[str]
) -> Manifest:
    """Notes how Meta-World was drawn, and its tasks: the recipe's, or else those that were demonstrated."""
    seen = set(instructions)
    tasks = (config and config.tasks) or [task for task, text in INSTRUCTIONS.items() if text in seen]
    notes = {"metaworld_tasks": {task: (INSTRUCTIONS | SKILLS)[task] for task in tasks}}
    world = {"metaworld": config.world.model_dump(mode="json")} if config else {}
    return manifest.model_copy(update={"environments": manifest.environments | world | notes})


def trained_tasks(manifest: Manifest) -> Sequence[str]:
    return list(manifest.environments.get("metaworld_tasks") or DEMO_TASKS)


def stored_metaworld(manifest: Manifest, checkpoint: str | Path) -> MetaWorldConfig:
    if "metaworld" not in manifest.acts_for:
        raise InputError(
            f"{checkpoint} was not trained on Meta-World: train one that is with `thinkworld demo`."
        )
    return MetaWorldConfig.model_validate(manifest.environments.get("metaworld", {}))


def load_policy(folder: Path, embodiment: str, device: str, threads: int, seed: int = 0) -> Policy:
    torch.set_num_threads(min(threads, torch.get_num_threads()))
    return Policy.from_pretrained(folder, embodiment, device=device, seed=seed)


def default_workers(episodes: int, machine: Machine) -> int:
    return max(1, min(machine.cores, 8, episodes // _EPISODES_PER_WORKER))
