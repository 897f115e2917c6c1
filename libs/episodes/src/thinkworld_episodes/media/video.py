"""Decodes chosen frames of a video, and no more of the others than the codec needs."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import av
import numpy as np
from av.video.reformatter import VideoReformatter
from numpy.typing import NDArray

from thinkworld_episodes.media.sizes import shrunk
from thinkworld_episodes.media.tone_mapping import HDR_TRANSFERS, tone_mapped
from thinkworld_episodes.types import Image

# No packet is stored more than this many seconds after its turn to be shown.
MAX_REORDERING = 1.0
# Their decoders can drop a frame that nothing refers to. HEVC's flag of that name is not safe to use.
SKIPPING_CODECS = ("h264", "mpeg4")
# LeRobot needs PyAV 15, which converts colours on one thread and uses a file's matrix only if the target differs.
_OLD_AV = int(av.__version__.split(".")[0]) < 17


@dataclass(frozen=True)
class Extent:
    """How much of a video is really there."""

    frames: int
    seconds: float


class Video:
    """One open file. Times are seconds since its first frame. Faults raise `OSError`."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        try:
            # With no decoder allowed, FFmpeg's probing does not decode a frame only to throw it away.
            self._file = av.open(self.path, container_options={"codec_whitelist": "none"})
        except av.FFmpegError as error:
            raise OSError(error.strerror) from error
        stream = self._file.streams.best("video")
        if stream is None or stream.codec_context is None:
            self.close()
            raise OSError("no video stream that FFmpeg can decode")
        self._stream: Any = stream
        self._codec: Any = stream.codec_context
        # Workers are the unit of parallelism, and a threaded decoder would not survive a fork.
        self._codec.thread_count = 1
        self._can_skip = self._codec.name in SKIPPING_CODECS
        self._tick = float(stream.time_base or 1)
        self._origin = self._stream.start_time or 0
        # Without the index, the file is scanned instead. PyAV has it from version 17.
        self._index: Any = getattr(stream, "index_entries", ())
        self._colours = VideoReformatter()
        self.rate = float(self._stream.average_rate or self._stream.guessed_rate or 0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._file.close()

    def times(self) -> NDArray[np.float64]:
        """The time of every frame, ascending. Reads the whole file but decodes nothing."""
        try:
            packets = self._packets_from(self._origin)
            stamps = [packet.pts for packet in packets if not (packet.is_discard or packet.is_corrupt)]
        except av.FFmpegError as error:
            raise OSError(error.strerror) from error
        if not stamps:
            raise OSError("no frames")
        return (np.unique(stamps) - self._origin) * self._tick

    def is_cut_short(self) -> bool:
        """Whether the header lists packets beyond the end of the file."""
        entries = self._index
        return len(entries) > 0 and entries[-1].pos + entries[-1].size > self.path.stat().st_size

    def extent(self) -> Extent:
        """Counts the frames whose bytes are present, and checks that the last key frame decodes."""
        entries, size = self._index, self.path.stat().st_size
        if self._stream.frames and len(entries) >= self._stream.frames:
            # An MP4 lists its packets in a header, which may outlive the rest of a broken download.
            whole = bisect_left(
                range(len(entries)), True, key=lambda i: entries[i].pos + entries[i].size > size
            )
            hidden = bisect_left(range(whole), True, key=lambda i: not entries[i].is_discard)
            if whole == hidden:
                raise OSError("no frames")
            last = (entries[whole - 1].timestamp - entries[hidden].timestamp) * self._tick
            frames = whole - hidden
        else:
            times = self.times()
            frames, last = len(times), float(times[-1])
        try:
            key = next(self._packets_from(self._origin + round(last / self._tick)), None)
            if key is None or not (key.is_discard or list(self._decode([key], {key.pts}))):
                raise OSError("its last key frame does not decode")
        except av.FFmpegError as error:
            raise OSError(error.strerror) from error
        return Extent(frames, last + 1 / (self.rate or np.inf))

    def read(self, times: Sequence[float], tolerance: float, max_side: int | None = None) -> list[Image]:
        """The upright frames within `tolerance` seconds of the ascending `times`."""
        targets = [self._origin + time / self._tick for time in times]
        images = {}
        try:
            runs, stamps = self._plan(targets, tolerance / self._tick)
            for run in runs:
                for frame in self._decode(run, set(stamps)):
                    images[frame.pts] = self._rgb(frame, max_side)
        except av.FFmpegError as error:
            raise OSError(error.strerror) from error
        if not images.keys() >= set(stamps):
            raise OSError("a frame does not decode")
        return [images[stamp] for stamp in stamps]

    def _packets_from(self, stamp: float) -> Iterator[Any]:
        """Packets in decoding order, from a key frame that is shown at or before `stamp`."""
        back = 0.0
        while True:
            start = int(stamp - back / self._tick)
            self._file.seek(start, stream=self._stream)
            packets = (p for p in self._file.demux(self._stream) if p.size and p.pts is not None)
            first = next((packet for packet in packets if packet.is_keyframe), None)
            # Containers seek by decoding time, which can land on a key frame that is shown too late.
            if start < self._origin or (first is not None and first.pts <= stamp):
                break
            back = 2 * back + 0.25
        if first is not None:
            yield first
            yield from packets

    def _plan(self, targets: Sequence[float], tolerance: float) -> tuple[list[list[Any]], list[int]]:
        """Runs of packets, each from a key frame to the last that is wanted, and each target's timestamp."""
        runs: list[list[Any]] = []
        stamps: list[int] = []
        packets: Iterator[Any] = iter(())
        run: list[Any] = []  # What has been read since the key frame,
        needed = 0  # and how much of that the targets so far need.
        for target in targets:
            found = next((p for p in run[-32:] if abs(p.pts - target) <= tolerance), None)
            if found is None and (not run or self._has_key_frame(run[-1], target + tolerance)):
                packets = self._packets_from(target + tolerance)
            while found is None:
                packet = next(packets, None)
                if packet is None or (packet.dts or 0) > target + tolerance + MAX_REORDERING / self._tick:
                    raise OSError(f"no frame at {(target - self._origin) * self._tick:.3f} s")
                if not run or (packet.is_keyframe and packet.pts <= target + tolerance):
                    if run and packet.pts == run[0].pts:
                        needed = (
                            0  # A seek came back to the same key frame: the longer run replaces this one.
                        )
                    runs.append(run[:needed])
                    run, needed = [], 0
                run.append(packet)
                if abs(packet.pts - target) <= tolerance:
                    found = packet
            stamps.append(found.pts)
            needed = len(run)
        return [run for run in (*runs, run[:needed]) if run], stamps

    def _has_key_frame(self, after: Any, until: float) -> bool:
        """Whether a seek would save reading, as far as the file's index tells."""
        entries = self._index
        if len(entries) == 0:
            return (until - after.pts) * self._tick > MAX_REORDERING
        key = entries.search_timestamp(int(until))
        return key >= 0 and entries[key].timestamp > after.pts + (after.duration or 0)

    def _decode(self, run: Sequence[Any], wanted: set[int]) -> Iterator[Any]:
        for packet in (*run, None):
            if self._can_skip and packet is not None:
                self._codec.skip_frame = "DEFAULT" if packet.pts in wanted else "NONREF"
            yield from (frame for frame in self._codec.decode(packet) if frame.pts in wanted)
        self._codec.flush_buffers()

    def _rgb(self, frame: Any, max_side: int | None) -> Image:
        options = {"dst_color_range": "JPEG", "dst_colorspace": "DEFAULT"} if _OLD_AV else {"threads": 1}
        is_hdr = self._codec.color_trc in HDR_TRANSFERS
        pixels: Any = self._colours.reformat(
            frame,
            format="rgb48le" if is_hdr else "rgb24",
            interpolation="BILINEAR",
            src_color_range=frame.color_range,
            **options,
        ).to_ndarray()
        if is_hdr:
            pixels = tone_mapped(pixels, self._codec.color_trc, self._codec.color_primaries)
        upright = np.rot90(pixels, round(frame.rotation / 90)) if frame.rotation else pixels
        return np.ascontiguousarray(shrunk(upright, max_side))
