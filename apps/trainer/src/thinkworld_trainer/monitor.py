"""Where each step's metrics go: `metrics.jsonl`, TensorBoard, Weights & Biases and the progress bar."""

import json
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib.util import find_spec

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter

from thinkworld_episodes import InputError
from thinkworld_trainer.machine import Machine
from thinkworld_trainer.progress import progress_bar
from thinkworld_trainer.run_folder import RunFolder

Log = Callable[[int, dict[str, float]], None]


@dataclass(frozen=True)
class Monitor:
    run: RunFolder
    machine: Machine

    def __post_init__(self) -> None:
        if self.machine.config.wandb_project and not find_spec("wandb"):
            raise InputError("machine.wandb_project is set, but wandb is missing: run `pip install wandb`.")

    @contextmanager
    def stage(self, name: str, start: int, steps: int) -> Iterator[Log]:
        """Logs a stage from step `start` on. Steps after it that a crashed run had logged are dropped."""
        if not self.machine.is_main:
            yield lambda step, metrics: None
            return
        with ExitStack() as stack:
            sinks = [self._lines(name, start), self._tensorboard(name, start)]
            if self.machine.config.wandb_project:
                sinks.append(self._wandb(name))
            logs = [stack.enter_context(sink) for sink in sinks]
            advance = stack.enter_context(progress_bar(name, steps, start))

            def log(step: int, metrics: dict[str, float]) -> None:
                for write in logs:
                    write(step, metrics)
                shown = "reward" if "reward" in metrics else "loss"
                advance(f"{shown} {metrics[shown]:.3f}")

            yield log

    @contextmanager
    def _lines(self, name: str, start: int) -> Iterator[Log]:
        kept = [line for line in self.run.read_metrics() if line["stage"] != name or line["step"] <= start]
        self.run.write_metrics(kept)
        with self.run.metrics.open("a", buffering=1) as file:
            yield lambda step, metrics: print(json.dumps({"stage": name, "step": step, **metrics}), file=file)

    @contextmanager
    def _tensorboard(self, name: str, start: int) -> Iterator[Log]:
        # `SummaryWriter` writes from a thread, which a kill leaves behind and a full disk ends with a traceback.
        folder = self.run.path / "tensorboard" / name
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / f"events.out.tfevents.{time.time_ns()}").open("wb", buffering=0) as file:
            records = RecordWriter(file)

            def write(**fields: object) -> None:
                records.write(Event(wall_time=time.time(), **fields).SerializeToString())

            write(file_version="brain.Event:2")
            write(step=start + 1, session_log=SessionLog(status=SessionLog.START))
            yield lambda step, metrics: write(
                step=step, summary={"value": [{"tag": k, "simple_value": v} for k, v in metrics.items()]}
            )

    @contextmanager
    def _wandb(self, name: str) -> Iterator[Log]:
        """One run for each stage, which a resumed stage continues."""
        import wandb

        if not (self.run.path / "wandb.json").exists():
            self.run.write("wandb", {"id": uuid.uuid4().hex[:12]})
        try:
            remote = wandb.init(
                project=self.machine.config.wandb_project,
                group=self.run.path.resolve().name,
                name=name,
                id=f"{self.run.read('wandb')['id']}-{name}",
                resume="allow",
                config=self.run.read("recipe"),
                dir=self.run.path,
            )
        except wandb.Error as error:
            raise OSError(
                f"Weights & Biases did not start ({error}): run `wandb login`, or set WANDB_MODE=offline."
            ) from error
        with remote:
            yield lambda step, metrics: remote.log(metrics, step=step, commit=True)
