"""The folder outside users' datasets where indexes and statistics are kept."""

import hashlib
import json
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from thinkworld_episodes.atomic import write_atomically

# Part of every key, so that versions of this library never read each other's files.
CACHE_VERSION = 2


def cache_folder() -> Path:
    from platformdirs import user_cache_path

    return (
        Path(os.environ.get("THINKWORLD_CACHE") or user_cache_path("thinkworld")).expanduser().absolute()
        / "episodes"
    )


def digest(*parts: object) -> str:
    text = json.dumps([CACHE_VERSION, *parts], default=str)
    return hashlib.blake2b(text.encode(), digest_size=12).hexdigest()


def fingerprint(paths: Iterable[str | Path]) -> str:
    """Changes when one of the files appears, disappears or is written to."""
    state = hashlib.blake2b(digest_size=12)
    for path in paths:
        try:
            status = os.stat(path)  # noqa: PTH116 - building a Path costs more than the call
            line = f"{path} {status.st_size} {status.st_mtime_ns}\n"
        except (OSError, ValueError):
            line = f"{path}\n"
        state.update(line.encode(errors="backslashreplace"))
    return state.hexdigest()


def remembered(kind: str, key: str, compute: Callable[[], Any]) -> Any:
    """The JSON value that `compute` gives, computed once for each key."""
    path = cache_folder() / kind / f"{key}.json"
    with suppress(OSError, ValueError):  # Not there yet, or cut short by a crash.
        return json.loads(path.read_bytes())
    value = compute()
    with writing_in(path.parent):
        write_atomically(path, json.dumps(value).encode())
    return value


@contextmanager
def writing_in(folder: Path) -> Iterator[None]:
    """Makes a folder of the cache. Nobody chose that folder, so a failure to write there says how to move it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        # A full disk names no file. Any other file is one of the dataset's.
        where = Path(error.filename or folder)
        if not error.strerror or not (where.is_relative_to(folder) or folder.is_relative_to(where)):
            raise
        raise OSError(
            f"Cannot write to the cache {cache_folder()} ({error.strerror}):"
            " set THINKWORLD_CACHE to a folder that you can write to."
        ) from error
