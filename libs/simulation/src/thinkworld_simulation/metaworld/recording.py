"""Writes demonstrations as a LeRobot dataset."""

import os
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from thinkworld_episodes import LeRobotWriter
from thinkworld_episodes.atomic import atomic_folder
from thinkworld_simulation.environment import check_seed
from thinkworld_simulation.journal import exclusive
from thinkworld_simulation.metaworld.demonstrations import Demonstration, Demonstrator, RecordConfig
from thinkworld_simulation.metaworld.world import MetaWorldConfig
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
    """Records successful episodes of the scripted experts as a LeRobot v3.0 dataset.

    Args:
        folder: A new or empty folder. The dataset appears there only once it is whole.
        world: The cameras.
        config: The tasks, their numbers of episodes, and who performs them.
        seed: Draws the scenes, none of which evaluation uses.
        workers: Processes. The dataset has the same bytes for any number.
        on_episode: Called in this process after each episode is written.

    Returns:
        The dataset's absolute path.
    """
    check_seed(seed)
    check_count("workers", workers, 1)
    folder = Path(folder).expanduser().resolve()
    jobs = ((task, episode) for task, count in config.counts.items() for episode in range(count))
    with (
        new_dataset(folder) as partial,
        LeRobotWriter(
            partial,
            fps=world.fps,
            robot_type=world.robot_type if config.body == "robot" else "simhand",
            cameras=config.recorded_cameras(world),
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
    return folder


@contextmanager
def new_dataset(folder: Path) -> Iterator[Path]:
    """Yields a hidden folder to fill, which becomes `folder` only if the block succeeds.

    What a killed recording left there is deleted first, so its episodes never pass for a whole dataset.
    """
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise FileExistsError(f"{folder} already exists and is not an empty folder; record into a new one")
    folder.parent.mkdir(parents=True, exist_ok=True)
    lock = folder.with_name(f".{folder.name}.lock")
    with exclusive(lock, folder):
        try:
            with atomic_folder(folder) as partial:
                yield partial
        finally:
            with suppress(OSError):  # Windows cannot delete an open file.
                lock.unlink()
