"""A file of timed wrist poses beside a plain video. Its header states every unit, so nothing is guessed."""

import csv
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from thinkworld_episodes.embodiments.poses import LOST, METRES, UNIT_TOLERANCE, interpolated
from thinkworld_episodes.errors import InputError
from thinkworld_episodes.files import read_text
from thinkworld_episodes.readers.caption_files import spelled

Values = NDArray[np.float64]

TRACK_ENDINGS = (".wrists.csv", ".wrists.tsv")
SIDES = ("left", "right")
SECONDS = {"s": 1.0, "ms": 1e-3, "us": 1e-6}
QUATERNION = ("qx", "qy", "qz", "qw")
MISSING = ("", "nan", "na", "n/a", "#n/a", "null", "none", "-")
PINCH_CLOSED, PINCH_OPEN = 0.02, 0.08
"""The metres between the tips of thumb and index finger that count as closed, and as open."""
MIN_CONFIDENCE = 0.5
FASTEST = 10
"""Metres per second. A faster step is the tracker's mistake."""
BRIDGED_SECONDS = 0.11
"""A longer time between two rows is a gap."""
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?")
_HEADER_WITHIN = 20


class Hand(NamedTuple):
    poses: Values
    """`[rows, 7]`: metres, then a quaternion in x y z w order. NaN where the hand was lost."""
    opening: Values
    """`[rows, 1]`, from 0 to 1."""


