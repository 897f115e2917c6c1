"""What every reader gives: a quick look at a source's contents, and a full scan of its episodes."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from thinkworld_episodes.media.clips import Clip


class Column(NamedTuple):
    width: int
    names: tuple[str, ...] = ()


class Vector(NamedTuple):
    """A state or an action that a source assembles from several columns or slices."""

    selections: tuple[str, ...]
    """As an embodiment file writes them, such as `observation.state[0:7]`."""
    names: tuple[str, ...]
    """One for each channel."""
    parts: Mapping[str, int]
    """The width of each named part, such as "left_arm"."""


@dataclass(frozen=True)
class Contents:
    """What a source declares, known without reading its episodes."""

    format: str
    fps: float
    cameras: Mapping[str, tuple[int, int] | None]
    """Height and width, where declared, by short name and in the source's order."""
    columns: Mapping[str, Column] = field(default_factory=dict)
    robot_type: str = ""
    state: Vector | None = None
    actions: Vector | None = None
    """These two apply where the embodiment does not choose. By default, the columns of the usual names."""
    stored_cameras: tuple[str, ...] = ()
    """Where the source renames its cameras: their original names, which an embodiment may use instead."""
    absent_cameras: tuple[str, ...] = ()
    """Those that the source declares but has no files of."""


@dataclass(frozen=True)
class Episode:
    name: str
    length: int
    clips: Mapping[str, Clip]
    texts: Sequence[str]
    """The instructions that occur in it."""
    text_ids: NDArray[np.integer] | int = 0
    """Each frame's place in `texts`."""
    columns: Mapping[str, NDArray[Any]] = field(default_factory=dict)
    """`[length, width]` each."""
    times: NDArray[np.float64] | None = None
    """Seconds at each frame, for a video whose rate may vary."""
    answers: Sequence[str] = ()
    """For a conversation, whose frames are its questions."""
    family: str | None = None
    """Episodes of one family fall on the same side of the validation split. By default, the name."""
    listed_frames: int | None = None
    """Where the source lists more frames than `length`."""
    timestamps: NDArray[Any] | None = None
    """`[length]` seconds at which the rows were really recorded. Windows across a stall are masked."""
    image_frames: int | None = None
    """Where the images end before the rows do: how many there are. The later rows repeat the last one."""


class Problem(NamedTuple):
    """Something wrong with the episode `name`, or with the whole source where that is empty."""

    kind: str
    name: str = ""
    detail: str = ""
    skipped_frames: int | None = None
    """Set when the episode is skipped for it."""


class Unusable(Exception):
    """Raised while reading an episode that has to be skipped."""

    def __init__(self, kind: str, detail: object = "") -> None:
        self.kind, self.detail = kind, " ".join(str(detail).split())[:200]

    def skip(self, name: str, frames: int) -> Problem:
        return Problem(self.kind, name, self.detail, frames)


class Reader(Protocol):
    root: Path
    contents: Contents

    def files(self) -> Iterable[str | Path]:
        """Every file whose change makes the scan stale."""

    def scan(self, columns: Sequence[str], cameras: Sequence[str]) -> Iterator[Episode | Problem]:
        """Each listed episode once, whole or as the reason to skip it, among any other problems."""


def as_columns(arrays: Mapping[str, Any], length: int, contents: Contents) -> dict[str, NDArray[Any]]:
    """Flattens each frame's values, and checks them against the declared widths."""
    columns = {}
    for key, array in arrays.items():
        values, width = np.asarray(array), contents.columns[key].width
        if values.dtype.kind not in "fiub" or values.shape[:1] != (length,) or values.size != length * width:
            raise Unusable("broken column", f"{key} is {list(values.shape)}, not [{length}, {width}] numbers")
        columns[key] = values.reshape(length, width)
    return columns


def spans_as_texts(spans: Iterable[tuple[int, int, str]], length: int, default: str) -> tuple[list[str], Any]:
    """An episode's `texts` and `text_ids`. Where spans overlap the shortest wins, and gaps take `default`."""
    texts, ids = [default], np.zeros(length, np.int32)
    for start, stop, text in sorted(spans, key=lambda span: span[0] - span[1]):
        if text.strip():
            ids[max(start, 0) : max(stop, 0)] = len(texts)
            texts.append(text.strip())
    return texts, ids
