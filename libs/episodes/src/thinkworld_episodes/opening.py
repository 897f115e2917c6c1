"""From a path to a source: find the files, pick the reader and the embodiment, open the index."""

import hashlib
import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from thinkworld_episodes.config import SourceConfig
from thinkworld_episodes.embodiments.channels import distinct
from thinkworld_episodes.embodiments.profile import Profile
from thinkworld_episodes.errors import InputError
from thinkworld_episodes.files import lfs_pointers, walk
from thinkworld_episodes.hub import hub_dataset, local_path
from thinkworld_episodes.media.clips import ImageReader
from thinkworld_episodes.readers.contract import Contents
from thinkworld_episodes.sampling.alignment import aligned
from thinkworld_episodes.source import Source
from thinkworld_episodes.types import Embodiment

if TYPE_CHECKING:
    from thinkworld_episodes.readers.detection import Survey

SourceLike = SourceConfig | str | Path
# The settings that only some of our readers use, and those readers' formats.
FORMAT_SETTINGS = {
    "media": ["questions"],
    "recorded_by": ["egoverse"],
    "split": ["rlds", "robomimic"],
    "orientation": ["libero"],
    "jpeg_channels": ["act"],
}


def as_config(source: SourceLike) -> SourceConfig:
    return source if isinstance(source, SourceConfig) else SourceConfig(path=str(source))


def survey(config: SourceConfig, download_limit: float = math.inf) -> "Survey":
    """Finds a source's files, downloading them if need be, and tells their format."""
    if not all(
        find_spec(module) for module in ("av", "pyarrow", "h5py", "scipy", "filelock", "google_crc32c")
    ):
        raise ModuleNotFoundError("Reading datasets needs the codecs: install thinkworld-episodes[readers].")
    from thinkworld_episodes.readers.detection import Survey

    return Survey(local_path(config.path, download_limit), detect=config.reader is None)


def robots_among(configs: Sequence[SourceConfig]) -> list[SourceConfig]:
    """Picks the datasets that a robot recorded, without indexing them. Videos and questions are not."""
    return [config for config in configs if survey(config).holds_a_robot()]


def _check_settings(config: SourceConfig, source_format: str) -> None:
    for key, formats in FORMAT_SETTINGS.items():
        if getattr(config, key) and source_format not in formats and config.reader is None:
            raise InputError(
                f"`{key}` is for {' and '.join(formats)} sources, and {config.path} is {source_format}: remove it."
            )


def open_unchecked(
    config: SourceConfig, found: "Survey", profile: Profile | None = None
) -> tuple[Source, Contents]:
    """Opens a source that may have nothing usable."""
    from thinkworld_episodes.embodiments.layout import Layout
    from thinkworld_episodes.embodiments.matching import choose_layout
    from thinkworld_episodes.indexing.scanning import index_source

    try:
        reader = found.reader(config)
    except (InputError, OSError):
        if pointers := lfs_pointers(walk(found.path)):
            raise InputError(f"{pointers}.") from None
        raise
    contents = reader.contents
    _check_settings(config, contents.format)
    notes = found.notes()
    if profile is None:
        layout, match, doubts = choose_layout(config, reader)
        notes += doubts
    else:
        layout, match = Layout(profile, contents), f"embodiment {profile.name}"
    columns = sorted((key, column.width, column.names) for key, column in contents.columns.items())
    declared = json.dumps([contents.robot_type, float(contents.fps or layout.embodiment.fps), columns])
    layout, index = index_source(found.path, reader, layout, config)
    embodiment = layout.embodiment
    if contents.fps not in (None, embodiment.fps) and not config.fps:
        notes.append(
            f"it declares {contents.fps:g} fps, but is read at the {embodiment.fps:g} of {embodiment.name}"
        )
    up = None
    if layout.head and (axis := layout.profile.up):
        up = tuple(float(f"{axis[0]}1") if name == axis[1] else 0.0 for name in "xyz")
    hub = hub_dataset(config.path)
    source = Source(
        name=hub["id"] if hub else found.name + (f"/{config.recorded_by}" if config.recorded_by else ""),
        format=contents.format,
        embodiment=embodiment,
        config=config,
        root=reader.root,
        index=index,
        match=match,
        up=up,
        why_no_wrists=layout.why_no_wrists,
        notes=tuple(notes),
        image_reader=reader if isinstance(reader, ImageReader) else None,
        robot_type=contents.robot_type,
        profile=layout.profile,
        declared=hashlib.sha256(declared.encode()).hexdigest()[:12],
    )
    return source, contents


def refusal(source: Source) -> str:
    """Why a source feeds nothing."""
    if source.episodes:
        return "; ".join(f"no {target} ({why})" for target, why in source.lacks.items())
    return source.problems[0] if source.problems else "it lists no episodes"


def _usable(source: Source) -> Source:
    if not source.targets:
        raise InputError(
            f"{source.config.path} has nothing to train on: {refusal(source)}. Mend that, or leave it out."
        )
    return source


def open_source(source: SourceLike) -> Source:
    """Opens a folder, a file or a hub dataset. Raises `InputError` if nothing in it is usable."""
    config = as_config(source)
    return _usable(open_unchecked(config, survey(config))[0])


def reopen(source: Source, profile: Profile) -> Source:
    """Reads a source's files again with another profile. It keeps its name and its notes."""
    reopened = _usable(open_unchecked(source.config, survey(source.config), profile)[0])
    return replace(reopened, name=source.name, notes=tuple(dict.fromkeys((*source.notes, *reopened.notes))))


def open_sources(configs: Iterable[SourceLike]) -> list[Source]:
    """Opens several sources, so that names are distinct and only equal embodiments share one.

    A collection, such as a folder of LeRobot datasets, gives a source for each usable member.
    """
    sources = aligned([source for config in configs for source in _members(as_config(config))])
    embodiments: list[Embodiment] = list(dict.fromkeys(source.embodiment for source in sources))
    names = distinct([embodiment.name for embodiment in embodiments], "-")
    renamed = {
        embodiment: embodiment.model_copy(update={"name": name})
        for embodiment, name in zip(embodiments, names, strict=True)
    }
    return [
        replace(source, name=name, embodiment=renamed[source.embodiment])
        for source, name in zip(sources, distinct([source.name for source in sources], "-"), strict=True)
    ]


def _members(config: SourceConfig) -> list[Source]:
    found = survey(config)
    parts = found.parts(config)
    if len(parts) < 2:
        return [_usable(open_unchecked(config, found)[0])]
    members, refused = [], found.notes() if parts[0].path != config.path else []
    for part in parts:
        try:
            members.append(
                _usable(open_unchecked(part, found if part.path == config.path else survey(part))[0])
            )
        except InputError as error:
            refused.append(f"skipped from its collection: {error}")
    if not members:
        raise InputError(f"{config.path} has nothing to train on; {refused[-1]}")
    members[0] = replace(members[0], notes=(*members[0].notes, *refused))
    if config.weight is None:
        return members
    total = sum(math.sqrt(member.hours) for member in members)
    weights = [config.weight * math.sqrt(member.hours) / total for member in members]
    return [
        replace(member, config=member.config.model_copy(update={"weight": weight}))
        for member, weight in zip(members, weights, strict=True)
    ]
