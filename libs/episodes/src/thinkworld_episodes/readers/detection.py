"""Tells from its files which format a path holds, and so which reader opens it."""

import os
import re
import zipfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from thinkworld_episodes.config import SourceConfig
from thinkworld_episodes.errors import InputError
from thinkworld_episodes.files import HDF5_SUFFIXES, VIDEO_SUFFIXES, walk
from thinkworld_episodes.readers.contract import Reader
from thinkworld_episodes.readers.foreign import ForeignReader
from thinkworld_episodes.readers.hdf5.act import ActReader
from thinkworld_episodes.readers.hdf5.base import HDF5_FAULTS, open_hdf5
from thinkworld_episodes.readers.hdf5.demos import demo_names
from thinkworld_episodes.readers.hdf5.egodex import EgoDexReader
from thinkworld_episodes.readers.hdf5.libero import LiberoReader
from thinkworld_episodes.readers.hdf5.robomimic import RobomimicReader
from thinkworld_episodes.readers.lerobot.reader import LeRobotReader
from thinkworld_episodes.readers.questions import QuestionReader, holds_questions
from thinkworld_episodes.readers.rlds.reader import RldsReader
from thinkworld_episodes.readers.videos import VideoReader
from thinkworld_episodes.readers.zarrs import egoverse
from thinkworld_episodes.readers.zarrs.replay_buffer import ENDS, ReplayBufferReader, folder_in_zip

FORMATS = (
    "a LeRobot, RLDS, ALOHA, robomimic, LIBERO, EgoDex or EgoVerse dataset, a Zarr replay buffer, videos,"
    " or a question-answer JSON or JSONL file"
)
OWN_READER = "set `reader` to a class of your own, as module:Name"
ROS_SUFFIXES = (".bag", ".mcap", ".db3")
RLDS_FILE = re.compile(r"\.(tfrecord|array_record)-\d+(-of-\d+)?$")
VERSION = re.compile(r"\d+\.\d+\.\d+")
# The layout of a folder of HDF5 files is judged by its first whole file among this many.
HDF5_EXAMPLES = 64

Hdf5Class = type[ActReader | EgoDexReader | LiberoReader | RobomimicReader]


def _is_lerobot(folder: str | Path) -> bool:
    return os.path.isfile(f"{folder}/meta/info.json")  # noqa: PTH113 - called for every folder of a source


def _lerobot_around(path: Path) -> Path | None:
    return next(filter(_is_lerobot, path.parents[:4]), None)


