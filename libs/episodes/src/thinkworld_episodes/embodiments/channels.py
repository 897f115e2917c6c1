"""Picks channels out of a dataset's columns, as in `observation.state[0:7]`."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thinkworld_episodes.errors import InputError
from thinkworld_episodes.readers.contract import Column

SELECTION = re.compile(
    r"(?P<key>.*?)\s*\[\s*(?:(?P<one>-?\d+)|(?P<start>-?\d+)?\s*:\s*(?P<stop>-?\d+)?)\s*\]"
)


class Channels:
    """Selections joined end to end. Raises `InputError` if the dataset lacks one."""

    def __init__(self, selections: Sequence[str], columns: Mapping[str, Column]) -> None:
        self.selections = tuple(selections)
        self._parts = [_resolve(selection.strip(), columns) for selection in selections]
        self.keys = [key for key, _ in self._parts]
        names = [
            columns[key].names[i] if columns[key].names else key if columns[key].width == 1 else f"{key}_{i}"
            for key, part in self._parts
            for i in range(columns[key].width)[part]
        ]
        self.names = distinct(names)
        self.width = len(names)
        self.cells = [(key, i) for key, part in self._parts for i in range(columns[key].width)[part]]
        """The column of each channel, and its index there."""

    def take(self, columns: Mapping[str, NDArray[Any]], length: int) -> NDArray[np.float64]:
        parts = [columns[key][:, part] for key, part in self._parts]
        return np.concatenate([np.empty((length, 0)), *parts], axis=1)


def distinct(names: Sequence[str], separator: str = "_") -> tuple[str, ...]:
    """Numbers the second and later uses of a name."""
    uses: Counter[str] = Counter()
    taken, result = set(names), []
    for name in names:
        uses[name] += 1
        if uses[name] > 1:
            while f"{name}{separator}{uses[name]}" in taken:
                uses[name] += 1
            name = f"{name}{separator}{uses[name]}"
            taken.add(name)
        result.append(name)
    return tuple(result)


def _resolve(selection: str, columns: Mapping[str, Column]) -> tuple[str, slice]:
    parsed = None if selection in columns else SELECTION.fullmatch(selection)
    key = parsed["key"] if parsed else selection
    if key not in columns:
        raise InputError(f"it has no column {key!r}, only {', '.join(list(columns)[:30]) or 'images'}")
    width = columns[key].width
    if parsed is None:
        return key, slice(0, width)
    start, stop = int(parsed["one"] or parsed["start"] or 0), int(parsed["stop"] or width)
    start, stop = start + width * (start < 0), stop + width * (stop < 0)
    if parsed["one"]:
        stop = start + 1
    if not 0 <= start < stop <= width:
        raise InputError(f"{selection} does not lie within that column's {width} channels")
    return key, slice(start, stop)
