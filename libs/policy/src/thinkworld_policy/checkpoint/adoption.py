"""Fits new data to a checkpoint's contract with its robots, for fine-tuning and evaluation.

The weights have learnt one meaning for each prompt word, camera, channel and scale. New data of a known robot is
therefore expressed in the checkpoint's terms, and never the other way round.
"""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from pydantic import ValidationError

from thinkworld_episodes import (
    Embodiment,
    InputError,
    MixtureConfig,
    Scale,
    Source,
    Statistics,
    preset_names,
    retarget_sources,
)
from thinkworld_episodes.embodiments.profile import Profile
from thinkworld_episodes.opening import reopen
from thinkworld_episodes.sampling.alignment import check_declared_units
from thinkworld_episodes.sampling.scale import scale_of
from thinkworld_episodes.sampling.statistics import by_embodiment, pooled_statistics
from thinkworld_episodes.sampling.units import check_same_units
from thinkworld_policy.checkpoint.folders import first_line
from thinkworld_policy.checkpoint.manifest import Manifest
from thinkworld_policy.checkpoint.records import LOCAL_KEYS

_NUMBERED = re.compile(r"-\d+$")
"""How `open_sources` tells apart embodiments of one name."""
_GENERIC_SETUPS = "a robot", "a single robot arm", "a robot with two arms"


def adopt(
    manifest: Manifest, sources: Sequence[Source], mixture_config: MixtureConfig, *, retarget: bool = False
) -> tuple[Manifest, list[Source], MixtureConfig]:
    """Prepares a checkpoint and new data for each other. It needs no weights.

    A robot that the checkpoint knows keeps its embodiment and its scales, and only its allowed ranges widen. Any
    other robot is added under a name that the checkpoint does not have.

    Args:
        manifest: The checkpoint's.
        sources: From `open_sources`.
        mixture_config: The new run's.
        retarget: Whether to apply the sources' `retarget` settings, as training does.

    Returns:
        The manifest to give the model; the sources, in the same order and in the checkpoint's terms; and the
        mixture's settings with the checkpoint's `history_frames` and `max_side`.

    Raises:
        InputError: If a known robot's data is in other units.
    """
    embodiments, inherited = dict(manifest.embodiments), dict(manifest.statistics)
    added: dict[Embodiment, Embodiment] = {}
    adopted = []
    for opened in sources:
        source = _read_as_in_training(opened, manifest)
        known = _same_robot(manifest, source)
        if known is not None:
            check_declared_units(known, source.embodiment, ("The checkpoint", source.name))
        if known is not None and _fits(known, source):
            adopted.append(_in_terms_of(known, source, manifest))
            continue
        # A known robot with other cameras or another rate is a new embodiment, with the old words and scales.
        wanted = source.embodiment if known is None else _variant(known, source.embodiment)
        if wanted not in added:
            name = _free_name(wanted.name, embodiments)
            embodiments[name] = added[wanted] = wanted.model_copy(update={"name": name})
            if known is not None and known.name in manifest.statistics:
                inherited[name] = manifest.statistics[known.name]
        adopted.append(source.as_embodiment(added[wanted]))

    # One size serves all the checkpoint's robots, so it changes only for a run that has none of them and asks.
    has_known = any(source.embodiment.name in manifest.embodiments for source in adopted)
    max_side = manifest.max_side if has_known else mixture_config.max_side or manifest.max_side
    config = mixture_config.model_copy(
        update={"history_frames": manifest.prompt.history_frames, "max_side": max_side}
    )

    if retarget:
        adopted = retarget_sources(adopted, config)
    statistics = dict(manifest.statistics)
    for name, group in by_embodiment(adopted).items():
        old = inherited.get(name, Statistics())
        statistics[name] = _extended(old, pooled_statistics(group, config, old.channels), group)

    robots = {source.embodiment.name for source in adopted if source.demonstrates}
    default = manifest.default_embodiment
    if robots:
        default = robots.pop() if len(robots) == 1 else None
    changes = {"embodiments": embodiments, "statistics": statistics, "max_side": max_side}
    return manifest.model_copy(update=changes | {"default_embodiment": default}), adopted, config


def _read_as_in_training(source: Source, manifest: Manifest) -> Source:
    """Applies the embodiment file that the checkpoint was trained with, to a dataset that is laid out alike.

    Such a file may choose columns or rename channels, without which the robot would not be recognised.
    """
    own = source.profile
    if source.config.embodiment or own is None:
        return source
    for reading in manifest.readings.values():
        if stored := reading.profiles.get(source.declared):
            # The URDF and the calibration stay this run's, unless the file takes recorded poses in their place.
            local = set() if stored.get("wrists") else set(LOCAL_KEYS)
            fields = {key: value for key, value in stored.items() if key not in LOCAL_KEYS}
            fields |= own.model_dump(include=local)
            fields |= source.config.model_dump(
                include={"fps", "up", "joint_unit", "to_robot_frame"}, exclude_none=True
            )
            try:
                return reopen(source, Profile.model_validate(fields))
            except (InputError, ValidationError) as error:
                note = (
                    f"the checkpoint's embodiment {stored.get('name')} does not fit it: {first_line(error)}"
                )
                source = replace(source, notes=(*source.notes, note))
    return source


