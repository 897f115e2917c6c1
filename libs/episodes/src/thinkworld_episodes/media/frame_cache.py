"""Decoded frames, shared by every mixture of a process so that a new stage starts warm."""

from collections import OrderedDict
from collections.abc import Hashable

from thinkworld_episodes.types import Image


class FrameCache:
    """First in, first out: with shuffled windows, recent use says nothing about the next."""

    def __init__(self) -> None:
        self._pictures: OrderedDict[Hashable, Image] = OrderedDict()
        self.get = self._pictures.get
        self.bytes = 0

    def put(self, key: Hashable, picture: Image, limit: float) -> None:
        if self._pictures.setdefault(key, picture) is picture:
            self.bytes += picture.nbytes
        while self.bytes > limit and self._pictures:
            self.bytes -= self._pictures.popitem(last=False)[1].nbytes


FRAMES = FrameCache()