class Survey:
    """What lies under a path, not looking inside LeRobot datasets or Zarr groups.

    Args:
        path: A folder or a file.
        detect: False for a path that a user's reader opens, whose files are then not listed.
    """

    def __init__(self, path: Path, detect: bool = True) -> None:
        self.path = path
        self.lerobot: list[Path] = []
        self.rlds: list[Path] = []
        self.buffers: list[Path] = []
        self.egoverse: list[Path] = []
        self.hdf5: list[Path] = []
        self.ros: list[Path] = []
        self.has_videos = self.has_parquet = False
        if detect:
            self._detect()

    def _detect(self) -> None:
        zips, rlds = [], set()
        for found in walk(self.path, lambda folder: _is_lerobot(folder) or egoverse.is_group(folder)):
            name = found.lower()
            if name.endswith(HDF5_SUFFIXES):
                self.hdf5 += [Path(found)] if len(self.hdf5) < HDF5_EXAMPLES else []
            elif name.endswith(VIDEO_SUFFIXES):
                self.has_videos = True
            elif name.endswith(".parquet"):
                self.has_parquet = True
            elif os.path.isdir(found):  # noqa: PTH112
                self._add_dataset(Path(found))
            elif name.endswith(".zip"):
                zips.append(Path(found))
            elif name.endswith(ROS_SUFFIXES):
                self.ros.append(Path(found))
            elif RLDS_FILE.search(name) or _is_rlds_description(found):
                rlds.add(os.path.dirname(found))  # noqa: PTH120
        self.rlds = [self.path] if rlds and self.path.is_file() else _latest_versions(sorted(map(Path, rlds)))
        # Beside other datasets, a zip file is the download that they came from, or Diffusion Policy's cache of them.
        if not (self.lerobot or self.rlds or self.buffers or self.egoverse or self.hdf5):
            self.buffers = [path for path in zips if _is_zipped_buffer(path)]

    def _add_dataset(self, folder: Path) -> None:
        if _is_lerobot(folder):
            self.lerobot.append(folder)
        elif (folder / ENDS).is_dir():
            self.buffers.append(folder)
        else:
            self.egoverse.append(folder)

    @property
    def name(self) -> str:
        """The source's name. A folder that is named after its version takes its parent's."""
        is_version = self.rlds and VERSION.fullmatch(self.path.name)
        return self.path.parent.name if is_version else self.path.name

    @property
    def _datasets(self) -> list[Path]:
        """Those of a format in which each is a source of its own."""
        return self.lerobot or self.rlds or self.buffers

    def notes(self) -> list[str]:
        """A folder is read in one format, and nothing in it is left out without a word."""
        # The other formats keep their own videos, or previews, beside their files.
        has_loose_videos = self.has_videos and not (self.buffers or self.egoverse or self.hdf5)
        present = {
            "LeRobot datasets": self.lerobot,
            "RLDS datasets": self.rlds,
            "replay buffers": self.buffers,
            "Zarr groups": self.egoverse,
            "HDF5 files": self.hdf5,
            "videos": has_loose_videos,
            "ROS bags": self.ros,
        }
        kinds = [kind for kind, found in present.items() if found]
        if kinds == ["videos"] and (dataset := _lerobot_around(self.path)):
            return [
                f"only the videos of the LeRobot dataset {dataset} are read: give that folder for its actions"
            ]
        if len(kinds) < 2:
            return []
        return [
            f"only the {kinds[0]} in {self.path} are read: give its other recordings as sources of their own"
        ]

    def parts(self, config: SourceConfig) -> list[SourceConfig]:
        """Gives a collection's members, such as the datasets in a folder or the embodiments of EgoVerse."""
        paths = self._datasets
        if not paths and self.egoverse:
            if config.recorded_by:
                return [config]
            return [
                config.model_copy(update={"recorded_by": name}) for name in egoverse.members(self.egoverse)
            ]
        if not paths and len(self.hdf5) > 1 and _hdf5_class(self.hdf5) is RobomimicReader:
            setups = RobomimicReader(self.path, config).setups
            paths = list(setups) if len(set(setups.values())) > 1 else []
        return [config.model_copy(update={"path": str(path)}) for path in paths] or [config]

    def holds_a_robot(self) -> bool:
        """Whether this may be a robot's recordings, and not plain video, questions or people's hand poses."""
        if self._datasets:
            return True
        if self.egoverse:
            return not all(name.startswith("human") for name in egoverse.members(self.egoverse))
        if self.hdf5:
            return _hdf5_class(self.hdf5) is not EgoDexReader
        return not (self.has_videos or _question_files(self.path, strict=False))

    def reader(self, config: SourceConfig) -> Reader:
        path = self.path
        if config.reader is not None:
            return ForeignReader(path, config)
        if len(self._datasets) > 1:
            kind = "LeRobot datasets" if self.lerobot else "RLDS datasets" if self.rlds else "replay buffers"
            raise InputError(f"{path} holds {len(self._datasets)} {kind}: name one, as {self._datasets[0]}.")
        if self.lerobot:
            return LeRobotReader(self.lerobot[0], config)
        if self.rlds:
            return RldsReader(self.rlds[0], config)
        if self.buffers:
            return ReplayBufferReader(self.buffers[0], config)
        if self.egoverse:
            return egoverse.EgoVerseReader(path, config)
        if self.hdf5:
            if reader_class := _hdf5_class(self.hdf5):
                return reader_class(path, config)
            raise InputError(
                f"{self.hdf5[0]} is not a whole ALOHA, robomimic, LIBERO or EgoDex file:"
                f" convert other HDF5 layouts to LeRobot, or {OWN_READER}."
            )
        if questions := _question_files(path, strict=not (self.has_videos or self.has_parquet or self.ros)):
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
            return VideoReader(path, config)
        if self.ros:
            raise InputError(
                f"{self.ros[0]} is a ROS bag or MCAP file, whose topics each have their own clock. Convert it to"
                " LeRobot: read its messages with the `rosbags` or `mcap` package, take each topic's latest message"
                " at one fixed rate, and pass each episode to `thinkworld_episodes.LeRobotWriter`."
            )
        if dataset := _lerobot_around(path):
            raise InputError(f"{path} is a part of a LeRobot dataset: give {dataset}.")
        raise InputError(f"{path} holds nothing to train on: give {FORMATS}, or {OWN_READER}.")


def _is_rlds_description(file: str) -> bool:
    if not file.endswith(("features.json", "dataset_info.json")):
        return False
    return all(Path(file).with_name(name).is_file() for name in ("features.json", "dataset_info.json"))


def _latest_versions(folders: Sequence[Path]) -> list[Path]:
    """Keeps the newest of a dataset's version folders, as TensorFlow Datasets does."""

    def version(folder: Path) -> list[int]:
        return [int(number) for number in folder.name.split(".")] if VERSION.fullmatch(folder.name) else []

    latest = {folder.parent if version(folder) else folder: folder for folder in sorted(folders, key=version)}
    return sorted(latest.values())


def _is_zipped_buffer(path: Path) -> bool:
    if path.name.endswith(".zarr.zip"):
        return True
    try:
        with zipfile.ZipFile(path) as archive:
            return folder_in_zip(archive.namelist()) is not None
    except (OSError, zipfile.BadZipFile):
        return False


def _hdf5_class(files: Sequence[Path]) -> Hdf5Class | None:
    empty: Hdf5Class | None = None
    for example in files:
        with suppress(*HDF5_FAULTS, TypeError), open_hdf5(example) as file:
            if "transforms/camera" in file:
                return EgoDexReader
            if "observations/qpos" in file:
                return ActReader
            if "problem_info" in file["data"].attrs:
                return LiberoReader
            if demos := demo_names(file):
                demo = file["data"][demos[0]]
                if "obs/ee_pos" in demo and "obs/gripper_states" in demo:
                    return LiberoReader
                if "actions" in demo:
                    return RobomimicReader
            elif example.stem.endswith("_demo"):
                empty = LiberoReader
    return empty


def _question_files(path: Path, strict: bool) -> list[Path]:
    """With `strict`, nothing else is there to read, so a JSON file that does not parse is the reason."""
    found, faults = [], []
    for file in sorted(path.iterdir()) if path.is_dir() else [path]:
        if file.suffix.lower() in (".json", ".jsonl") and not file.name.startswith(".") and file.is_file():
            try:
                found += [file] if holds_questions(file) else []
            except InputError as error:
                faults.append(error)
    if faults and strict:
        raise faults[0]
    return found
