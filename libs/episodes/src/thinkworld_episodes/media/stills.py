"""Images that are stored one by one: in files, parquet cells and arrays."""

import io
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image as Pillow
from PIL import ImageOps

from thinkworld_episodes.media.handles import held
from thinkworld_episodes.media.sizes import shrunk
from thinkworld_episodes.media.zarr_arrays import open_zarr
from thinkworld_episodes.types import Image


def decode(encoded: bytes | Path, max_side: int | None = None) -> Image:
    """An image file's pixels, upright as its EXIF tag says."""
    try:
        with Pillow.open(io.BytesIO(encoded) if isinstance(encoded, bytes) else encoded) as image:
            ImageOps.exif_transpose(image, in_place=True)
            return shrunk(np.array(image if image.mode == "RGB" else image.convert("RGB")), max_side)
    except (Pillow.DecompressionBombError, SyntaxError) as error:
        raise OSError(str(error)) from error


def is_image_shape(shape: Sequence[int]) -> bool:
    """Whether an array of this shape is a colour image: RGB or RGBA with channels last, or RGB with them first."""
    return len(shape) == 3 and (shape[2] in (3, 4) or shape[0] == 3)


def image_size(shape: Sequence[int]) -> tuple[int, int]:
    """Gives the height and width of an image with channels first or last."""
    return (shape[0], shape[1]) if shape[2] in (3, 4) else (shape[1], shape[2])


def from_pixels(pixels: NDArray[Any]) -> Image:
    """Gives the image in an array of levels from 0 to 255, of any type and with channels first or last."""
    if pixels.shape[2] not in (3, 4):
        pixels = pixels.transpose(1, 2, 0)
    if pixels.dtype != np.uint8:
        pixels = np.nan_to_num(pixels).clip(0, 255).round().astype(np.uint8)
    return pixels[:, :, :3]


def cell_content(cell: Any, root: Path) -> bytes | Path:
    """The image in a parquet cell. Its `path` is a leftover name unless the bytes are missing."""
    content = (
        cell.get("bytes") or (cell.get("path") and root / cell["path"]) if isinstance(cell, dict) else cell
    )
    if not isinstance(content, bytes | Path):
        raise OSError("a cell holds no image")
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
    images = []
    for row in rows:
        group = bisect_right(starts, row) - 1
        cells = held("row groups", (version, path, column, group), lambda g=group: read_group(g))  # type: ignore[misc]
        images.append(decode(cell_content(cells[row - starts[group]].as_py(), root), max_side))
    return images


def from_zarr(path: Path, rows: Sequence[int], version: str, max_side: int | None) -> list[Image]:
    cells = held("media", (version, path), lambda: open_zarr(path)).oindex[list(rows)]
    return [decode(bytes(cell), max_side) for cell in cells]
