"""Checks what a reader finds: leaves out, labels and masks each episode, and says what was wrong."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, NamedTuple

from numpy.typing import NDArray

from thinkworld_episodes.config import SourceConfig
from thinkworld_episodes.embodiments.conventions import screened
from thinkworld_episodes.embodiments.layout import Layout
from thinkworld_episodes.indexing.cameras import THUMBNAIL_SIDE, CameraTally, Outage, outages
from thinkworld_episodes.indexing.clock import Clock, read_clock
from thinkworld_episodes.indexing.index import FLAGS
from thinkworld_episodes.indexing.labels import is_blank, label, remarks
from thinkworld_episodes.media.clips import Clip
from thinkworld_episodes.readers.contract import Episode, Problem, Unusable
from thinkworld_episodes.types import Image

# Timestamps further than this from the declared rate make every one-second window noticeably wrong.
RATE_TOLERANCE = 0.1
# Decoding is the dearest check, so a large source has its cameras checked in a sample of its episodes.
ALL_CAMERAS_UNTIL, THEN_CAMERAS_EVERY = 300, 20

ReadFrames = Callable[[Clip, Sequence[float], int | None], list[Image]]


class Checked(NamedTuple):
    episode: Episode
    rows: NDArray[Any]
    breaks: list[int]
    """The frames at which the history starts anew."""


class Checker:
    """Checks one source's episodes. `cameras` then holds what it saw of the cameras."""

    def __init__(self, layout: Layout, config: SourceConfig, read_frames: ReadFrames) -> None:
        self._layout, self._config, self._read_frames = layout, config, read_frames
        self.cameras = CameraTally()

    def run(self, found: Iterable[Episode | Problem]) -> Iterator[Checked | Problem]:
        # Open files belong to their thread, so this one's decoders and row groups are freed with it.
        with ThreadPoolExecutor(1) as decoder:
            count = 0
            for item in self._labelled(found):
                if isinstance(item, Problem):
                    yield item
                    continue
                episode, rows = item
                # A fault in the sample is seldom alone, so from then on every episode is checked.
                sampled = (
                    count < ALL_CAMERAS_UNTIL or count % THEN_CAMERAS_EVERY == 0 or self.cameras.any_lost
                )
                count += 1
                lost = []
                if sampled and not episode.answers:
                    lost = decoder.submit(self._outages, episode, rows).result()
                    self.cameras.add(episode.length, lost)
                yield from self._masked(episode, rows, lost)

    def _labelled(
        self, found: Iterable[Episode | Problem]
    ) -> Iterator[tuple[Episode, NDArray[Any]] | Problem]:
        for item in _without_excluded(screened(found, self._layout), self._config.exclude):
            if isinstance(item, Problem):
                yield item
                continue
            if self._config.instruction and not item.answers:
                item = replace(item, texts=[text or self._config.instruction for text in item.texts])
            try:
                if self._config.require_instruction and is_blank(item):
                    raise Unusable("blank instruction")
                rows = label(item, self._layout)
            except Unusable as fault:
                yield fault.skip(item.name, item.listed_frames or max(0, item.length))
            else:
                yield item, rows

    def _outages(self, episode: Episode, rows: NDArray[Any]) -> list[Outage]:
        found: list[Outage] = []
        state = rows["state"][: episode.image_frames]
        for camera, clip in episode.clips.items():
            if camera not in self._layout.dead_cameras:
                with suppress(OSError):  # Damage is reported, and replaced, when a window meets it.
                    decode = partial(self._thumbnails, episode, clip)
                    found += outages(camera, decode, state, self._layout.embodiment.fps)
        return found

    def _thumbnails(self, episode: Episode, clip: Clip, frames: list[int]) -> list[Image]:
        wanted = frames if episode.times is None else episode.times[frames].tolist()
        return self._read_frames(clip, wanted, THUMBNAIL_SIDE)

    def _masked(
        self, episode: Episode, rows: NDArray[Any], lost: list[Outage]
    ) -> Iterator[Checked | Problem]:
        layout, name, length = self._layout, episode.name, episode.length
        shown = episode.image_frames or length
        for outage in lost:
            if outage.stop - outage.start == shown:
                yield Problem(f"the camera {outage.camera} is {outage.fault}", name, "", length)
                return
        problems = list(remarks(episode, rows, layout))
        for outage in lost:
            rows["flags"][outage.start : outage.stop] = 0
            _mask_futures(rows, outage.start, outage.stop)
            kind = f"the camera {outage.camera} is {outage.fault} in some frames, which are masked"
            problems.append(Problem(kind, name, f"frames {outage.start} to {outage.stop - 1}"))
        if shown < length:
            _mask_futures(rows, shown, length)
            kind = "a video is one frame short, so its last image is repeated and others may be a frame early"
            problems.append(Problem(kind, name))
        if layout.dead_cameras.get(layout.embodiment.cameras[0]) == "black":
            rows["flags"] &= ~FLAGS["future"]
        clock = read_clock(episode.timestamps, length, layout.embodiment.steps)
        rows["flags"][~clock.steady] = 0
        yield Checked(episode, rows, sorted({*clock.breaks, *(outage.stop for outage in lost)}))
        yield from problems
        yield from self._clock_problems(name, clock)

    def _clock_problems(self, name: str, clock: Clock) -> Iterator[Problem]:
        if not clock.steady.all():
            where = (
                f"before frame {clock.breaks[0]}" if clock.breaks else f"after frame {clock.steady.argmin()}"
            )
            yield Problem("the timestamps stall or jump, and the windows across that are masked", name, where)
        if clock.period:
            declared, used = self._layout.contents.fps, self._layout.embodiment.fps
            if all(abs(1 / clock.period / fps - 1) > RATE_TOLERANCE for fps in (declared or used, used)):
                kind = f"timestamps are not at {declared or used:g} fps (set `fps` if they are right)"
                yield Problem(kind, name, f"{1 / clock.period:.3g} fps")


def _mask_futures(rows: NDArray[Any], start: int, stop: int) -> None:
    """Keeps these frames, which have no image of their own, from being any window's future."""
    rows["flags"][(start <= rows["future"]) & (rows["future"] < stop)] &= ~FLAGS["future"]


def _without_excluded(
    found: Iterable[Episode | Problem], exclude: Sequence[int | str]
) -> Iterator[Episode | Problem]:
    names = {f"episode {item}" if isinstance(item, int) else item for item in exclude}
    patterns = [name for name in names if set(name) & set("*?[")]
    unused = set(names)
    for item in found:
        hits = ({item.name} & names) | {pattern for pattern in patterns if fnmatchcase(item.name, pattern)}
        unused -= hits
        if not hits:
            yield item
        elif isinstance(item, Episode):
            yield Problem("excluded", item.name, "", item.listed_frames or item.length)
        elif item.skipped_frames is not None:
            yield Problem("excluded", item.name, "", item.skipped_frames)
    if unused:
        yield Problem(f"`exclude` names no episode with {', '.join(sorted(unused))}")
