"""Parses the files that hold captions: text, subtitles, CSV and JSON."""

import csv
import io
import math
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple
from unicodedata import normalize

from thinkworld_episodes.errors import InputError
from thinkworld_episodes.files import VIDEO_SUFFIXES, json_records, read_text

FILE_KEYS = ("file_name", "filename", "file", "video", "video_path", "video_name", "path", "clip", "video_id")
TEXT_KEYS = (
    *("caption", "captions", "instruction", "text", "task", "description", "task_description", "narration"),
    *("sentence", "prompt", "label"),
)
TIME_ENDINGS = ("", "_time", "time", "_timestamp", "_s", "_sec", "_seconds")
START_KEYS = tuple(word + ending for word in ("start", "begin", "from") for ending in TIME_ENDINGS)
END_KEYS = tuple(word + ending for word in ("end", "stop", "to") for ending in TIME_ENDINGS)
SPAN_KEYS = ("timestamp", "timestamps", "segment", "span", "time", "interval")
OTHER_TIME_KEY = re.compile(r"(.+_)?(start|begin|end|stop)(_?(ms|frames?|idx|index))?")
# A number, or a code such as `task_03`.
IDENTIFIER = re.compile(r"([a-z]{1,2}|task|class|label|id)?[\s_#-]?[\d.,]+", re.IGNORECASE)
CUE = re.compile(r"^ *(\S+) *--> *(\S+).*\n((?:.*\S.*\n?)*)", re.MULTILINE)
NUMBER = re.compile(r"\d+(?:[.,]\d+)?")
READING = re.compile(r"[a-z\]] ?[:=] ?[-+]?\d", re.IGNORECASE)


class Caption(NamedTuple):
    video: str
    """As a table names it; "" in a file that lies beside its video."""
    text: str
    span: tuple[float, float] | None = None
    """Start and end in seconds, or None for the whole video."""
    fault: str = ""
    """Why it cannot be used."""


def sidecar_captions(path: Path) -> list[Caption]:
    """The captions in a file that bears its video's name."""
    match path.suffix.lower():
        case ".txt":
            return [Caption("", _one_line(read_text(path)))]
        case ".srt" | ".vtt":
            return _subtitles(path)
        case ".csv" | ".tsv":
            return [caption for row in _csv_rows(path, named=False) for caption in _captions("", row)]
    return list(_captions("", list(_json_entries(path))))


def table_captions(path: Path) -> list[Caption]:
    """The captions in a file whose rows name their videos."""
    rows = _json_rows(path) if "json" in path.suffix.lower() else _csv_rows(path, named=True)
    named = ((_one_line(_field(row, FILE_KEYS)), row) for row in rows)
    return [caption for name, row in named if name for caption in _captions(name, row)]


def spelled(key: object) -> str:
    """`Start (s)`, `startTime` and `File Name` as `start_s`, `start_time` and `file_name`."""
    return re.sub(r"\W+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", str(key)).lower()).strip("_")


def _fields(row: dict[Any, Any], keys: Sequence[str]) -> list[Any]:
    """The values under these keys, in the keys' order, leaving out empty cells."""
    cells = {spelled(key): value for key, value in row.items()}
    return [cells[key] for key in keys if cells.get(key) is not None and str(cells[key]).strip()]


def _field(row: dict[Any, Any], keys: Sequence[str]) -> Any:
    return next(iter(_fields(row, keys)), None)


def _one_line(value: Any) -> str:
    return "" if value is None else " ".join(str(value).replace("\0", " ").split())


def _captions(video: str, value: Any) -> Iterator[Caption]:
    """From a text, a row, or a list of either. Of several plain texts, which are wordings, the first counts."""
    if isinstance(value, list):
        if all(isinstance(item, str) for item in value):
            value = value[:1]
        for item in value:
            yield from _captions(video, item)
    elif isinstance(value, dict):
        yield from _row_captions(video, value)
    elif IDENTIFIER.fullmatch(text := _one_line(value)):
        yield Caption(video, "", fault=f"{text} is a number or a code, not words")
    else:
        yield Caption(video, text)


def _row_captions(video: str, row: dict[Any, Any]) -> Iterator[Caption]:
    """A row's own caption, and those of any rows that it lists, such as its `segments`."""
    texts, spans = _field(row, ("sentences", "captions")), _field(row, ("timestamps", "segments"))
    if _is_list_of(texts, str) and _is_list_of(spans, list) and len(texts) == len(spans):
        row = {"segments": [{"text": text, "span": span} for text, span in zip(texts, spans, strict=True)]}
    for value in row.values():
        if _is_list_of(value, dict):
            yield from _captions(video, value)
    values = [value for value in _fields(row, TEXT_KEYS) if not _is_list_of(value, dict)]
    found = [
        caption for value in values for caption in _captions(video, value) if caption.text or caption.fault
    ]
    if not found:
        return
    # A `task` column often holds a number beside the description.
    caption = next((caption for caption in found if not caption.fault), found[0])
    try:
        yield caption._replace(span=caption.span or _span(row))
    except InputError as error:
        yield caption._replace(fault=str(error))


