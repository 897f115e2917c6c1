"""A source under a robot's embodiment: its own images, with the states and commands of that robot."""

import hashlib
import json
import shutil
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thinkworld_episodes.config import MixtureConfig, RetargetConfig
from thinkworld_episodes.embodiments.poses import nearest_frames
from thinkworld_episodes.errors import InputError
from thinkworld_episodes.indexing.cache import cache_folder, digest
from thinkworld_episodes.indexing.index import FLAGS, Record, Summary, flagged_spans, row_type
from thinkworld_episodes.indexing.labels import holds_for
from thinkworld_episodes.indexing.scanning import cached_index
from thinkworld_episodes.retargeting.retargeter import Retargeter
from thinkworld_episodes.retargeting.tracks import Track, Values, integrated_track, recorded_track
from thinkworld_episodes.sampling.statistics import by_embodiment, pooled_statistics
from thinkworld_episodes.source import Source, Times
from thinkworld_episodes.types import Embodiment, Image

RULES_VERSION = 3
"""Part of the cache's key."""
Deltas = Sequence[NDArray[np.floating]]
"""For each episode, the wrist deltas at the robot's rate, `[frames, 6 * hands]`. NaN marks a gap."""


@dataclass(frozen=True, eq=False, kw_only=True)
class RetargetedSource(Source):
    """Its rows are at the robot's rate, and its main view stands in for the robot's. It has no other camera."""

    original: Source
    demonstrations: Sequence[Source]
    mixture: MixtureConfig
    """It split the demonstrations."""
    has_motion: bool
    """Whether it has wrist poses, or labels in their place."""

    @property
    def awaits_labels(self) -> bool:
        return not self.has_motion and "actions" not in self.config.withhold

    @property
    def is_human(self) -> bool:
        return self.original.is_human

    @property
    def is_retargeted(self) -> bool:
        return True

    @property
    def lacks(self) -> dict[str, str]:
        later = {"actions": "until the model labels it"} if self.awaits_labels else {}
        return super().lacks | later

    def identity(self) -> dict[str, Any]:
        return self.original.identity()

    def with_labels(self, deltas: Deltas) -> "RetargetedSource":
        """Gives a source without poses the actions that follow from estimated wrist deltas."""
        return _retarget(self.original, self.demonstrations, self.mixture, deltas)

    def revealing(self, target: str) -> Source:
        if target not in self.original.config.withhold:
            return self
        revealed = _retarget(self.original.revealing(target), self.demonstrations, self.mixture, None)
        return replace(revealed, config=Source.revealing(self, target).config)

    @property
    def _cameras(self) -> Sequence[str]:
        return self.embodiment.cameras[:1]

    def _state(self, rows: NDArray[Any]) -> NDArray[np.float32] | None:
        return None if np.isnan(rows["state"][0]).any() else super()._state(rows)

    def _images(
        self,
        record: Record,
        camera: str,
        start: int,
        frames: Sequence[int],
        times: Times,
        config: MixtureConfig,
    ) -> dict[int, Image]:
        original, episode = self.original, int(self.index.starts.searchsorted(start))
        own_times = _times(original, episode)
        shown = nearest_frames(own_times, np.array(frames) * _period(original, self.embodiment)).tolist()
        images = original._images(
            record,
            original.embodiment.cameras[0],
            int(original.index.starts[episode]),
            sorted(set(shown)),
            own_times if original.index.has_times else None,
            config,
        )
        return {frame: images[own] for frame, own in zip(frames, shown, strict=True)}


def retarget(source: Source, sources: Sequence[Source], config: MixtureConfig) -> RetargetedSource:
    """Re-expresses a source for the robot among `sources` that its settings choose."""
    return _retarget(source, _demonstrations_for(source, sources), config, None)


def _demonstrations_for(source: Source, sources: Sequence[Source]) -> list[Source]:
    name = _settings(source).robot
    robots = by_embodiment([own for own in sources if own.demonstrates and not own.config.retarget])
    chosen = [group for robot, group in robots.items() if name in (None, robot, *(own.name for own in group))]
    if not robots:
        raise InputError(
            f"{source.name} has `retarget`, which needs the robot's demonstrations: add them as a source."
        )
    if len(chosen) != 1:
        raise InputError(f"Set `retarget.robot` of {source.name} to one of {', '.join(robots)}.")
    if not (posed := [own for own in chosen[0] if not own.why_no_wrists]):
        robot = chosen[0][0]
        raise InputError(
            f"{source.name} cannot be retargeted to {robot.name}, which has no wrist poses: {robot.why_no_wrists}."
        )
    return posed


