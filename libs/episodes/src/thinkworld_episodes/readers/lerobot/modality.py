"""Which columns are the state and the actions: as GR00T's `meta/modality.json` says, or by their names."""

import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from pydantic import BaseModel, ValidationError

from thinkworld_episodes.errors import InputError
from thinkworld_episodes.files import parse_json, read_text
from thinkworld_episodes.readers.contract import Column, Vector

STATE_COLUMN = re.compile(r"(observations?[./])?states?[./_].+", re.IGNORECASE)
ACTION_COLUMN = re.compile(
    r"(?!observation|annotation|prev|last|next)(.+[./_])?actions?([./_].+)?", re.IGNORECASE
)
NOT_A_CHANNEL = re.compile(r"(is_pad|mask|valid|time|timestamps?|index|_id)$", re.IGNORECASE)
NUMBERED = re.compile(r"(motor|state|action|dim)_?\d+", re.IGNORECASE)
INSTRUCTION_WORDS = ("task_description", "instruction", "task", "action")


class Entry(BaseModel):
    original_key: str | None = None


class Group(Entry):
    start: int
    end: int


class Modality(BaseModel):
    """The parts of the file that we use. Its rotation types name no unit, so they give no wrist poses."""

    state: dict[str, Group] = {}
    action: dict[str, Group] = {}
    video: dict[str, Entry] = {}
    annotation: dict[str, Entry] | None = None

    def camera_keys(self) -> dict[str, str]:
        """Feature keys by the file's camera names."""
        return {
            name: entry.original_key or f"observation.images.{name}" for name, entry in self.video.items()
        }

    def instruction_column(self) -> str | None:
        """The column that holds each row's index into the task table. Others hold such marks as validity."""
        for word in INSTRUCTION_WORDS:
            for name, entry in (self.annotation or {}).items():
                if word in name and "validity" not in name:
                    return entry.original_key or f"annotation.{name}"
        return None


def read_modality(root: Path) -> Modality:
    """The dataset's `meta/modality.json`, or an empty one if it has none."""
    path = root / "meta/modality.json"
    if not path.exists():
        return Modality()
    try:
        return Modality.model_validate(parse_json(read_text(path), path))
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"{'.'.join(map(str, first['loc'])) or 'the file'}: {first['msg']}") from None


def grouped(groups: Mapping[str, Group], default_key: str, columns: Mapping[str, Column]) -> Vector | None:
    """The channels that the groups cover, each once and in the dataset's order, whatever the file's is."""
    slices = []
    for label, group in groups.items():
        key = group.original_key or default_key
        if key not in columns:
            raise InputError(f"{label} is in the column {key!r}, which info.json does not declare")
        width = columns[key].width
        # GR00T takes a scalar column whole, whatever its slice says.
        start, end = (0, 1) if width == 1 else (group.start, group.end)
        if not 0 <= start <= end <= width:
            raise InputError(f"{label} is {key}[{start}:{end}], but that column has {width} channels")
        slices.append((list(columns).index(key), start, end, key, label))
    parts, taken = [], Counter[str]()
    for _, start, end, key, label in sorted(slices):
        if channels := range(max(start, taken[key]), end):
            parts.append((label, key, channels))
            taken[key] = end
    return _vector(parts, columns)


def split_columns(pattern: re.Pattern[str], columns: Mapping[str, Column]) -> list[str]:
    """The columns whose names make them a part of the state or of the actions, such as `action.joints`."""
    return [key for key in columns if pattern.fullmatch(key) and not NOT_A_CHANNEL.search(key)]


def joined(keys: list[str], columns: Mapping[str, Column]) -> Vector | None:
    """Whole columns, end to end."""
    return _vector([(key, key, range(columns[key].width)) for key in keys], columns)


def _vector(parts: list[tuple[str, str, range]], columns: Mapping[str, Column]) -> Vector | None:
    """Channels keep the dataset's own names, which its robot uses too, unless those are mere numbers."""
    named = []
    for label, key, channels in parts:
        own = columns[key].names
        if own and not all(map(NUMBERED.fullmatch, own)):
            named += [(label, own[channel]) for channel in channels]
        elif len(channels) == 1:
            named.append((label, label))
        else:
            named += [(label, f"{label}_{number}") for number in range(len(channels))]
    if not named:
        return None
    uses = Counter(name for _, name in named)
    return Vector(
        selections=tuple(
            key if len(channels) == columns[key].width else f"{key}[{channels.start}:{channels.stop}]"
            for _, key, channels in parts
        ),
        names=tuple(name if uses[name] == 1 else f"{label}.{name}" for label, name in named),
        parts={label: len(channels) for label, _, channels in parts},
    )
