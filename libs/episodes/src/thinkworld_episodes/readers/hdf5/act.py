"""The layout that ACT and ALOHA write: one `episode_N.hdf5` per episode, with raw or JPEG frames."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from thinkworld_episodes.config import SourceConfig
from thinkworld_episodes.errors import InputError
from thinkworld_episodes.readers.contract import (
    Contents,
    Episode,
    Problem,
    Unusable,
    as_columns,
    joined_columns,
)
from thinkworld_episodes.readers.hdf5.base import HDF5_FAULTS, Hdf5Reader, as_text, describe, open_hdf5
from thinkworld_episodes.types import Image

STATE = "observations/qpos"
# ACT stores no instruction. These are the attributes and datasets in which its forks keep one.
INSTRUCTION_KEYS = ("language_instruction", "instruction", "language_raw", "task_description", "prompt")


class ActReader(Hdf5Reader):
    """Reads `action`, `observations/*` and `observations/images/*`. The files state no rate."""

    def __init__(self, path: Path, config: SourceConfig) -> None:
        super().__init__(path)
        self._swaps_channels = config.jpeg_channels != "rgb"
        for example in self._files:
            with suppress(*HDF5_FAULTS), open_hdf5(example) as file:
                cameras, columns = describe(file, skip=["compress_len"])
                if cameras and STATE in columns:
                    break
        else:
            raise InputError(f"{path} has ACT's layout, but no file has images in `observations/images`.")
        # Forks keep depth images of the same names in a group beside `images`.
        colour = [key for key in cameras if key.startswith("observations/images/")] or list(cameras)
        self._keys = {key.rpartition("/")[2]: key for key in colour}
        sizes = {camera: cameras[key] for camera, key in self._keys.items()}
        # ACT's loader appends a mobile base's velocities to the arms' commands.
        actions = joined_columns(["action", "base_action"], columns)
        self.contents = Contents(
            "act", None, sizes, columns, state=joined_columns([STATE], columns), actions=actions
        )

    def scan(self, columns: Sequence[str], cameras: Sequence[str]) -> Iterator[Episode | Problem]:
        for path in self._files:
            yield self._episode(path, columns, cameras)

    def _episode(self, path: Path, keys: Sequence[str], cameras: Sequence[str]) -> Episode | Problem:
        name, length = path.relative_to(self.root).as_posix(), 0
        try:
            with open_hdf5(path) as file:
                length = len(file[STATE])
                columns = as_columns({key: file[key][()] for key in keys}, length, self.contents)
                clips = self._clips(file, name, {camera: self._keys[camera] for camera in cameras}, length)
                text = _instruction(file)
        except Unusable as fault:
            return fault.skip(name, length)
        except HDF5_FAULTS as error:
            return Unusable("unreadable HDF5 file", error).skip(name, length)
        return Episode(name, length, clips, [text], columns=columns, family=f"{path.parent.name}/{path.stem}")

    def _as_seen(self, image: Image, dataset: Any) -> Image:
        # ALOHA hands RGB frames to OpenCV's encoder, which takes them for BGR.
        return image[:, :, ::-1] if dataset.ndim < 4 and self._swaps_channels else image


def _instruction(file: Any) -> str:
    for key in INSTRUCTION_KEYS:
        if key in file.attrs:
            return as_text(file.attrs[key])
        if hasattr(file.get(key), "dtype") and file[key].dtype.kind in "OS":
            return as_text(file[key][()])
    return ""
