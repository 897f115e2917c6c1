"""EgoDex: `<n>.hdf5` with poses beside `<n>.mp4` with one frame per pose."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from thinkworld_episodes.config import SourceConfig
from thinkworld_episodes.errors import InputError
from thinkworld_episodes.files import HDF5_SUFFIXES, folder_of, in_threads, walk, with_suffix
from thinkworld_episodes.media.clips import Clip
from thinkworld_episodes.readers.contract import Column, Contents, Episode, Problem, Unusable, as_columns
from thinkworld_episodes.readers.hdf5.base import HDF5_FAULTS, as_text, open_hdf5
from thinkworld_episodes.readers.video_checks import open_checked

FPS = 30
CAMERA = "ego"
NO_DESCRIPTION = ("", "none", "description unavailable.")


class EgoDexReader:
    def __init__(self, path: Path, config: SourceConfig) -> None:
        self.root, self._path = folder_of(path), path
        for example in walk(path):
            if example.lower().endswith(HDF5_SUFFIXES):
                with suppress(*HDF5_FAULTS), open_hdf5(Path(example)) as file:
                    if "transforms/camera" in file:
                        joints = list(file["transforms"])
                        break
        else:
            raise InputError(f"{path} holds no whole EgoDex file: download it again.")
        columns = {f"transforms/{joint}": Column(16) for joint in joints}
        columns |= {f"confidences/{joint}": Column(1) for joint in joints}
        self.contents = Contents("egodex", FPS, {CAMERA: None}, columns)

    def files(self) -> list[Path]:
        if self._path.is_dir():
            return with_suffix(self._path, (*HDF5_SUFFIXES, ".mp4"))
        return [self._path, self._path.with_suffix(".mp4")]

    def scan(self, columns: Sequence[str], cameras: Sequence[str]) -> Iterator[Episode | Problem]:
        files = self.files()
        poses = [path for path in files if path.suffix.lower() in HDF5_SUFFIXES]
        yield from in_threads(lambda path: self._episode(path, columns), poses)
        for stem in sorted(
            {path.with_suffix("") for path in files} - {path.with_suffix("") for path in poses}
        ):
            yield Problem("missing HDF5 file", stem.relative_to(self.root).as_posix(), "", 0)

    def _episode(self, path: Path, keys: Sequence[str]) -> Episode | Problem:
        name, length = path.relative_to(self.root).with_suffix("").as_posix(), 0
        try:
            with open_hdf5(path) as file:
                length, text = len(file["transforms/camera"]), description(file.attrs)
                # Files without confidences say nothing against their poses.
                trusted = {key: np.ones(length) for key in keys if key.startswith("confidences/")}
                arrays = {key: file[key][()] for key in keys if key in file or key not in trusted}
            columns = as_columns(trusted | arrays, length, self.contents)
            extent, rate = open_checked(self.root, f"{name}.mp4")
            if extent.frames < length:
                raise Unusable("short video", f"{name}.mp4 has {extent.frames} of {length} frames")
        except Unusable as fault:
            return fault.skip(name, length)
        except (OSError, KeyError, TypeError) as error:
            return Unusable("unreadable HDF5 file", error).skip(name, length)
        clip = Clip("video", f"{name}.mp4", step=1 / (rate or FPS))
        # The task folder and number, so that the split does not depend on which parent folder is opened.
        family = f"{path.parent.name}/{path.stem}"
        return Episode(name, length, {CAMERA: clip}, [text], columns=columns, family=family)


def description(attributes: Mapping[str, Any]) -> str:
    """A reversible task describes both directions, and an attribute says which one the episode shows."""

    def text(key: str) -> str:
        return as_text(attributes.get(key, ""))

    chosen = "llm_description2" if text("which_llm_description") == "2" else "llm_description"
    return next((text(key) for key in (chosen, "description") if text(key).lower() not in NO_DESCRIPTION), "")
