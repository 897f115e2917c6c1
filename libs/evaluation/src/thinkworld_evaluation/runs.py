"""A run's folder: what it holds, and who may write to it."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, ClassVar, Self

from filelock import FileLock, Timeout
from pydantic import ValidationError

from thinkworld_episodes import InputError
from thinkworld_episodes.atomic import write_atomically
from thinkworld_evaluation.config import Frozen

VERSION = 2
REPORT_TITLE = "ThinkWorld: "
"""How the title of each of our pages begins."""

_RECIPE_KEYS = {"version", "seed", "data", "vlm_sft", "action_sft", "rl", "post_train"}
"""Every version of `recipe.json` has these, and no other program's file of that name would."""
_JSON_FILES = {
    f"{name}.json"
    for name in ("recipe", "data", "init", "machine", "notes", "analyses", "measures", "open_loop", "results")
}
_FOLDERS = {
    *("best", "checkpoint", "checkpoints", "snapshots", "stages", "variants"),
    *("demonstrations", "recordings", "labels", "evaluation", "videos", "tensorboard"),
}
_WRITTEN = _JSON_FILES | _FOLDERS | {"metrics.jsonl", "report.html", "wandb.json"}


@dataclass(frozen=True)
class RunFolder:
    """The paths in a run's folder, and its versioned JSON files. Making one touches nothing on disk."""

    path: Path

    @classmethod
    def around(cls, checkpoint: Path) -> Self | None:
        """Finds the run that a checkpoint's folder lies in."""
        checkpoint = checkpoint.resolve()
        for run in map(cls, checkpoint.parents[:2]):
            own = run.checkpoint, run.best, run.after(checkpoint.name), run.checkpoints / checkpoint.name
            if checkpoint in own and run.is_run:
                return run
        return None

    @property
    def checkpoint(self) -> Path:
        """The model after the last stage."""
        return self.path / "checkpoint"

    @property
    def best(self) -> Path:
        """The model with the lowest held-out action error."""
        return self.path / "best"

    @property
    def checkpoints(self) -> Path:
        """Holds the earlier models that were kept on request."""
        return self.path / "checkpoints"

    @property
    def demonstrations(self) -> Path:
        return self.path / "demonstrations"

    @property
    def recordings(self) -> Path:
        return self.path / "recordings"

    @property
    def labels(self) -> Path:
        """Holds the wrist motion that the model estimated for video without poses."""
        return self.path / "labels"

    @property
    def evaluation(self) -> Path:
        return self.path / "evaluation"

    @property
    def videos(self) -> Path:
        return self.path / "videos"

    def hand_video(self, task: str) -> Path:
        """The simulated hand at a task that the robot never demonstrated."""
        return self.videos / "hand" / f"{task}.mp4"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def report(self) -> Path:
        return self.path / "report.html"

    @property
    def snapshots(self) -> Path:
        return self.path / "snapshots"

    def after(self, stage: str) -> Path:
        """Where a stage before the last one leaves its checkpoint."""
        return self.path / "stages" / stage

    def kept(self, stage: str, step: int) -> Path:
        """Where the model after a step is kept, on request or because the run went on from it."""
        return self.checkpoints / f"{stage}-{step}"

    def model_after(self, stage: str) -> Path:
        """The checkpoint that a finished stage left, whether or not it was the last stage."""
        return self.after(stage) if self.after(stage).exists() else self.checkpoint

    def file(self, name: str) -> Path:
        """The path of a JSON file, such as `results`."""
        return self.path / f"{name}.json"

    @property
    def is_run(self) -> bool:
        """Whether the folder holds a `recipe.json` that ThinkWorld wrote."""
        fields = _json_or_none(self.file("recipe"))
        return isinstance(fields, dict) and fields.keys() >= _RECIPE_KEYS

    def read(self, name: str) -> dict[str, Any]:
        """Reads a JSON file of this or an earlier format version. Its `version` says which."""
        path = self.file(name)
        if not path.is_file():
            raise FileNotFoundError(
                f"{self.path} has no {path.name}: give the --out folder of a finished run."
            )
        try:
            fields = json.loads(path.read_bytes())
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path} is damaged ({error}): restore it, or use another --out.") from error
        if not isinstance(fields, dict) or fields.get("version") not in range(1, VERSION + 1):
            raise InputError(
                f"{path} is not of format version 1 to {VERSION}: upgrade ThinkWorld, or use another --out."
            )
        return fields

    def write(self, name: str, fields: Mapping[str, Any]) -> None:
        """Replaces a JSON file in one step, with the current format version."""
        content = {"version": VERSION} | {key: value for key, value in fields.items() if key != "version"}
        write_atomically(self.file(name), json.dumps(content, indent=1).encode())

    def read_metrics(self) -> list[dict[str, Any]]:
        """Reads each step's metrics, without the unfinished last line that a crash may have left."""
        lines = self.metrics.read_bytes().split(b"\n")[:-1] if self.metrics.exists() else []
        try:
            steps = [json.loads(line) for line in lines]
        except (ValueError, RecursionError) as error:
            raise InputError(f"{self.metrics} is damaged ({error}): delete the broken line.") from error
        for number, step in enumerate(steps, start=1):
            if not isinstance(step, dict) or not {"stage", "step"} <= step.keys():
                raise InputError(f"{self.metrics} is damaged (line {number} is no step): delete that line.")
        return steps

    def write_metrics(self, lines: list[dict[str, Any]]) -> None:
        write_atomically(self.metrics, "".join(json.dumps(line) + "\n" for line in lines).encode())

    @contextmanager
    def claim(self) -> Iterator[None]:
        """Holds the folder for this process, unless writing a run there would replace someone's own file.

        The operating system releases the folder when the process dies.
        """
        lock = FileLock(self.path / ".lock")
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._refuse_foreign_files()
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
            for name in _WRITTEN:  # A process that was killed while writing a file left its hidden part.
                for partial in self.path.glob(f".{name}.????????.partial"):
                    partial.unlink()
            yield
        finally:
            lock.release()

    def _refuse_foreign_files(self) -> None:
        present = sorted({path.name for path in self.path.iterdir()} & _WRITTEN)
        if not self.is_run:
            if "recipe.json" in present and _json_or_none(self.file("recipe")) is None:
                self.read("recipe")  # Says how it is damaged.
            if present:
                raise InputError(
                    f"{self.path} is not a run, yet holds {', '.join(present)}: use another --out."
                )
        # A run's recipe may have been copied into a project that has files of its own.
        for name in present:
            if _is_foreign(self.path / name):
                raise InputError(
                    f"ThinkWorld did not write {self.path / name}: move it, or use another --out."
                )


