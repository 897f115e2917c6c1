"""EgoVerse: one Zarr group per episode, with a JPEG per frame."""

import json
import math
import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from thinkworld_episodes.config import SourceConfig
from thinkworld_episodes.errors import InputError
from thinkworld_episodes.files import in_threads, walk
from thinkworld_episodes.media import stills
from thinkworld_episodes.media.clips import Clip
from thinkworld_episodes.media.zarr_arrays import ZARR_FAULTS, open_zarr
from thinkworld_episodes.readers.contract import (
    Column,
    Contents,
    Episode,
    Problem,
    Unusable,
    as_columns,
    spans_as_texts,
)

HEAD = "obs_head_pose"
# Above this rate, an episode among others of half its rate is read at every second frame.
FAST_FPS = 50


class Recording(NamedTuple):
    """What a group's attributes and listing say."""

    path: Path
    embodiment: str
    lab: str
    fps: float | None
    arrays: frozenset[str]
    stride: int = 1

    @property
    def rate_and_commands(self) -> tuple[str, str]:
        """What the episodes of one source must share, beside the embodiment."""
        rate = f"{round(self.fps / self.stride)}fps" if self.fps else "no-fps"
        is_commanded = any(name.endswith("cmd_ee_pose") for name in self.arrays)
        return rate, "commands" if is_commanded and self.embodiment.startswith("eva") else "no-commands"

    @property
    def tags(self) -> tuple[str, ...]:
        """The words by which `recorded_by` selects it."""
        return self.embodiment, self.lab, *self.rate_and_commands


