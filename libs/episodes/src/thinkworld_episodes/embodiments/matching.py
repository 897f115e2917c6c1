"""Chooses the embodiment of a dataset: the one named, else a preset that it matches, else a generic one."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from thinkworld_episodes.config import SourceConfig
from thinkworld_episodes.embodiments.channels import Channels
from thinkworld_episodes.embodiments.conventions import Preview, range_fault, settled
from thinkworld_episodes.embodiments.layout import Layout
from thinkworld_episodes.embodiments.profile import Match, Profile, load_profiles, preset_names
from thinkworld_episodes.errors import InputError
from thinkworld_episodes.readers.contract import Contents, Reader


class Choice(NamedTuple):
    layout: Layout
    how: str
    """A few words on how it was chosen."""
    notes: list[str]
    """What the recorded values contradicted."""


def choose_layout(config: SourceConfig, reader: Reader) -> Choice:
    """Chooses the first layout that fits both what the source declares and the values of its first episodes."""
    contents, preview, named = reader.contents, Preview(reader), config.embodiment
    if named:
        candidates, how = _named_layouts(named, config, contents), "embodiment {}"
    else:
        presets = _matching_presets(config, contents)
        preset = next((profile for profile in presets if not range_fault(profile, contents, preview)), None)
        candidates = [preset or _generic(contents)]
        how = "preset {}" if preset else "no preset matches, so a generic embodiment"
    is_preset = not named or not Path(named).expanduser().is_file()
    faults = []
    for candidate in candidates:
        fps = _rate(candidate, config, contents)
        try:
            profile = _overridden(candidate, config).model_copy(update={"fps": fps})
            if fault := range_fault(profile, contents, preview):
                raise InputError(fault)
            layout = Layout(_in_named_order(profile, contents) if is_preset else profile, contents)
        except InputError as error:
            faults.append(error)
            continue
        profile, notes = settled(layout, preview, config)
        if profile != layout.profile:
            layout = Layout(profile, contents)
        measured = f" (up is {profile.up} by the head's motion)" if profile.check_up else ""
        return Choice(layout, how.format(profile.name) + measured, notes)
    raise InputError(f"{config.path} does not fit {named or 'these settings'}: {faults[0]}.")


def _named_layouts(named: str, config: SourceConfig, contents: Contents) -> list[Profile]:
    """A preset's layouts are for certain formats and widths. A user's file applies to whatever it fits."""

    def misfit(profile: Profile) -> tuple[bool, bool]:
        match = profile.match.model_copy(update={"maker": ""})
        return not _declares(match, contents), not fnmatchcase(contents.format, match.format)

    profiles = sorted(load_profiles(named), key=misfit)
    candidates = [profile for profile in profiles if _widths_fit(profile.match, contents)]
    if not candidates:
        wanted = " and ".join(f"{key} of {width}" for key, width in profiles[0].match.columns.items())
        raise InputError(f"{config.path} does not fit {named}, which needs {wanted} channels.")
    return candidates


def _generic(contents: Contents) -> Profile:
    name = re.sub(r"\W+", "_", contents.robot_type.lower()).strip("_")
    # It must not pass for a preset of that name, whose channels may differ.
    if any(
        profile.name == name and fnmatchcase(contents.format, profile.match.format) for profile in _presets()
    ):
        name += "_generic"
    return Profile(name=name or "robot")


def _rate(profile: Profile, config: SourceConfig, contents: Contents) -> float | None:
    """Gives the rate that replaces the source's own, if any. A rate that nobody states is never guessed."""
    if config.fps or profile.fps or contents.fps:
        return config.fps or profile.fps
    if config.embodiment and profile.usual_fps:
        return profile.usual_fps
    remedy = "set `fps` in the source's settings or in an embodiment file"
    if profile.usual_fps:
        remedy += f", or name the embodiment `{profile.name}` for its usual {profile.usual_fps:g} Hz"
    raise InputError(f"{config.path} does not state its rate: {remedy}.")


def _in_named_order(profile: Profile, contents: Contents) -> Profile:
    """A preset picks channels by index. Where a column has its names in another order, the names decide."""
    layout, moved = Layout(profile.model_copy(update={"urdf": None}), contents), {}
    for channels, wanted in ((layout.state, profile.state_names), (layout.actions, profile.action_names)):
        if wanted and len(channels.keys) == 1:
            stored = contents.columns[channels.keys[0]].names
            if stored != wanted and sorted(stored) == sorted(wanted):
                moved[channels.keys[0]] = dict(zip(stored, map(stored.index, wanted), strict=True))
    if not moved:
        return profile

    def reordered(selections: Sequence[str]) -> tuple[str, ...]:
        result: list[str] = []
        for selection in selections:
            channels = Channels([selection], contents.columns)
            key = channels.keys[0]
            result += (
                [f"{key}[{moved[key][name]}]" for name in channels.names] if key in moved else [selection]
            )
        return tuple(result)

    changes = {
        "state": reordered(layout.state.selections),
        "actions": reordered(layout.actions.selections),
        "wrists": tuple(pose.model_copy(update={"pose": reordered(pose.pose)}) for pose in profile.wrists),
        "arms": tuple(arm.model_copy(update={"positions": reordered(arm.positions)}) for arm in profile.arms),
    }
    return profile.model_copy(update=changes)


@cache
def _presets() -> list[Profile]:
    """Those for one maker come before their family's."""
    profiles = [profile for name in preset_names() for profile in load_profiles(name)]
    return sorted(profiles, key=lambda profile: not profile.match.maker)


def _matching_presets(config: SourceConfig, contents: Contents) -> Iterator[Profile]:
    for profile in _presets():
        if _declares(profile.match, contents) and _widths_fit(profile.match, contents):
            # The URDF and the user's cameras are checked later, so that a fault is not a silent mismatch.
            bare: dict[str, Any] = {"urdf": None, "fps": 1}
            bare |= {"cameras": (), "wrist_cameras": None} if config.cameras else {}
            with suppress(InputError):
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
        include={"cameras", "joint_unit", "up", "to_robot_frame"}, exclude_none=True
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
    if config.to_robot_frame and not (profile.wrists or profile.arms):
        raise InputError(f"`to_robot_frame` needs wrist poses, and {profile.name} has none")
    if config.up and not profile.head:
        raise InputError(f"`up` needs an embodiment with a [head], and {profile.name} has none")
    return profile.model_copy(update=changes)
