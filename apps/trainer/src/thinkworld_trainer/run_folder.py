"""A run's folder: what it holds, and who may write to it."""

import json
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

from filelock import FileLock, Timeout

from thinkworld_episodes import InputError

VERSION = 1


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def checkpoint(self) -> Path:
        return self.path / "checkpoint"

    @property
    def demonstrations(self) -> Path:
        return self.path / "demonstrations"

    @property
    def recordings(self) -> Path:
        return self.path / "recordings"

    @property
    def evaluation(self) -> Path:
        return self.path / "evaluation"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def snapshots(self) -> Path:
        return self.path / "snapshots"

    def after(self, stage: str) -> Path:
        """The checkpoint that a stage before the last one leaves."""
        return self.path / "stages" / stage

    def model_after(self, stage: str) -> Path:
        """The checkpoint that a finished stage left, be it the last one or not."""
        return self.after(stage) if self.after(stage).exists() else self.checkpoint

    def read(self, name: str) -> dict[str, Any]:
        path = self.path / f"{name}.json"
        if not path.is_file():
            raise FileNotFoundError(
                f"{self.path} has no {path.name}: give the --out folder of a finished run."
            )
        try:
            fields = json.loads(path.read_bytes())
        except ValueError as error:
            raise InputError(f"{path} is damaged ({error}): restore it, or use another --out.") from error
        if not isinstance(fields, dict) or fields.get("version") != VERSION:
            raise InputError(
                f"{path} is not of format version {VERSION}: upgrade ThinkWorld, or use another --out."
            )
        return fields

    def write(self, name: str, fields: Mapping[str, Any]) -> None:
        write_whole(self.path / f"{name}.json", json.dumps({"version": VERSION, **fields}, indent=1).encode())

    def read_metrics(self) -> list[dict[str, Any]]:
        """Without the unfinished last line that a crash may have left."""
        lines = self.metrics.read_bytes().split(b"\n")[:-1] if self.metrics.exists() else []
        try:
            return [json.loads(line) for line in lines]
        except ValueError as error:
            raise InputError(f"{self.metrics} is damaged ({error}): delete the broken line.") from error

    def write_metrics(self, lines: list[dict[str, Any]]) -> None:
        write_whole(self.metrics, "".join(json.dumps(line) + "\n" for line in lines).encode())

    def pinned(self, name: str) -> dict[str, Any] | None:
        """What `pin` recorded, once work has been done that depends on it."""
        work = [self.checkpoint, self.snapshots, self.path / "stages"]
        if name == "recipe":
            work.append(self.demonstrations)
        started = any(path.exists() for path in work) or (
            self.metrics.exists() and self.metrics.stat().st_size
        )
        return self.read(name) if started and (self.path / f"{name}.json").exists() else None

    def pin(
        self, name: str, fields: Mapping[str, Any], defaults: Callable[[], Mapping[str, Any]] = dict
    ) -> None:
        """Records something that the result depends on, and refuses a change once work has been done.

        `defaults` gives the record again with the settings that the release which wrote it did not have.
        """
        if (before := self.pinned(name)) is None:
            self.write(name, fields)
        elif changes := _differences(
            {**before, **defaults()}, {"version": VERSION, **json.loads(json.dumps(fields))}
        ):
            raise InputError(
                f"{self.path} holds a run with a different {name} ({'; '.join(changes[:3])}):"
                " use another --out, or delete that folder to start again."
            )

    @contextmanager
    def claim(self) -> Iterator[None]:
        """Holds the folder for this process. The operating system lets go of it when the process dies."""
        lock = FileLock(self.path / ".lock")
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            names = {path.name for path in self.path.iterdir()}
            if "recipe.json" not in names and names & _WRITTEN:
                raise InputError(
                    f"{self.path} is not a run, yet holds {min(names & _WRITTEN)}: use another --out."
                )
            TemporaryFile(dir=self.path).close()  # An old lock opens even in a read-only folder.
            lock.acquire(blocking=False)
        except Timeout:
            raise OSError(
                f"Another process is using {self.path}: wait for it, or use another --out."
            ) from None
        except OSError as error:
            raise OSError(
                f"Cannot write to {self.path} ({error.strerror}): use an --out that you can write to."
            ) from error
        try:
            yield
        finally:
            lock.release()


_WRITTEN = {
    *(
        "checkpoint",
        "demonstrations",
        "evaluation",
        "recordings",
        "snapshots",
        "stages",
        "tensorboard",
        "variants",
        "videos",
    ),
    *("data.json", "init.json", "machine.json", "wandb.json"),
    *("analyses.json", "measures.json", "metrics.jsonl", "report.html", "results.json"),
}


def write_whole(path: Path, content: bytes) -> None:
    """A reader finds the old file or the new one, never a part."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    with partial.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def _differences(old: Any, new: Any, where: str = "") -> list[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        return [
            line for key in old | new for line in _differences(old.get(key), new.get(key), f"{where}{key}.")
        ]
    return [] if old == new else [f"{where[:-1]} was {json.dumps(old)}, now {json.dumps(new)}"]
