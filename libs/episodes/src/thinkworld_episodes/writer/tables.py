"""The layout, tables and statistics of a LeRobot v3.0 dataset, as LeRobot itself expects them."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thinkworld_episodes.atomic import atomic_file

DATA_PATH = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
EPISODES_PATH = "meta/episodes/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
VIDEO_PATH = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
FILES_PER_CHUNK = 1000
BOOKKEEPING = ("timestamp", "frame_index", "episode_index", "index", "task_index")
QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}


def _write(path: Path, table: Any, **options: Any) -> None:
    import pyarrow.parquet as pq

    with atomic_file(path) as partial:
        pq.write_table(table, partial, **options)


def write_rows(path: Path, columns: Mapping[str, NDArray[Any]]) -> None:
    """Writes a data file from `[rows]` and `[rows, channels]` arrays."""
    import pyarrow as pa

    arrays = {}
    for key, values in columns.items():
        flat = pa.array(values.ravel())
        # LeRobot stores a feature of shape [1] as a scalar.
        is_scalar = values.size == len(values)
        arrays[key] = flat if is_scalar else pa.FixedSizeListArray.from_arrays(flat, values.shape[1])
    _write(path, pa.table(arrays), use_dictionary=False)


def write_episodes(path: Path, episodes: Sequence[Mapping[str, Any]]) -> None:
    import pyarrow as pa

    _write(path, pa.Table.from_pylist(episodes))


def write_tasks(path: Path, tasks: Sequence[str]) -> None:
    import pyarrow as pa

    # LeRobot reads this table with pandas and expects the text as its index.
    text = {"name": "task", "field_name": "task", "pandas_type": "unicode", "numpy_type": "object"}
    pandas = {"index_columns": ["task"], "column_indexes": [], "columns": [{**text, "metadata": None}]}
    columns = {"task_index": list(range(len(tasks))), "task": list(tasks)}
    _write(path, pa.table(columns, metadata={"pandas": json.dumps(pandas)}))


def statistics(
    columns: Mapping[str, NDArray[Any]], pixel_counts: Mapping[str, NDArray[np.int64]]
) -> dict[str, dict[str, Any]]:
    """The content of `meta/stats.json`, from every row and each camera's `[3, 256]` histogram."""
    stats, frames = {}, len(columns["index"])
    for key, column in columns.items():
        values = column.reshape(frames, -1).astype(np.float64)
        stats[key] = {name: getattr(values, name)(axis=0) for name in ("min", "max", "mean", "std")}
        stats[key] |= zip(QUANTILES, np.quantile(values, list(QUANTILES.values()), axis=0), strict=True)
    levels = np.arange(256) / 255
    for key, counts in pixel_counts.items():
        shares = counts / counts.sum(axis=1, keepdims=True)
        mean = shares @ levels
        colour = {"mean": mean, "std": np.sqrt(np.maximum(shares @ levels**2 - mean**2, 0))}
        for name, q in {"min": 1e-12, "max": 1 - 1e-12, **QUANTILES}.items():
            colour[name] = levels[(shares.cumsum(axis=1) >= q).argmax(axis=1)]
        stats[key] = {name: value.reshape(3, 1, 1) for name, value in colour.items()}
    return {
        key: {**{name: value.tolist() for name, value in feature.items()}, "count": [frames]}
        for key, feature in stats.items()
    }


def features(
    image_shapes: Mapping[str, tuple[int, ...]], channel_names: Mapping[str, Sequence[str]], fps: float
) -> dict[str, Any]:
    """The `features` of `meta/info.json`."""
    described: dict[str, Any] = {}
    for key, shape in image_shapes.items():
        video: dict[str, Any] = {"height": shape[0], "width": shape[1], "channels": 3, "fps": fps}
        video |= {"codec": "h264", "pix_fmt": "gbrp", "is_depth_map": False}
        info = {**{f"video.{name}": value for name, value in video.items()}, "has_audio": False}
        described[key] = {
            "dtype": "video",
            "shape": shape,
            "names": ["height", "width", "channels"],
            "info": info,
        }
    for key, names in channel_names.items():
        described[key] = {"dtype": "float32", "shape": [len(names)], "names": names}
    for key in BOOKKEEPING:
        described[key] = {"dtype": "float32" if key == "timestamp" else "int64", "shape": [1], "names": None}
    return described
