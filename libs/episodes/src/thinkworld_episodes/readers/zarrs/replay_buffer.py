"""The replay buffers of Diffusion Policy and UMI: all episodes end to end in `data/*`, cut by `meta/episode_ends`."""

import math
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thinkworld_episodes.config import SourceConfig
from thinkworld_episodes.errors import InputError
from thinkworld_episodes.files import walk
from thinkworld_episodes.media import stills
from thinkworld_episodes.media.clips import Clip
from thinkworld_episodes.media.handles import held
from thinkworld_episodes.media.zarr_arrays import ZARR_FAULTS, open_zarr
from thinkworld_episodes.readers.contract import (
    Column,
    Contents,
    Episode,
    Problem,
    Unusable,
    as_columns,
    joined_columns,
)
from thinkworld_episodes.readers.video_checks import open_checked
from thinkworld_episodes.types import Image

ENDS = "meta/episode_ends"
ARRAY_FILES = (".zarray", "zarr.json")
STATE_KEYS = ("agent_pos", "state", "robot_eef_pose")
# Columns are read this many rows at a time, since one chunk usually spans many episodes.
BLOCK_ROWS = 20_000


def folder_in_zip(names: Iterable[str]) -> str | None:
    """Gives the folder within a zip file that holds a replay buffer, which may be its root, or None."""
    markers = tuple(f"{ENDS}/{file}" for file in ARRAY_FILES)
    found = [name for name in names if name.endswith(markers) and not name.startswith("__MACOSX")]
    return min(found).rpartition(ENDS)[0] if found else None


