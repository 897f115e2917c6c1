"""Pictures that are stored one by one: in files, parquet cells, HDF5 datasets and Zarr arrays."""

import io
import warnings
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image as Pillow
from PIL import ImageOps

from thinkworld_episodes.media.handles import held
from thinkworld_episodes.media.sizes import shrunk
from thinkworld_episodes.types import Image


def decode(encoded: bytes | Path, max_side: int | None = None) -> Image:
    """A picture file's pixels, upright as its EXIF tag says."""
    try:
        with Pillow.open(io.BytesIO(encoded) if isinstance(encoded, bytes) else encoded) as picture:
            ImageOps.exif_transpose(picture, in_place=True)
            return shrunk(np.array(picture if picture.mode == "RGB" else picture.convert("RGB")), max_side)
    except (Pillow.DecompressionBombError, SyntaxError) as error:
        raise OSError(str(error)) from error


def cell_content(cell: Any, root: Path) -> bytes | Path:
    """The picture in a parquet cell. Its `path` is a leftover name unless the bytes are missing."""
    content = (
        cell.get("bytes") or (cell.get("path") and root / cell["path"]) if isinstance(cell, dict) else cell
    )
    if not isinstance(content, bytes | Path):
        raise OSError("a cell holds no picture")
    return content


def from_parquet(
    path: Path, column: str, rows: Sequence[int], root: Path, version: str, max_side: int | None
) -> list[Image]:
    import pyarrow.parquet as pq

    def open_file() -> tuple[Any, list[int]]:
        layout = pq.read_metadata(path)
        sizes = (layout.row_group(group).num_rows for group in range(layout.num_row_groups))
        return layout, [0, *accumulate(sizes)]

    def read_group(group: int) -> Any:
        with pq.ParquetFile(path, metadata=layout) as file:
            return file.read_row_group(group, [column], use_threads=False).column(0)

    layout, starts = held("media", (version, path), open_file)
    pictures = []
    for row in rows:
        group = bisect_right(starts, row) - 1
        cells = held("row groups", (version, path, column, group), lambda g=group: read_group(g))  # type: ignore[misc]
        pictures.append(decode(cell_content(cells[row - starts[group]].as_py(), root), max_side))
    return pictures


def from_libero(path: Path, key: str, rows: Sequence[int], version: str, max_side: int | None) -> list[Image]:
    """The simulator's raw pictures, turned by 180 degrees as the public conversions and evaluations do."""
    import h5py

    frames = held("media", (version, path), lambda: h5py.File(path, "r", locking=False))[key]
    return [shrunk(frames[row][::-1, ::-1].copy(), max_side) for row in rows]


def open_zarr(path: Path) -> Any:
    import zarr

    with warnings.catch_warnings():
        # Zarr warns that the variable-length bytes which EgoVerse uses are not yet in its specification.
        warnings.simplefilter("ignore")
        return zarr.open_array(path, mode="r")


def from_zarr(path: Path, rows: Sequence[int], version: str, max_side: int | None) -> list[Image]:
    cells = held("media", (version, path), lambda: open_zarr(path)).oindex[list(rows)]
    return [decode(bytes(cell), max_side) for cell in cells]
