"""LIBERO's original demonstrations: one HDF5 file per task."""

import json
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import h5py

from thinkworld_episodes.files import HDF5_SUFFIXES, folder_of, with_suffix
from thinkworld_episodes.media.clips import Clip
from thinkworld_episodes.readers.contract import Column, Contents, Episode, Problem, Unusable, as_columns

FPS = 20


def _demos(file: Any) -> list[str]:
    return sorted(
        (name for name in file["data"] if re.fullmatch(r"demo_\d+", name)), key=lambda n: int(n[5:])
    )


class LiberoReader:
    """LIBERO stores the observation that follows each action, so row `t` is paired with action `t + 1`."""

    def __init__(self, path: Path, example: Path) -> None:
        self.root, self._path = folder_of(path), path
        with h5py.File(example, "r", locking=False) as file:
            demo = file["data"][_demos(file)[0]]
            shapes = {key: array.shape for key, array in demo["obs"].items()}
            columns = {"actions": Column(demo["actions"].shape[-1])}
        cameras = {key: shape[1:3] for key, shape in shapes.items() if len(shape) == 4 and shape[3] == 3}
        columns |= {
            f"obs/{key}": Column(math.prod(shape[1:])) for key, shape in shapes.items() if len(shape) < 3
        }
        self.contents = Contents("libero", FPS, cameras, columns)

    def files(self) -> list[Path]:
        return with_suffix(self._path, HDF5_SUFFIXES)

    def scan(self, columns: Sequence[str], cameras: Sequence[str]) -> Iterator[Episode | Problem]:
        for path in self.files():
            relative = path.relative_to(self.root).as_posix()
            try:
                with h5py.File(path, "r", locking=False) as file:
                    problem = json.loads(file["data"].attrs.get("problem_info", "{}"))
                    text = "".join(problem.get("language_instruction", "")).strip().strip('"')
                    found = [
                        self._episode(file, relative, demo, text, columns, cameras) for demo in _demos(file)
                    ]
            except (OSError, KeyError, ValueError) as error:
                found = [Unusable("unreadable HDF5 file", error).skip(relative, 0)]
            yield from found

    def _episode(
        self, file: Any, path: str, demo: str, text: str, keys: Sequence[str], cameras: Sequence[str]
    ) -> Episode | Problem:
        name, group, listed = f"{path}/{demo}", file["data"][demo], 0
        try:
            listed = len(group["actions"])
            arrays = {key: group[key][1:] if key == "actions" else group[key][:-1] for key in keys}
            columns = as_columns(arrays, max(listed - 1, 0), self.contents)
            for camera in cameras:
                if len(group["obs"][camera]) < listed:
                    raise Unusable(
                        "too few pictures", f"{camera} has {len(group['obs'][camera])} of {listed}"
                    )
        except Unusable as fault:
            return fault.skip(name, listed)
        except (OSError, KeyError) as error:
            return Unusable("broken column", error).skip(name, listed)
        clips = {camera: Clip("libero", path, f"data/{demo}/obs/{camera}") for camera in cameras}
        family = f"{Path(path).name}/{demo}"
        return Episode(name, listed - 1, clips, [text], columns=columns, family=family, listed_frames=listed)
