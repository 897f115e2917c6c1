"""What resuming a stage needs: its trainable weights and the optimiser's state. Only the newest is kept."""

import shutil
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from thinkworld_episodes import InputError
from thinkworld_policy.checkpoint.folders import publish
from thinkworld_trainer.engine import Engine
from thinkworld_trainer.machine import Machine

_VERSION, _WEIGHTS = "1", "weights.safetensors"


@dataclass(frozen=True)
class Snapshots:
    folder: Path
    machine: Machine

    def save(self, engine: Engine, step: int) -> None:
        partial, shares = self.folder / f".{step}.partial", self.machine.ranks if engine.sharded else 1
        try:
            with self.machine.together():
                self._write(engine, partial, shares)
        except OSError:
            shutil.rmtree(partial, ignore_errors=True)
            raise
        with self.machine.together():
            if self.machine.is_main:
                publish(partial, self.folder / str(step))
                self._keep_only(step)

    @torch.no_grad()
    def restore(self, engine: Engine) -> int:
        """Returns the number of steps already taken, by however many ranks."""
        steps = [int(path.name) for path in self.folder.glob("*") if path.name.isdecimal()]
        step = max(steps, default=0)
        with self.machine.together():
            if step:
                self._read(engine, step)
            if self.machine.is_main:
                self._keep_only(step)
        return step

    def _write(self, engine: Engine, partial: Path, shares: int) -> None:
        try:
            partial.mkdir(parents=True, exist_ok=True)
            if self.machine.rank < shares:
                save_file(engine.state(), partial / f"optimizer-{self.machine.rank}.safetensors")
            if self.machine.is_main:
                weights = {str(place): weight.detach() for place, weight in enumerate(engine.parameters)}
                save_file(weights, partial / _WEIGHTS, {"version": _VERSION, "shares": str(shares)})
        except (OSError, SafetensorError) as error:
            raise OSError(
                f"Cannot save to {self.folder} ({error}). What was saved before is intact: free some disk space"
                " and run the same command again."
            ) from error

    def _read(self, engine: Engine, step: int) -> None:
        folder = self.folder / str(step)
        try:
            with ExitStack() as stack:
                weights = stack.enter_context(safe_open(folder / _WEIGHTS, "pt"))
                header = weights.metadata() or {}
                if header.get("version") != _VERSION:
                    raise InputError(
                        f"{folder} is not of format version {_VERSION}: resume with the ThinkWorld that wrote it."
                    )
                for place, weight in enumerate(engine.parameters):
                    weight.copy_(weights.get_tensor(str(place)))
                paths = [folder / f"optimizer-{rank}.safetensors" for rank in range(int(header["shares"]))]
                files = [stack.enter_context(safe_open(path, "pt")) for path in paths]
                keys = [set(file.keys()) for file in files]

                def read(key: str) -> Tensor:
                    return torch.cat(
                        [f.get_tensor(key) for f, own in zip(files, keys, strict=True) if key in own]
                    )

                engine.restore(read, step)
        except (OSError, SafetensorError) as error:
            raise InputError(
                f"{folder} is damaged ({error}): restore it, or delete it to begin this stage again."
            ) from error

    def _keep_only(self, step: int) -> None:
        for other in self.folder.glob("*"):
            if other.name != str(step):
                shutil.rmtree(other, ignore_errors=True)
