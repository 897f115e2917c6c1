"""EgoVerse: one Zarr group per episode, with a JPEG per frame."""

import json
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from thinkworld_episodes.errors import InputError
from thinkworld_episodes.files import in_threads, walk
from thinkworld_episodes.media import stills
from thinkworld_episodes.media.clips import Clip
from thinkworld_episodes.readers.contract import (
    Column,
    Contents,
    Episode,
    Problem,
    Unusable,
    as_columns,
    spans_as_texts,
)

FAULTS = (OSError, ValueError, LookupError, TypeError, RuntimeError)


def _metadata(node: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((node / "zarr.json").read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def _body(group: Path) -> str:
    return str(_metadata(group).get("attributes", {}).get("embodiment", "")).lower()


def bodies(groups: Sequence[Path]) -> list[str]:
    """The `embodiment` attributes that occur, the most common first."""
    return [body for body, _ in Counter(map(_body, groups)).most_common() if body]


class EgoVerseReader:
    """Reads the episodes of one body: `recorded_by`, or else the most common."""

    def __init__(self, path: Path, groups: Sequence[Path], recorded_by: str | None) -> None:
        self.root = path.parent if path in groups else path
        owners = {group: _body(group) for group in groups}
        counts = Counter(body for body in owners.values() if body)
        if not counts:
            raise InputError(f"{path} holds Zarr groups, but none with EgoVerse's `embodiment` attribute.")
        self._body = recorded_by.lower() if recorded_by else counts.most_common(1)[0][0]
        if self._body not in counts:
            raise InputError(f"{path} has no episode by {recorded_by!r}; it has {', '.join(counts)}.")
        self._groups = [group for group in groups if not recorded_by or owners[group] in (self._body, "")]
        own = [group for group in groups if owners[group] == self._body]
        # The fullest of a few, since the first may be half downloaded.
        example = max(own[:16], key=lambda group: len(list(group.iterdir())))
        shapes = {node.name: _metadata(node).get("shape") for node in sorted(example.iterdir())}
        cameras = dict.fromkeys(key.removeprefix("images.") for key in shapes if key.startswith("images."))
        columns = {
            key: Column(math.prod(shape[1:]))
            for key, shape in shapes.items()
            if shape and key != "annotations" and not key.startswith("images.")
        }
        fps = float(_metadata(example)["attributes"].get("fps") or 30)
        self.contents = Contents("egoverse", fps, cameras, columns, self._body)

    def files(self) -> Iterator[str]:
        for group in self._groups:
            yield from walk(group)

    def scan(self, columns: Sequence[str], cameras: Sequence[str]) -> Iterator[Episode | Problem]:
        return in_threads(lambda group: self._episode(group, columns, cameras), self._groups)

    def _episode(self, group: Path, keys: Sequence[str], cameras: Sequence[str]) -> Episode | Problem:
        name, length = group.relative_to(self.root).as_posix(), 0
        try:
            attributes = _metadata(group)["attributes"]
            length = int(attributes["total_frames"])
            if _body(group) != self._body:
                raise Unusable("another body (set `recorded_by` to read it)", _body(group))
            if abs(float(attributes.get("fps") or 30) / self.contents.fps - 1) > 0.02:
                raise Unusable(f"a rate other than {self.contents.fps:g} fps", attributes["fps"])
            # Arrays are padded to a whole chunk.
            columns = as_columns({key: _whole(group / key)[:length] for key in keys}, length, self.contents)
            for camera in cameras:
                stills.decode(bytes(_whole(group / f"images.{camera}")[length - 1 : length][0]))
            default = str(attributes.get("task_description") or attributes.get("task_name") or "").strip()
            texts, text_ids = spans_as_texts(_annotations(group), length, default)
        except Unusable as fault:
            return fault.skip(name, length)
        except FAULTS as error:
            return Unusable("unreadable Zarr group", repr(error)).skip(name, length)
        clips = {camera: Clip("zarr", f"{name}/images.{camera}") for camera in cameras}
        return Episode(name, length, clips, texts, text_ids, columns, family=group.name)


def _whole(path: Path) -> Any:
    """Zarr reads a missing file as zeros, which would pass for a hand that does not move."""
    if not (path / "zarr.json").exists():
        raise Unusable("missing array", path.name)
    if sum(1 for _ in walk(path)) < 2 and "gripper" not in path.name:  # Zarr stores no chunk of only zeros.
        raise Unusable("missing array", f"{path.name} has no data files")
    return stills.open_zarr(path)


def _annotations(group: Path) -> Iterator[tuple[int, int, str]]:
    if _metadata(group / "annotations").get("shape", [0])[0]:
        for cell in stills.open_zarr(group / "annotations")[:]:
            if cell:
                span = json.loads(cell)
                yield int(span["start_idx"]), int(span["end_idx"]), str(span["text"])
