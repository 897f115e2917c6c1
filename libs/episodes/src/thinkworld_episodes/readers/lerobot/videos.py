"""Finds each LeRobot episode's stretch of video, and checks that it is all there."""

import glob
import math
import re
from bisect import bisect_right
from collections.abc import Mapping
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from thinkworld_episodes.media.clips import Clip
from thinkworld_episodes.media.video import Extent
from thinkworld_episodes.readers.contract import Unusable
from thinkworld_episodes.readers.lerobot.meta import Info
from thinkworld_episodes.readers.video_checks import open_checked
from thinkworld_episodes.writer.tables import VIDEO_PATH as V3_TEMPLATE

V2_TEMPLATE = "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4"


def fill(template: str, key: str, chunk: int, file: int, episode: int) -> str:
    """Fills a path template by what its fields mean, since real sets rename them."""
    meanings = {"key": key, "camera": key, "chunk": chunk, "file": file, "episode": episode}

    def value(field: re.Match[str]) -> str:
        meaning = next((meanings[word] for word in meanings if word in field[1]), field[0])
        return str(meaning).zfill(int(field[2] or 0))

    return re.sub(r"\{(\w+)(?::0?(\d?)d)?\}", value, template)


def _template(info: Info) -> str:
    return info.video_path or (V3_TEMPLATE if info.is_v3 else V2_TEMPLATE)


def has_videos(root: Path, info: Info, key: str) -> bool:
    """Whether any video file of a camera is there."""

    def pattern(field: re.Match[str]) -> str:
        return glob.escape(key) if "key" in field[0] or "camera" in field[0] else "*"

    wildcards = re.sub(r"\{[^{}]*\}", pattern, _template(info))
    return any(glob.iglob(wildcards, root_dir=root))  # noqa: PTH207 - a template may be absolute


def _location(listed: Mapping[str, Any], key: str) -> tuple[int, int, float] | None:
    """An episode's chunk, file and start time for one camera, if the episode table has them."""
    parts: list[Any] = [
        listed.get(f"videos/{key}/{part}") for part in ("chunk_index", "file_index", "from_timestamp")
    ]
    if all(isinstance(part, int | float) and math.isfinite(part) for part in parts):
        return int(parts[0]), int(parts[1]), parts[2]
    return None


class VideoFinder:
    def __init__(self, root: Path, info: Info, episodes: Mapping[int, Mapping[str, Any]]) -> None:
        self._root, self._info, self._episodes = root, info, episodes
        self._template = _template(info)
        self._check = lru_cache(256)(self._checked)
        self._starts = cache(self._starts_by_file)

    def clip(self, key: str, episode: int, frames: range, data: tuple[str, int, int]) -> tuple[Clip, int]:
        """Finds one camera's frames of an episode, or raises `Unusable`.

        Args:
            key: The camera's feature key.
            episode: The episode's number.
            frames: The rows' frame numbers.
            data: The rows' file, their first row in it, and the file's row count.

        Returns:
            The clip, and how many of the rows have an image: all, or all but the last.
        """
        fps, first, shown = self._info.fps, frames.start, len(frames)
        listed = self._episodes.get(episode, {})
        if not self._info.is_v3 or "episode_index" in self._template:
            chunk = episode // (self._info.chunks_size or 1000)
            path, start = fill(self._template, key, chunk, episode, episode), 0.0
            extent, rate = self._extent(path)
            if extent.frames == len(frames) and rate:
                # One frame per row, whatever rate the file claims and whatever the rows are numbered.
                fps, first = rate, 0
        elif location := _location(listed, key):
            chunk, file, start = location
            path = fill(self._template, key, chunk, file, episode)
            extent, rate = self._extent(path)
            starts = self._starts(key)[chunk, file]
            following = bisect_right(starts, start)
            end = min([extent.seconds, *starts[following : following + 1]])
            # One real set's `to_timestamp` is its last frame, not after it, so only the next start is exact.
            if isinstance(stop := listed.get(f"videos/{key}/to_timestamp"), int | float):
                end = min(end, stop + 1 / fps)
            shown = min(shown, round((end - start) * fps) - first)
            if shown < max(1, len(frames) - 1):
                raise Unusable("short video", f"{path} has {max(0, shown)} of {len(frames)} frames")
        else:
            # With no table to say otherwise, a video that has a data file's number and length mirrors it.
            data_path, row, rows = data
            chunk, file = [0, 0, *map(int, re.findall(r"\d+", data_path))][-2:]
            path = fill(self._template, key, chunk, file, episode)
            extent, rate = self._extent(path)
            if extent.frames != rows:
                raise Unusable("not found in the video", f"meta/episodes has no videos/{key} columns for it")
            fps = rate or fps
            start, first = row / fps, 0
        if 0 < rate < 0.9 * fps:
            raise Unusable("too few frames a second", f"{path} has {rate:.3g} for {fps:g} rows")
        if start + (first + shown - 0.5) / fps > extent.seconds:
            have = max(0, round((extent.seconds - start) * fps) - first)
            raise Unusable("short video", f"{path} has {have} of {len(frames)} frames")
        return Clip("video", path, start=start + first / fps, step=1 / fps), shown

    def _starts_by_file(self, key: str) -> dict[tuple[int, int], list[float]]:
        """The ascending times at which episodes begin in each of a camera's files."""
        starts: dict[tuple[int, int], list[float]] = {}
        locations = (_location(listed, key) for listed in self._episodes.values())
        for chunk, file, start in sorted(filter(None, locations)):
            starts.setdefault((chunk, file), []).append(start)
        return starts

    def _extent(self, path: str) -> tuple[Extent, float]:
        result = self._check(path)
        if isinstance(result, Unusable):
            raise Unusable(result.kind, result.detail)
        return result

    def _checked(self, path: str) -> tuple[Extent, float] | Unusable:
        try:
            return open_checked(self._root, path)
        except Unusable as fault:
            return fault
