"""Finds each LeRobot episode's stretch of video, and checks that it is all there."""

import math
import re
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

from thinkworld_episodes.media.clips import Clip
from thinkworld_episodes.media.video import Extent
from thinkworld_episodes.readers.contract import Unusable
from thinkworld_episodes.readers.lerobot_meta import Info
from thinkworld_episodes.readers.video_checks import open_checked
from thinkworld_episodes.writer import VIDEO_PATH as V3_TEMPLATE

V2_TEMPLATE = "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4"


def fill(template: str, key: str, chunk: int, file: int, episode: int) -> str:
    """Fills a path template by what its fields mean, since real sets rename them."""
    meanings = {"key": key, "camera": key, "chunk": chunk, "file": file, "episode": episode}

    def value(field: re.Match[str]) -> str:
        meaning = next((meanings[word] for word in meanings if word in field[1]), field[0])
        return str(meaning).zfill(int(field[2] or 0))

    return re.sub(r"\{(\w+)(?::0?(\d?)d)?\}", value, template)


class VideoFinder:
    def __init__(self, root: Path, info: Info) -> None:
        self._root, self._info = root, info
        self._template = info.video_path or (V3_TEMPLATE if info.is_v3 else V2_TEMPLATE)
        self._check = lru_cache(256)(self._checked)

    def clip(
        self, key: str, episode: int, frames: range, listed: Mapping[str, Any], data: tuple[str, int, int]
    ) -> Clip:
        """`frames` holds the rows' frame numbers; `data` their file, first row, and the file's row count."""
        fps, first = self._info.fps, frames.start
        place: list[Any] = [
            listed.get(f"videos/{key}/{part}") for part in ("chunk_index", "file_index", "from_timestamp")
        ]
        if not self._info.is_v3 or "episode_index" in self._template:
            chunk = episode // (self._info.chunks_size or 1000)
            path, start = fill(self._template, key, chunk, episode, episode), 0.0
            extent, rate = self._extent(path)
            if extent.frames == len(frames) and rate:
                # One frame per row, whatever rate the file claims and whatever the rows are numbered.
                fps, first = rate, 0
        elif all(isinstance(part, int | float) and math.isfinite(part) for part in place):
            chunk, file, start = place
            path = fill(self._template, key, int(chunk), int(file), episode)
            extent, rate = self._extent(path)
            stop = listed.get(f"videos/{key}/to_timestamp")
            # One real set ends at its last frame, not after it. Any shorter would show the next episode.
            if stop is not None and (stop - start) * fps < frames.stop - 1.5:
                raise Unusable(
                    "short video", f"{key} has {round((stop - start) * fps)} of {len(frames)} frames"
                )
        else:
            # With no table to say otherwise, a video that has a data file's number and length mirrors it.
            data_path, row, rows = data
            chunk, file = [0, 0, *map(int, re.findall(r"\d+", data_path))][-2:]
            path = fill(self._template, key, chunk, file, episode)
            extent, rate = self._extent(path)
            if extent.frames != rows:
                raise Unusable("no place in the video", f"meta/episodes has no videos/{key} columns for it")
            fps = rate or fps
            start, first = row / fps, 0
        if 0 < rate < 0.9 * fps:
            raise Unusable("too few frames a second", f"{path} has {rate:.3g} for {fps:g} rows")
        if start + (first + len(frames) - 0.5) / fps > extent.seconds:
            have = max(0, round((extent.seconds - start) * fps) - first)
            raise Unusable("short video", f"{path} has {have} of {len(frames)} frames")
        return Clip("video", path, start=start + first / fps, step=1 / fps)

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
