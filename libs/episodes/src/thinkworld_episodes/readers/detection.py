"""Tells from its files which format a path holds."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from thinkworld_episodes.config import SourceConfig
from thinkworld_episodes.errors import InputError
from thinkworld_episodes.files import HDF5_SUFFIXES, VIDEO_SUFFIXES, walk
from thinkworld_episodes.readers.contract import Reader

FORMATS = "a LeRobot, EgoDex, EgoVerse or LIBERO dataset, videos, or a question-answer JSON or JSONL file"


def _is_lerobot(folder: str | Path) -> bool:
    return os.path.isfile(f"{folder}/meta/info.json")  # noqa: PTH113 - called for every folder of a source


def _is_zarr(folder: str) -> bool:
    return folder.endswith(".zarr") or os.path.isfile(f"{folder}/zarr.json")  # noqa: PTH113


class Survey:
    """What lies under a path, not looking inside LeRobot datasets or Zarr groups."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.lerobot: list[Path] = []
        self.zarr: list[Path] = []
        self.hdf5: list[Path] = []
        self.has_videos = self.has_parquet = False
        for found in walk(path, lambda folder: _is_lerobot(folder) or _is_zarr(folder)):
            name = found.lower()
            if name.endswith(HDF5_SUFFIXES):
                self.hdf5 += [Path(found)] if len(self.hdf5) < 64 else []
            elif name.endswith(VIDEO_SUFFIXES):
                self.has_videos = True
            elif name.endswith(".parquet"):
                self.has_parquet = True
            elif os.path.isdir(found):  # noqa: PTH112
                (self.lerobot if _is_lerobot(found) else self.zarr).append(Path(found))

    def notes(self) -> list[str]:
        """A folder is read in one format, and nothing in it is left out without a word."""
        if (self.lerobot or self.zarr) and (self.hdf5 or (self.lerobot and (self.zarr or self.has_videos))):
            kind = "LeRobot datasets" if self.lerobot else "Zarr groups"
            return [
                f"only the {kind} in {self.path} are read: give its other recordings as sources of their own"
            ]
        return []

    def parts(self, config: SourceConfig) -> list[SourceConfig]:
        """A collection's members: its LeRobot datasets, or the bodies of an EgoVerse folder."""
        if self.lerobot:
            return [config.model_copy(update={"path": str(folder)}) for folder in self.lerobot]
        if self.zarr and not config.recorded_by:
            from thinkworld_episodes.readers.egoverse import bodies

            return [config.model_copy(update={"recorded_by": body}) for body in bodies(self.zarr)]
        return [config]

    def reader(self, config: SourceConfig) -> Reader:
        path = self.path
        if len(self.lerobot) > 1:
            raise InputError(
                f"{path} holds {len(self.lerobot)} LeRobot datasets: name one, as {self.lerobot[0]}."
            )
        if self.lerobot:
            from thinkworld_episodes.readers.lerobot import LeRobotReader

            return LeRobotReader(self.lerobot[0])
        if self.zarr:
            from thinkworld_episodes.readers.egoverse import EgoVerseReader

            return EgoVerseReader(path, self.zarr, config.recorded_by)
        if self.hdf5:
            return _hdf5_reader(path, self.hdf5)
        if questions := _question_files(path, strict=not self.has_videos and not self.has_parquet):
            from thinkworld_episodes.readers.questions import QuestionReader

            return QuestionReader(questions, config.media)
        if (
            (self.has_parquet and (path / "data").is_dir())
            or any(path.glob("videos/*/chunk-*"))
            or any(path.glob("videos/chunk-*"))
        ):
            raise InputError(
                f"{path} looks like a LeRobot dataset without meta/info.json: download `meta` too."
            )
        if self.has_videos:
            from thinkworld_episodes.readers.videos import VideoReader

            return VideoReader(path)
        raise InputError(f"{path} holds nothing to train on: give {FORMATS}.")


def _hdf5_reader(path: Path, files: Sequence[Path]) -> Reader:
    import h5py

    from thinkworld_episodes.readers.egodex import EgoDexReader
    from thinkworld_episodes.readers.libero import LiberoReader

    for example in files:
        with suppress(OSError, KeyError, IndexError):
            with h5py.File(example, "r", locking=False) as file:
                is_egodex = "transforms/camera" in file
                is_libero = "data" in file and "problem_info" in file["data"].attrs
            if is_egodex or is_libero:
                return EgoDexReader(path, example) if is_egodex else LiberoReader(path, example)
    raise InputError(
        f"{files[0]} is not a whole EgoDex or LIBERO file: convert other HDF5 layouts to LeRobot."
    )


def _question_files(path: Path, strict: bool) -> list[Path]:
    """With `strict`, nothing else is there to read, so a JSON file that does not parse is the reason."""
    from thinkworld_episodes.readers.questions import holds_questions

    found, faults = [], []
    for file in sorted(path.iterdir()) if path.is_dir() else [path]:
        if file.suffix.lower() in (".json", ".jsonl") and not file.name.startswith(".") and file.is_file():
            try:
                found += [file] if holds_questions(file) else []
            except ValueError as error:
                faults.append(error)
    if faults and strict:
        raise faults[0]
    return found
