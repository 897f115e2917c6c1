"""Finds the values in a serialised `tf.train.Example` without copying them.

A protobuf library would decode every image of an episode, and would not say where each lies. The message is:

    Example { 1: Features { 1: repeated { 1: key, 2: Feature { 1 or 2 or 3: List { 1: repeated value } } } } }

where a list holds bytes, float32 or int64 values, and numbers are usually packed into one run of bytes.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

BYTES, FLOATS, INTEGERS = 1, 2, 3
Span = tuple[int, int]


class Stored(NamedTuple):
    """Which of the three lists a feature is, and where that list lies in the record."""

    kind: int
    span: Span


class Example:
    """One record. Bytes that are not such a message raise `OSError`, and an absent feature `KeyError`."""

    def __init__(self, record: bytes) -> None:
        self._record = record
        self.features: dict[str, Stored] = {}
        for _, features in self._fields((0, len(record))):
            for _, entry in self._fields(features):
                parts = dict(self._fields(entry))
                key = record[slice(*parts.get(1, (0, 0)))].decode(errors="replace")
                for kind, span in self._fields(parts.get(2, (0, 0))):
                    self.features[key] = Stored(kind, span)

    def spans(self, key: str) -> list[Span]:
        """Gives the start and stop of each of a feature's byte strings."""
        return [span for _, span in self._fields(self.features[key].span)]

    def strings(self, key: str) -> list[bytes]:
        return [self._record[start:stop] for start, stop in self.spans(key)]

    def numbers(self, key: str) -> NDArray[Any]:
        """Gives a feature's float32 or int64 values, flat."""
        data, kind = b"".join(self.strings(key)), self.features[key].kind
        if kind == FLOATS and len(data) % 4 == 0:
            return np.frombuffer(data, "<f4")
        if kind != INTEGERS:
            raise OSError(f"{key} does not hold numbers")
        values, position = [], 0
        while position < len(data):
            value, position = varint(data, position)
            values.append(value)
        return np.array(values, np.uint64).view(np.int64)

    def _fields(self, message: Span) -> Iterator[tuple[int, Span]]:
        """Yields the number and the span of each field of a message."""
        position, end = message
        while position < end:
            tag, start = varint(self._record, position)
            match tag & 7:
                case 0:
                    position = varint(self._record, start)[1]
                case 2:
                    size, start = varint(self._record, start)
                    position = start + size
                case 5:
                    position = start + 4
                case _:
                    raise OSError("the record is not a tf.train.Example")
            if position > end:
                raise OSError("the record is not a tf.train.Example")
            yield tag >> 3, (start, position)


def varint(data: bytes, position: int) -> tuple[int, int]:
    """Gives the integer at a position, and the position after it."""
    value = 0
    for index, byte in enumerate(data[position : position + 10]):
        value |= (byte & 127) << (7 * index)
        if byte < 128:
            return value % 2**64, position + index + 1
    raise OSError("an integer is cut short")
