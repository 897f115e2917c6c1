"""Chooses the embodiment of a dataset: the one named, else a preset that it matches, else a generic one."""

import re
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Any

from thinkworld_episodes.config import SourceConfig
from thinkworld_episodes.embodiments.layout import Layout
from thinkworld_episodes.embodiments.profile import Match, Profile, load_profiles, preset_names
from thinkworld_episodes.errors import InputError
from thinkworld_episodes.readers.contract import Contents


def choose_layout(config: SourceConfig, contents: Contents) -> tuple[Layout, str]:
    """The layout, and a few words on how it was chosen."""
    named = config.embodiment
    if named:
        # A preset's layouts are for certain formats and widths. A user's file applies to whatever it fits.
        profiles = load_profiles(named)
        candidates = [p for p in profiles if _widths_fit(p.match, contents)]
        if not candidates:
            wanted = " and ".join(f"{key} of {width}" for key, width in profiles[0].match.columns.items())
            raise InputError(f"{config.path} does not fit {named}, which needs {wanted} channels.")
        candidates.sort(key=lambda profile: not _declares(profile.match, contents))
        how = f"embodiment {candidates[0].name}"
    else:
        candidates = list(_matching_presets(config, contents))[:1]
        how = f"preset {candidates[0].name}" if candidates else "no preset matches, so a generic embodiment"
        name = re.sub(r"\W+", "_", contents.robot_type.lower()).strip("_")
        # It must not pass for the preset of that name, whose channels may differ.
        candidates = candidates or [
            Profile(name=f"{name}_generic" if name in preset_names() else name or "robot")
        ]
    errors = []
    for profile in candidates:
        try:
            return Layout(_overridden(profile, config), contents), how
        except ValueError as error:
            errors.append(error)
    raise InputError(f"{config.path} does not fit {named or 'these settings'}: {errors[0]}.")


@cache
def _presets() -> list[Profile]:
    """Those for one maker come before their family's."""
    profiles = [profile for name in preset_names() for profile in load_profiles(name)]
    return sorted(profiles, key=lambda profile: not profile.match.maker)


def _matching_presets(config: SourceConfig, contents: Contents) -> Iterator[Profile]:
    for profile in _presets():
        if _declares(profile.match, contents) and _widths_fit(profile.match, contents):
            # The URDF and the user's cameras are checked later, so that a fault is not a silent mismatch.
            bare = {"urdf": None} | ({"cameras": (), "wrist_cameras": None} if config.cameras else {})
            with suppress(ValueError):
                Layout(profile.model_copy(update=bare), contents)
                yield profile


def _widths_fit(match: Match, contents: Contents) -> bool:
    return all(
        key in contents.columns and contents.columns[key].width == n for key, n in match.columns.items()
    )


def _declares(match: Match, contents: Contents) -> bool:
    names = {key: " ".join(column.names).lower() for key, column in contents.columns.items()}
    return (
        fnmatchcase(contents.format, match.format)
        and any(fnmatchcase(contents.robot_type.lower(), pattern) for pattern in match.robot_type)
        and contents.robot_type.lower().startswith(match.maker)
        and all(fnmatchcase(names.get(key, ""), pattern) for key, pattern in match.names.items())
        and (match.camera_size is None or match.camera_size in contents.cameras.values())
    )


def _overridden(profile: Profile, config: SourceConfig) -> Profile:
    changes: dict[str, Any] = config.model_dump(
        include={"cameras", "fps", "joint_unit", "up"}, exclude_none=True
    )
    if config.cameras:
        changes["optional_cameras"] = ()
    if config.urdf:
        changes["urdf"] = str(Path(config.urdf).expanduser().absolute())
    if config.calibration:
        changes["calibration"] = tuple(str(Path(file).expanduser().absolute()) for file in config.calibration)
    if (config.urdf or config.calibration) and not profile.arms:
        raise InputError(
            f"`urdf` and `calibration` need an embodiment with [[arms]], and {profile.name} has none"
        )
    if config.up and not profile.head:
        raise InputError(f"`up` needs an embodiment with a [head], and {profile.name} has none")
    return profile.model_copy(update=changes)