class _Store:
    """An open folder, or the folder `prefix` of an open zip file. Without a prefix, that folder is looked for."""

    def __init__(self, path: Path, prefix: str | None = None) -> None:
        from zarr.storage import ZipStore

        self._path, self._arrays = path, dict[str, Any]()
        self._zip = None if path.is_dir() else ZipStore(path, mode="r")
        if prefix is None and self._zip is not None:
            prefix = folder_in_zip(self._names)
        self.prefix = prefix or ""

    @cached_property
    def _names(self) -> set[str]:
        """A zip file's entries. There may be a million, so workers, which only read chunks, never list them."""
        with zipfile.ZipFile(self._path) as archive:
            return set(archive.namelist())

    def close(self) -> None:
        if self._zip is not None and self._arrays:
            self._zip.close()

    def has(self, name: str) -> bool:
        return (self._path / name).is_file() if self._zip is None else self.prefix + name in self._names

    def data_keys(self) -> list[str]:
        """Names the arrays under `data`."""
        if self._zip is None:
            folders = walk(self._path / "data", lambda folder: _is_array(Path(folder)))
            return [
                Path(folder).relative_to(self._path / "data").as_posix()
                for folder in folders
                if _is_array(Path(folder))
            ]
        data = f"{self.prefix}data/"
        parts = (name.removeprefix(data).rpartition("/") for name in self._names if name.startswith(data))
        return sorted(key for key, _, file in parts if key and file in ARRAY_FILES)

    def array(self, key: str) -> Any:
        if key not in self._arrays:
            self._arrays[key] = open_zarr(self._path if self._zip is None else self._zip, self.prefix + key)
        return self._arrays[key]

    def lacks_chunks(self, key: str, start: int, stop: int) -> bool:
        """Whether a file that holds some of these rows is missing. Zarr would read it as zeros."""
        array = self.array(key)
        rows = (array.shards or array.chunks)[0]
        corners = ((chunk, *[0] * (array.ndim - 1)) for chunk in range(start // rows, math.ceil(stop / rows)))
        return not all(self.has(f"{key}/{array.metadata.encode_chunk_key(corner)}") for corner in corners)


def _is_array(folder: Path) -> bool:
    description = folder / "zarr.json"
    return (folder / ".zarray").is_file() or (
        description.is_file() and b'"shape"' in description.read_bytes()
    )


def _read_block(store: _Store, keys: Iterable[str], start: int, stop: int) -> tuple[dict[str, Any], int]:
    """Gives an episode's rows of each column, and later rows too unless those are damaged, and where they end."""

    def read(end: int) -> tuple[dict[str, Any], int]:
        return {key: store.array(f"data/{key}")[start:end] for key in keys}, end

    try:
        return read(stop + BLOCK_ROWS)
    except ZARR_FAULTS:
        return read(stop)


class ReplayBufferReader:
    """Reads a `.zarr` folder or a zip file of one. Only a buffer with a `timestamp` array states its rate.

    Diffusion Policy's real robots keep their images beside the buffer, as `videos/EPISODE/CAMERA.mp4`.
    """

    def __init__(self, path: Path, config: SourceConfig) -> None:
        self.root, self._path = path.parent, path
        cameras: dict[str, tuple[int, int] | None] = {}
        columns: dict[str, Column] = {}
        self._scales: dict[str, float] = {}
        try:
            with closing(_Store(path)) as store:
                self._prefix = store.prefix
                self._ends = [0, *np.ravel(store.array(ENDS)[:]).astype(int).tolist()]
                for key in store.data_keys():
                    array = store.array(f"data/{key}")
                    if array.ndim == 4 and stills.is_image_shape(array.shape[1:]) and array.shape[0]:
                        # Push-T stores 0 to 255 as floats, and other writers 0 to 1.
                        is_unit = array.dtype.kind == "f" and max(array[0].max(), array[-1].max()) <= 1
                        self._scales[key] = 255 if is_unit else 1
                        cameras[key] = stills.image_size(array.shape[1:])
                    elif 1 <= array.ndim <= 3 and array.dtype.kind in "fiub":
                        columns[key] = Column(math.prod(array.shape[1:]))
                rate = self._rate(store) if "timestamp" in columns else None
        except InputError:
            raise
        except ZARR_FAULTS as error:
            raise InputError(f"{path} is not a whole replay buffer ({error}): download it again.") from None
        if any(stop < start for start, stop in pairwise(self._ends)):
            raise InputError(f"{path}: {ENDS} must not decrease. Write the buffer again.")
        self._videos = [] if cameras else sorted(self.root.glob("videos/*/*.mp4"))
        cameras |= dict.fromkeys(sorted({f"camera_{video.stem}" for video in self._videos}))
        self._fps = config.fps or rate or 0
        if self._videos and not self._fps:
            raise InputError(f"{path} does not state the rate at which its videos were sampled: set `fps`.")
        state = joined_columns([key for key in STATE_KEYS if key in columns][:1], columns)
        self.contents = Contents("replay-buffer", rate, cameras, columns, state=state)

    def _rate(self, store: _Store) -> float | None:
        """Timestamps are in seconds. A rate that no robot has means another unit, and is not used."""
        stamps = np.ravel(store.array("data/timestamp")[: min(self._ends[-1], BLOCK_ROWS)]).astype(float)
        step = np.median(np.diff(stamps)) if len(stamps) > 1 else 0
        return round(1 / float(step), 2) if 0.001 <= step < 1 else None

    def files(self) -> Iterator[str | Path]:
        yield from walk(self._path)
        yield from self._videos

    def scan(self, columns: Sequence[str], cameras: Sequence[str]) -> Iterator[Episode | Problem]:
        keys = {*columns, "timestamp"} if self.contents.fps else set(columns)
        with closing(_Store(self._path, self._prefix)) as store:
            for key in columns:
                if store.lacks_chunks(f"data/{key}", 0, self._ends[-1]):
                    yield Problem(
                        f"data/{key} lacks chunk files, which read as zeros: check that the copy is whole"
                    )
            first, last, block = 0, 0, dict[str, NDArray[Any]]()
            for number, (start, stop) in enumerate(pairwise(self._ends)):
                name = f"episode {number}"
                try:
                    if stop > last or not block:
                        block, last = _read_block(store, keys, start, stop)
                        first = start
                    rows = {key: values[start - first : stop - first] for key, values in block.items()}
                    yield from self._episode(store, number, start, stop, rows, cameras)
                except Unusable as fault:
                    yield fault.skip(name, stop - start)
                except ZARR_FAULTS as error:
                    yield Unusable("unreadable Zarr array", error).skip(name, stop - start)

    def _episode(
        self, store: _Store, number: int, start: int, stop: int, rows: dict[str, Any], cameras: Sequence[str]
    ) -> Iterator[Episode | Problem]:
        name, listed, clips = f"episode {number}", stop - start, {}
        if not listed:
            raise Unusable("no frames")
        columns, length = as_columns(rows, listed, self.contents), listed
        for camera in cameras:
            if self._videos:
                path = f"videos/{number}/{camera.removeprefix('camera_')}.mp4"
                extent, video_rate = open_checked(self.root, path)
                last_image = extent.seconds - 0.5 / (video_rate or self._fps)
                length = min(length, math.ceil(last_image * self._fps))
                clips[camera] = Clip("video", path, step=1 / self._fps)
            elif store.array(f"data/{camera}").shape[0] < stop or store.lacks_chunks(
                f"data/{camera}", start, stop
            ):
                raise Unusable("missing images", camera)
            else:
                clips[camera] = Clip("reader", self._path.name, camera, start)
        columns = {key: values[:length] for key, values in columns.items()}
        timestamps = columns["timestamp"][:, 0] if self.contents.fps else None
        yield Episode(name, length, clips, [""], columns=columns, timestamps=timestamps, listed_frames=listed)
        if length < listed:
            yield Problem("a video ends before the rows do, and the later rows are left out", name)

    def read_images(self, clip: Clip, rows: Sequence[int]) -> list[Image]:
        try:
            store = held("media", (self, self._path), lambda: _Store(self._path, self._prefix))
            array = store.array(f"data/{clip.key}")
            frames, scale = array.oindex[list(rows)], self._scales[clip.key]
        except ZARR_FAULTS as error:
            raise OSError(str(error)) from error
        return [stills.from_pixels(frame if scale == 1 else frame * scale) for frame in frames]