def _same_robot(manifest: Manifest, source: Source) -> Embodiment | None:
    """The checkpoint's embodiment that is most like the source's, among those of the same robot."""
    own = source.embodiment
    candidates = [
        known
        for known in manifest.embodiments.values()
        if known.human == own.human and _has_channels(known, own) and _is_named_alike(known, source, manifest)
    ]
    return max(
        candidates,
        key=lambda known: (
            _fits(known, source),
            _base_name(known) == _base_name(own),
            len(known.cameras),
            known.setup == own.setup,
            known.name == own.name,
        ),
        default=None,
    )


def _has_channels(known: Embodiment, own: Embodiment) -> bool:
    return set(known.state_names) == set(own.state_names) and set(known.action_names) == set(own.action_names)


def _is_named_alike(known: Embodiment, source: Source, manifest: Manifest) -> bool:
    """Whether the names point to one robot. Channel names alone do not: many robots have `action_0`."""
    control = source.embodiment.control
    if control and known.control and control != known.control:
        return False
    if _base_name(known) == _base_name(source.embodiment):
        return True
    if source.config.embodiment or not known.action_names:
        return False
    # The checkpoint may have been trained with an embodiment file or a preset that this run does not name.
    if known.name in manifest.readings:
        return source.robot_type in manifest.readings[known.name].robot_types
    # Version 1 did not record the robot type, but such an embodiment has words that no dataset would give it.
    both_presets = {_base_name(known), _base_name(source.embodiment)} <= set(preset_names())
    has_own_words = known.control is not None or known.setup not in _GENERIC_SETUPS
    return has_own_words and not both_presets and _fits(known, source)


def _base_name(embodiment: Embodiment) -> str:
    return _NUMBERED.sub("", embodiment.name)


def _fits(known: Embodiment, source: Source) -> bool:
    """Whether the source can be read as this embodiment, given that it has the same channels."""
    own = source.embodiment
    has_cameras = set(known.cameras) <= set(own.cameras)
    same_rate = abs(known.fps - own.fps) <= 0.01 * known.fps and round(own.fps * known.horizon) == known.steps
    return has_cameras and same_rate and (known.hands == own.hands or bool(source.why_no_wrists))


def _in_terms_of(known: Embodiment, source: Source, manifest: Manifest) -> Source:
    own, notes = source.embodiment, list(source.notes)
    if source.profile and own.horizon != known.horizon:
        # The index holds each frame's future frame and valid windows, which depend on the horizon.
        source = reopen(source, source.profile.model_copy(update={"horizon": known.horizon}))
    if unused := [camera for camera in own.cameras if camera not in known.cameras]:
        notes.append(
            f"the checkpoint was trained without the cameras {', '.join(unused)}, so they are not used"
        )
    if source.config.embodiment and (own.setup, own.control) != (known.setup, known.control):
        notes.append(f"the prompt keeps the checkpoint's words for this robot: {known.setup!r}")

    source = source.as_embodiment(known)
    config = source.config
    statistics = manifest.statistics.get(known.name, Statistics())
    if known.name in manifest.acts_for and known.state_names and statistics.state is None:
        notes.append("the checkpoint was trained without this robot's state, so it is withheld")
        config = config.model_copy(update={"withhold": (*config.withhold, "state")})
    return replace(source, config=config, notes=tuple(notes))


def _variant(known: Embodiment, own: Embodiment) -> Embodiment:
    kept = known.model_dump(include={"setup", "control", "state_names", "action_names"})
    return own.model_copy(update=kept | {"name": _base_name(known)})


def _free_name(name: str, taken: dict[str, Embodiment]) -> str:
    free, number = name, 1
    while free in taken:
        number += 1
        free = f"{_NUMBERED.sub('', name)}-{number}"
    return free


def _extended(old: Statistics, new: Statistics, sources: Sequence[Source]) -> Statistics:
    """The old scales, with ranges that also allow the new data."""
    embodiment, owners = sources[0].embodiment, ("The checkpoint", ", ".join(s.name for s in sources[:3]))
    state, extensions = old.state or new.state, old.state_extensions
    if old.state and new.state:
        widest = old.state_scales[-1]
        check_same_units((widest.limits, new.state.limits), owners, embodiment.state_names)
        wider = scale_of(np.minimum(widest.low, new.state.low), np.maximum(widest.high, new.state.high))
        if wider != widest:
            extensions = (*extensions, wider)
    if old.actions and new.actions:
        check_same_units((old.actions.limits, new.actions.limits), owners, embodiment.action_names)
    return Statistics(
        state=state,
        actions=_widened(old.actions, new.actions),
        channels=old.channels or new.channels,
        offsets=_widened(old.offsets, new.offsets),
        state_extensions=extensions,
    )


def _widened(old: Scale | None, new: Scale | None) -> Scale | None:
    return old.widened(new) if old and new else old or new