def _is_list_of(value: Any, kind: type) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, kind) for item in value)


def _span(row: dict[Any, Any]) -> tuple[float, float] | None:
    start, end, pair = _field(row, START_KEYS), _field(row, END_KEYS), _field(row, SPAN_KEYS)
    if start is None and end is None and isinstance(pair, list) and len(pair) == 2:
        start, end = pair
    if start is None and end is None:
        if other := [
            key for key in map(spelled, row) if OTHER_TIME_KEY.fullmatch(key) and _fields(row, [key])
        ]:
            raise InputError(f"`{other[0]}` is not read: give `start` and `end` in seconds")
        return None
    if start is not None and end is None and (duration := _field(row, ("duration",))) is not None:
        return _seconds(start), _seconds(start) + _seconds(duration)
    if start is None or end is None:
        raise InputError("it needs both `start` and `end`, or neither")
    return _seconds(start), _seconds(end)


def _seconds(clock: object) -> float:
    """From `75.5`, `1:15.5` or `00:01:15,500`."""
    fault = InputError(f"{clock!r} is not a time: write seconds, or minutes:seconds")
    try:
        parts = [
            float(part)
            for part in normalize("NFKC", str(clock)).strip().removesuffix("s").replace(",", ".").split(":")
        ]
    except ValueError:
        raise fault from None
    if len(parts) > 3 or not math.isfinite(parts[0]) or not all(0 <= part < 60 for part in parts[1:]):
        raise fault
    seconds = sum(60**power * abs(part) for power, part in enumerate(reversed(parts)))
    return math.copysign(seconds, parts[0])


def _subtitles(path: Path) -> list[Caption]:
    cues = [
        {"start": start, "end": end, "text": _one_line(re.sub(r"</?\w[^<>]*>", "", text))}
        for start, end, text in CUE.findall(read_text(path))
    ]
    if _is_telemetry([cue["text"] for cue in cues]):
        return [Caption("", "", fault="it holds a camera's telemetry")]
    return list(_captions("", cues)) or [Caption("", "", fault="it has no subtitles")]


def _is_telemetry(texts: Sequence[str]) -> bool:
    """Drones, dashcams and action cameras save their readings, or the time of day, as subtitles."""

    def is_readings(text: str) -> bool:
        digits, letters = sum(map(str.isdigit, text)), sum(map(str.isalpha, text))
        return len(READING.findall(text)) > 1 or (len(NUMBER.findall(text)) > 1 and 3 * digits > letters)

    only_numbers_change = len(set(texts)) > 4 and len({NUMBER.sub("", text) for text in texts}) == 1
    return only_numbers_change or 2 * sum(map(is_readings, texts)) > len(texts)


def _json_entries(path: Path) -> Iterator[Any]:
    for _, entry in json_records(path):
        if isinstance(entry, InputError):
            raise entry
        yield entry


def _json_rows(path: Path) -> Iterator[dict[str, Any]]:
    for number, entry in enumerate(_json_entries(path), 1):
        if not isinstance(entry, dict):
            raise InputError(
                f"entry {number} of {path.name} is not an object with `file_name` and `caption`."
            )
        if _field(entry, FILE_KEYS) is not None:
            yield entry
            continue
        # Either a wrapped list of rows, or captions by file name.
        values = [row for value in entry.values() if isinstance(value, list) for row in value]
        if rows := [row for row in values if isinstance(row, dict) and _field(row, FILE_KEYS) is not None]:
            yield from rows
        elif "caption" in path.stem.lower() or any(name.lower().endswith(VIDEO_SUFFIXES) for name in entry):
            for name, value in entry.items():
                yield (value if isinstance(value, dict) else {"caption": value}) | {"file_name": name}
        else:
            raise InputError(f"entry {number} of {path.name} has no `file_name`.")


def _csv_rows(path: Path, named: bool) -> Iterator[dict[str, Any]]:
    """The delimiter is the one under which some row is the header; a title may stand above that row.

    With `named`, the header needs a column for the video's name as well as one for the caption.
    """
    text = read_text(path)
    for delimiter in ",;\t|":
        rows = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=delimiter != "\t")
        for header in islice(rows, 10):
            keys = [spelled(name) for name in header]
            if not set(keys) & set(TEXT_KEYS) or (named and not set(keys) & set(FILE_KEYS)):
                continue
            last = len(header) - 1
            for row in rows:
                if keys[last] in TEXT_KEYS:  # A caption typed without quotes may hold the delimiter.
                    row[last:] = [f"{delimiter} ".join(cell for cell in row[last:] if cell)]
                if row != header:
                    yield dict(zip(header, row, strict=False))
            return
    columns = "`file_name` and `caption`" if named else "`start`, `end` and `caption`"
    raise InputError(f"{path.name} needs a header row with the columns {columns}.")
