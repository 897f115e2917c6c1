"""Captions of plain videos: a text or subtitle file beside each, or a table for a folder."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from thinkworld_episodes.errors import InputError
from thinkworld_episodes.files import VIDEO_SUFFIXES, json_records, read_text
from thinkworld_episodes.readers.contract import Problem

TABLE_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl")
SIDECAR_SUFFIXES = (".txt", ".srt", ".vtt")
TABLE_NAMES = ("caption", "metadata", "annotation", "label", "instruction")
FILE_KEYS = ("file_name", "filename", "file", "video", "video_path", "video_name", "path", "clip", "video_id")
TEXT_KEYS = ("caption", "captions", "instruction", "text", "task", "description", "prompt", "label")
START_KEYS, END_KEYS = ("start", "start_time", "start_s"), ("end", "end_time", "end_s")
CLOCK = r"([\d:]+[.,]\d+)"
CUE = re.compile(rf"^{CLOCK} *--> *{CLOCK}.*\n((?:.*\S.*\n?)*)", re.MULTILINE)


def _key(path: Path) -> str:
    """Spelled alike however it was typed: macOS decomposes accents, and phones shout `.MOV`."""
    bare = (
        path.with_suffix("")
        if path.suffix.lower() in VIDEO_SUFFIXES + SIDECAR_SUFFIXES + (".json",)
        else path
    )
    if bare.suffix.lower() in VIDEO_SUFFIXES:
        bare = bare.with_suffix("")
    return unicodedata.normalize("NFC", bare.as_posix()).casefold()


def _field(row: dict[Any, Any], keys: Sequence[str]) -> Any:
    spelled = {re.sub(r"[\s-]+", "_", str(key).strip().lower()): value for key, value in row.items()}
    return next((spelled[key] for key in keys if key in spelled), None)


def _one_line(value: Any) -> str:
    if isinstance(value, dict):
        value = _field(value, TEXT_KEYS)
    if isinstance(value, list):
        value = value[0] if value else None
    return "" if value is None else " ".join(str(value).split())


class Captions:
    """`whole[video]` describes a whole video and `cues[video]` stretches of it, as (start, end, text)."""

    def __init__(self, videos: Sequence[Path], others: Sequence[Path]) -> None:
        self.whole: dict[Path, str] = {}
        self.cues: dict[Path, list[tuple[float, float, str]]] = {}
        self.problems: list[Problem] = []
        self._by_path: dict[str, list[Path]] = {}
        self._by_name: dict[str, list[Path]] = {}
        for video in videos:
            self._by_path.setdefault(_key(video), []).append(video)
            self._by_name.setdefault(_key(Path(video.name)), []).append(video)
        # Tables come first, so that a file beside the video has the last word.
        for path in sorted(others, key=lambda path: _key(path) in self._by_path):
            try:
                if _key(path) in self._by_path:
                    self._read_sidecar(path)
                elif path.suffix.lower() in TABLE_SUFFIXES or path.stem.lower().startswith("caption"):
                    self._read_table(path)
            except (ValueError, OSError, csv.Error) as error:
                if _key(path) in self._by_path or any(word in path.stem.lower() for word in TABLE_NAMES):
                    self.problems.append(Problem(f"captions are not used: {error}"))

    def _read_sidecar(self, path: Path) -> None:
        for video in self._by_path[_key(path)]:
            if path.suffix.lower() == ".txt":
                self.whole[video] = _one_line(read_text(path))
            elif path.suffix.lower() == ".json":
                entry = next((entry for _, entry in json_records(path)), None)
                self.whole[video] = _one_line(entry) or self.whole.get(video, "")
            else:
                self.cues[video] = [
                    (_seconds(start), _seconds(end), _one_line(re.sub(r"</?\w[^<>]*>", "", text)))
                    for start, end, text in CUE.findall(read_text(path))
                ]

    def _read_table(self, path: Path) -> None:
        for row in list(_json_rows(path) if "json" in path.suffix.lower() else _csv_rows(path)):
            name, text = str(_field(row, FILE_KEYS)).strip(), _one_line(row)
            typed, span = (
                Path(name.replace("\\", "/")),
                [_field(row, keys) for keys in (START_KEYS, END_KEYS)],
            )
            if not typed.name:
                continue
            videos = self._by_path.get(_key(path.parent / typed)) or self._by_name.get(
                _key(Path(typed.name)), []
            )
            if len(videos) > 1:
                videos = [video for video in videos if video.name.casefold() == typed.name.casefold()]
            if len(videos) != 1:
                self.problems.append(Problem(f"a caption in {path.name} names no single video", name))
            elif None not in span and "" not in span:
                self.cues.setdefault(videos[0], []).append((_seconds(span[0]), _seconds(span[1]), text))
            elif text and self.whole.setdefault(videos[0], text) != text:
                self.problems.append(Problem("several captions, of which the first is used", name))


def _seconds(clock: object) -> float:
    """From `75.5`, `1:15.5` or `00:01:15,500`."""
    try:
        return sum(
            60**i * float(part) for i, part in enumerate(str(clock).replace(",", ".").split(":")[::-1])
        )
    except (ValueError, OverflowError):
        raise InputError(f"{clock!r} is not a time: write seconds, or minutes:seconds.") from None


def _json_rows(path: Path) -> Iterator[dict[str, Any]]:
    for place, entry in json_records(path):
        if isinstance(entry, ValueError):
            raise entry
        if not isinstance(entry, dict):
            raise InputError(f"{place} of {path.name} is not an object with `file_name` and `caption`.")
        if _field(entry, FILE_KEYS) is not None:
            yield entry
            continue
        # Either a wrapped list of rows, or captions by file name.
        values = [row for value in entry.values() if isinstance(value, list) for row in value]
        if rows := [row for row in values if isinstance(row, dict) and _field(row, FILE_KEYS) is not None]:
            yield from rows
        elif "caption" in path.stem.lower() or any(name.lower().endswith(VIDEO_SUFFIXES) for name in entry):
            yield from ({"file_name": name, "caption": _one_line(text)} for name, text in entry.items())
        else:
            raise InputError(f"{place} of {path.name} has no `file_name`.")


def _csv_rows(path: Path) -> Iterator[dict[str, Any]]:
    """The delimiter is the one under which some row names both columns; a title may stand above that row."""
    text = read_text(path)
    for delimiter in ",;\t|":
        rows = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=delimiter != "\t")
        for header in islice(rows, 10):
            places = {name: place for place, name in enumerate(header)}
            name, caption = _field(places, FILE_KEYS), _field(places, TEXT_KEYS)
            if name is None or caption is None:
                continue
            for row in rows:
                if caption == len(header) - 1:  # A caption typed without quotes may hold the delimiter.
                    row[caption:] = [f"{delimiter} ".join(cell for cell in row[caption:] if cell)]
                if len(row) > name and row != header:
                    yield dict(zip(header, row, strict=False))
            return
    raise InputError(f"{path.name} needs a header row with the columns `file_name` and `caption`.")
