"""Where a run executes: its device, its precision and its fellow ranks."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import distributed

from thinkworld_trainer.engine.config import MachineConfig
from thinkworld_trainer.engine.faults import InputError, is_refusal

T = TypeVar("T")
GROWING_SEGMENTS = "PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True"
"""Batches differ in length, which would otherwise leave gigabytes of GPU memory in unusable gaps."""
_TIMEOUT = timedelta(hours=4)
"""The other ranks wait while the main one indexes the data, which takes long for a large corpus."""


@dataclass(frozen=True)
class Machine:
    config: MachineConfig
    device: torch.device
    rank: int = 0
    world_size: int = 1
    bf16: bool = False
    """Whether to compute in BF16."""

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @property
    def cores(self) -> int:
        """The number of cores that this process may use."""
        return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

    @property
    def workers(self) -> int:
        """The number of loader processes of this rank."""
        if self.config.workers is not None:
            return self.config.workers
        cores = self.cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        return min(12, max(1, cores - 1)) if self.device.type == "cuda" else 0

    def gather(self, value: T) -> list[T]:
        """Returns every rank's value, in rank order. All ranks must call it, so it is also a barrier.

        The values travel between hosts over gloo, so no rank waits for its GPU.
        """
        if self.world_size == 1:
            return [value]
        values: list[Any] = [None] * self.world_size
        distributed.all_gather_object(values, value)
        return values

    @contextmanager
    def together(self) -> Iterator[None]:
        """Ends when all ranks have. A refusal on one is raised on all, so that none is left waiting."""
        refusal: Exception | None = None
        try:
            yield
        except Exception as error:
            if is_refusal(error):
                self.gather(OSError(*error.args) if isinstance(error, OSError) else InputError(str(error)))
            raise
        if refusals := [other for other in self.gather(refusal) if other]:
            raise refusals[0]


@contextmanager
def open_machine(config: MachineConfig) -> Iterator[Machine]:
    """Chooses the device, and joins the other ranks if `torchrun` started several."""
    os.environ.setdefault(*GROWING_SEGMENTS)
    device = _choose_device(config)
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield Machine(config, device)
        return
    joining = not distributed.is_initialized()
    if joining:
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        distributed.init_process_group(backend, timeout=_TIMEOUT)
    yield Machine(config, device, distributed.get_rank(), distributed.get_world_size())
    if joining:  # Not after an error: NCCL would wait for ranks that are waiting for this one.
        distributed.destroy_process_group()


def _choose_device(config: MachineConfig) -> torch.device:
    if config.device == "cuda" and not torch.cuda.is_available():
        raise InputError("machine.device is cuda, but torch sees no GPU: check the driver, or set it to cpu.")
    if config.device == "cpu" or not torch.cuda.is_available():
        return torch.device("cpu")
    device, count = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))), torch.cuda.device_count()
    if device.index >= count:
        raise InputError(f"There are more ranks than GPUs: give torchrun --nproc-per-node={count}.")
    torch.cuda.set_device(device)
    return device
