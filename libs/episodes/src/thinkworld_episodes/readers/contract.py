"""The interface of a dataset format: a reader declares a source's contents, and scans its episodes."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from thinkworld_episodes.media.clips import Clip


class Column(NamedTuple):
    """Numbers that a source records at every frame."""

    width: int
    names: tuple[str, ...] = ()
    """One for each channel, where the source names them."""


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
    fps: float | None
    """Frames per second. None where the files do not state it: the user is then asked to."""
    cameras: Mapping[str, tuple[int, int] | None]
    """Height and width, where declared, by short name and in the source's order."""
    columns: Mapping[str, Column] = field(default_factory=dict)
    """`observation.state` or `state` is the state by default, and `action` or `actions` the actions."""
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
    """One recording, with its numbers in memory and its images left where they are."""

    name: str
    """Unique within the source. Messages show it, and `exclude` takes it."""
    length: int
    """The number of frames."""
    clips: Mapping[str, Clip]
    """Where each camera's images are."""
    texts: Sequence[str]
    """The instructions that occur in it."""
    text_ids: NDArray[np.integer] | int = 0
    """Each frame's index in `texts`."""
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
    """Problems of one kind are counted together, so what varies belongs in `detail`."""
    name: str = ""
    detail: str = ""
    skipped_frames: int | None = None
    """The episode's length, or 0 if that is unknown, where it is skipped for this problem."""


class Unusable(Exception):
    """Raised while reading an episode that has to be skipped."""

    def __init__(self, kind: str, detail: object = "") -> None:
        self.kind, self.detail = kind, " ".join(str(detail).split())[:200]

    def skip(self, name: str, frames: int) -> Problem:
        return Problem(self.kind, name, self.detail, frames)


class Reader(Protocol):
    """A dataset format. It is built as `Reader(path, config)`, from a local `Path` and the `SourceConfig`.

    The constructor runs whenever the source is opened, so it should read little. The result of `scan` is
    checked and cached. A reader whose images are not in videos also has the `read_images` of an `ImageReader`.
    """

    root: Path
    """The folder from which the paths of its clips start."""
    contents: Contents

    def files(self) -> Iterable[str | Path]:
        """Lists every file whose change calls for a new scan."""

    def scan(self, columns: Sequence[str], cameras: Sequence[str]) -> Iterator[Episode | Problem]:
        """Yields each episode once, in a fixed order: whole, or as the `Problem` for which it is skipped.

        Args:
            columns: The keys of `contents.columns` that each episode needs. It may have more.
            cameras: Likewise, of `contents.cameras`.
        """


def joined_columns(keys: Sequence[str], columns: Mapping[str, Column]) -> Vector | None:
    """Describes those of `keys` that the source has as one state or action, or gives None if it has none."""
    widths = {key: columns[key].width for key in keys if key in columns}
    names = [f"{key.rpartition('/')[2]}_{index}" for key, width in widths.items() for index in range(width)]
    return Vector(tuple(widths), tuple(names), widths) if widths else None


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
