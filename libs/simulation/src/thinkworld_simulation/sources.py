"""Records the datasets that a training recipe asks for, as a step before training."""

import json
import os
import shutil
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, closing, nullcontext
from pathlib import Path
from typing import Annotated, Literal, Self
from zlib import crc32

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, NonNegativeInt, model_validator

from thinkworld_episodes import InputError, SourceConfig
from thinkworld_episodes.config import Retarget
from thinkworld_simulation.metaworld.demonstrations import Demonstrator, RecordConfig
from thinkworld_simulation.metaworld.recording import new_dataset, record_demonstrations
from thinkworld_simulation.metaworld.world import MetaWorldConfig
from thinkworld_simulation.shifts import Shift
from thinkworld_simulation.workers import default_workers

Name = Annotated[str, Field(pattern=r"^[a-z0-9][a-z0-9_-]{0,63}$")]
"""A name that is safe to use for a folder."""

Folder = str | os.PathLike[str]
Progress = Callable[[str, int], AbstractContextManager[Callable[[str], object]]]
"""Takes a title and a total. Its context gives a function to call, with a note, after each episode."""

_DEMONSTRATIONS = "demonstrations"


class Recording(RecordConfig):
    """What to record, and how training uses it. `withhold`, `weight` and `retarget` are those of `SourceConfig`."""

    withhold: tuple[Literal["future", "wrists", "actions", "state"], ...] = ()
    weight: NonNegativeFloat | None = None
    retarget: Retarget = None


class SimulationConfig(BaseModel):
    """A recipe's `[simulation]` table: what to record before training, and what to evaluate after it."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    world: MetaWorldConfig = MetaWorldConfig()
    demonstrations: Recording = Recording()
    recordings: dict[Name, Recording | None] = Field(default={})
    """Further sources by name, each in scenes of its own. None drops one that an extended recipe defines."""
    tasks: tuple[str, ...] | None = None
    """The tasks to evaluate. By default, those of the demonstrations."""
    episodes: NonNegativeInt = 15
    """Evaluation episodes of each task."""
    shifts: tuple[Shift, ...] = ()
    """Evaluates under each of these too, in the same scenes."""
    videos: NonNegativeInt = 1
    """How many of each task's evaluation episodes are filmed for the report."""

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        if _DEMONSTRATIONS in self.recordings:
            raise InputError("the name demonstrations is taken: give that recording another")
        if self.tasks is not None:
            self.world.check_tasks(self.tasks)
        return self

    @property
    def scored_tasks(self) -> tuple[str, ...]:
        return self.tasks or self.demonstrations.tasks

    @property
    def hand_tasks(self) -> dict[str, str]:
        """The tasks that the hand performs and the robot never does, each with the name of its recording."""
        shown = {name: own for name, own in self.recordings.items() if own and not own.play}
        robots = [self.demonstrations, *(own for own in shown.values() if own.body == "robot")]
        demonstrated = {task for own in robots for task in own.tasks}
        return {task: name for name, own in shown.items() for task in own.tasks if task not in demonstrated}

    def planned(self, folder: Folder) -> dict[Path, Recording]:
        """Each recording by its dataset's path under `folder`, the demonstrations first."""
        root = Path(folder).expanduser()
        others = {root / "recordings" / name: wanted for name, wanted in self.recordings.items() if wanted}
        return {root / _DEMONSTRATIONS: self.demonstrations} | others


