"""Checks what a profile says of a dataset against the recorded values, which names and widths cannot settle."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.spatial.transform import Rotation

from thinkworld_episodes.config import SourceConfig
from thinkworld_episodes.embodiments.channels import Channels
from thinkworld_episodes.embodiments.layout import Layout
from thinkworld_episodes.embodiments.poses import RecordedPose
from thinkworld_episodes.embodiments.profile import Profile
from thinkworld_episodes.errors import InputError
from thinkworld_episodes.readers.contract import Contents, Episode, Problem, Reader

# A layout is chosen by this many episodes, among the first `LOOKED_AT` things that a scan yields.
PREVIEWED, LOOKED_AT = 12, 200
UNKNOWN_GRIPPER = "gripper_unknown"
AXES = "xyz"


class Preview:
    """The first few episodes of a source, read without their images."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._episodes: dict[tuple[str, ...], list[Episode]] = {}

    def episodes(self, keys: Iterable[str]) -> list[Episode]:
        wanted = tuple(sorted(set(keys)))
        if wanted not in self._episodes:
            found = islice(self._reader.scan(wanted, ()), LOOKED_AT)
            whole = (item for item in found if isinstance(item, Episode) and item.length)
            self._episodes[wanted] = list(islice(whole, PREVIEWED))
        return self._episodes[wanted]


def range_fault(profile: Profile, contents: Contents, preview: Preview) -> str | None:
    """Says which of `match.ranges` most previewed episodes lie outside, if any."""
    if not profile.match.ranges:
        return None
    episodes = preview.episodes(Channels(list(profile.match.ranges), contents.columns).keys)
    faults = [fault for episode in episodes if (fault := _outside_ranges(profile, contents, episode))]
    return faults[0] if 2 * len(faults) > len(episodes) else None


def _outside_ranges(profile: Profile, contents: Contents, episode: Episode) -> str | None:
    for selection, (low, high) in profile.match.ranges.items():
        channels = Channels([selection], contents.columns)
        if episode.length and set(channels.keys) <= set(episode.columns):
            values = channels.take(episode.columns, episode.length)
            if (values < low).any() or (values > high).any():
                return f"{selection} spans {_span(values)}, not {low:g} to {high:g}"
    return None


def _span(values: NDArray[Any]) -> str:
    return f"{np.nanmin(values):.3g} to {np.nanmax(values):.3g}"


def settled(layout: Layout, preview: Preview, config: SourceConfig) -> tuple[Profile, list[str]]:
    """Gives the profile with the gripper's convention and the up axis that the values show, and notes on them.

    Raises:
        InputError: The user named an embodiment whose gripper conventions all contradict the values.
    """
    profile, notes = layout.profile, []
    if _claims_gripper(layout):
        episodes = preview.episodes(layout.state.keys + layout.actions.keys)
        *names, claimed = layout.embodiment.action_names
        faults = {
            name: [fault for episode in episodes if (fault := _gripper_fault(layout, name, episode))]
            for name in (claimed, *profile.gripper.conventions)
        }
        best = min(faults, key=lambda name: len(faults[name]))
        if 2 * len(faults[best]) > len(episodes):
            known = " nor ".join(
                f"{opened:g} open and {closed:g} closed"
                for opened, closed in profile.gripper.conventions.values()
            )
            cause = f"its gripper commands are neither {known}: {faults[best][0]}"
            if config.embodiment:
                raise InputError(
                    f"{config.path} does not fit {config.embodiment}: {cause}."
                    " Give the last of `action_names` another name, in an embodiment file."
                )
            best = UNKNOWN_GRIPPER
            notes.append(f"{cause}. They train as {best!r}, which no simulator takes")
        profile = profile.model_copy(update={"action_names": (*names, best)})
    if profile.head and profile.wrists and profile.up is None:
        head = RecordedPose(profile.head, layout.contents.columns)
        poses = [head.take(episode.columns, episode.length) for episode in preview.episodes(head.keys)]
        if up := measure_up(np.concatenate([np.empty((0, 7)), *poses])):
            profile = profile.model_copy(update={"up": up, "check_up": True})
    return profile, notes


