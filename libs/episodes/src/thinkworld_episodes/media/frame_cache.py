"""Decoded frames, shared by every mixture of a process so that a new stage starts warm."""

from collections import OrderedDict
from collections.abc import Hashable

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
