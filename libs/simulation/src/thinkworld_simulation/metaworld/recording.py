"""Writes demonstrations as a LeRobot dataset."""

import os
import tempfile
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from thinkworld_episodes.writer import LeRobotWriter
from thinkworld_simulation.environment import check_seed
from thinkworld_simulation.metaworld.config import MetaWorldConfig
from thinkworld_simulation.metaworld.demonstrations import Demonstration, Demonstrator, RecordConfig
from thinkworld_simulation.workers import check_count, run_episodes


def record_demonstrations(
    folder: str | os.PathLike[str],
    world: MetaWorldConfig,
    config: RecordConfig,
    *,
    seed: int,
    workers: int = 1,
    on_episode: Callable[[Demonstration], object] | None = None,
) -> Path:
    """Records successful episodes into `folder`, a new LeRobot v3.0 dataset, and returns its path.

    The folder appears only once it is whole, and holds the same data for any number of workers.
    `on_episode` is called in this process after each episode is written.
    """
    check_seed(seed)
    check_count("workers", workers, 1)
    folder = Path(folder).expanduser().resolve()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise FileExistsError(f"{folder} already exists and is not an empty folder; record into a new one")
    folder.parent.mkdir(parents=True, exist_ok=True)

    jobs = ((task, episode) for task, count in config.counts.items() for episode in range(count))
    with tempfile.TemporaryDirectory(prefix=f".{folder.name}.partial-", dir=folder.parent) as scratch:
        partial = Path(scratch, "dataset")
        with (
            LeRobotWriter(
                partial,
                fps=world.fps,
                robot_type=world.robot_type if config.body == "robot" else "simhand",
                cameras=world.cameras if config.body == "robot" else ["main"],
                state_names=world.state_names,
                action_names=world.action_names,
                pose_names=("x", "y", "z", "qx", "qy", "qz", "qw"),
            ) as writer,
            closing(run_episodes(Demonstrator(world, config, seed), jobs, workers)) as demonstrations,
        ):
            for episode in demonstrations:
                writer.add_episode(
                    images=episode.images,
                    state=episode.state,
                    actions=episode.actions,
                    task=episode.instruction,
                    pose=episode.pose,
                )
                if on_episode is not None:
                    on_episode(episode)
        if folder.exists():
            folder.rmdir()  # Windows does not rename over an empty folder.
        partial.rename(folder)
    return folder
