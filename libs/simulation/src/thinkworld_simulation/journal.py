"""The folder of a benchmark. Each episode is saved as it ends, so that a stopped run can go on."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from thinkworld_episodes import InputError
from thinkworld_episodes.atomic import write_atomically
from thinkworld_simulation.scores import Rollout
from thinkworld_simulation.video import encode_mp4

_VERSION = 1
_SETTINGS, _EPISODES = "evaluation.json", "episodes.jsonl"
_FIELDS = {"shift": str, "task": str, "episode": int, "success": bool, "steps": int, "instruction": str}


class Journal:
    """Reads and writes the files in a benchmark's folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def finished(self) -> list[Rollout]:
        """Reads the saved episodes, and removes the unfinished last line that a crash may have left."""
        path = self._folder / _EPISODES
        if not path.exists():
            return []
        content = path.read_bytes()
        whole = content[: content.rfind(b"\n") + 1]
        try:
            rollouts = [_rollout(json.loads(line)) for line in whole.splitlines()]
        except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError) as error:
            raise InputError(
                f"{path} is damaged; delete the broken line, and its episode runs again"
            ) from error
        os.truncate(path, len(whole))
        return rollouts

    def add(self, rollout: Rollout, fps: float) -> None:
        """Saves an episode: its video first, so that a listed episode always has one."""
        if rollout.frames is not None:
            name = f"{rollout.task}.{rollout.episode}.{'success' if rollout.success else 'failure'}.mp4"
            self.write(Path("videos", rollout.shift, name), encode_mp4(rollout.frames, max(1, round(fps))))
        line = json.dumps({name: getattr(rollout, name) for name in _FIELDS}) + "\n"
        with (self._folder / _EPISODES).open("ab") as file:
            file.write(line.encode())
            file.flush()
            os.fsync(file.fileno())

    def write(self, name: str | Path, content: bytes) -> None:
        write_atomically(self._folder / name, content)


@contextmanager
def open_journal(folder: Path, settings: Mapping[str, Any]) -> Iterator[Journal]:
    """Holds `folder` for this process. Once it has an episode, other settings are refused."""
    folder.mkdir(parents=True, exist_ok=True)
    names = {path.name for path in folder.iterdir() if not path.name.startswith(".")}
    if names and _SETTINGS not in names:
        raise InputError(f"{folder} is not an evaluation, yet holds {min(names)}; use a new or empty folder")
    with exclusive(folder / ".lock", folder):
        journal, now = Journal(folder), json.loads(json.dumps({"version": _VERSION, **settings}))
        if (folder / _EPISODES).exists():
            _check_same(folder, now)
        else:
            journal.write(_SETTINGS, json.dumps(now, indent=1).encode())
        yield journal


def exclusive(lock: Path, folder: Path) -> AbstractContextManager[object]:
    """Takes the file `lock`, or raises OSError if another process holds it to work in `folder`."""
    try:
        return FileLock(lock).acquire(blocking=False)
    except Timeout:
        raise OSError(f"another process is using {folder}; wait for it, or use another folder") from None


def _check_same(folder: Path, now: dict[str, Any]) -> None:
    path = folder / _SETTINGS
    try:
        before = json.loads(path.read_bytes())
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{path} is damaged; restore it, or use another folder") from error
    if not isinstance(before, dict) or before.get("version") != _VERSION:
        raise InputError(f"{path} is not of format version {_VERSION}; upgrade, or use another folder")
    if change := next(_changes(before, now, ""), None):
        raise InputError(
            f"{folder} holds a different evaluation ({change}); use another folder, or delete it to start again"
        )


def _changes(old: Any, new: Any, name: str) -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            yield from _changes(old.get(key), new.get(key), key)
    elif old != new:
        yield f"{name} was {json.dumps(old):.100}, now {json.dumps(new):.100}"


def _rollout(fields: dict[str, Any]) -> Rollout:
    if any(type(fields[name]) is not kind for name, kind in _FIELDS.items()):
        raise TypeError(fields)
    return Rollout(**fields)
