"""Where each step's metrics go: `metrics.jsonl`, TensorBoard, Weights & Biases and the progress bar."""

import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib.util import find_spec

from torch.utils.tensorboard import SummaryWriter

from thinkworld_trainer.machine import Machine
from thinkworld_trainer.progress import progress_bar
from thinkworld_trainer.run_folder import RunFolder, write_whole

Log = Callable[[int, dict[str, float]], None]


@dataclass(frozen=True)
class Monitor:
    run: RunFolder
    machine: Machine

    def __post_init__(self) -> None:
        if self.machine.config.wandb_project and not find_spec("wandb"):
            raise ValueError("machine.wandb_project is set, but wandb is missing: run `pip install wandb`.")

    @contextmanager
    def stage(self, name: str, start: int, steps: int) -> Iterator[Log]:
        """Logs a stage from step `start` on. Steps after it that a crashed run had logged are dropped."""
        if not self.machine.is_main:
            yield lambda step, metrics: None
            return
        kept = [line for line in self.run.read_metrics() if line["stage"] != name or line["step"] <= start]
        write_whole(self.run.metrics, "".join(json.dumps(line) + "\n" for line in kept).encode())
        with ExitStack() as stack:
            file = stack.enter_context(self.run.metrics.open("a", buffering=1))
            board = stack.enter_context(
                SummaryWriter(self.run.path / "tensorboard" / name, purge_step=start + 1)
            )
            advance = stack.enter_context(progress_bar(name, steps, start))
            remote = None
            if project := self.machine.config.wandb_project:
                import wandb

                group = self.run.path.resolve().name
                remote = stack.enter_context(
                    wandb.init(project=project, group=group, name=name, dir=self.run.path)
                )

            def log(step: int, metrics: dict[str, float]) -> None:
                file.write(json.dumps({"stage": name, "step": step, **metrics}) + "\n")
                for key, value in metrics.items():
                    board.add_scalar(key, value, step)
                if remote is not None:
                    remote.log(metrics, step=step)
                shown = "reward" if "reward" in metrics else "loss"
                advance(f"{shown} {metrics[shown]:.3f}")

            yield log
