"""Records episodes so that the dataset on disk is whole after each one.

MP4 and parquet files cannot be read until they are closed. So each episode gets a video of its own, and the
tables of the current batch of episodes are replaced in one step. Once a batch is full, its videos are joined.
The episode table is what makes a file count, so it is written after the files that it names.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from thinkworld_episodes.atomic import write_atomically
from thinkworld_episodes.errors import InputError
from thinkworld_episodes.writer.tables import (
    DATA_PATH,
    EPISODES_PATH,
    FILES_PER_CHUNK,
    VIDEO_PATH,
    features,
    statistics,
    write_episodes,
    write_rows,
    write_tasks,
)
from thinkworld_episodes.writer.videos import encode, join

# A batch's tables are written again for every episode, and these limits keep that cheap.
BATCH_EPISODES, BATCH_FRAMES = 250, 50_000
# Quantiles need every row, so before the end they are renewed only when the dataset has grown by this much.
STATISTICS_GROWTH = 1.1


class _Episode(NamedTuple):
    columns: dict[str, NDArray[Any]]
    task: str
    video_bytes: int

    @property
    def length(self) -> int:
        return len(self.columns["index"])


@dataclass
class _Batch:
    """Episodes that share the files of one number. Until they are joined, their videos take the next numbers."""

    number: int
    episodes: list[_Episode] = field(default_factory=list)
    joined: bool = False


def _columns(episodes: Sequence[_Episode]) -> dict[str, NDArray[Any]]:
    return {
        key: np.concatenate([episode.columns[key] for episode in episodes]) for key in episodes[0].columns
    }


def _array(key: str, value: ArrayLike, dtype: Any = None) -> NDArray[Any]:
    try:
        return np.asarray(value, dtype)
    except ValueError:
        raise InputError(f"{key} must be numbers, of the same shape at every step.") from None


class LeRobotWriter:
    """Writes a new LeRobot v3.0 dataset. Use it as a context manager, or call `close`.

    An episode is on disk when `add_episode` returns, so a recorder that is killed keeps all that it accepted.
    The features are `observation.images.<camera>`, `observation.state`, `action` and, with `pose_names`,
    `observation.pose`.

    Args:
        folder: Must be absent or empty.
        fps: Rows per second.
        robot_type: Stored in `meta/info.json`, where it selects a preset.
        cameras: Their short names.
        state_names: One for each state channel.
        action_names: One for each action channel.
        pose_names: One for each channel of a recorded wrist pose, if there is one.
        file_mb: New files begin once a video has passed this size.
    """

    def __init__(
        self,
        folder: str | Path,
        *,
        fps: float,
        robot_type: str,
        cameras: Sequence[str],
        state_names: Sequence[str],
        action_names: Sequence[str],
        pose_names: Sequence[str] | None = None,
        file_mb: float = 200,
    ) -> None:
        # Found out at the first `add_episode`, this would cost the episode.
        if not (find_spec("av") and find_spec("pyarrow")):
            raise ModuleNotFoundError("Recording needs the codecs: install thinkworld-episodes[writer].")
        self.folder = Path(folder).expanduser()
        if self.folder.exists() and any(self.folder.iterdir()):
            raise FileExistsError(f"{self.folder} is not empty: record into a new folder.")
        if not 0 < fps < float("inf") or not cameras:
            raise InputError("A dataset needs a positive fps and at least one camera.")
        self._fps = int(fps) if fps == int(fps) else fps
        self._robot_type, self._file_mb = robot_type, file_mb
        self._cameras = {camera: f"observation.images.{camera}" for camera in cameras}
        self._names = {"observation.state": list(state_names), "action": list(action_names)}
        if pose_names is not None:
            self._names["observation.pose"] = list(pose_names)
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._tasks: dict[str, int] = {}
        self._batches = [_Batch(0)]
        self._pixel_counts = {key: np.zeros((3, 256), np.int64) for key in self._cameras.values()}
        self._saved_tasks = self._frames_in_statistics = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def add_episode(
        self,
        *,
        images: Mapping[str, ArrayLike],
        state: ArrayLike,
        actions: ArrayLike,
        task: str,
        pose: ArrayLike | None = None,
    ) -> None:
        """Appends an episode of `T` steps and saves it. One that is refused changes nothing.

        Args:
            images: `[T, height, width, 3]` uint8 RGB for each camera.
            state: `[T, channels]`.
            actions: `[T, channels]`.
            task: The instruction.
            pose: `[T, channels]`, if the writer has `pose_names`.
        """
        if not isinstance(task, str):
            raise InputError(f"`task` must be the instruction as text, not {type(task).__name__}.")
        numbers = self._checked_numbers(
            {"observation.state": state, "action": actions, "observation.pose": pose}
        )
        length = len(numbers["action"])
        frames = self._checked_images(images, length)
        if self._batches[-1].joined:
            self._batches.append(_Batch(len(self._batches)))
        batch = self._batches[-1]
        own_number = batch.number + 1 + len(batch.episodes)
        size = max(encode(self._path(VIDEO_PATH, own_number, key), frames[key], self._fps) for key in frames)
        for key, histograms in self._pixel_counts.items():
            for channel, counts in enumerate(histograms):
                counts += np.bincount(frames[key][:, ::4, ::4, channel].ravel(), minlength=256)
        episodes_before, frames_before = self._totals()
        steps = np.arange(length, dtype=np.int64)
        columns: dict[str, NDArray[Any]] = {
            **numbers,
            "timestamp": (steps / self._fps).astype(np.float32),
            "frame_index": steps,
            "episode_index": np.full_like(steps, episodes_before),
            "index": frames_before + steps,
            "task_index": np.full_like(steps, self._tasks.setdefault(task, len(self._tasks))),
        }
        batch.episodes.append(_Episode(columns, task, size))
        self._save(STATISTICS_GROWTH)
        if (
            len(batch.episodes) >= BATCH_EPISODES
            or sum(episode.length for episode in batch.episodes) >= BATCH_FRAMES
            or sum(episode.video_bytes for episode in batch.episodes) > self._file_mb * 2**20
        ):
            self._join_videos()

    def close(self) -> None:
        """Joins the last episodes' videos, and brings `meta/stats.json` up to date."""
        if not self._batches[-1].episodes and len(self._batches) > 1:
            self._batches.pop()
        if self._batches[-1].episodes:
            self._save(statistics_growth=1)
            self._join_videos()

    def _totals(self) -> tuple[int, int]:
        """How many episodes and frames there are."""
        for batch in reversed(self._batches):
            if batch.episodes:
                last = batch.episodes[-1].columns
                return int(last["episode_index"][-1]) + 1, int(last["index"][-1]) + 1
        return 0, 0

    def _save(self, statistics_growth: float) -> None:
        """Writes the last batch's tables and the dataset's metadata, `info.json` last."""
        batch, (_, frames) = self._batches[-1], self._totals()
        if self._saved_tasks < len(self._tasks):
            write_tasks(self.folder / "meta/tasks.parquet", list(self._tasks))
            self._saved_tasks = len(self._tasks)
        write_rows(self._path(DATA_PATH, batch.number), _columns(batch.episodes))
        self._list_episodes(batch)
        if frames > statistics_growth * self._frames_in_statistics:
            columns = _columns([episode for each in self._batches for episode in each.episodes])
            content = json.dumps(statistics(columns, self._pixel_counts))
            write_atomically(self.folder / "meta/stats.json", content.encode())
            self._frames_in_statistics = frames
        write_atomically(self.folder / "meta/info.json", json.dumps(self._info(), indent=2).encode())

    def _join_videos(self) -> None:
        batch = self._batches[-1]
        numbers = range(batch.number + 1, batch.number + 1 + len(batch.episodes))
        parts = {key: [self._path(VIDEO_PATH, n, key) for n in numbers] for key in self._cameras.values()}
        if not batch.joined:
            for key, paths in parts.items():
                join(self._path(VIDEO_PATH, batch.number, key), paths, self._fps)
            batch.joined = True
            self._list_episodes(batch)
        for paths in parts.values():
            for path in paths:
                path.unlink(missing_ok=True)

    def _list_episodes(self, batch: _Batch) -> None:
        chunk, file = divmod(batch.number, FILES_PER_CHUNK)
        listed, frames_before = [], 0
        for count, episode in enumerate(batch.episodes):
            first = int(episode.columns["index"][0])
            entry = {
                "episode_index": int(episode.columns["episode_index"][0]),
                "tasks": [episode.task],
                "length": episode.length,
                "data/chunk_index": chunk,
                "data/file_index": file,
                "dataset_from_index": first,
                "dataset_to_index": first + episode.length,
                "meta/episodes/chunk_index": chunk,
                "meta/episodes/file_index": file,
            }
            number, start = (batch.number, frames_before) if batch.joined else (batch.number + 1 + count, 0)
            for key in self._cameras.values():
                entry[f"videos/{key}/chunk_index"] = number // FILES_PER_CHUNK
                entry[f"videos/{key}/file_index"] = number % FILES_PER_CHUNK
                entry[f"videos/{key}/from_timestamp"] = start / self._fps
                entry[f"videos/{key}/to_timestamp"] = (start + episode.length) / self._fps
            listed.append(entry)
            frames_before += episode.length
        write_episodes(self._path(EPISODES_PATH, batch.number), listed)

    def _checked_numbers(self, given: Mapping[str, ArrayLike | None]) -> dict[str, NDArray[np.float32]]:
        numbers = {
            key: _array(key, value, np.float32).copy() for key, value in given.items() if value is not None
        }
        if numbers.keys() != self._names.keys():
            raise InputError("Give `pose` for every episode if the writer has `pose_names`, else for none.")
        length = len(np.atleast_1d(numbers["action"]))
        for key, values in numbers.items():
            if length == 0 or values.shape != (length, len(self._names[key])):
                expected = f"[{length or 'one or more steps'}, {len(self._names[key])}]"
                raise InputError(f"{key} has shape {list(values.shape)}; it must be {expected}.")
            if not np.isfinite(values).all():
                raise InputError(f"{key} holds NaN or infinity; leave this episode out.")
        return numbers

    def _checked_images(self, images: Mapping[str, ArrayLike], length: int) -> dict[str, NDArray[np.uint8]]:
        if set(images) != set(self._cameras):
            raise InputError(f"The episode has cameras {list(images)}; give {list(self._cameras)}.")
        arrays = {key: _array(key, images[camera]) for camera, key in self._cameras.items()}
        for key, frames in arrays.items():
            expected = (length, *self._shapes.get(key, (*frames.shape[1:3], 3)))
            if frames.dtype != np.uint8 or frames.shape != expected:
                raise InputError(
                    f"{key} is {frames.dtype} {list(frames.shape)}; it must be uint8 {list(expected)}."
                )
        self._shapes = {key: frames.shape[1:] for key, frames in arrays.items()}
        return arrays

    def _path(self, template: str, number: int, video_key: str = "") -> Path:
        chunk, file = divmod(number, FILES_PER_CHUNK)
        return self.folder / template.format(chunk_index=chunk, file_index=file, video_key=video_key)

    def _info(self) -> dict[str, Any]:
        episodes, frames = self._totals()
        return {
            "codebase_version": "v3.0",
            "robot_type": self._robot_type,
            "total_episodes": episodes,
            "total_frames": frames,
            "total_tasks": len(self._tasks),
            "chunks_size": FILES_PER_CHUNK,
            "data_files_size_in_mb": 100,
            "video_files_size_in_mb": max(1, round(self._file_mb)),
            "fps": self._fps,
            "splits": {"train": f"0:{episodes}"},
            "data_path": DATA_PATH,
            "video_path": VIDEO_PATH,
            "features": features(self._shapes, self._names, self._fps),
        }
