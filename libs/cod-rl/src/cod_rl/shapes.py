"""Refusals of tensors that would otherwise broadcast into a wrong result."""

from collections.abc import Sequence

import torch
from torch import Tensor


def check_axes(name: str, tensor: Tensor, *axes: str) -> None:
    if tensor.ndim != len(axes):
        raise ValueError(f"{name} must be [{', '.join(axes)}], not {list(tensor.shape)}")


def check_shape(name: str, tensor: Tensor, shape: Sequence[int]) -> None:
    if tensor.shape != tuple(shape):
        raise ValueError(f"{name} must have shape {list(shape)}, not {list(tensor.shape)}")


def check_mask(name: str, mask: Tensor, shape: Sequence[int]) -> None:
    check_shape(name, mask, shape)
    if mask.dtype != torch.bool:
        raise ValueError(f"{name} must be bool, not {mask.dtype}")