class StoredFile(Frozen):
    """A JSON file of a run that `thinkworld report --again` can compute anew."""

    file_name: ClassVar[str]

    def store(self, run: RunFolder) -> None:
        run.write(self.file_name, self.model_dump(mode="json"))

    @classmethod
    def stored(cls, run: RunFolder) -> Self | None:
        """Reads the file, if the run has it."""
        if not (path := run.file(cls.file_name)).exists():
            return None
        try:
            fields = run.read(cls.file_name)
            version, found = fields.pop("version"), cls.model_validate(fields)
        except (InputError, ValidationError) as error:
            raise InputError(
                f"{path} is damaged or of another version: compute it anew with `thinkworld report --again`."
            ) from error
        return found.from_version_1() if version == 1 else found

    def from_version_1(self) -> Self:
        """Adjusts what a version 1 file held to what its fields mean now."""
        return self


def is_report(path: Path) -> bool:
    """Whether ThinkWorld wrote a page, which may then be replaced."""
    with path.open("rb") as file:
        return f"<title>{REPORT_TITLE}".encode() in file.read(1024)


def _is_foreign(path: Path) -> bool:
    if path.name == "report.html":
        return not is_report(path)
    fields = _json_or_none(path) if path.name in _JSON_FILES else None
    return fields is not None and not (isinstance(fields, dict) and "version" in fields)


def _json_or_none(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes()) if path.is_file() else None
    except (ValueError, RecursionError):
        return None
