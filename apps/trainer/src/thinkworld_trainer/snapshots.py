"""What resuming a stage needs: its trainable weights and the optimiser's state. Only the newest is kept."""

import shutil
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from thinkworld_policy.checkpoint import publish
from thinkworld_trainer.engine import Engine
from thinkworld_trainer.machine import Machine


@dataclass(frozen=True)
class Snapshots:
    folder: Path
    machine: Machine

    def save(self, engine: Engine, step: int) -> None:
        partial = self.folder / f".{step}.partial"
        try:
            partial.mkdir(parents=True, exist_ok=True)
            save_file(engine.state(), partial / self._optimizer_file)
            if self.machine.is_main:
                weights = {
                    str(i): weight.detach().clone().cpu() for i, weight in enumerate(engine.parameters)
                }
                save_file(weights, partial / "weights.safetensors")
        except (OSError, SafetensorError) as error:
            shutil.rmtree(partial, ignore_errors=True)
            raise OSError(
                f"Cannot save to {self.folder} ({error}). What was saved before is intact: free some disk space"
                " and run the same command again."
            ) from error
        self.machine.gather(None)
        if self.machine.is_main:
            publish(partial, self.folder / str(step))
            for other in self.folder.iterdir():
                if other.name != str(step):
                    shutil.rmtree(other)
        self.machine.gather(None)

    @torch.no_grad()
    def restore(self, engine: Engine) -> int:
        """Returns the number of steps already taken."""
        step = max((int(path.name) for path in self.folder.glob("[0-9]*")), default=0)
        if step:
            folder = self.folder / str(step)
            if not (folder / self._optimizer_file).exists():
                raise ValueError(f"{folder} was saved by another number of ranks: resume with that number.")
            weights = load_file(folder / "weights.safetensors")
            for i, weight in enumerate(engine.parameters):
                weight.copy_(weights[str(i)])
            engine.restore(load_file(folder / self._optimizer_file))
        return step

    @property
    def _optimizer_file(self) -> str:
        return f"optimizer-{self.machine.rank}-of-{self.machine.ranks}.safetensors"
