"""Open files, kept between samples in a bounded set that no other thread or process shares."""

import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

T = TypeVar("T")

# A decoder holds its reference frames, some 50 MB for 1080p, so this bounds memory as well as descriptors.
LIMITS = {"media": 16, "index": 96, "row groups": 4}


class _Handles(threading.local):
    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self.pools: dict[str, OrderedDict[Hashable, Any]] = {name: OrderedDict() for name in LIMITS}


_handles = _Handles()
if hasattr(os, "register_at_fork"):
    # A forked worker would otherwise move its parent's file offsets.
    os.register_at_fork(after_in_child=_handles.forget)


def held(pool: str, key: Hashable, opener: Callable[[], T]) -> T:
    """What `opener` gave for `key`, unless it has since become the least recently used of a full pool."""
    handles = _handles.pools[pool]
    if key in handles:
        handles.move_to_end(key)
        return handles[key]
    if len(handles) >= LIMITS[pool]:
        _close(handles.popitem(last=False)[1])
    handles[key] = opener()
    return handles[key]


def release(pool: str, key: Hashable) -> None:
    """Closes a handle whose state an error has left unknown."""
    _close(_handles.pools[pool].pop(key, None))


def _close(handle: object) -> None:
    if close := getattr(handle, "close", None):
        close()
