"""The LeRobot v3.0 datasets of `loader.py` and `scale.py`: a short clip, repeated into long files."""

import io
import json
from collections.abc import Iterator, Sequence
from itertools import cycle, islice
from pathlib import Path

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from scipy.ndimage import gaussian_filter

FPS = 30
CHANNELS = 14
EPISODES_PER_DATA_FILE = 1000
ENCODINGS = {
    # LeRobot's own default.
    "av1": ("libsvtav1", {"g": "2", "crf": "30", "preset": "12", "svtav1-params": "lp=1"}),
    # What ffmpeg does when it is told nothing: B-frames, and a key frame every 250 frames.
    "h264": ("libx264", {"crf": "23"}),
}


def drifting_texture(frames: int, width: int, height: int) -> Iterator[np.ndarray]:
    """A panning scene with a moving object and sensor noise."""
    random = np.random.default_rng(0)
    noise = random.normal(size=(height + 64, width + 64, 3))
    scene = 128 + 1500 * gaussian_filter(noise, (16, 16, 0)) + 60 * gaussian_filter(noise, (2, 2, 1))
    for frame in range(frames):
        x, y = (32 + 30 * np.sin(frame / np.array([40, 55]))).astype(int)
        picture = scene[y : y + height, x : x + width] + random.integers(-2, 3, (height, width, 1))
        left, side = int(width * (0.4 + 0.3 * np.sin(frame / 20))), height // 4
        picture[side : 2 * side, left : left + side] = 255 - scene[:side, :side]
        yield picture.clip(0, 255).astype(np.uint8)


def footage(path: Path, frames: int, width: int, height: int) -> Iterator[np.ndarray]:
    with av.open(path) as file:
        pictures = (f.to_ndarray(width=width, height=height, format="rgb24") for f in file.decode(video=0))
        yield from islice(cycle(pictures), frames)


def encode(pictures: Iterator[np.ndarray], encoding: str) -> bytes:
    encoder, options = ENCODINGS[encoding]
    clip = io.BytesIO()
    with av.open(clip, "w", format="mp4") as file:
        stream = file.add_stream(encoder, rate=FPS, options=dict(options))
        stream.thread_count = 1
        for number, picture in enumerate(pictures):
            if number == 0:
                stream.height, stream.width = picture.shape[:2]
            file.mux(stream.encode(av.VideoFrame.from_ndarray(picture, format="rgb24")))
        file.mux(stream.encode())
    return clip.getvalue()


def repeat(clip: bytes, frames: int, path: Path) -> None:
    """Copies the clip's packets end to end until there are at least `frames`."""
    with av.open(path, "w") as long_file:
        stream, written = None, 0
        while written < frames:
            with av.open(io.BytesIO(clip)) as short:
                source = short.streams.video[0]
                stream = stream or long_file.add_stream_from_template(source, opaque=True)
                shift = round(written / FPS / source.time_base)
                for packet in short.demux(source):
                    if packet.size:
                        packet.pts, packet.dts, packet.stream = packet.pts + shift, packet.dts + shift, stream
                        long_file.mux(packet)
                written += source.frames


def write_dataset(
    root: Path, clip: bytes, cameras: Sequence[str], episodes: int, length: int, episodes_per_video: int
) -> None:
    """Every video file is a link to one long file, so that a large dataset takes little disk."""
    (root / "meta/episodes/chunk-000").mkdir(parents=True)
    (root / "data/chunk-000").mkdir(parents=True)
    repeat(clip, episodes_per_video * length, root / "long.mp4")
    with av.open(io.BytesIO(clip)) as file:
        shape = [file.streams.video[0].height, file.streams.video[0].width, 3]
    number, zeros = np.arange(episodes), np.zeros(episodes, int)
    table = {
        "episode_index": number,
        "tasks": [["move the block"]] * episodes,
        "length": zeros + length,
        "data/chunk_index": zeros,
        "data/file_index": number // EPISODES_PER_DATA_FILE,
        "dataset_from_index": number * length,
        "dataset_to_index": (number + 1) * length,
    }
    vector = {"dtype": "float32", "shape": [CHANNELS], "names": None}
    features = {"observation.state": vector, "action": vector, "timestamp": {**vector, "shape": [1]}}
    for key in ("frame_index", "episode_index", "index", "task_index"):
        features[key] = {"dtype": "int64", "shape": [1], "names": None}
    for key in (f"observation.images.{camera}" for camera in cameras):
        features[key] = {"dtype": "video", "shape": shape, "names": ["height", "width", "channels"]}
        files, start = number // episodes_per_video, number % episodes_per_video * length / FPS
        place = {"chunk_index": zeros, "file_index": files, "from_timestamp": start}
        table |= {f"videos/{key}/{name}": column for name, column in place.items()}
        table[f"videos/{key}/to_timestamp"] = start + length / FPS
        (root / f"videos/{key}/chunk-000").mkdir(parents=True)
        for file in np.unique(files):
            (root / f"videos/{key}/chunk-000/file-{file:03d}.mp4").hardlink_to(root / "long.mp4")
    (root / "long.mp4").unlink()
    pq.write_table(pa.table(table), root / "meta/episodes/chunk-000/file-000.parquet")
    pq.write_table(pa.table({"task_index": [0], "task": ["move the block"]}), root / "meta/tasks.parquet")
    for file, first in enumerate(range(0, episodes, EPISODES_PER_DATA_FILE)):
        rows = np.arange(first * length, min(episodes, first + EPISODES_PER_DATA_FILE) * length)
        joints = np.sin(rows[:, None] / 50 + np.arange(CHANNELS)).astype(np.float32).round(3)
        values = pa.FixedSizeListArray.from_arrays(joints.ravel(), CHANNELS)
        columns = {"observation.state": values, "action": values}
        columns |= {"timestamp": (rows % length / FPS).astype(np.float32), "frame_index": rows % length}
        columns |= {"episode_index": rows // length, "index": rows, "task_index": 0 * rows}
        pq.write_table(pa.table(columns), root / f"data/chunk-000/file-{file:03d}.parquet")
    info = {
        "codebase_version": "v3.0",
        "robot_type": "benchmark",
        "fps": FPS,
        "total_episodes": episodes,
        "total_frames": episodes * length,
        "total_tasks": 1,
        "data_path": "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
        "video_path": "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
        "features": features,
    }
    (root / "meta/info.json").write_text(json.dumps(info))