def record_sources(
    config: SimulationConfig,
    folder: Folder,
    seed: int,
    workers: int | None = None,
    progress: Progress | None = None,
    copy_from: Iterable[tuple[SimulationConfig, Folder, int]] = (),
) -> tuple[SourceConfig, ...]:
    """Records whichever of `config`'s datasets are missing from `folder`.

    Args:
        config: What to record.
        folder: Gets `demonstrations/` and `recordings/NAME/`. Each appears only once it is whole.
        seed: Draws the demonstrations' scenes. Every other recording derives its seed from it and its name.
        workers: Processes. By default, as many as pay for their start.
        progress: Shows the progress of each recording.
        copy_from: The `config`, `folder` and `seed` of earlier calls. A dataset of theirs is copied if
            recording it again would give the same.

    Returns:
        The sources to train on, as `recorded_sources` gives them.
    """
    existing = {
        _content_key(earlier.world, path, recording, its_seed): path
        for earlier, its_folder, its_seed in copy_from
        for path, recording in earlier.planned(its_folder).items()
        if _is_whole(path, recording)
    }
    for path, recording in config.planned(folder).items():
        if _is_whole(path, recording):
            continue
        total = sum(recording.counts.values())
        if path.exists() and any(path.iterdir()):
            raise InputError(
                f"{path} does not hold the {total} episodes that the recipe records there;"
                " move or delete it, and it is recorded again"
            )
        if twin := existing.get(_content_key(config.world, path, recording, seed)):
            with new_dataset(path) as partial:
                shutil.copytree(twin, partial, dirs_exist_ok=True)
            continue
        bar = progress(f"recording {path.name}", total) if progress else nullcontext(lambda note: None)
        with bar as advance:
            record_demonstrations(
                path,
                config.world,
                recording,
                seed=_own_seed(path.name, seed),
                # These workers import no torch, so they pay for their start in half the episodes.
                workers=default_workers(2 * total) if workers is None else workers,
                on_episode=lambda _: advance(""),
            )
    return recorded_sources(config, folder)


def recorded_sources(config: SimulationConfig, folder: Folder) -> tuple[SourceConfig, ...]:
    """Describes `config`'s datasets under `folder` as training sources, without reading or recording them.

    Returns:
        The demonstrations, then each of `config.recordings` in order.
    """
    return tuple(
        SourceConfig(
            path=str(path),
            withhold=recording.withhold,
            weight=recording.weight,
            retarget=recording.retarget,
            to_robot_frame=_stated_transform(recording, config.world),
            cameras=_stated_order(recording.recorded_cameras(config.world)),
        )
        for path, recording in config.planned(folder).items()
    )


def hand_video(config: SimulationConfig, task: str, seed: int) -> NDArray[np.uint8]:
    """Films the first recorded episode of one of `config.hand_tasks` again, at the size of rollout videos."""
    name = config.hand_tasks[task]
    recording = config.recordings[name]
    assert recording is not None
    world = config.world.model_copy(update={"image_size": config.world.video_size})
    with closing(Demonstrator(world, recording, _own_seed(name, seed))) as demonstrator:
        return demonstrator.run(task, 0).images["main"]


def _own_seed(name: str, seed: int) -> int:
    return seed if name == _DEMONSTRATIONS else seed + (crc32(name.encode()) << 32)


def _stated_order(cameras: tuple[str, ...]) -> tuple[str, ...] | None:
    """The preset would put `main` first, and the model would then imagine that camera's future."""
    return None if cameras[0] == "main" else cameras


def _stated_transform(recording: Recording, world: MetaWorldConfig) -> list[list[float]] | None:
    """What a user would get from calibrating the camera. Poses in the robot's frame need it only to retarget."""
    if recording.hand_frame == "robot" and not recording.retarget:
        return None
    return recording.to_robot_frame(world).round(9).tolist()


def _content_key(world: MetaWorldConfig, path: Path, recording: Recording, seed: int) -> tuple[object, ...]:
    """Everything that decides a dataset's content. How training uses it does not."""
    return seed, world, path.name, recording.model_dump_json(include=set(RecordConfig.model_fields))


def _is_whole(path: Path, recording: Recording) -> bool:
    """Counts episodes, because a writer that was killed leaves a valid dataset of those that it had accepted."""
    try:
        episodes = json.loads((path / "meta/info.json").read_bytes())["total_episodes"]
    except (FileNotFoundError, json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError):
        return False
    return bool(episodes == sum(recording.counts.values()))
