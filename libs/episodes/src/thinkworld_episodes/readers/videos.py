"""Plain videos as phones save them: any size, a rotation tag, a rate that varies."""

import math
import statistics
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from thinkworld_episodes.config import SourceConfig
from thinkworld_episodes.embodiments.poses import nearest_frames
from thinkworld_episodes.errors import InputError
from thinkworld_episodes.files import VIDEO_SUFFIXES, folder_of, in_threads, with_suffix
from thinkworld_episodes.media.clips import EXACT, Clip
from thinkworld_episodes.media.video import Video
from thinkworld_episodes.readers.captions import CAPTION_SUFFIXES, LONGEST_OVERSHOOT, Captions, name_key
from thinkworld_episodes.readers.contract import Column, Contents, Episode, Problem, Unusable, spans_as_texts
from thinkworld_episodes.readers.tracks import SIDES, TRACK_ENDINGS, TrackFile

CAMERA = "main"
# The motion vocabulary's fastest rate. Faster video keeps every frame, but counts its steps at a fraction.
MAX_STEP_RATE = 50


class VideoReader:
    def __init__(self, path: Path, config: SourceConfig) -> None:
        self.root = folder_of(path)
        self._videos = with_suffix(path, VIDEO_SUFFIXES)
        beside = with_suffix(path, CAPTION_SUFFIXES) if path.is_dir() else sorted(self.root.iterdir())
        tracks = [file for file in beside if file.name.lower().endswith(TRACK_ENDINGS)]
        self._captions = [
            file
            for file in beside
            if file.suffix.lower() in CAPTION_SUFFIXES and not file.name.lower().endswith(TRACK_ENDINGS)
        ]
        by_video = {
            name_key(file.with_name(file.stem[: -len(".wrists")] + file.suffix)): file for file in tracks
        }
        self._tracks = {
            video: by_video[name_key(video)] for video in self._videos if name_key(video) in by_video
        }
        self._strays = sorted(set(tracks) - set(self._tracks.values())) if path.is_dir() else []
        self._sides = _tracked_sides(list(self._tracks.values()))
        self._single = not path.is_dir()
        rates = []
        for file in self._videos[:: max(1, len(self._videos) // 16)]:
            with suppress(OSError), Video(file) as video:
                rates.append(video.rate)
        rate = max(1, round(statistics.median_high(rates or [30])))
        self._fps = rate / math.ceil(rate / MAX_STEP_RATE)
        parts = {"pose": Column(7), "opening": Column(1)}
        columns = {f"{side}/{part}": column for side in self._sides for part, column in parts.items()}
        self.contents = Contents(
            "tracked-videos" if columns else "videos", self._fps, {CAMERA: None}, columns
        )

    def files(self) -> list[Path]:
        return [*self._videos, *self._captions, *self._tracks.values(), *self._strays]

    def scan(self, columns: Sequence[str], cameras: Sequence[str]) -> Iterator[Episode | Problem]:
        captions = Captions(self.root, self._videos, self._captions)
        # A table beside a single video rightly names others too.
        own = ("", self._videos[0].name)
        yield from (problem for problem in captions.problems if not self._single or problem.name in own)
        yield from (
            Problem(f"{file.relative_to(self.root).as_posix()} bears no video's name")
            for file in self._strays
        )
        for found in in_threads(lambda path: list(self._episode(path, captions)), self._videos):
            yield from found

    def _episode(self, path: Path, captions: Captions) -> Iterator[Episode | Problem]:
        name = path.relative_to(self.root).as_posix()
        try:
            with Video(path) as video:
                times = video.times()
                video.read(times[:1].tolist(), EXACT)
                is_cut = video.is_cut_short()
        except OSError as error:
            yield Unusable("unreadable video", error).skip(name, 0)
            return
        if is_cut:
            yield Problem("the video is cut short, and its start is used", name, f"{times[-1]:.1f} s")
        columns: dict[str, NDArray[np.float64]] = {}
        if self._sides:
            # A window of poses is a fixed number of rows, so the rows must be at the source's rate.
            steps = np.arange(round((times[-1] - times[0]) * self._fps) + 1)
            times = times[nearest_frames(times, times[0] + steps / self._fps)]
            columns = {
                key: np.full((len(times), own.width), np.nan) for key, own in self.contents.columns.items()
            }
            try:
                columns |= self._tracked(path, times - times[0])
            except (InputError, OSError) as error:
                yield Problem("no usable file of wrist poses", name, str(error))
        spans = []
        for stretch in captions.stretches(path, float(times[-1] - times[0]) + 1 / self._fps):
            if isinstance(stretch, Problem):
                yield stretch
            else:
                start, end, text = stretch
                spans.append((int(times.searchsorted(start)), int(times.searchsorted(end)), text))
        texts, text_ids = spans_as_texts(spans, len(times), captions.whole(path))
        clip = Clip("video", name, start=float(times[0]), step=0)
        yield Episode(name, len(times), {CAMERA: clip}, texts, text_ids, columns, times=times - times[0])

    def _tracked(self, video: Path, times: NDArray[np.float64]) -> dict[str, NDArray[np.float64]]:
        if video not in self._tracks:
            raise InputError(f"add {video.stem}{TRACK_ENDINGS[0]}")
        track = TrackFile(self._tracks[video])
        first, last = track.times[[0, -1]]
        if first > times[-1] or last < 0 or last > LONGEST_OVERSHOOT * max(times[-1], 1):
            raise InputError(
                f"its times are {first:g} to {last:g} s, and the video's 0 to {times[-1]:.1f} s: count them from"
                " the video's first frame"
            )
        if len(self._sides) == 2 and "hand" in track.hands:
            raise InputError("other files have two hands: begin its columns with left_ or right_")
        if len(self._sides) < len(track.hands):
            raise InputError("other files have one hand: give it a folder of its own")
        columns = {}
        for own in track.hands:
            side = own if own in self._sides else "hand"
            columns[f"{side}/pose"], columns[f"{side}/opening"] = track.at(own, times)
        return columns


def _tracked_sides(files: Sequence[Path]) -> tuple[str, ...]:
    """`SIDES` or just `hand`, judged by a few of the files. Raises `InputError` if none of those can be read."""
    counts, faults = [], []
    for file in files[:: max(1, len(files) // 4)]:
        try:
            counts.append(len(TrackFile(file).hands))
        except InputError as error:
            faults.append(str(error).rstrip("."))
    if faults and not counts:
        raise InputError(f"The wrist poses cannot be read: {faults[0]}.")
    return [(), ("hand",), SIDES][max(counts, default=0)]