def _retarget(
    source: Source, demonstrations: Sequence[Source], config: MixtureConfig, labels: Deltas | None
) -> RetargetedSource:
    robot, is_tracked = demonstrations[0].embodiment, _is_tracked(source)
    versions = [own.index.version for own in (source, *demonstrations)]
    settings = robot.model_dump(), _settings(source).model_dump(), is_tracked, config.validation_fraction
    labelled = hashlib.sha256(b"".join(deltas.tobytes() for deltas in labels or ())).hexdigest()
    key = digest(RULES_VERSION, versions, settings, labelled)

    def write(folder: Path) -> Summary:
        follower = _Follower(source, Retargeter(demonstrations, config), labels)
        summary = _write_index(folder, source, map(follower.episode, range(source.episodes)), robot.fps)
        summary.problems += follower.notes()
        return summary

    folder = cache_folder() / "retargeted" / source.index.folder.parent.name / key
    index = cached_index(folder, row_type(robot, True), write)
    if is_tracked and not len(index.spans["actions"]):
        raise InputError(
            f"{demonstrations[0].name} can follow no window of {source.name}: {index.summary.problems[-1]}."
            " Check the poses, their unit and `to_robot_frame`."
        )

    withhold = set(source.config.withhold)
    # A position target means nothing without the state that it starts from, even where that state is made up.
    takes_positions = any(own.relative for own in pooled_statistics(demonstrations, config).channels)
    robot_shows_state = any("state" not in own.config.withhold for own in demonstrations)
    if not (robot_shows_state and (_shares_position(source) or takes_positions)):
        withhold.add("state")
    if not is_tracked:  # A label is the model's own CoD, which has nothing to teach the VLM.
        withhold.add("wrists")
    fields_of_source: dict[str, Any] = {own.name: getattr(source, own.name) for own in fields(Source)}
    fields_of_source |= {
        "embodiment": robot,
        "config": source.config.model_copy(update={"withhold": tuple(sorted(withhold))}),
        "index": index,
        "match": f"{source.match}, retargeted to {robot.name}",
        "up": None,
        "why_no_wrists": "",
        "robot_type": demonstrations[0].robot_type,
        "profile": None,
    }
    return RetargetedSource(
        **fields_of_source,
        original=source,
        demonstrations=demonstrations,
        mixture=config,
        has_motion=is_tracked or labels is not None,
    )


def _is_tracked(source: Source) -> bool:
    """Whether its own poses are to be used. A source that only lacks a setting for them is refused."""
    if source.format == "questions":
        raise InputError(f"{source.name} holds questions, which have no motion: remove its `retarget`.")
    if (
        not (source.profile and (source.profile.wrists or source.profile.arms))
        or "wrists" in source.config.withhold
    ):
        return False
    if source.why_no_wrists:
        raise InputError(f"The wrist poses of {source.name} cannot be retargeted: {source.why_no_wrists}.")
    return True


def _shares_position(source: Source) -> bool:
    return (
        _is_tracked(source) and source.profile is not None and len(source.profile.to_robot_frame or ()) == 4
    )


def _settings(source: Source) -> RetargetConfig:
    return source.config.retarget or RetargetConfig()


def _sides(source: Source, robot: Embodiment) -> tuple[list[int], list[int]]:
    """The source's hands that are used, and the robot's arm for each."""
    counts, hand = (source.embodiment.hands, robot.hands), _settings(source).hand
    if hand is None and counts[0] != counts[1]:
        raise InputError(
            f'Only one of {source.name} and {robot.name} has two hands: set `retarget.hand` to "left" or "right".'
        )
    hands, arms = (
        [0, 1][:count] if hand is None or count == 1 else [int(hand == "right")] for count in counts
    )
    return hands, arms


def _times(source: Source, episode: int) -> Values:
    start, stop = source.index.starts[episode : episode + 2].tolist()
    return (
        source.index.times(start, stop)
        if source.index.has_times
        else np.arange(stop - start) / source.embodiment.fps
    )


def _period(source: Source, robot: Embodiment) -> float:
    """The source's seconds in one of the robot's frames."""
    return 1 / (robot.fps * _settings(source).slowdown)


