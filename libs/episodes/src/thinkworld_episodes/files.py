"""Finding and reading a user's files."""

import codecs
import json
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from thinkworld_episodes.errors import InputError

T = TypeVar("T")
R = TypeVar("R")

VIDEO_SUFFIXES = (".mp4", ".mov", ".m4v", ".mkv", ".webm", ".avi", ".3gp")
HDF5_SUFFIXES = (".hdf5", ".h5")
LFS_HEADER = b"version https://git-lfs.github.com/spec/"
LFS_POINTER_BYTES = 1024
LFS_REMEDY = "run `git lfs pull` in the dataset's folder"
SCAN_THREADS = min(8, os.cpu_count() or 1)


def walk(root: Path, is_leaf: Callable[[str], bool] | None = None) -> Iterator[str]:
    """Paths of the files under `root` in a fixed order, and of folders that `is_leaf` accepts in their place.

    Hidden names are left out: they are caches, partial downloads and macOS's `._` twins.
    """
    if not root.is_dir():
        yield str(root)
        return
    seen = set()
    folders = [str(root)]
    while folders:
        folder = folders.pop()
        real = os.path.realpath(folder)
        if real in seen:
            continue
        seen.add(real)
        if is_leaf and is_leaf(folder):
            yield folder
            continue
        with os.scandir(folder) as listing:
            entries = sorted(
                (e.path, e.is_dir()) for e in listing if not e.name.startswith((".", "__MACOSX"))
            )
        yield from (path for path, is_dir in entries if not is_dir)
        folders.extend(path for path, is_dir in reversed(entries) if is_dir)


def with_suffix(root: Path, suffixes: tuple[str, ...]) -> list[Path]:
    return [Path(path) for path in walk(root) if path.lower().endswith(suffixes)]


def folder_of(path: Path) -> Path:
    return path if path.is_dir() else path.parent


def is_lfs_pointer(path: str | Path) -> bool:
    """Whether a file is the short text that `git clone` leaves in place of a large one."""
    try:
        # A pointer is never under a hundred bytes, which also keeps pipes and devices unread.
        if not 100 < os.stat(path).st_size < LFS_POINTER_BYTES:  # noqa: PTH116 - called for every file
            return False
        return Path(path).read_bytes().startswith(LFS_HEADER)
    except (OSError, ValueError):
        return False


def lfs_pointers(paths: Iterable[str | Path]) -> str | None:
    """A message that names the Git LFS pointers among these files and the remedy, or None if there are none."""
    pointers = [path for path in paths if is_lfs_pointer(path)]
    if not pointers:
        return None
    if len(pointers) == 1:
        return f"{pointers[0]} is a Git LFS pointer, not the file itself: {LFS_REMEDY}"
    return f"{len(pointers):,} files, such as {pointers[0]}, are only Git LFS pointers: {LFS_REMEDY}"


def _refuse_pointer(path: Path) -> None:
    if message := lfs_pointers([path]):
        raise InputError(f"{message}.")


def read_text(path: Path) -> str:
    _refuse_pointer(path)
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text: save it as UTF-8.") from None


def parse_json(text: str, where: object) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:  # Also an integer of too many digits.
        raise InputError(f"{where} is not valid JSON: {error}.") from None
    except RecursionError:
        raise InputError(f"{where} is nested too deeply to be a dataset's JSON.") from None


def json_records(path: Path) -> Iterator[tuple[str, Any]]:
    """Yields the position and the entry of a JSON list or of JSON lines. A broken line gives its `InputError`."""
    _refuse_pointer(path)
    with path.open("rb") as file:
        is_list = file.read(64).lstrip(codecs.BOM_UTF8 + b" \t\r\n").startswith(b"[")
    if is_list or path.suffix.lower() == ".json":
        text = read_text(path)
        try:
            content = parse_json(text, path)
        except InputError as error:
            if "Extra data" not in str(error):  # Else these are JSON lines under the other suffix.
                raise
        else:
            entries = content if isinstance(content, list) else [content]
            yield from ((f"entry {number}", entry) for number, entry in enumerate(entries, 1))
            return
    try:
        with path.open(encoding="utf-8-sig") as lines:
            for number, line in enumerate(lines, 1):
                if line.strip():
                    try:
                        yield f"line {number}", parse_json(line, f"line {number} of {path.name}")
                    except InputError as error:
                        yield f"line {number}", error
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text: save it as UTF-8.") from None


def in_threads(function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """`map` with a few calls running ahead. `Executor.map` would hold every result of a large source."""
    with ThreadPoolExecutor(SCAN_THREADS) as pool:
        running: deque[Future[R]] = deque()
        for item in items:
            running.append(pool.submit(function, item))
            if len(running) > SCAN_THREADS:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
