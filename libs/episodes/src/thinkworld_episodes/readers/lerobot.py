"""LeRobot datasets, versions 2.0, 2.1 and 3.0, with videos or with pictures in parquet."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thinkworld_episodes.files import in_threads, walk, with_suffix
from thinkworld_episodes.media.clips import Clip
from thinkworld_episodes.readers.contract import Episode, Problem, Unusable
from thinkworld_episodes.readers.lerobot_meta import Tables, instruction, read_info
from thinkworld_episodes.readers.lerobot_rows import RowFile
from thinkworld_episodes.readers.lerobot_videos import VideoFinder

# Timestamps further than this from the declared rate make every one-second window noticeably wrong.
RATE_TOLERANCE = 0.1


def episode_name(number: int) -> str:
    return f"episode {number}"


class LeRobotReader:
    """Finds episodes by reading every data file, because the tables' pointers to them can be stale."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._info = read_info(root)
        self._keys = self._info.camera_keys()
        self.contents = self._info.contents()
        self._data = self._top_folder(self._info.data_path, "data")

    def _top_folder(self, template: str | None, default: str) -> Path:
        top = (template or default).split("/")[0]
        return self.root / (default if "{" in top or top in ("", ".", "..") else top)

    def files(self) -> Iterator[str]:
        for folder in (self.root / "meta", self._data, self._top_folder(self._info.video_path, "videos")):
            yield from walk(folder)

    def scan(self, columns: Sequence[str], cameras: Sequence[str]) -> Iterator[Episode | Problem]:
        tables, videos = Tables(self.root), VideoFinder(self.root, self._info)
        yield from tables.problems
        widths = {key: self.contents.columns[key].width for key in columns}
        keys = {camera: self._keys[camera] for camera in cameras}
        pictures = [key for key in keys.values() if self._info.features[key].dtype == "image"]

        def read(path: Path) -> list[tuple[int, Episode | Problem]]:
            file = RowFile(self.root, path, widths, pictures)
            named = None if self._info.is_v3 else re.search(r"episode_(\d+)", path.name)
            found: list[tuple[int, Episode | Problem]] = []
            for number, rows in file.episodes(int(named[1]) if named else None):
                try:
                    found.append((number, self._episode(number, file, rows, keys, tables, videos)))
                    found.extend((number, problem) for problem in self._check_clock(number, file, rows))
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
        clips = {}
        for camera, key in keys.items():
            if self._info.features[key].dtype == "video":
                data = (file.path, int(rows[0]), file.length)
                clips[camera] = videos.clip(key, number, range(first, first + length), listed, data)
            elif (np.diff(rows) == 1).all():
                clips[camera] = Clip("parquet", file.path, key, int(rows[0]))
            else:
                raise Unusable("rows out of order", file.path)
        texts, text_ids = self._texts(number, file.bookkeeping("task_index", rows), tables)
        return Episode(episode_name(number), length, clips, texts, text_ids, columns)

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

    def _check_clock(self, number: int, file: RowFile, rows: NDArray[np.intp]) -> Iterator[Problem]:
        stamps = file.bookkeeping("timestamp", rows)
        if stamps is not None and stamps[-1] > stamps[0]:
            rate = (len(rows) - 1) / float(stamps[-1] - stamps[0])
            if abs(rate / self._info.fps - 1) > RATE_TOLERANCE:
                kind = f"timestamps are not at {self._info.fps:g} fps (set `fps` if they are right)"
                yield Problem(kind, episode_name(number), f"{rate:.3g} fps")