class TrackFile:
    """Reads and checks a file. Raises `InputError` with the line and the remedy."""

    def __init__(self, path: Path) -> None:
        self._name = path.name
        self._header, self._rows = _table(path)
        times = self._measure("time", SECONDS)
        if times is None or not self._rows:
            raise InputError(f"{self._name} has no rows under its header")
        if np.isnan(times).any():
            raise InputError(f"line {self._rows[np.isnan(times).argmax()][0]} of {self._name} has no time")
        self._order = np.argsort(times, kind="stable")
        self.times: Values = times[self._order]
        if (repeated := np.diff(self.times) == 0).any():
            line = self._rows[self._order[repeated.argmax() + 1]][0]
            raise InputError(
                f"line {line} of {self._name} repeats a time: give each moment one row, with columns such as"
                " left_x_m and right_x_m for two hands"
            )
        sides = [side for side in SIDES if any(re.fullmatch(f"{side}_x(_.*)?", key) for key in self._header)]
        self.hands = {side: self._hand(f"{side}_") for side in sides} or {"hand": self._hand("")}
        """By `left` and `right`, or as `hand` where the columns name no side."""

    def at(self, side: str, times: Values) -> Hand:
        """One hand at some of the video's times. It is NaN wherever the file has a gap."""
        return Hand(
            *(interpolated(self.times, values, times, BRIDGED_SECONDS) for values in self.hands[side])
        )

    def _hand(self, side: str) -> Hand:
        poses = np.tile([0.0, 0, 0, 0, 0, 0, 1], (len(self._rows), 1))
        for index, axis in enumerate("xyz"):
            if (values := self._measure(side + axis, METRES)) is None:
                raise InputError(f"{self._name} needs a column {side}{axis}_m, or the same with cm or mm")
            poses[:, index] = values
        if present := [key for key in QUATERNION if side + key in self._header]:
            if len(present) < 4:
                raise InputError(f"{self._name} needs all of {', '.join(side + key for key in QUATERNION)}")
            poses[:, 3:] = np.column_stack([self._column(side + key) for key in QUATERNION])
        elif other := [
            key for key in self._header if re.match(f"{side}(roll|pitch|yaw|r[xyz]|q[0-3]|quat)", key)
        ]:
            raise InputError(
                f"{other[0]} in {self._name} is not read: give the rotation as qx, qy, qz and qw"
            )
        # Trackers write zeros, or huge numbers, where they have lost the hand.
        seen = (np.abs(poses) < LOST * METRES["mm"]).all(axis=1) & poses[:, :3].any(axis=1)
        seen &= np.abs(np.linalg.norm(poses[:, 3:], axis=1) - 1) < UNIT_TOLERANCE
        if f"{side}confidence" in self._header:
            seen &= ~(self._share(f"{side}confidence") < MIN_CONFIDENCE)  # An empty cell says nothing.
        poses[~seen] = np.nan
        return Hand(self._without_jumps(poses[self._order]), self._opening(side)[self._order, None])

    def _opening(self, side: str) -> Values:
        if f"{side}opening" in self._header:
            return self._share(f"{side}opening")
        if (pinch := self._measure(f"{side}pinch", METRES)) is None:
            return np.full(len(self._rows), np.nan)
        return ((pinch - PINCH_CLOSED) / (PINCH_OPEN - PINCH_CLOSED)).clip(0, 1)

    def _without_jumps(self, poses: Values) -> Values:
        speeds = np.linalg.norm(np.diff(poses[:, :3], axis=0), axis=1) / np.diff(self.times)
        jumps = np.flatnonzero(speeds > FASTEST)
        if len(jumps) > max(4, np.isfinite(speeds).sum() / 4):
            raise InputError(
                f"the wrist in {self._name} moves at over {FASTEST} m/s: check the header's units"
            )
        poses[np.r_[jumps, jumps + 1]] = np.nan
        return poses

    def _share(self, key: str) -> Values:
        values = self._column(key)
        if (outside := (values < 0) | (values > 1)).any():
            line, value = self._rows[outside.argmax()][0], values[outside.argmax()]
            raise InputError(f"{key} in line {line} of {self._name} is {value:g}: give a number from 0 to 1")
        return values

    def _measure(self, name: str, units: dict[str, float]) -> Values | None:
        """A column such as `x_mm`, in metres or seconds. None if the file has none."""
        for unit, size in units.items():
            if f"{name}_{unit}" in self._header:
                return self._column(f"{name}_{unit}") * size
        if unknown := [key for key in self._header if key == name or key.startswith(f"{name}_")]:
            choices = " or ".join(f"{name}_{unit}" for unit in units)
            raise InputError(
                f"the column {unknown[0]} of {self._name} states no known unit: name it {choices}"
            )
        return None

    def _column(self, key: str) -> Values:
        if self._header.count(key) > 1:
            raise InputError(f"{self._name} has two columns named {key}: remove one")
        index, marks = self._header.index(key), set()
        values = np.full(len(self._rows), np.nan)
        for row, (line, cells) in enumerate(self._rows):
            if (text := cells[index].strip().lower().replace("\u2212", "-")) in MISSING:
                continue
            # With both marks in one column, one of them separates thousands.
            marks |= set(text) & set(".,")
            if not _NUMBER.fullmatch(text) or len(marks) > 1:
                raise InputError(
                    f"{key} in line {line} of {self._name} is {cells[index][:30]!r}: write plain numbers with one"
                    " decimal mark, and nothing where the hand was lost"
                )
            values[row] = float(text.replace(",", "."))
        return values


def _table(path: Path) -> tuple[list[str], list[tuple[int, list[str]]]]:
    """The header's names, and each row with its line's number. A title may stand above the header."""
    text = read_text(path)
    for delimiter in ",;\t|":
        rows = _lines(text, delimiter, path)
        for line, names in rows:
            header = [spelled(name) for name in names]
            if line > _HEADER_WITHIN:
                break
            if len(header) > 3 and any(key == "time" or key.startswith("time_") for key in header):
                return header, [_whole(row, len(header), path) for row in rows if row[1] != names]
    raise InputError(f"{path.name} needs a header row such as time_s,x_m,y_m,z_m")


def _lines(text: str, delimiter: str, path: Path) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=delimiter != "\t")
    try:
        yield from ((reader.line_num, cells) for cells in reader if "".join(cells).strip())
    except csv.Error as error:
        raise InputError(f"line {reader.line_num} of {path.name} is not CSV: {error}") from None


def _whole(row: tuple[int, list[str]], width: int, path: Path) -> tuple[int, list[str]]:
    line, cells = row
    if "".join(cells[width:]).strip():
        raise InputError(
            f"line {line} of {path.name} has more cells than the header: write decimals with a point"
        )
    return line, cells + [""] * (width - len(cells))
