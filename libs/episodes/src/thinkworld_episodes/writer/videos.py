"""Encodes an episode's video, and joins finished videos without encoding them again."""

from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thinkworld_episodes.atomic import atomic_file

# Lossless RGB keeps objects of a few pixels intact, and a key frame every other frame keeps seeks short.
ENCODER, ENCODER_OPTIONS = "libx264rgb", {"qp": "0", "preset": "ultrafast", "g": "2"}


def _rate(fps: float) -> Fraction:
    return Fraction(fps).limit_denominator(1001)


def encode(path: Path, frames: NDArray[np.uint8], fps: float) -> int:
    """Writes `[T, H, W, 3]` frames as a whole MP4 file, and returns its size in bytes."""
    import av

    with atomic_file(path) as partial, av.open(partial, "w", format="mp4") as container:
        stream: Any = container.add_stream(ENCODER, rate=_rate(fps), options=dict(ENCODER_OPTIONS))
        stream.height, stream.width, stream.pix_fmt = *frames.shape[1:3], "rgb24"
        stream.thread_count = 1
        for pixels in frames:
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), format="rgb24")
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path.stat().st_size


def join(path: Path, parts: Sequence[Path], fps: float) -> None:
    """Writes the parts end to end. They share one encoder's settings, and store frames in showing order."""
    import av

    with atomic_file(path) as partial, av.open(partial, "w", format="mp4") as container:
        with av.open(parts[0]) as first:
            stream = container.add_stream_from_template(first.streams.video[0])
        stream.time_base = 1 / _rate(fps)
        frame = 0
        for part in parts:
            # With no decoder allowed, FFmpeg's probing does not decode a frame only to throw it away.
            with av.open(part, container_options={"codec_whitelist": "none"}) as episode:
                for packet in episode.demux(video=0):
                    if packet.size:
                        packet.stream, packet.time_base = stream, 1 / _rate(fps)
                        packet.pts, packet.dts, packet.duration = frame, frame, 1
                        container.mux(packet)
                        frame += 1
