"""A source's index on disk: what a scan found, laid out so that a window costs two small reads.

    episodes.npz    a few numbers per episode, and the spans of frames that can feed each target
    records.jsonl   a line per episode: its name, instructions, and where its images are
    rows.bin        a fixed-size row per frame: state, action, wrist poses, openings; no images
    times.bin       each frame's time, for videos whose rate may vary
    skipped.jsonl   every skipped episode, with the reason
    summary.json    counts and problems

Only the first and the last are loaded, so opening costs time and memory by episodes, not frames.
"""

import copy
import json
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from thinkworld_episodes.config import TARGETS
from thinkworld_episodes.errors import InputError
from thinkworld_episodes.media.clips import Clip
from thinkworld_episodes.media.handles import held
from thinkworld_episodes.types import Embodiment

FLAGS: dict[str, int] = {target: 1 << bit for bit, target in enumerate(TARGETS)}


def row_type(embodiment: Embodiment, has_poses: bool) -> np.dtype[Any]:
    return np.dtype(
        [
            ("flags", "<i4"),
            ("text", "<i4"),
            ("future", "<i4"),
            ("state", "<f4", (len(embodiment.state_names),)),
            ("actions", "<f4", (len(embodiment.action_names),)),
            ("poses", "<f4", (embodiment.hands * has_poses, 7)),
            ("opening", "<f4", (embodiment.hands * has_poses,)),
            ("forward", "<f4", (3 * (has_poses and embodiment.human),)),
        ]
    )


def flagged_spans(rows: NDArray[Any], flag: int) -> NDArray[np.int64]:
    """The start and stop of each run of rows that have a flag, `[runs, 2]`."""
    able = np.zeros(len(rows) + 2, bool)
    able[1:-1] = rows["flags"] & flag
    return np.flatnonzero(able[1:] != able[:-1]).reshape(-1, 2)


class Record(NamedTuple):
    name: str
    clips: dict[str, Clip]
    texts: Sequence[str]
    answers: Sequence[str]
    breaks: Sequence[int]
    """The ascending frames at which the history starts anew, after a stall or a camera's outage."""
    image_frames: int | None
    """Where the images end before the rows do: how many there are."""


class Summary(BaseModel):
    episodes: int
    frames: int
    """These two count all that the source lists, usable or not."""
    skipped: int
    seconds: float
    problems: list[str]
    """The reasons for skipping come first."""
    digests: dict[str, str] = {}
    """Of the content: see `identity.py`."""
    dead_cameras: dict[str, str] = {}
    """The fault of each camera that is black or frozen throughout."""


class Index:
    def __init__(self, folder: Path, dtype: np.dtype[Any]) -> None:
        self.folder, self.dtype = folder, dtype
        self.version = folder.name
        """Differs between any two indexes whose `rows` differ."""
        self._stored_dtype = dtype
        self._channels: dict[str, NDArray[np.intp]] = {}
        self._build = self.version, (folder / "summary.json").stat().st_mtime_ns
        self.summary = Summary.model_validate_json((folder / "summary.json").read_bytes())
        with (folder / "episodes.npz").open("rb") as file, np.load(file) as arrays:
            self.starts: NDArray[np.int64] = arrays["starts"]
            """Each episode's first row, and then the number of rows."""
            self.draws: NDArray[np.float64] = arrays["draws"]
            """A number in [0, 1) that each episode's name fixes, for the validation split."""
            self.spans: dict[str, NDArray[np.int64]] = {target: arrays[target] for target in TARGETS}
            self.digests: NDArray[np.uint64] = arrays["digests"]
            self._offsets = arrays["offsets"]
        rows, times, records, _ = (
            (folder / name).stat().st_size
            for name in ("rows.bin", "times.bin", "records.jsonl", "skipped.jsonl")
        )
        self.has_times, frames = times > 0, int(self.starts[-1])
        if rows != frames * dtype.itemsize or times not in (0, 8 * frames) or records != self._offsets[-1]:
            raise InputError(f"The index {folder} is cut short: delete it.")

    def __hash__(self) -> int:
        return hash(self.version)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Index) and (other.folder, other.version) == (self.folder, self.version)

    def rows(self, start: int, stop: int) -> NDArray[Any]:
        size = self._stored_dtype.itemsize
        stored = np.frombuffer(self._read("rows.bin", start * size, stop * size), self._stored_dtype)
        if not self._channels:
            return stored
        rows = np.empty(len(stored), self.dtype)
        for field in self.dtype.names or ():
            rows[field] = (
                stored[field][:, self._channels[field]] if field in self._channels else stored[field]
            )
        return rows

    def first_states(self, frames: int = 5000) -> NDArray[np.float32]:
        """`[frames or fewer, channels]`: enough of the state to tell its unit by."""
        return self.rows(0, min(frames, int(self.starts[-1])))["state"]

    def with_channels(self, embodiment: Embodiment, state: Sequence[int], actions: Sequence[int]) -> "Index":
        """The same index, whose `rows` have these of its present channels, as `embodiment` names them."""
        chosen = {"state": state, "actions": actions}
        if all(list(wanted) == list(range(self.dtype[field].shape[0])) for field, wanted in chosen.items()):
            return self
        view = copy.copy(self)
        view._channels = {
            field: self._channels.get(field, np.arange(self.dtype[field].shape[0]))[list(wanted)]
            for field, wanted in chosen.items()
        }
        view.dtype = row_type(embodiment, self.dtype["poses"].shape[0] > 0)
        view.version = f"{self.folder.name} {[channels.tolist() for channels in view._channels.values()]}"
        return view

    def times(self, start: int, stop: int) -> NDArray[np.float64]:
        """Mapped, not read: a binary search touches a few pages however long the video is."""
        return np.asarray(np.memmap(self.folder / "times.bin", "<f8", "r", 8 * start, (stop - start,)))

    @lru_cache(2048)  # noqa: B019 - bounded, and an index is small
    def record(self, episode: int) -> Record:
        name, clips, *rest = json.loads(self._read("records.jsonl", *self._offsets[episode : episode + 2]))
        return Record(name, {camera: Clip(*clip) for camera, clip in clips.items()}, *rest)

    def names(self) -> list[str]:
        with (self.folder / "records.jsonl").open() as lines:
            return [json.loads(line)[0] for line in lines]

    def skipped(self) -> dict[str, str]:
        with (self.folder / "skipped.jsonl").open() as lines:
            return dict(map(json.loads, lines))

    def _read(self, name: str, start: int, stop: int) -> bytes:
        # Read rather than mapped, so that a worker's resident memory stays flat.
        file = held("index", (self._build, name), lambda: (self.folder / name).open("rb", buffering=0))
        file.seek(start)
        return file.read(stop - start)
