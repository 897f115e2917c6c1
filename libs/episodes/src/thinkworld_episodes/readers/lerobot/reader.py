"""Lists a LeRobot dataset's contents, and scans its episodes."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from thinkworld_episodes.config import SourceConfig
from thinkworld_episodes.errors import InputError
from thinkworld_episodes.files import in_threads, walk, with_suffix
from thinkworld_episodes.media.clips import Clip
from thinkworld_episodes.readers.contract import Contents, Episode, Problem, Unusable
from thinkworld_episodes.readers.lerobot.meta import Tables, instruction, read_info
from thinkworld_episodes.readers.lerobot.modality import (
    ACTION_COLUMN,
    STATE_COLUMN,
    Modality,
    grouped,
    joined,
    read_modality,
    split_columns,
)
from thinkworld_episodes.readers.lerobot.rows import RowFile
from thinkworld_episodes.readers.lerobot.videos import VideoFinder, has_videos


def episode_name(number: int) -> str:
    return f"episode {number}"


class LeRobotReader:
    """Finds episodes by reading every data file, because the tables' pointers to them can be stale."""

    def __init__(self, root: Path, config: SourceConfig) -> None:
        self.root = root
        self._info = read_info(root)
        self._data = self._top_folder(self._info.data_path, "data")
        self._notes: list[str] = []
        declared = self._info.camera_keys()
        # With no files of any camera, each episode names what it misses.
        stored = {name: key for name, key in declared.items() if self._has_files(key)} or declared
        try:
            self._describe(read_modality(root), declared, stored)
        except InputError as error:
            self._notes = [f"meta/modality.json is not used until it is corrected: {error}"]
            self._describe(Modality(), declared, stored)
        for name in self.contents.absent_cameras:
            self._notes.append(f"the camera {name} is declared but has no files, and is left out")

    def _describe(self, modality: Modality, declared: dict[str, str], stored: dict[str, str]) -> None:
        """Sets `contents`, and what the scan needs to read them. Raises if `modality` does not fit."""
        info, columns, named = self._info, self._info.columns(), modality.camera_keys()
        state = grouped(modality.state, "observation.state", columns)
        actions = grouped(modality.action, "action", columns)
        if not state and not columns.keys() & {"observation.state", "state"}:
            state = joined(split_columns(STATE_COLUMN, columns), columns)
        if not actions and not columns.keys() & {"action", "actions"}:
            actions = joined(split_columns(ACTION_COLUMN, columns), columns)
        for name, key in named.items():
            if key not in info.features:
                self._notes.append(
                    f"meta/modality.json takes the camera {name} from {key}, which is not there"
                )
        cameras = {name: key for name, key in named.items() if key in stored.values()} or stored
        self._keys = stored | cameras
        self._task_column = modality.instruction_column() or "task_index"
        self.contents = Contents(
            f"lerobot-{info.codebase_version}",
            info.fps,
            {name: info.features[key].image_size() for name, key in cameras.items()},
            columns,
            str(info.robot_type or ""),
            state=state,
            actions=actions,
            stored_cameras=tuple(stored),
            absent_cameras=tuple(name for name in declared if name not in stored),
        )

    def _has_files(self, key: str) -> bool:
        if self._info.features[key].dtype == "video":
            return has_videos(self.root, self._info, key)
        try:
            files = (path for path in walk(self._data) if path.endswith(".parquet"))
            return any(key in pq.read_schema(path).names for path in files)
        except (OSError, pa.ArrowException):
            return True  # The scan names the broken file.

    def _top_folder(self, template: str | None, default: str) -> Path:
        top = (template or default).split("/")[0]
        return self.root / (default if "{" in top or top in ("", ".", "..") else top)

    def files(self) -> Iterator[str]:
        for folder in (self.root / "meta", self._data, self._top_folder(self._info.video_path, "videos")):
            yield from walk(folder)

    def scan(self, columns: Sequence[str], cameras: Sequence[str]) -> Iterator[Episode | Problem]:
        tables = Tables(self.root)
        videos = VideoFinder(self.root, self._info, tables.episodes)
        yield from map(Problem, self._notes)
        yield from tables.problems
        widths = {key: self.contents.columns[key].width for key in columns}
        keys = {camera: self._keys[camera] for camera in cameras}
        image_keys = [key for key in keys.values() if self._info.features[key].dtype == "image"]

        def read(path: Path) -> list[tuple[int, Episode | Problem]]:
            file = RowFile(self.root, path, widths, image_keys, self._task_column)
            named = None if self._info.is_v3 else re.search(r"episode_(\d+)", path.name)
            found: list[tuple[int, Episode | Problem]] = []
            for number, rows in file.episodes(int(named[1]) if named else None):
                try:
                    found.append((number, self._episode(number, file, rows, keys, tables, videos)))
                except Unusable as fault:
                    listed = tables.episodes.get(number, {}).get("length") or len(rows)
                    found.append((number, fault.skip(episode_name(number), listed)))
            if file.fault and not found:
                found.append((-1, Problem(f"{file.fault.kind} {file.fault.detail}")))
            return found

        whole: set[int] = set()
        skipped: dict[int, Problem] = {}
        frames = 0
        paths = with_suffix(self._data, (".parquet",)) if self._data.is_dir() else []
        for found in in_threads(read, paths):
            for number, item in found:
                if number >= 0 and tables.episodes and number not in tables.episodes:
                    yield Problem("rows that meta/episodes does not list are ignored", episode_name(number))
                elif isinstance(item, Problem) and item.skipped_frames is not None:
                    skipped[number] = item
                elif isinstance(item, Problem):
                    yield item
                elif number in whole:
                    yield Problem("a second copy of the rows is ignored", item.name)
                else:
                    whole.add(number)
                    frames += item.length
                    yield item
        skipped = {number: problem for number, problem in skipped.items() if number not in whole}
        yield from skipped.values()
        frames += sum(problem.skipped_frames or 0 for problem in skipped.values())
        yield from self._absent(tables, whole | skipped.keys(), frames)

    def _absent(self, tables: Tables, found: set[int], frames: int) -> Iterator[Problem]:
        total, kind = self._info.total_episodes or 0, f"no rows in {self._data.name}/"
        if tables.episodes:
            for number in sorted(tables.episodes.keys() - found):
                yield Problem(kind, episode_name(number), "", tables.episodes[number].get("length") or 0)
            if total and total != len(tables.episodes):
                yield Problem(
                    f"info.json counts {total} episodes, but meta/episodes lists {len(tables.episodes)}"
                )
            return
        yield Problem("meta/episodes is missing")
        # Only the total is known, so the first absent episode stands for all the absent frames.
        unseen = max(0, (self._info.total_frames or 0) - frames)
        for number in [number for number in range(total) if number not in found][
            : max(0, total - len(found))
        ]:
            yield Problem(kind, episode_name(number), "", unseen)
            unseen = 0

    def _episode(
        self,
        number: int,
        file: RowFile,
        rows: NDArray[np.intp],
        keys: dict[str, str],
        tables: Tables,
        videos: VideoFinder,
    ) -> Episode:
        listed, length = tables.episodes.get(number, {}), len(rows)
        columns = file.take(rows)
        if (listed.get("length") or length) != length:
            raise Unusable("wrong number of rows", f"{length}, but meta/episodes lists {listed['length']}")
        numbers = file.bookkeeping("frame_index", rows)
        if numbers is not None and (np.diff(numbers) != 1).any():
            raise Unusable("broken column", "frame_index has gaps or repeats")
        first = 0 if numbers is None else int(numbers[0])
        clips, shown = {}, length
        for camera, key in keys.items():
            if self._info.features[key].dtype == "video":
                data = (file.path, int(rows[0]), file.length)
                clips[camera], own = videos.clip(key, number, range(first, first + length), data)
                shown = min(shown, own)
            elif (np.diff(rows) == 1).all():
                clips[camera] = Clip("parquet", file.path, key, int(rows[0]))
            else:
                raise Unusable("rows out of order", file.path)
        task_ids = file.bookkeeping(self._task_column, rows)
        if task_ids is None:
            task_ids = file.bookkeeping("task_index", rows)
        texts, text_ids = self._texts(number, task_ids, tables)
        return Episode(
            episode_name(number),
            length,
            clips,
            texts,
            text_ids,
            columns,
            timestamps=file.bookkeeping("timestamp", rows),
            image_frames=shown if shown < length else None,
        )

    @staticmethod
    def _texts(number: int, task_ids: NDArray[Any] | None, tables: Tables) -> tuple[list[str], Any]:
        if annotated := tables.annotated.get(number):
            return [annotated], 0
        listed = tables.episodes.get(number, {}).get("tasks")
        wordings = map(instruction, listed if isinstance(listed, list) else [listed])
        default = next((text for text in wordings if text), "")
        if task_ids is None:
            return [default], 0
        tasks, text_ids = np.unique(task_ids, return_inverse=True)
        return [tables.tasks.get(int(task)) or default for task in tasks], text_ids
