"""The device and the precision in which a model is judged."""

import os
from dataclasses import dataclass

import torch

from thinkworld_episodes import InputError
from thinkworld_policy import ThinkWorld
from thinkworld_policy.model.precision import bf16_pays, has_bf16


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    bf16: bool | None = None
    """None is BF16 wherever the device has it and it is faster."""
    micro_batch: int = 4
    """The samples that fit the device at a time in training."""

    def bf16_for(self, model: ThinkWorld) -> bool:
        if self.bf16 is not None:
            return self.bf16
        return has_bf16(self.device) and bf16_pays(self.device, model.backbone.width)


def choose_device(device: torch.device | str | None = None) -> torch.device:
    """Gives the named device, or else a GPU if there is one."""
    if device is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.device(device)
    except RuntimeError as error:
        raise InputError(f"torch knows no device {device}: use cpu or cuda.") from error


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
