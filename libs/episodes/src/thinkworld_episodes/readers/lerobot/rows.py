"""The rows of one LeRobot parquet file, as numpy arrays split into episodes."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from thinkworld_episodes.files import is_lfs_pointer
from thinkworld_episodes.media import stills
from thinkworld_episodes.readers.contract import Unusable

BOOKKEEPING = ("episode_index", "frame_index", "task_index", "timestamp")


class RowFile:
    """Reading never fails: `fault` says why a file is of no use, and `take` why an episode is not."""

    def __init__(
        self, root: Path, path: Path, widths: Mapping[str, int], image_keys: Sequence[str], task_column: str
    ) -> None:
        self.path = path.relative_to(root).as_posix()
        self.fault: Unusable | None = None
        self.length = 0
        self._values: dict[str, NDArray[Any]] = {}
        self._broken: dict[str, NDArray[np.bool_]] = {}
        self._widths = widths
        if is_lfs_pointer(path):
            return  # It has no rows, and the scan names every pointer.
        try:
            with pq.ParquetFile(path) as file:
                names = file.schema_arrow.names
                wanted = {**dict.fromkeys((*BOOKKEEPING, task_column), 1), **widths}
                table = file.read([key for key in wanted if key in names], use_threads=False)
                self.length = file.metadata.num_rows
                for key in table.column_names:
                    self._values[key], self._broken[key] = _numbers(table.column(key), wanted[key])
                if absent := [key for key in (*widths, *image_keys) if key not in names]:
                    self.fault = Unusable("missing column", f"{absent[0]} in {self.path}")
                elif image_keys and self.length:
                    first = next(file.iter_batches(1, [0], image_keys, use_threads=False)).to_pylist()[0]
                    for key in image_keys:
                        stills.decode(stills.cell_content(first[key], root))
        except (OSError, ValueError, pa.ArrowException) as error:
            self.fault = Unusable("unreadable data file", f"{self.path}: {error}")

    def episodes(self, only: int | None) -> Iterator[tuple[int, NDArray[np.intp]]]:
        """Each episode's number and its rows in frame order. A file named for one episode holds `only` that."""
        # Merging v2 sets by renaming their files leaves the column stale, and the videos go by name.
        numbers = (
            self.bookkeeping("episode_index", slice(None)) if only is None else np.full(self.length, only)
        )
        if numbers is None:
            return
        frames = self.bookkeeping("frame_index", slice(None))
        order = np.lexsort((numbers,) if frames is None else (frames, numbers))
        for rows in np.split(order, np.flatnonzero(np.diff(numbers[order])) + 1):
            if len(rows):
                yield int(numbers[rows[0]]), rows

    def bookkeeping(self, key: str, rows: NDArray[np.intp] | slice) -> NDArray[Any] | None:
        if key not in self._values or self._broken[key][rows].any():
            return None
        values = self._values[key][rows, 0]
        return values if np.isfinite(values).all() else None

    def take(self, rows: NDArray[np.intp]) -> dict[str, NDArray[Any]]:
        if self.fault:
            raise self.fault.with_traceback(None)
        for key, width in self._widths.items():
            if self._broken[key][rows].any():
                raise Unusable("broken column", f"{key} does not hold {width} numbers in every row")
        return {key: self._values[key][rows] for key in self._widths}


def _numbers(column: Any, width: int) -> tuple[NDArray[Any], NDArray[np.bool_]]:
    """`[rows, width]` from scalars or any nesting of lists, and which rows have another size or type."""
    values, rows = column.combine_chunks(), len(column)
    edges = np.arange(rows + 1)
    if isinstance(values, pa.ExtensionArray):
        values = values.storage
    while isinstance(values, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray):
        edges = np.r_[0, np.cumsum(pc.list_value_length(values).fill_null(0).to_numpy())][edges]
        values = values.flatten()
    if not any(
        is_a(values.type) for is_a in (pa.types.is_floating, pa.types.is_integer, pa.types.is_boolean)
    ):
        return np.zeros((rows, width)), np.ones(rows, bool)
    flat = (values.cast(pa.float32()) if pa.types.is_boolean(values.type) else values).to_numpy(False)
    broken = np.diff(edges) != width
    if not broken.any():
        return flat.reshape(rows, width), broken
    numbers = np.zeros((rows, width), flat.dtype)
    numbers[~broken] = flat[np.repeat(~broken, np.diff(edges))].reshape(-1, width)
    return numbers, broken
