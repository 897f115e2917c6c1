"""Where a run executes: its device, its precision and its fellow ranks."""

import ctypes
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Literal, TypeVar, cast

import torch
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt
from torch import distributed

from thinkworld_episodes import InputError
from thinkworld_policy.model.vla import ThinkWorld, has_bf16
from thinkworld_trainer.settings import Settings

T = TypeVar("T")
GROWING_SEGMENTS = "PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True"
"""Batches differ in length, which would otherwise leave gigabytes of GPU memory in unusable gaps."""
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


class MachineConfig(Settings):
    """How a recipe is carried out. All but `precision` may change when a run is resumed."""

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
    began_in_bf16: bool | None = None
    """What `auto` precision meant when the run began, which holds on whatever hardware it goes on."""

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
        return has_bf16(self.device) if self.began_in_bf16 is None else self.began_in_bf16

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
    def together(self) -> Iterator[None]:
        """Ends when all ranks have. A refusal on one is raised on all, so that none is left waiting."""
        try:
            yield
        except (ValueError, OSError) as error:
            self.gather(OSError(*error.args) if isinstance(error, OSError) else ValueError(str(error)))
            raise
        for refusal in filter(None, self.gather(cast(Exception | None, None))):
            raise refusal


@contextmanager
def open_machine(config: MachineConfig) -> Iterator[Machine]:
    """Joins the other ranks if `torchrun` started several."""
    os.environ.setdefault(*GROWING_SEGMENTS)
    if config.device == "cuda" and not torch.cuda.is_available():
        raise InputError("machine.device is cuda, but torch sees no GPU: check the driver, or set it to cpu.")
    device = torch.device("cpu")
    if config.device != "cpu" and torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        if device.index >= (count := torch.cuda.device_count()):
            raise InputError(
                f"There are more ranks than GPUs here: start torchrun with --nproc-per-node={count}."
            )
        torch.cuda.set_device(device)
    _allow_open_files()
    _keep_freed_memory()
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield Machine(config, device)
        return
    cuda, joining = device.type == "cuda", not distributed.is_initialized()
    if joining:
        # The others wait while the main rank indexes the data, which takes long for a large corpus.
        distributed.init_process_group(
            "nccl" if cuda else "gloo", timeout=timedelta(hours=4), device_id=device if cuda else None
        )
    yield Machine(config, device, distributed.get_rank(), distributed.get_world_size())
    if joining:  # Not after an error: NCCL would wait for ranks that are waiting for this one.
        distributed.destroy_process_group()


def _allow_open_files() -> None:
    """Every tensor that a loader worker has prepared holds a file open, and the usual limit is 1,024."""
    with suppress(ImportError, ValueError, OSError):
        import resource

        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def _keep_freed_memory() -> None:
    """glibc returns a step's tensors to the system, and the next step then takes a page fault for each 4 kB."""
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
        mallopt(_M_TRIM_THRESHOLD, 256 * 2**20)
