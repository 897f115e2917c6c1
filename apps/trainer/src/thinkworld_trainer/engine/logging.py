"""Where each step's metrics go: `metrics.jsonl`, TensorBoard, Weights & Biases and a progress bar."""

import json
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from thinkworld_trainer.engine.faults import InputError
from thinkworld_trainer.engine.machine import Machine

Log = Callable[[int, dict[str, float]], object]
ProgressBar = Callable[[str, int, int], AbstractContextManager[Callable[[str], None]]]
"""From a title, a total and the units already done, to a function that advances the bar with a note."""


@dataclass(frozen=True)
class Logger:
    """Writes into `folder`, on the main rank alone."""

    folder: Path
    machine: Machine
    progress_bar: ProgressBar | None = None
    hyperparameters: Mapping[str, Any] = field(default_factory=dict)
    """For Weights & Biases."""

    def __post_init__(self) -> None:
        if self.machine.config.wandb_project and not find_spec("wandb"):
            raise InputError("machine.wandb_project is set, but wandb is missing: run `pip install wandb`.")

    @contextmanager
    def open(self, name: str, start: int, steps: int) -> Iterator[Log]:
        """Logs the objective `name` after step `start`. Later steps that a crashed run had logged are dropped."""
        with ExitStack() as stack:
            sinks = [self._jsonl(name, start), self._tensorboard(name, start)]
            if self.machine.config.wandb_project:
                sinks.append(self._wandb(name))
            if self.progress_bar:
                sinks.append(_progress(self.progress_bar(name, steps, start)))
            logs = [stack.enter_context(sink) for sink in sinks if self.machine.is_main]

            def log(step: int, metrics: dict[str, float]) -> None:
                for write in logs:
                    write(step, metrics)

            yield log

    @contextmanager
    def _jsonl(self, name: str, start: int) -> Iterator[Log]:
        path = self.folder / "metrics.jsonl"
        with path.open("ab+", buffering=0) as file:
            file.seek(0)
            kept = 0
            # A crash may have left the last line unfinished. What it logged too far is always at the end.
            for line in file.read().split(b"\n")[:-1]:
                try:
                    logged = json.loads(line)
                except ValueError as error:
                    raise InputError(f"{path} is damaged ({error}): delete the broken line.") from error
                if logged["stage"] == name and logged["step"] > start:
                    break
                kept += len(line) + 1
            file.truncate(kept)
        with path.open("a", buffering=1) as lines:
            yield lambda step, values: lines.write(json.dumps({"stage": name, "step": step, **values}) + "\n")

    @contextmanager
    def _tensorboard(self, name: str, start: int) -> Iterator[Log]:
        from torch.utils.tensorboard import SummaryWriter  # Slow to import.

        with SummaryWriter(self.folder / "tensorboard" / name, purge_step=start + 1, flush_secs=10) as writer:

            def log(step: int, metrics: dict[str, float]) -> None:
                for tag, value in metrics.items():
                    writer.add_scalar(tag, value, step)

            yield log

    @contextmanager
    def _wandb(self, name: str) -> Iterator[Log]:
        """One run for each objective, which a resumed one continues."""
        import wandb

        path = self.folder / "wandb.json"
        if not path.exists():
            path.write_text(json.dumps({"version": 1, "id": uuid.uuid4().hex[:12]}))
        try:
            remote = wandb.init(
                project=self.machine.config.wandb_project,
                group=self.folder.resolve().name,
                name=name,
                id=f"{json.loads(path.read_bytes())['id']}-{name}",
                resume="allow",
                config=dict(self.hyperparameters),
                dir=self.folder,
            )
        except wandb.Error as error:
            raise OSError(
                f"Weights & Biases did not start ({error}): run `wandb login`, or set WANDB_MODE=offline."
            ) from error
        with remote:
            yield lambda step, metrics: remote.log(metrics, step=step, commit=True)


@contextmanager
def _progress(bar: AbstractContextManager[Callable[[str], None]]) -> Iterator[Log]:
    with bar as advance:

        def log(step: int, metrics: dict[str, float]) -> None:
            shown = "reward" if "reward" in metrics else "loss"
            advance(f"{shown} {metrics[shown]:.3f}")

        yield log
