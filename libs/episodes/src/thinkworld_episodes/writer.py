"""Records episodes as a LeRobot v3.0 dataset."""

import json
from collections.abc import Mapping, Sequence
from fractions import Fraction
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from thinkworld_episodes.errors import InputError

DATA_PATH = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
VIDEO_PATH = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
FILES_PER_CHUNK = 1000
BOOKKEEPING = ("timestamp", "frame_index", "episode_index", "index", "task_index")
QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}
# Lossless RGB keeps objects of a few pixels intact, and a key frame every other frame keeps seeks short.
ENCODER, ENCODER_OPTIONS = "libx264rgb", {"qp": "0", "preset": "ultrafast", "g": "2"}


class LeRobotWriter:
    """A context manager that writes a new dataset. Leaving it, even by an error, saves every added episode.

    The features are `observation.images.<camera>`, `observation.state`, `action` and, with `pose_names`,
    `observation.pose`. New files begin once a video has passed `file_mb`.
    """

    def __init__(
        self,
        folder: str | Path,
        *,
        fps: float,
        robot_type: str,
        cameras: Sequence[str],
        state_names: Sequence[str],
        action_names: Sequence[str],
        pose_names: Sequence[str] | None = None,
        file_mb: float = 200,
    ) -> None:
        # Found out at the first `add_episode`, this would cost the episode.
        if not (find_spec("av") and find_spec("pyarrow")):
            raise ModuleNotFoundError("Recording needs the codecs: install thinkworld-episodes[writer].")
        self.folder = Path(folder).expanduser()
        if self.folder.exists() and any(self.folder.iterdir()):
            raise FileExistsError(f"{self.folder} is not empty: record into a new folder.")
        if not fps > 0 or not cameras:
            raise InputError("A dataset needs a positive fps and at least one camera.")
        self._fps, self._robot_type, self._file_mb = fps, robot_type, file_mb
        self._cameras = {camera: f"observation.images.{camera}" for camera in cameras}
        self._names = {"observation.state": list(state_names), "action": list(action_names)}
        if pose_names is not None:
            self._names["observation.pose"] = list(pose_names)
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._tasks: dict[str, int] = {}
        self._episodes: list[dict[str, Any]] = []
        self._columns: dict[str, list[NDArray[Any]]] = {key: [] for key in (*self._names, *BOOKKEEPING)}
        self._pixel_counts = {key: np.zeros((3, 256), np.int64) for key in self._cameras.values()}
        self._videos: dict[str, Any] = {}
        self._rows: Any = None
        self._files = self._frames = self._frames_in_file = self._bytes_in_file = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def add_episode(
        self,
        *,
        images: Mapping[str, ArrayLike],
        state: ArrayLike,
        actions: ArrayLike,
        task: str,
        pose: ArrayLike | None = None,
    ) -> None:
        """Appends `[T, H, W, 3]` uint8 pictures per camera and `[T, channels]` numbers."""
        numbers = self._checked_numbers(
            {"observation.state": state, "action": actions, "observation.pose": pose}
        )
        length = len(numbers["action"])
        pictures = self._checked_pictures(images, length)
        chunk, file = divmod(self._files, FILES_PER_CHUNK)
        episode = {
            "episode_index": len(self._episodes),
            "tasks": [task],
            "length": length,
            "data/chunk_index": chunk,
            "data/file_index": file,
            "dataset_from_index": self._frames,
            "dataset_to_index": self._frames + length,
            "meta/episodes/chunk_index": 0,
            "meta/episodes/file_index": 0,
        }
        steps = np.arange(length)
        self._write_rows(
            {
                **numbers,
                "timestamp": (steps / self._fps).astype(np.float32),
                "frame_index": steps,
                "episode_index": np.full(length, len(self._episodes)),
                "index": self._frames + steps,
                "task_index": np.full(length, self._tasks.setdefault(task, len(self._tasks))),
            }
        )
        self._bytes_in_file += max(self._write_video(key, frames) for key, frames in pictures.items())
        for key in pictures:
            episode[f"videos/{key}/chunk_index"] = chunk
            episode[f"videos/{key}/file_index"] = file
            episode[f"videos/{key}/from_timestamp"] = self._frames_in_file / self._fps
            episode[f"videos/{key}/to_timestamp"] = (self._frames_in_file + length) / self._fps
        self._episodes.append(episode)
        self._frames += length
        self._frames_in_file += length
        if self._bytes_in_file > self._file_mb * 2**20:
            self._close_files()

    def close(self) -> None:
        """Finishes the files and writes the metadata, `info.json` last."""
        import pyarrow as pa
        import pyarrow.parquet as pq

        self._close_files()
        if not self._episodes:
            return
        episodes = pa.Table.from_pylist(self._episodes)
        pq.write_table(episodes, self._path("meta/episodes/chunk-000/file-000.parquet"))
        # LeRobot reads this table with pandas and expects the text as its index.
        text = {"name": "task", "field_name": "task", "pandas_type": "unicode", "numpy_type": "object"}
        pandas = {"index_columns": ["task"], "column_indexes": [], "columns": [{**text, "metadata": None}]}
        tasks = {"task_index": list(self._tasks.values()), "task": list(self._tasks)}
        pq.write_table(
            pa.table(tasks, metadata={"pandas": json.dumps(pandas)}), self._path("meta/tasks.parquet")
        )
        self._path("meta/stats.json").write_text(json.dumps(self._stats()))
        self._path("meta/info.json").write_text(json.dumps(self._info(), indent=2))

    def _checked_numbers(self, given: Mapping[str, ArrayLike | None]) -> dict[str, NDArray[np.float32]]:
        numbers = {key: np.array(value, np.float32) for key, value in given.items() if value is not None}
        if numbers.keys() != self._names.keys():
            raise InputError("Give `pose` for every episode if the writer has `pose_names`, else for none.")
        length = len(np.atleast_1d(numbers["action"]))
        for key, values in numbers.items():
            if length == 0 or values.shape != (length, len(self._names[key])):
                expected = f"[{length or 'one or more steps'}, {len(self._names[key])}]"
                raise InputError(f"{key} has shape {list(values.shape)}; it must be {expected}.")
            if not np.isfinite(values).all():
                raise InputError(f"{key} holds NaN or infinity; leave this episode out.")
        return numbers

    def _checked_pictures(self, images: Mapping[str, ArrayLike], length: int) -> dict[str, NDArray[np.uint8]]:
        if set(images) != set(self._cameras):
            raise InputError(f"The episode has cameras {list(images)}; give {list(self._cameras)}.")
        pictures = {key: np.asarray(images[camera]) for camera, key in self._cameras.items()}
        for key, frames in pictures.items():
            expected = (length, *self._shapes.get(key, (*frames.shape[1:3], 3)))
            if frames.dtype != np.uint8 or frames.shape != expected:
                raise InputError(
                    f"{key} is {frames.dtype} {list(frames.shape)}; it must be uint8 {list(expected)}."
                )
        self._shapes = {key: frames.shape[1:] for key, frames in pictures.items()}
        return pictures

    def _path(self, template: str, **fields: str) -> Path:
        chunk, file = divmod(self._files, FILES_PER_CHUNK)
        path = self.folder / template.format(chunk_index=chunk, file_index=file, **fields)
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def _write_rows(self, columns: Mapping[str, NDArray[Any]]) -> None:
        import pyarrow as pa
        import pyarrow.parquet as pq

        arrays = {}
        for key, values in columns.items():
            self._columns[key].append(values)
            flat = pa.array(values.ravel())
            # LeRobot stores a feature of shape [1] as a scalar.
            scalar = values.size == len(values)
            arrays[key] = flat if scalar else pa.FixedSizeListArray.from_arrays(flat, values.shape[1])
        table = pa.table(arrays)
        if self._rows is None:
            self._rows = pq.ParquetWriter(self._path(DATA_PATH), table.schema)
        self._rows.write_table(table)

    def _write_video(self, key: str, frames: NDArray[np.uint8]) -> int:
        """Appends frames to a camera's open video, and returns the bytes that they took."""
        import av

        if key not in self._videos:
            container = self._videos[key] = av.open(self._path(VIDEO_PATH, video_key=key), "w")
            rate = Fraction(self._fps).limit_denominator(1001)
            stream: Any = container.add_stream(ENCODER, rate=rate, options=dict(ENCODER_OPTIONS))
            stream.height, stream.width, stream.pix_fmt = *frames.shape[1:3], "rgb24"
            stream.thread_count = 1
        container, size = self._videos[key], 0
        for pixels in frames:
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), format="rgb24")
            for packet in container.streams.video[0].encode(frame):
                size += packet.size
                container.mux(packet)
        for channel, counts in enumerate(self._pixel_counts[key]):
            counts += np.bincount(frames[:, ::4, ::4, channel].ravel(), minlength=256)
        return size

    def _close_files(self) -> None:
        if self._rows is None:
            return
        for container in self._videos.values():
            container.mux(container.streams.video[0].encode())
            container.close()
        self._rows.close()
        self._videos, self._rows = {}, None
        self._files += 1
        self._frames_in_file = self._bytes_in_file = 0

    def _stats(self) -> dict[str, dict[str, Any]]:
        stats = {}
        for key, parts in self._columns.items():
            # An interrupt may have left the rows of an episode that was never listed.
            values = np.concatenate(parts[: len(self._episodes)]).reshape(self._frames, -1).astype(np.float64)
            stats[key] = {name: getattr(values, name)(axis=0) for name in ("min", "max", "mean", "std")}
            stats[key] |= {name: np.quantile(values, q, axis=0) for name, q in QUANTILES.items()}
        levels = np.arange(256) / 255
        for key, counts in self._pixel_counts.items():
            shares = counts / counts.sum(axis=1, keepdims=True)
            mean = shares @ levels
            colour = {"mean": mean, "std": np.sqrt(np.maximum(shares @ levels**2 - mean**2, 0))}
            for name, q in {"min": 1e-12, "max": 1 - 1e-12, **QUANTILES}.items():
                colour[name] = levels[(shares.cumsum(axis=1) >= q).argmax(axis=1)]
            stats[key] = {name: value.reshape(3, 1, 1) for name, value in colour.items()}
        return {
            key: {**{name: value.tolist() for name, value in feature.items()}, "count": [self._frames]}
            for key, feature in stats.items()
        }

    def _info(self) -> dict[str, Any]:
        fps = int(self._fps) if self._fps == int(self._fps) else self._fps
        features: dict[str, Any] = {}
        for key, shape in self._shapes.items():
            video = {"height": shape[0], "width": shape[1], "channels": 3, "fps": fps}
            video |= {"codec": "h264", "pix_fmt": "gbrp", "is_depth_map": False}  # type: ignore[dict-item]
            info = {**{f"video.{name}": value for name, value in video.items()}, "has_audio": False}
            names = ["height", "width", "channels"]
            features[key] = {"dtype": "video", "shape": shape, "names": names, "info": info}
        for key, names in self._names.items():
            features[key] = {"dtype": "float32", "shape": [len(names)], "names": names}
        for key in BOOKKEEPING:
            features[key] = {"dtype": self._columns[key][0].dtype.name, "shape": [1], "names": None}
        return {
            "codebase_version": "v3.0",
            "robot_type": self._robot_type,
            "total_episodes": len(self._episodes),
            "total_frames": self._frames,
            "total_tasks": len(self._tasks),
            "chunks_size": FILES_PER_CHUNK,
            "data_files_size_in_mb": 100,
            "video_files_size_in_mb": max(1, round(self._file_mb)),
            "fps": fps,
            "splits": {"train": f"0:{len(self._episodes)}"},
            "data_path": DATA_PATH,
            "video_path": VIDEO_PATH,
            "features": features,
        }
