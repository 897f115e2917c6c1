"""Rollouts as video that a browser plays."""

import tempfile
from pathlib import Path

import av
import numpy as np
from numpy.typing import NDArray

from thinkworld_episodes import InputError


def encode_mp4(frames: NDArray[np.uint8], fps: int = 20) -> bytes:
    """Encodes a video as H.264 in MP4.

    Args:
        frames: uint8 RGB, `[frames, height, width, 3]`. An odd side gets one more pixel.
        fps: Frames per second.

    Returns:
        The file's content.
    """
    if frames.ndim != 4 or frames.shape[-1] != 3 or frames.dtype != np.uint8 or frames.size == 0:
        raise InputError(f"frames are {frames.dtype} {frames.shape}; give uint8 [frames, height, width, 3]")
    # Browsers play only 4:2:0 colour, which needs even sides.
    frames = np.pad(frames, ((0, 0), (0, frames.shape[1] % 2), (0, frames.shape[2] % 2), (0, 0)), "edge")
    with tempfile.TemporaryDirectory() as folder:
        # Moving the index to the front, so that playback starts at once, needs a real file.
        path = Path(folder, "rollout.mp4")
        with av.open(str(path), "w", options={"movflags": "faststart"}) as container:
            stream = container.add_stream("libx264", rate=fps, options={"preset": "veryfast"})
            stream.height, stream.width = frames.shape[1:3]
            stream.pix_fmt = "yuv420p"
            for frame in frames:
                container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
            container.mux(stream.encode())
        return path.read_bytes()
