"""Checks a video once, before training, for the readers that pair videos with rows."""

from pathlib import Path

from thinkworld_episodes.files import is_lfs_pointer
from thinkworld_episodes.media.video import Extent, Video
from thinkworld_episodes.readers.contract import Unusable


def open_checked(root: Path, path: str) -> tuple[Extent, float]:
    """How much of a video is there, and its frame rate."""
    if not (root / path).is_file():
        raise Unusable("missing video", path)
    if is_lfs_pointer(root / path):
        raise Unusable("Git LFS pointer", path)
    try:
        with Video(root / path) as video:
            return video.extent(), video.rate
    except OSError as error:
        raise Unusable("unreadable video", f"{path}: {error}") from None