class _Follower:
    """Makes the rows of a source's episodes for a robot, and counts what that robot could follow."""

    def __init__(self, source: Source, retargeter: Retargeter, labels: Deltas | None) -> None:
        self._source, self._retargeter, self._labels = source, retargeter, labels
        self._robot = robot = retargeter.embodiment
        own = list(range(robot.hands))
        self._hands, self._arms = _sides(source, robot) if _is_tracked(source) else (own, own)
        self._tracked = self._followed = 0
        self._has_opening = False

    def episode(self, episode: int) -> tuple[Record, NDArray[Any]]:
        """Gives an episode's record, and its rows at the robot's rate. What is not known is NaN."""
        source, robot = self._source, self._robot
        own = source.index.rows(*source.index.starts[episode : episode + 2])
        times, period = _times(source, episode), _period(source, robot)
        at = np.arange(int(times[-1] / period + 1e-6) + 1, dtype=np.float64) * period
        shown, record = nearest_frames(times, at), source.index.record(episode)
        rows = np.zeros(len(at), row_type(robot, True))
        rows["text"], rows["future"] = own["text"][shown], np.arange(len(at)) + robot.steps
        rows["poses"] = rows["opening"] = rows["state"] = rows["actions"] = np.nan
        # The source's masks, for an outage or a stall, clear every flag. Its last window may have none either.
        sound = (own["flags"][shown] != 0) | (times[shown] > times[-1] - source.embodiment.horizon - period)
        rows["flags"] = FLAGS["future"] * holds_for(sound, robot.steps + 1)
        if self._labels is not None:
            self._follow(integrated_track(self._labels[episode]), rows, sound)
        elif _is_tracked(source):
            poses, opening = recorded_track(own, times, at, source.up)
            self._follow(Track(poses[:, self._hands], opening[:, self._hands]), rows, sound)
        return record._replace(breaks=shown.searchsorted(record.breaks).tolist()), rows

    def notes(self) -> Iterator[str]:
        if self._tracked:
            yield from self._retargeter.problems()
            if not self._has_opening:
                yield "it has no pinch or opening, so the gripper gets its usual command"
            if lost := self._tracked - self._followed:
                yield f"{lost:,} of its {self._tracked:,} tracked frames are out of the robot's reach, and are masked"
        elif _is_tracked(self._source):
            yield "no frame has a pose of every hand that is used"

    def _follow(self, track: Track, rows: NDArray[Any], sound: NDArray[np.bool_]) -> None:
        source, steps = self._source, self._robot.steps
        poses, opening, state, actions = self._retargeter.retarget(
            track, self._arms, _shares_position(source), _settings(source).reach
        )
        followed = np.isfinite(poses).all(axis=(1, 2))
        self._tracked += int(np.isfinite(track.poses).all(axis=(1, 2)).sum())
        self._followed += int(followed.sum())
        self._has_opening |= bool(np.isfinite(track.opening).any())
        followed &= np.isfinite(state).all(axis=1)
        commanded = followed & np.isfinite(actions).all(axis=1)
        state[~followed], actions[~commanded] = np.nan, np.nan
        rows["poses"], rows["opening"], rows["state"], rows["actions"] = poses, opening, state, actions
        rows["flags"] |= FLAGS["wrists"] * holds_for(sound & followed, steps + 1)
        rows["flags"] |= FLAGS["actions"] * holds_for(sound & commanded, steps, past_end=True)


def _write_index(
    folder: Path, source: Source, episodes: Iterable[tuple[Record, NDArray[Any]]], fps: float
) -> Summary:
    """Writes an index of the source's episodes with other rows. Their split and their digests stay."""
    starts, offsets = [0], [0]
    spans: dict[str, list[NDArray[np.int64]]] = {target: [] for target in FLAGS}
    with (folder / "rows.bin").open("wb") as rows_file, (folder / "records.jsonl").open("wb") as records:
        for record, rows in episodes:
            for target, flag in FLAGS.items():
                spans[target].append(starts[-1] + flagged_spans(rows, flag))
            rows_file.write(rows.tobytes())
            starts.append(starts[-1] + len(rows))
            offsets.append(offsets[-1] + records.write(json.dumps(record).encode() + b"\n"))
    (folder / "times.bin").touch()
    index = source.index
    shutil.copyfile(index.folder / "skipped.jsonl", folder / "skipped.jsonl")
    arrays: dict[str, Any] = {target: np.concatenate(parts) for target, parts in spans.items()}
    np.savez(
        folder / "episodes.npz",
        starts=starts,
        offsets=offsets,
        draws=index.draws,
        digests=index.digests,
        **arrays,
    )
    return index.summary.model_copy(update={"seconds": starts[-1] / fps}, deep=True)
