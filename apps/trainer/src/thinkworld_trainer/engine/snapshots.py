"""What resuming needs: the trainable weights and the optimiser's state. Only the newest snapshot is kept.

A snapshot is a folder named after its step. `weights.safetensors` holds each parameter under its index. The files
`optimizer-RANK.safetensors` hold the flattened moments; where several have the same key, their pieces are joined.
"""

import os
import shutil
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from thinkworld_trainer.engine.faults import InputError
from thinkworld_trainer.engine.machine import Machine
from thinkworld_trainer.engine.optimizer import Optimizer

_VERSION, _WEIGHTS = "1", "weights.safetensors"


@dataclass(frozen=True)
class Snapshots:
    folder: Path
    machine: Machine

    def save(self, optimizer: Optimizer, step: int) -> None:
        """Writes a snapshot, which appears only once every rank has written its part."""
        partial, machine = self.folder / f".{step}.partial", self.machine
        moments = {
            key: moment.flatten().cpu()
            for turn, (key, moment) in enumerate(optimizer.moments())
            if turn % machine.world_size == machine.rank
        }
        try:
            with machine.together():
                self._write(moments, partial / f"optimizer-{machine.rank}.safetensors")
                if machine.is_main:
                    weights = {str(i): weight.detach() for i, weight in enumerate(optimizer.parameters)}
                    self._write(weights, partial / _WEIGHTS)
        except OSError:
            shutil.rmtree(partial, ignore_errors=True)
            raise
        with machine.together():
            if machine.is_main:
                partial.replace(self.folder / str(step))
                self._keep_only(step)

    def restore(self, optimizer: Optimizer, first_step: int = 0) -> int:
        """Loads the newest snapshot, written by any number of ranks, and returns its step or else `first_step`."""
        saved = [int(path.name) for path in self.folder.glob("*") if path.name.isdecimal()]
        step = max(saved, default=first_step)
        if step > first_step:
            with ExitStack() as stack:
                with self.machine.together():
                    files = self._open(self.folder / str(step), optimizer, stack)
                keys = [(file, set(file.keys())) for file in files]

                def read(key: str) -> Tensor:
                    return torch.cat([file.get_tensor(key) for file, held in keys if key in held])

                optimizer.restore(read, step - first_step)
        with self.machine.together():
            if self.machine.is_main:
                self._keep_only(step)
        return step

    def _write(self, tensors: dict[str, Tensor], path: Path) -> None:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            save_file(tensors, path, {"version": _VERSION, "shares": str(self.machine.world_size)})
            path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors writes for the owner alone.
            with path.open("rb+") as file:
                os.fsync(file.fileno())
        except (OSError, SafetensorError) as error:
            raise OSError(
                f"Cannot save to {self.folder} ({error}). What was saved before is intact: free some disk space"
                " and run the same command again."
            ) from error

    def _open(self, folder: Path, optimizer: Optimizer, stack: ExitStack) -> list[safe_open]:
        """Opens a snapshot's files, and checks that its weights fit the model."""
        try:
            weights = stack.enter_context(safe_open(folder / _WEIGHTS, "pt"))
            header = weights.metadata() or {}
            if header.get("version") != _VERSION:
                raise InputError(f"{folder} is not of format version {_VERSION}: upgrade ThinkWorld.")
            paths = [folder / f"optimizer-{rank}.safetensors" for rank in range(int(header["shares"]))]
            files = [weights, *(stack.enter_context(safe_open(path, "pt")) for path in paths)]
        except (OSError, SafetensorError) as error:
            raise InputError(
                f"{folder} is damaged ({error}): restore it, or delete it to begin this stage again."
            ) from error
        shapes = {key: weights.get_slice(key).get_shape() for key in weights.keys()}  # noqa: SIM118
        if shapes != {str(index): list(weight.shape) for index, weight in enumerate(optimizer.parameters)}:
            raise InputError(
                f"{folder} holds weights of other sizes than the model's, so the instructions or other data that"
                " the model is built from have changed: restore them, or use another --out."
            )
        return files

    def _keep_only(self, step: int) -> None:
        for other in self.folder.glob("*"):
            if other.name != str(step):
                shutil.rmtree(other, ignore_errors=True)