def _metadata(node: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((node / "zarr.json").read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def _recordings(groups: Sequence[Path]) -> list[Recording]:
    found, listings = [], dict[frozenset[str], frozenset[str]]()
    for group in groups:
        attributes = _metadata(group).get("attributes") or {}
        fps, arrays = attributes.get("fps"), frozenset(os.listdir(group))  # noqa: PTH208 - only names are needed
        found.append(
            Recording(
                group,
                str(attributes.get("embodiment") or "").lower(),
                str(attributes.get("lab") or "no-lab").lower().replace("/", "-"),
                fps if isinstance(fps, int | float) and 0 < fps < math.inf else None,
                listings.setdefault(arrays, arrays),
            )
        )
    rates = {(one.embodiment, round(one.fps)) for one in found if one.fps}
    return [
        one._replace(stride=2)
        if one.fps and one.fps > FAST_FPS and (one.embodiment, round(one.fps / 2)) in rates
        else one
        for one in found
    ]


def members(groups: Sequence[Path]) -> list[str]:
    """Gives a `recorded_by` for each source in a folder, the largest first.

    Each lab has its own tracker, and so its own up axis. A name has only the words that tell it from the others.
    """
    kinds = [
        tags for tags, _ in Counter(one.tags for one in _recordings(groups) if one.embodiment).most_common()
    ]
    words: dict[tuple[str, int], set[str]] = defaultdict(set)
    for tags in kinds:
        for index, tag in enumerate(tags):
            words[tags[0], index].add(tag)
    return [
        "/".join(tag for index, tag in enumerate(tags) if index == 0 or len(words[tags[0], index]) > 1)
        for tags in kinds
    ]


class EgoVerseReader:
    """Reads the episodes that `recorded_by` selects, or else those of the most common embodiment and rate.

    An episode that lacks a pose keeps its images, and has no wrist target. One that has only the palm's
    pose, `obs_ee_pose`, uses that in place of the wrist's.
    """

    def __init__(self, path: Path, config: SourceConfig) -> None:
        groups = [Path(found) for found in walk(path, is_group) if is_group(found)]
        self.root = path.parent if path in groups else path
        recordings = _recordings(groups)
        if not any(one.embodiment for one in recordings):
            raise InputError(
                f"{path} holds Zarr groups, but none with EgoVerse's `embodiment` attribute"
                " or a replay buffer's meta/episode_ends."
            )
        wanted = set((config.recorded_by or "").lower().split("/")) - {""}
        self._recordings = [one for one in recordings if not one.embodiment or wanted <= set(one.tags)]
        kinds = Counter((one.embodiment, one.rate_and_commands) for one in self._recordings if one.embodiment)
        if not kinds:
            raise InputError(
                f"{path} has no episode by {config.recorded_by!r}; it has {', '.join(members(groups))}."
            )
        self._kind = kinds.most_common(1)[0][0]
        own = [one for one in self._recordings if (one.embodiment, one.rate_and_commands) == self._kind]

        uses = Counter(name for one in own for name in one.arrays)
        cameras = [name for name in sorted(uses) if name.startswith("images.") and 2 * uses[name] >= len(own)]
        columns = {}
        for name in sorted(uses):
            if name not in ("annotations", "zarr.json") and not name.startswith(("images.", ".")):
                shapes = (_metadata(one.path / name).get("shape") for one in own if name in one.arrays)
                if shape := next(filter(None, shapes), None):
                    columns[name] = Column(math.prod(shape[1:]))
        robot_type, fps = own[0].embodiment, own[0].fps
        # The attribute no longer names the device, but only Aria's converter writes these arrays.
        if all(any(name.endswith("obs_aria_keypoints") for name in one.arrays) for one in own):
            robot_type = robot_type.replace("human_", "aria_")
        self.contents = Contents(
            "egoverse",
            fps and fps / own[0].stride,
            dict.fromkeys(camera.removeprefix("images.") for camera in cameras),
            columns,
            robot_type,
        )

    def files(self) -> Iterator[str]:
        for one in self._recordings:
            yield from walk(one.path)

    def scan(self, columns: Sequence[str], cameras: Sequence[str]) -> Iterator[Episode | Problem]:
        if HEAD not in self.contents.columns and not self.contents.robot_type.startswith("eva"):
            yield Problem(f"no episode has {HEAD}, without which a person's wrist poses give no target")
        for found in in_threads(lambda one: self._episode(one, columns, cameras), self._recordings):
            yield from found

    def _episode(
        self, one: Recording, keys: Sequence[str], cameras: Sequence[str]
    ) -> list[Episode | Problem]:
        group, name, listed = one.path, one.path.relative_to(self.root).as_posix(), 0
        arrays, lacking = {}, []
        try:
            attributes = _metadata(group)["attributes"]
            listed = int(attributes["total_frames"])
            if (one.embodiment, one.rate_and_commands) != self._kind:
                raise Unusable(
                    "another embodiment or rate (set `recorded_by` to read it)", "/".join(one.tags)
                )
            # Arrays are padded to a whole chunk.
            rows, length = slice(0, listed, one.stride), len(range(0, listed, one.stride))
            for key in keys:
                if self._is_optional(key):
                    pose = _pose(group, key, listed)
                    if pose is None:
                        lacking.append(key)
                    arrays[key] = np.full((length, 7), np.nan) if pose is None else pose[rows]
                else:
                    arrays[key] = _whole(group / key)[rows]
            columns = as_columns(arrays, length, self.contents)
            for camera in cameras:
                stills.decode(bytes(_whole(group / f"images.{camera}")[listed - 1 : listed][0]))
            default = str(attributes.get("task_description") or attributes.get("task_name") or "").strip()
            texts, text_ids = spans_as_texts(_annotations(group), listed, default)
        except Unusable as fault:
            return [fault.skip(name, listed)]
        except ZARR_FAULTS as error:
            return [Unusable("unreadable Zarr group", repr(error)).skip(name, listed)]
        clips = {camera: Clip("zarr", f"{name}/images.{camera}", step=one.stride) for camera in cameras}
        found: list[Episode | Problem] = [
            Episode(
                name, length, clips, texts, text_ids[rows], columns, family=group.name, listed_frames=listed
            )
        ]
        if lacking:
            found.append(Problem("missing array, so no wrist target", name, ", ".join(lacking)))
        return found

    def _is_optional(self, key: str) -> bool:
        """A robot's poses are its state and actions too, which an episode cannot do without."""
        return key.endswith("_pose") and not self.contents.robot_type.startswith("eva")


def is_group(folder: str) -> bool:
    """Whether a folder is a Zarr group, or by its name should be one."""
    if folder.endswith(".zarr"):
        return os.path.isdir(folder)  # noqa: PTH112 - called for every folder of a source
    return os.path.isfile(f"{folder}/zarr.json") or os.path.isfile(f"{folder}/.zgroup")  # noqa: PTH113


def _pose(group: Path, key: str, frames: int) -> NDArray[Any] | None:
    """Gives `[frames, 7]` poses, the palm's where the wrist's are missing, or None."""
    for name in dict.fromkeys([key, key.replace("obs_wrist_pose", "obs_ee_pose")]):
        try:
            poses = _whole(group / name)[:frames]
        except (Unusable, *ZARR_FAULTS):
            continue
        if poses.shape == (frames, 7):
            return poses
    return None


def _whole(path: Path) -> Any:
    """Zarr reads a missing file as zeros, which would pass for a hand that does not move."""
    if not (path / "zarr.json").exists():
        raise Unusable("missing array", path.name)
    if sum(1 for _ in walk(path)) < 2 and "gripper" not in path.name:  # Zarr stores no chunk of only zeros.
        raise Unusable("missing array", f"{path.name} has no data files")
    return open_zarr(path)


def _annotations(group: Path) -> Iterator[tuple[int, int, str]]:
    if _metadata(group / "annotations").get("shape", [0])[0]:
        for cell in open_zarr(group / "annotations")[:]:
            if cell:
                span = json.loads(cell)
                yield int(span["start_idx"]), int(span["end_idx"]), str(span["text"])
