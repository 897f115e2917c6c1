"""Decoded frames, shared by every mixture of a process so that a new stage starts warm."""

import multiprocessing
import os
from collections import OrderedDict
from collections.abc import Hashable
from functools import cache

from thinkworld_episodes.types import Image


class FrameCache:
    """First in, first out: with shuffled windows, recent use says nothing about the next."""

    def __init__(self) -> None:
        self._images: OrderedDict[Hashable, Image] = OrderedDict()
        self.get = self._images.get
        self.bytes = 0

    def put(self, key: Hashable, image: Image, limit: float) -> None:
        if self._images.setdefault(key, image) is image:
            self.bytes += image.nbytes
        while self.bytes > limit and self._images:
            self.bytes -= self._images.popitem(last=False)[1].nbytes


FRAMES = FrameCache()


def default_limit() -> float:
    """The bytes that this process may fill unasked: a quarter of the memory, which loader processes share."""
    memory, cores = _machine()
    # A loader process cannot know how many others there are, but there is at most one for each core.
    sharers = cores if multiprocessing.parent_process() else 1
    return min(memory / 4 / sharers, 4 * 2**30)


@cache
def _machine() -> tuple[int, int]:
    """Its bytes of memory, and its cores. Windows does not tell the first in this way."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else 8 * 2**30
    return memory, os.cpu_count() or 1
