"""Plain videos as phones save them: any size, a rotation tag, a rate that varies."""

import math
import statistics
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from thinkworld_episodes.config import SourceConfig
from thinkworld_episodes.files import VIDEO_SUFFIXES, folder_of, in_threads, with_suffix
from thinkworld_episodes.media.clips import EXACT, Clip
from thinkworld_episodes.media.video import Video
from thinkworld_episodes.readers.captions import CAPTION_SUFFIXES, Captions
from thinkworld_episodes.readers.contract import Contents, Episode, Problem, Unusable, spans_as_texts

CAMERA = "main"
# The motion vocabulary's fastest rate. Faster video keeps every frame, but counts its steps at a fraction.
MAX_STEP_RATE = 50


class VideoReader:
    def __init__(self, path: Path, config: SourceConfig) -> None:
        self.root = folder_of(path)
        self._videos = with_suffix(path, VIDEO_SUFFIXES)
        beside = with_suffix(path, CAPTION_SUFFIXES) if path.is_dir() else sorted(self.root.iterdir())
        self._captions = [file for file in beside if file.suffix.lower() in CAPTION_SUFFIXES]
        self._single = not path.is_dir()
        rates = []
        for file in self._videos[:: max(1, len(self._videos) // 16)]:
            with suppress(OSError), Video(file) as video:
                rates.append(video.rate)
        rate = max(1, round(statistics.median_high(rates or [30])))
        self._fps = rate / math.ceil(rate / MAX_STEP_RATE)
        self.contents = Contents("videos", self._fps, {CAMERA: None})

    def files(self) -> list[Path]:
        return self._videos + self._captions

    def scan(self, columns: Sequence[str], cameras: Sequence[str]) -> Iterator[Episode | Problem]:
        captions = Captions(self.root, self._videos, self._captions)
        # A table beside a single video rightly names others too.
        own = ("", self._videos[0].name)
        yield from (problem for problem in captions.problems if not self._single or problem.name in own)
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
        spans = []
        for stretch in captions.stretches(path, float(times[-1] - times[0]) + 1 / self._fps):
            if isinstance(stretch, Problem):
                yield stretch
            else:
                start, end, text = stretch
                spans.append((int(times.searchsorted(start)), int(times.searchsorted(end)), text))
        texts, text_ids = spans_as_texts(spans, len(times), captions.whole(path))
        clip = Clip("video", name, start=float(times[0]), step=0)
        yield Episode(name, len(times), {CAMERA: clip}, texts, text_ids, times=times - times[0])
