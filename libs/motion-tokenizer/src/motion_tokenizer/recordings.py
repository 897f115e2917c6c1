"""Reads windows from .npy and .npz files, for the command."""

import zipfile
import zlib
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from motion_tokenizer.errors import InputError
from motion_tokenizer.poses import wrist_deltas

_METADATA = ("fps", "offsets", "episode")


class Windows(NamedTuple):
    """[n, steps, channels], and the seconds that each lasts."""

    values: np.ndarray
    seconds: float
    from_poses: bool = False


def read_windows(path: Path, fps: float | None, seconds: float) -> list[Windows]:
    """Windows as stored, or cut at every frame from recordings, never across an episode's end.

    An array is poses [frames, hands, 7], a recording [frames, channels] or windows [n, steps, channels].
    An .npz may give its own `fps`, and `offsets` that split its recordings into episodes.
    """
    if not 0 < seconds < np.inf:
        raise InputError(f"--seconds is {seconds}; give a positive length")
    arrays = _load(path)
    try:
        rate = _stored_rate(arrays["fps"]) if "fps" in arrays else fps
        if rate is not None and not 0 < rate < np.inf:
            raise InputError(f"the frame rate is {rate}; give a positive one")
        found = [
            windows
            for name, array in arrays.items()
            if name not in _METADATA
            for windows in _cut(name, array, arrays.get("offsets"), rate, seconds)
            if len(windows.values)
        ]
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    if not found:
        raise InputError(
            f"{path} holds no window of {seconds:g} s; give longer recordings or fewer --seconds"
        )
    return found


def _load(path: Path) -> dict[str, np.ndarray]:
    if not path.is_file():
        raise FileNotFoundError(f"{path} is not a file; give .npy or .npz files")
    try:
        stored = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(stored, np.ndarray):
            return {"the array": np.asarray(stored)}
        with stored:
            return {name: np.asarray(array) for name, array in stored.items()}
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error):
        raise InputError(f"{path} is not a whole .npy or .npz of numbers; write it with numpy.save") from None


def _stored_rate(fps: np.ndarray) -> float:
    if fps.size != 1 or fps.dtype.kind not in "fiu":
        raise InputError(f"fps is {fps.dtype} of shape {fps.shape}; store one number")
    return float(fps.item())


def _cut(
    name: str, array: np.ndarray, offsets: np.ndarray | None, fps: float | None, seconds: float
) -> Iterator[Windows]:
    if array.ndim not in (2, 3) or array.dtype.kind not in "fiub":
        raise InputError(
            f"{name} is {array.dtype} of shape {array.shape}; keep only numbers shaped "
            "[n, steps, channels], [frames, channels] or [frames, hands, 7]"
        )
    if not np.isfinite(array).all():
        raise InputError(
            f"{name} holds NaN or infinity in row {np.argwhere(~np.isfinite(array))[0, 0]}; drop it"
        )
    is_poses = array.shape[1:] in ((1, 7), (2, 7))
    if array.ndim == 3 and not is_poses:
        yield Windows(array, array.shape[1] / fps if fps else seconds)
        return
    if fps is None:
        raise InputError(f"{name} is a recording with no frame rate; pass --fps")
    if offsets is None:
        offsets = np.array([0, len(array)])
    if offsets.ndim != 1 or offsets.dtype.kind not in "iu" or not _splits(offsets.tolist(), len(array)):
        raise InputError(f"offsets do not split {name}; give whole numbers that rise from 0 to {len(array)}")
    steps = max(1, round(min(fps * seconds, len(array) + 1)))
    for start, end in pairwise(offsets):
        if end - start >= steps + is_poses:
            episode = wrist_deltas(array[start:end]) if is_poses else array[start:end]
            yield Windows(sliding_window_view(episode, steps, axis=0).mT, steps / fps, is_poses)


def _splits(offsets: list[int], frames: int) -> bool:
    return offsets[:1] == [0] and offsets[-1] == frames and offsets == sorted(offsets)
