"""Writes the datasets of `readers.py`: one generated episode, repeated, in each format's own layout."""

import io
import json
import shutil
import struct
import warnings
import zipfile
from collections.abc import Callable
from pathlib import Path

import google_crc32c
import h5py
import numpy as np
import zarr
from PIL import Image
from zarr.dtype import VariableLengthBytes

EPISODES_PER_FILE = 25


def jpeg(image: np.ndarray) -> bytes:
    Image.fromarray(image).save(file := io.BytesIO(), "JPEG", quality=90)
    return file.getvalue()


def motion(frames: int, channels: int) -> np.ndarray:
    return np.sin(np.arange(frames)[:, None] / 20 + np.arange(channels)).astype("<f4")


def poses(frames: int) -> np.ndarray:
    return np.c_[motion(frames, 3), np.full((frames, 4), 0.5)]


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)


def _field(number: int, data: bytes) -> bytes:
    return _varint(number << 3 | 2) + _varint(len(data)) + data


def _with_checksum(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def rlds(root: Path, images: np.ndarray, episodes: int) -> None:
    numbers = _field(2, _field(1, motion(len(images), 7).tobytes()))
    vector = {"tensor": {"shape": {"dimensions": [7]}, "dtype": "float32"}}
    features = {
        "action": (vector, numbers),
        "observation/state": (vector, numbers),
        "observation/image_0": (
            {"image": {"shape": {"dimensions": images.shape[1:]}}},
            _field(1, b"".join(_field(1, jpeg(image)) for image in images)),
        ),
        "language_instruction": ({"text": {}}, _field(1, _field(1, b"wave") * len(images))),
    }
    entries = (_field(1, f"steps/{key}".encode()) + _field(2, data) for key, (_, data) in features.items())
    example = _field(1, b"".join(_field(1, entry) for entry in entries))
    record = _with_checksum(struct.pack("<Q", len(example))) + _with_checksum(example)
    lengths = _file_lengths(episodes)
    for number, length in enumerate(lengths):
        (root / f"bridge-train.tfrecord-{number:05d}-of-{len(lengths):05d}").write_bytes(record * length)
    step = {"featuresDict": {"features": {key: described for key, (described, _) in features.items()}}}
    episode = {"featuresDict": {"features": {"steps": {"sequence": {"feature": step}}}}}
    (root / "features.json").write_text(json.dumps(episode))
    info = {"name": "bridge", "splits": [{"name": "train", "shardLengths": lengths}]}
    (root / "dataset_info.json").write_text(json.dumps(info))


def _file_lengths(episodes: int) -> list[int]:
    return [min(EPISODES_PER_FILE, episodes - start) for start in range(0, episodes, EPISODES_PER_FILE)]


def act(root: Path, frames: np.ndarray, episodes: int) -> None:
    for number in range(episodes):
        with h5py.File(root / f"episode_{number}.hdf5", "w") as file:
            file["observations/qpos"] = file["action"] = motion(len(frames), 14)
            file.create_dataset("observations/images/cam_high", data=frames, chunks=(1, *frames.shape[1:]))


def act_jpeg(root: Path, images: np.ndarray, episodes: int) -> None:
    encoded = np.array([jpeg(image) for image in images])
    act(root, encoded.view(np.uint8).reshape(len(images), -1), episodes)


def _demos(root: Path, episodes: int, attributes: dict[str, str], arrays: dict[str, np.ndarray]) -> None:
    for number, length in enumerate(_file_lengths(episodes)):
        with h5py.File(root / f"task_{number}_demo.hdf5", "w") as file:
            file.create_group("data").attrs.update(attributes)
            for demo in range(length):
                for key, values in arrays.items():
                    file[f"data/demo_{demo}/{key}"] = values


def robomimic(root: Path, images: np.ndarray, episodes: int) -> None:
    pose, frames = poses(len(images)), len(images)
    arrays = {
        "obs/robot0_eef_pos": pose[:, :3],
        "obs/robot0_eef_quat": pose[:, 3:],
        "obs/agentview_image": images,
    }
    arrays |= {"obs/robot0_gripper_qpos": motion(frames, 2), "actions": motion(frames, 7)}
    _demos(root, episodes, {"env_args": json.dumps({"env_name": "Lift", "env_kwargs": {}})}, arrays)


def libero(root: Path, images: np.ndarray, episodes: int) -> None:
    frames = len(images)
    arrays = {"obs/ee_pos": motion(frames, 3), "obs/ee_ori": motion(frames, 3), "actions": motion(frames, 7)}
    arrays |= {
        "obs/gripper_states": motion(frames, 2),
        "obs/agentview_rgb": images,
        "obs/eye_in_hand_rgb": images,
    }
    _demos(root, episodes, {}, arrays)


def buffer(root: Path, images: np.ndarray, episodes: int, **options: object) -> None:
    """Only the first episode's images are encoded. The others' chunk files are copies."""
    frames, group = len(images), zarr.create_group(root / "replay.zarr", zarr_format=2)
    group.create_array("meta/episode_ends", data=frames * np.arange(1, episodes + 1))
    for key, width in {"eef_pos": 3, "eef_rot_axis_angle": 3, "gripper_width": 1}.items():
        group.create_array(f"data/robot0_{key}", data=motion(frames * episodes, width))
    size = images.shape[1:]
    group.create_array(
        "data/camera0_rgb", shape=(frames * episodes, *size), chunks=(1, *size), dtype=np.uint8, **options
    )[:frames] = images
    folder = root / "replay.zarr/data/camera0_rgb"
    for row in range(frames, frames * episodes):
        shutil.copyfile(folder / f"{row % frames}.0.0.0", folder / f"{row}.0.0.0")


def umi(root: Path, images: np.ndarray, episodes: int) -> None:
    from imagecodecs.numcodecs import Jpegxl, register_codecs

    register_codecs(verbose=False)
    buffer(root, images, episodes, compressors=Jpegxl(level=99, lossless=False, effort=3, numthreads=1))
    with zipfile.ZipFile(root / "replay.zarr.zip", "w") as archive:
        for path in (root / "replay.zarr").rglob("*"):
            archive.write(path, path.relative_to(root / "replay.zarr"))
    shutil.rmtree(root / "replay.zarr")


def egoverse(root: Path, images: np.ndarray, episodes: int) -> None:
    frames = len(images)
    attributes = {"embodiment": "aria_bimanual", "total_frames": frames, "fps": 10, "task_name": "wave"}
    group = zarr.create_group(root / "0.zarr", attributes=attributes)
    for key in ("obs_head_pose", "left.obs_wrist_pose", "right.obs_wrist_pose"):
        group.create_array(key, data=poses(frames))
    with warnings.catch_warnings(action="ignore"):
        shape = {"shape": (frames,), "chunks": (1,), "shards": (frames,)}
        array = group.create_array("images.front_1", dtype=VariableLengthBytes(), **shape)
        array[:] = np.array([jpeg(image) for image in images], object)
    for number in range(1, episodes):
        shutil.copytree(root / "0.zarr", root / f"{number}.zarr")


WRITERS: dict[str, Callable[[Path, np.ndarray, int], None]] = {
    "RLDS, JPEG": rlds,
    "ACT, raw": act,
    "ACT, JPEG": act_jpeg,
    "robomimic, raw": robomimic,
    "LIBERO replay, raw": libero,
    "Replay buffer, Blosc": buffer,
    "UMI zip, JPEG XL": umi,
    "EgoVerse, JPEG": egoverse,
}
