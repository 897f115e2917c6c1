"""Digests of a source's content, by which a resumed run tells that its data has changed.

Runs store these digests, so their definition must not change with the index's layout. Each is the first
12 hex digits of SHA-256 over the usable episodes in order, where every part is preceded by its length as
8 little-endian bytes. An episode contributes:

    instructions        each run of frames with one instruction as `[first frame, text]`, and any answers
    state and actions   the state, then the actions, as little-endian float32 in the embodiment's order
    wrist poses         the poses in millionths, as little-endian int64 (see `_canonical_poses`), then, where
                        there is no state, any openings in thousandths
    images              its length, and for each camera its start in the file and `_stored_digest`

Paths and modification times enter none of them.
"""

import hashlib
import json
from array import array
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from thinkworld_episodes.files import walk
from thinkworld_episodes.readers.contract import Episode

BLOCK_BYTES = 4096
BYTES_PER_BLOCK = 2**20
FEWEST_BLOCKS, MOST_BLOCKS = 8, 256


class ContentDigests:
    """Collects the digests while a source is scanned."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._hashes = {
            key: hashlib.sha256() for key in ("instructions", "state and actions", "wrist poses", "images")
        }
        self.episodes = array("Q")
        """One number for each episode: see `Source.episode_digests`."""
        self._stored = lru_cache(256)(_stored_digest)

    def add(self, episode: Episode, rows: NDArray[Any]) -> None:
        """Adds the next usable episode and its rows of the index."""
        runs: list[tuple[int, str]] = []
        for frame in np.flatnonzero(np.diff(rows["text"], prepend=-1)).tolist():
            text = episode.texts[rows["text"][frame]]
            if not runs or runs[-1][1] != text:
                runs.append((frame, text))
        self._add("instructions", json.dumps([runs, list(episode.answers)]).encode())
        self._add("state and actions", rows["state"].astype("<f4").tobytes())
        self._add("state and actions", rows["actions"].astype("<f4").tobytes())
        self._add("wrist poses", _canonical_poses(rows["poses"]).tobytes() if rows["poses"].size else b"")
        if not rows["state"].size and np.isfinite(rows["opening"]).any():
            self._add("wrist poses", np.rint(np.nan_to_num(rows["opening"]) * 1e3).astype("<i8").tobytes())
        self._add("images", str(len(rows)).encode())
        images = []
        for clip in episode.clips.values():
            column = clip.key if clip.kind == "parquet" else None
            images.append(f"{clip.start:.3f} {self._stored(self._root / clip.path, column)}")
            self._add("images", images[-1].encode())
        # Adding zero makes -0.0 and 0.0 the same bytes.
        numbers = np.sort(np.hstack([rows["state"], rows["actions"]]) + 0, axis=1).astype("<f4")
        if numbers.size and np.ptp(numbers, axis=0).any():
            content = numbers.tobytes()
        else:
            keys = [clip.key for clip in episode.clips.values()]
            content = json.dumps([len(rows), sorted(images), sorted(keys), list(episode.answers)]).encode()
        self.episodes.append(int.from_bytes(hashlib.sha256(content).digest()[:8], "little"))

    def result(self) -> dict[str, str]:
        return {key: state.hexdigest()[:12] for key, state in self._hashes.items()}

    def _add(self, key: str, part: bytes) -> None:
        self._hashes[key].update(len(part).to_bytes(8, "little") + part)


def _canonical_poses(poses: NDArray[Any]) -> NDArray[np.int64]:
    """Poses are computed, so rounding noise and a quaternion's sign may differ between machines."""
    whole = np.rint(np.nan_to_num(poses.astype(np.float64), posinf=0, neginf=0) * 1e6).astype("<i8")
    quaternions = whole[..., 3:]
    largest = np.take_along_axis(quaternions, np.abs(quaternions).argmax(-1, keepdims=True), -1)
    quaternions *= np.where(largest < 0, -1, 1)
    return whole


def _stored_digest(path: Path, parquet_column: str | None) -> str:
    """Sizes and sampled bytes of a file, of one column of a parquet file, or of the files in a folder."""
    try:
        if parquet_column is not None:
            parts = [(path, start, size) for start, size in _column_chunks(path, parquet_column)]
        else:
            parts = [(Path(file), 0, Path(file).stat().st_size) for file in walk(path)]
        state = hashlib.sha256(json.dumps([size for _, _, size in parts]).encode())
        for file, start, size in parts[:: max(1, len(parts) // FEWEST_BLOCKS)]:
            for block in _sampled_blocks(file, start, size):
                state.update(block)
    except (OSError, pa.ArrowException):
        return "unreadable"
    return state.hexdigest()


def _column_chunks(path: Path, column: str) -> Iterable[tuple[int, int]]:
    """The offset and size of each stretch of a parquet file that holds the column."""
    layout = pq.read_metadata(path)
    for group in map(layout.row_group, range(layout.num_row_groups)):
        for chunk in map(group.column, range(group.num_columns)):
            if chunk.path_in_schema in (column, f"{column}.bytes", f"{column}.path"):
                yield chunk.dictionary_page_offset or chunk.data_page_offset, chunk.total_compressed_size


def _sampled_blocks(path: Path, start: int, size: int) -> Iterable[bytes]:
    count = min(max(size // BYTES_PER_BLOCK, FEWEST_BLOCKS), MOST_BLOCKS)
    length = min(size, BLOCK_BYTES)
    with path.open("rb", buffering=0) as file:
        for offset in sorted({(size - length) * block // (count - 1) for block in range(count)}):
            file.seek(start + offset)
            yield file.read(length)