def _claims_gripper(layout: Layout) -> bool:
    names = layout.embodiment.action_names
    return bool(names) and names[-1] in layout.profile.gripper.conventions


def _gripper_fault(layout: Layout, convention: str, episode: Episode) -> str | None:
    """Says how an episode's last action channel contradicts a convention, if it does."""
    gripper = layout.profile.gripper
    opened, closed = gripper.conventions[convention]
    commands = layout.actions.take(episode.columns, episode.length)[:, -1]
    if not len(commands) or not np.isfinite(commands).all():
        return None
    closure = (commands - opened) / (closed - opened)
    is_closing, is_opening = closure > 0.5, closure < 0.5
    # Commands of 0 and 1 lie within -1 to 1 too, but never reach its open half.
    is_one_sided = np.ptp(closure) > 0.4 and not (is_closing.any() and is_opening.any())
    if closure.min() < -0.25 or closure.max() > 1.25 or is_one_sided:
        return f"they span {_span(commands)}"
    if gripper.finger in layout.embodiment.state_names and is_closing.any() and is_opening.any():
        state = layout.state.take(episode.columns, episode.length)
        finger = state[:, layout.embodiment.state_names.index(gripper.finger)] / gripper.travel
        is_a_finger = finger.min() > -0.25 and finger.max() < 1.25
        if is_a_finger and finger[is_closing].mean() > finger[is_opening].mean() + 0.25:
            return f"the fingers open on {closed:g}"
    return None


def measure_up(head: NDArray[np.float64]) -> str | None:
    """Finds the axis against gravity from `[frames, 7]` head poses, or gives None if they leave a doubt.

    People turn and nod, but hold the line through their ears level. If the head has turned, only the
    vertical axis has stayed perpendicular to that line, and the top of the head tells its sign.
    """
    rightward, upward = _head_axes(head)
    if len(rightward) < 2 or np.linalg.norm(rightward.std(axis=0)) < 0.1:
        return None
    tilts = np.sqrt(np.mean(rightward**2, axis=0))
    best, second = np.argsort(tilts)[:2]
    height = upward[:, best].mean()
    if tilts[best] > min(0.2, tilts[second] / 2.5) or tilts[second] < 0.1 or abs(height) < 0.3:
        return None
    return f"{'+' if height > 0 else '-'}{AXES[best]}"


def _head_axes(head: NDArray[np.float64]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """The camera's +x and -y axes in each measured frame."""
    quaternions = head[np.isfinite(head).all(axis=1), 3:]
    matrices = Rotation.from_quat(quaternions).as_matrix() if len(quaternions) else np.empty((0, 3, 3))
    return matrices[:, :, 0], -matrices[:, :, 1]


def _is_level(head: NDArray[np.float64], up: str) -> bool:
    rightward, upward = _head_axes(head)
    axis, sign = AXES.index(up[1]), float(f"{up[0]}1")
    return not len(upward) or (
        np.median(np.abs(rightward[:, axis])) < 0.35 and sign * upward[:, axis].mean() > 0
    )


def screened(items: Iterable[Episode | Problem], layout: Layout) -> Iterator[Episode | Problem]:
    """Holds every episode to the conventions that the first few settled, since a merged dataset may mix them."""
    profile, claims_gripper = layout.profile, _claims_gripper(layout)
    for item in items:
        if isinstance(item, Problem):
            yield item
            continue
        fault = _outside_ranges(profile, layout.contents, item)
        if claims_gripper and (wrong := _gripper_fault(layout, layout.embodiment.action_names[-1], item)):
            fault = f"gripper commands: {wrong}"
        if fault:
            yield Problem("values in another convention", item.name, fault, item.listed_frames or item.length)
        elif (
            profile.check_up
            and profile.up
            and layout.head
            and not _is_level(layout.head.take(item.columns, item.length), profile.up)
        ):
            yield Problem(f"the head is not upright along {profile.up}, so no wrist target", item.name)
            yield replace(item, columns=_without(item.columns, layout.head.keys))
        else:
            yield item


def _without(columns: Mapping[str, NDArray[Any]], keys: Sequence[str]) -> dict[str, NDArray[Any]]:
    return {key: np.full(values.shape, np.nan) if key in keys else values for key, values in columns.items()}
