"""Where an episode's images are, and how to fetch them from each kind of file."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from thinkworld_episodes.media.handles import held, release
from thinkworld_episodes.types import Image

# Frames of a plain video are asked for by their own timestamps, so only rounding is tolerated.
EXACT = 1e-6


class Clip(NamedTuple):
    """One camera over one episode. Frame `i` is at `start + i * step`: seconds in a video, else rows."""

    kind: Literal["video", "reader", "parquet", "zarr", "picture"]
    """A video file, or "reader" for images that the source's own `ImageReader` gives."""
    path: str
    """The file or folder that holds the images, relative to the reader's `root`."""
    key: str = ""
    """Whatever else is needed to find them, such as the name of an array."""
    start: float = 0
    step: float = 1
    """Zero for a video whose frames have times of their own."""


@runtime_checkable
class ImageReader(Protocol):
    """A reader that decodes its own images. Loader workers get a copy, so it must pickle."""

    def read_images(self, clip: Clip, rows: Sequence[int]) -> Sequence[Image]:
        """Gives a clip's images at ascending rows, as uint8 RGB `[height, width, 3]`.

        It is called from several threads and processes. `OSError` means damage, and another sample is drawn.
        """


def read_clip(
    root: Path,
    version: str,
    clip: Clip,
    frames: Sequence[float],
    max_side: int | None = None,
    reader: ImageReader | None = None,
) -> list[Image]:
    """Decodes some frames of a clip. Damage raises `OSError`.

    Args:
        root: The folder from which `clip.path` starts.
        version: Names the state of the source's files, so that a replaced file is opened anew.
        clip: The camera and episode.
        frames: Ascending frame indices, or seconds where `clip.step` is zero.
        max_side: Larger images are shrunk to this.
        reader: For clips of the kind "reader".
    """
    from thinkworld_episodes.media import stills
    from thinkworld_episodes.media.sizes import shrunk
    from thinkworld_episodes.media.video import Video

    path = root / clip.path
    positions = [clip.start + frame * (clip.step or 1) for frame in frames]
    rows = [round(position) for position in positions]
    if clip.kind == "reader" and reader is not None:
        try:
            return [np.ascontiguousarray(shrunk(image, max_side)) for image in reader.read_images(clip, rows)]
        except OSError as error:
            raise OSError(f"{path}: {error}") from error
    # The codecs raise all of these for damaged bytes.
    try:
        match clip.kind:
            case "video":
                video = held("media", (version, path), lambda: Video(path))
                tolerance = min(clip.step, 1 / (video.rate or 1)) / 2 or EXACT
                return video.read(positions, tolerance, max_side)
            case "parquet":
                return stills.from_parquet(path, clip.key, rows, root, version, max_side)
            case "zarr":
                return stills.from_zarr(path, rows, version, max_side)
            case "picture":
                return [stills.decode(path, max_side)]
    except (OSError, ValueError, LookupError, RuntimeError) as error:
        release("media", (version, path))
        raise OSError(f"{path}: {error}") from error
    raise ValueError(f"No decoder for a clip of the kind {clip.kind!r}.")


def video_times(root: Path, version: str, clip: Clip) -> NDArray[np.float64]:
    from thinkworld_episodes.media.video import Video

    path = root / clip.path
    try:
        return held("media", (version, path), lambda: Video(path)).times()
    except OSError as error:
        raise OSError(f"{path}: {error}") from error
