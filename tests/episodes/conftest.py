"""Small datasets written without the library's help. Every picture shows its own number as a bar code."""

import io
import json
import os
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

BITS = 12


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("THINKWORLD_CACHE", str(folder))
    return folder


@pytest.fixture(autouse=True)
def no_hub(monkeypatch):
    def refuse(*_, **__):
        raise ConnectionError("tests have no hub")

    monkeypatch.setattr("huggingface_hub.snapshot_download", refuse)
    monkeypatch.setattr("huggingface_hub.HfApi.repo_info", refuse)


@pytest.fixture
def samples():
    if not os.environ.get("THINKWORLD_SAMPLES"):
        pytest.skip("THINKWORLD_SAMPLES is not set")
    return Path(os.environ["THINKWORLD_SAMPLES"])


class Make:
    @staticmethod
    def picture(number, height=16):
        bars = np.repeat([40 + 170 * (int(number) >> bit & 1) for bit in range(BITS)], 8).astype(np.uint8)
        return np.broadcast_to(bars[None, :, None], (height, 8 * BITS, 3)).copy()

    @staticmethod
    def number(picture):
        bars = picture.mean(axis=(0, 2)).reshape(BITS, -1).mean(axis=1)
        return sum(int(bar > 125) << bit for bit, bar in enumerate(bars))

    def encoded(self, number, kind="PNG"):
        Image.fromarray(self.picture(number)).save(file := io.BytesIO(), kind)
        return file.getvalue()

    def video(self, path, numbers, fps=10, codec="libx264", options=None, times=None, height=16, **container):
        path.parent.mkdir(parents=True, exist_ok=True)
        with av.open(path, "w", options=container) as file:
            options = {"preset": "ultrafast", "g": "4"} if options is None else options
            stream = file.add_stream(codec, rate=Fraction(fps).limit_denominator(1001), options=dict(options))
            stream.height, stream.width, stream.thread_count = height, 8 * BITS, 1
            if times is not None:
                stream.codec_context.time_base = Fraction(1, 600)
            for place, number in enumerate(numbers):
                frame = av.VideoFrame.from_ndarray(self.picture(number, height), format="rgb24")
                if times is not None:
                    frame.pts, frame.time_base = round(600 * times[place]), Fraction(1, 600)
                file.mux(stream.encode(frame))
            file.mux(stream.encode())
        return path

    def lerobot(
        self,
        root,
        version="v3.0",
        lengths=(25, 30, 20),
        fps=10,
        cameras=("top", "wrist"),
        pictures="video",
        columns=None,
        prefix="observation.images.",
        size=(16, 8 * BITS),
        tasks=None,
        **info,
    ):
        """Camera `c` shows `1000 c + row`. By default, state is `[row, episode]` and the action `[-row]`."""
        lengths, v3 = np.array(lengths), version == "v3.0"
        starts, row = np.r_[0, np.cumsum(lengths)], np.arange(sum(lengths))
        episode = np.repeat(np.arange(len(lengths)), lengths)
        columns = columns or {"observation.state": np.c_[row, episode], "action": -row[:, None]}
        columns = {key: np.broadcast_to(v, (len(row), np.shape(v)[-1])) for key, v in columns.items()}
        tasks = tasks or [f"task {number}" for number in range(len(lengths))]
        features = {
            key: {"dtype": "float32", "shape": [v.shape[1]], "names": None} for key, v in columns.items()
        }
        table = {key: pa.array(v.tolist(), pa.list_(pa.float32())) for key, v in columns.items()}
        table |= {
            "frame_index": row - starts[episode],
            "timestamp": np.float32((row - starts[episode]) / fps),
        }
        table |= {"episode_index": episode, "index": row, "task_index": episode}
        episodes = [
            {"episode_index": e, "tasks": [tasks[e]], "length": int(n)} for e, n in enumerate(lengths)
        ]
        for place, key in enumerate(prefix + camera for camera in cameras):
            features[key] = {"dtype": pictures, "shape": [*size, 3], "names": ["height", "width", "channel"]}
            shown = 1000 * place + row
            if pictures == "image":
                table[key] = [{"bytes": self.encoded(n), "path": "frame-000000.png"} for n in shown]
            elif v3:
                self.video(root / f"videos/{key}/chunk-000/file-000.mp4", shown, fps)
                for e, entry in enumerate(episodes):
                    entry |= {f"videos/{key}/chunk_index": 0, f"videos/{key}/file_index": 0}
                    entry[f"videos/{key}/from_timestamp"] = starts[e] / fps
                    entry[f"videos/{key}/to_timestamp"] = starts[e + 1] / fps
            else:
                for e in range(len(lengths)):
                    self.video(root / f"videos/chunk-000/{key}/episode_{e:06d}.mp4", shown[episode == e], fps)
        for folder in ("data/chunk-000", "meta/episodes/chunk-000" if v3 else "meta"):
            (root / folder).mkdir(parents=True)
        table = pa.table(table)
        if v3:
            pq.write_table(table, root / "data/chunk-000/file-000.parquet", row_group_size=17)
            episodes = [{**entry, "data/chunk_index": 0, "data/file_index": 0} for entry in episodes]
            pq.write_table(pa.Table.from_pylist(episodes), root / "meta/episodes/chunk-000/file-000.parquet")
            listed = {"task_index": range(len(tasks)), "__index_level_0__": tasks}
            pq.write_table(pa.table(listed), root / "meta/tasks.parquet")
            data = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
            video = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
        else:
            for e, length in enumerate(lengths):
                pq.write_table(
                    table.slice(starts[e], length), root / f"data/chunk-000/episode_{e:06d}.parquet"
                )
            self.jsonl(root / "meta/episodes.jsonl", episodes)
            self.jsonl(root / "meta/tasks.jsonl", [{"task_index": i, "task": t} for i, t in enumerate(tasks)])
            data = "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet"
            video = "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4"
        declared = {"codebase_version": version, "robot_type": None, "fps": fps, "chunks_size": 1000}
        declared |= {"total_episodes": len(lengths), "total_frames": len(row), "features": features}
        declared |= {"data_path": data, "video_path": video if pictures == "video" else None}
        (root / "meta/info.json").write_text(json.dumps(declared | info))
        return root

    @staticmethod
    def jsonl(path, entries):
        path.write_text("".join(json.dumps(entry) + "\n" for entry in entries))
        return path

    @staticmethod
    def edit_info(root, feature=None, **changes):
        info = json.loads((root / "meta/info.json").read_text())
        (info["features"].setdefault(feature, {}) if feature else info).update(changes)
        (root / "meta/info.json").write_text(json.dumps(info))

    @staticmethod
    def edit_table(path, changes):
        """Replaces each column by a function of its values as a list, or drops it for None."""
        table = pq.read_table(path)
        for key, change in changes.items():
            values, table = table[key].to_pylist(), table.drop_columns(key)
            if change is not None:
                changed = change(values)
                table = table.append_column(
                    key, changed if isinstance(changed, pa.Array) else pa.array(changed)
                )
        pq.write_table(table, path)

    def check_lerobot(self, source, episode=2, first=55, frame=7, task="task 2"):
        """Everything in one window of a default dataset."""
        sample, row = source.sample(episode, frame), first + frame
        seen = sample.observation
        assert {camera: self.number(p) for camera, p in seen.images.items()} == {
            "top": row,
            "wrist": 1000 + row,
        }
        assert [self.number(p) for p in seen.history] == [first, first + 5]
        assert self.number(sample.future) == row + 10
        assert (seen.instruction, seen.state[0], seen.time) == (task, row, frame / 10)
        assert sample.actions[:, 0].tolist() == [-(row + step) for step in range(10)]


@pytest.fixture(scope="session")
def make():
    return Make()
