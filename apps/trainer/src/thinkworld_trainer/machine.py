"""Where a run executes: its device, its precision and its fellow ranks."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Literal, TypeVar

import torch
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt
from torch import distributed

from thinkworld_policy.model import ThinkWorld, has_bf16
from thinkworld_trainer.settings import Settings

T = TypeVar("T")


class MachineConfig(Settings):
    """How a recipe is carried out. These may change when a run is resumed."""

    device: Literal["auto", "cpu", "cuda"] = "auto"
    precision: Literal["auto", "bf16", "fp32"] = "auto"
    """Of the VLM's arithmetic. `auto` is BF16 wherever the hardware has it and it is faster."""
    micro_batch: PositiveInt = 4
    """Samples that one rank runs at a time. Gradients accumulate up to a stage's `batch`."""
    activation_checkpointing: bool = True
    compile: bool = False
    """Compiles the backbone's layers: a minute's wait at the start of a stage, then faster steps on a GPU."""
    workers: NonNegativeInt | None = None
    """Data-loading processes of each rank. By default up to 12 beside a GPU, and none on a CPU."""
    feature_cache_mb: NonNegativeInt = 0
    """For the DINO features of frames that are not augmented."""
    save_minutes: PositiveFloat = 15
    """Between snapshots, which is the most work that a crash can cost."""
    zero_stage: Literal[1, 2] = 1
    wandb_project: str | None = None


@dataclass(frozen=True)
class Machine:
    config: MachineConfig
    device: torch.device
    rank: int = 0
    ranks: int = 1

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @property
    def cores(self) -> int:
        """Those that this process may use."""
        return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

    @property
    def workers(self) -> int:
        if self.config.workers is not None:
            return self.config.workers
        share = self.cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        return min(12, max(1, share - 1)) if self.device.type == "cuda" else 0

    @property
    def bf16(self) -> bool:
        if self.config.precision != "auto":
            return self.config.precision == "bf16"
        return has_bf16(self.device)

    def bf16_for(self, model: ThinkWorld) -> bool:
        """A CPU builds new BF16 kernels for each length of batch, which a narrow model never earns back."""
        narrow = self.device.type == "cpu" and model.backbone.width < 512
        return self.bf16 and not (narrow and self.config.precision == "auto")

    def gather(self, value: T) -> list[T]:
        """Every rank's value, in rank order. All ranks must call it, so it is also a barrier."""
        if self.ranks == 1:
            return [value]
        values: list[Any] = [None] * self.ranks
        distributed.all_gather_object(values, value)
        return values


@contextmanager
def open_machine(config: MachineConfig) -> Iterator[Machine]:
    """Joins the other ranks if `torchrun` started several."""
    if config.device == "cuda" and not torch.cuda.is_available():
        raise ValueError("machine.device is cuda, but torch sees no GPU: check the driver, or set it to cpu.")
    device = torch.device("cpu")
    if config.device != "cpu" and torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield Machine(config, device)
        return
    # The others wait while the main rank indexes the data, which takes long for a large corpus.
    distributed.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=timedelta(hours=4))
    try:
        yield Machine(config, device, distributed.get_rank(), distributed.get_world_size())
    finally:
        distributed.destroy_process_group()
