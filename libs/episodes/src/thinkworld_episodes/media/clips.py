"""Where an episode's pictures are, and how to fetch them from each kind of file."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from thinkworld_episodes.media.handles import held, release
from thinkworld_episodes.types import Image

# Frames of a plain video are asked for by their own timestamps, so only rounding is tolerated.
EXACT = 1e-6


class Clip(NamedTuple):
    """One camera over one episode. Frame `i` is at `start + i * step`: seconds in a video, else rows."""

    kind: Literal["video", "parquet", "libero", "zarr", "picture"]
    path: str
    """Relative to the source's folder."""
    key: str = ""
    start: float = 0
    step: float = 1
    """Zero for a video whose frames have times of their own."""


def read_clip(
    root: Path, version: str, clip: Clip, frames: Sequence[float], max_side: int | None = None
) -> list[Image]:
    """Decodes ascending frames, given as seconds where `clip.step` is zero. Faults raise `OSError`.

    `version` names the state of the source's files, so that a replaced file is opened anew.
    """
    from thinkworld_episodes.media import stills
    from thinkworld_episodes.media.video import Video

    path = root / clip.path
    places = [clip.start + frame * (clip.step or 1) for frame in frames]
    rows = [round(place) for place in places]
    try:
        match clip.kind:
            case "video":
                video = held("media", (version, path), lambda: Video(path))
                tolerance = min(clip.step, 1 / (video.rate or 1)) / 2 or EXACT
                return video.read(places, tolerance, max_side)
            case "parquet":
                return stills.from_parquet(path, clip.key, rows, root, version, max_side)
            case "libero":
                return stills.from_libero(path, clip.key, rows, version, max_side)
            case "zarr":
                return stills.from_zarr(path, rows, version, max_side)
            case "picture":
                return [stills.decode(path, max_side)]
    except (OSError, ValueError, LookupError, RuntimeError) as error:
        release("media", (version, path))
        raise OSError(f"{path}: {error}") from error


def video_times(root: Path, version: str, clip: Clip) -> NDArray[np.float64]:
    from thinkworld_episodes.media.video import Video

    path = root / clip.path
    try:
        return held("media", (version, path), lambda: Video(path)).times()
    except OSError as error:
        raise OSError(f"{path}: {error}") from error
