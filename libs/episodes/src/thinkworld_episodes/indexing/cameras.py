"""Finds the stretches in which a camera is black or frozen, by decoding a few frames of an episode."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from thinkworld_episodes.types import Image

PROBES = 6
THUMBNAIL_SIDE = 64
# In levels of 255. Video black that is read with the wrong range is 16, and averaging removes sensor noise.
BLACK_LEVEL, CODEC_NOISE = 18, 2
SHORTEST_SECONDS = 1.0
# A still image is a fault only while the robot covers this share of its motion in the episode.
MOTION_SHARE = 0.3
NOISE_STEPS = 4
# A camera that is dead in this share of the checked frames is of no use in the source.
DEAD_SHARE = 0.9

Fault = Literal["black", "frozen"]
Thumbnails = Callable[[list[int]], list[Image]]
"""Decodes ascending frames of one camera at `THUMBNAIL_SIDE`."""


class Outage(NamedTuple):
    camera: str
    fault: Fault
    start: int
    stop: int


def outages(camera: str, decode: Thumbnails, state: NDArray[Any], fps: float) -> Iterator[Outage]:
    """The black or frozen stretches that the probes fall into, each with its exact ends.

    Args:
        camera: The name to report.
        decode: Gives that camera's frames. Its `OSError` passes through.
        state: `[frames, channels]`, which tells whether anything should be moving. May have no channels.
        fps: Frames per second.
    """
    length = len(state)
    probes = sorted({round(i * (length - 1) / (PROBES - 1)) for i in range(PROBES)})
    probed = dict(zip(probes, decode(probes), strict=True))

    @cache
    def image(frame: int) -> NDArray[np.int16]:
        return (probed[frame] if frame in probed else decode([frame])[0]).astype(np.int16)

    def is_black(frame: int) -> bool:
        return bool(image(frame).max() <= BLACK_LEVEL)

    def alike(one: int, other: int) -> bool:
        if is_black(one):
            return is_black(other) and abs(image(one).mean() - image(other).mean()) <= CODEC_NOISE / 2
        return image(one).shape == image(other).shape and abs(image(one) - image(other)).max() <= CODEC_NOISE

    def stays(anchor: int, start: int, end: int) -> bool:
        """Two frames are also alike when a motion has come back to its start, so others between are tried."""
        between = (start + round(share * (end - start)) for share in (1, 0.5, 0.19, 0.77))
        return all(alike(anchor, frame) for frame in between)

    index = 0
    while index < len(probes):
        first, anchor = index, probes[index]
        while index + 1 < len(probes) and stays(anchor, probes[index], probes[index + 1]):
            index += 1
        last, index = index, index + 1
        if first == last and not is_black(anchor):
            continue
        before = range(probes[first - 1] + 1 if first else 0, anchor)
        after = range(probes[last] + 1, probes[index] if index < len(probes) else length)
        start = before.start + bisect_left(before, True, key=lambda frame: alike(anchor, frame))
        stop = after.start + bisect_left(after, True, key=lambda frame: not alike(anchor, frame))
        whole = stop - start == length
        if not whole and stop - start < max(3, SHORTEST_SECONDS * fps):
            continue
        if is_black(anchor):
            yield Outage(camera, "black", start, stop)
        elif _should_move(state, start, stop):
            yield Outage(camera, "frozen", start, stop)


def _should_move(state: NDArray[Any], start: int, stop: int) -> bool:
    if not state.shape[1]:
        return stop - start == len(state)
    if start == 0 and stop < len(state):
        return False  # An arm often begins outside the view.
    motion, overall = (np.linalg.norm(np.ptp(part, axis=0)) for part in (state[start:stop], state))
    steps = np.linalg.norm(np.diff(state[start:stop], axis=0), axis=1)
    # The sensors of a robot that rests throughout also have a range, but it is only a few steps wide.
    return bool(motion > MOTION_SHARE * overall and motion > NOISE_STEPS * steps[steps > 0].mean())


class CameraTally:
    """Adds up the outages of a source's checked episodes."""

    def __init__(self) -> None:
        self._checked = 0
        self._lost: dict[str, Counter[Fault]] = {}

    def add(self, frames: int, found: list[Outage]) -> None:
        self._checked += frames
        for outage in found:
            self._lost.setdefault(outage.camera, Counter())[outage.fault] += outage.stop - outage.start

    @property
    def any_lost(self) -> bool:
        return bool(self._lost)

    def dead(self) -> dict[str, str]:
        """The cameras that are of no use, each with its commoner fault."""
        return {
            camera: lost.most_common(1)[0][0]
            for camera, lost in self._lost.items()
            if lost.total() >= DEAD_SHARE * self._checked
        }
