"""Refusals of inputs that would otherwise broadcast into a wrong result. They read shapes, never values."""

import torch
from torch import Tensor

from action_expert.chunking import Continuation
from action_expert.config import ExpertConfig
from action_expert.context import Layers
from action_expert.errors import InputError


def check_shape(name: str, tensor: Tensor, shape: tuple[int, ...]) -> None:
    if tensor.shape != shape:
        raise ValueError(f"{name} must have shape {list(shape)}, not {list(tensor.shape)}")


def check_chunk(name: str, chunk: Tensor, mask: Tensor | None, config: ExpertConfig) -> None:
    if chunk.ndim != 3 or len(chunk) == 0 or chunk.shape[2] != config.action_width:
        raise ValueError(
            f"{name} must be [batch, steps, {config.action_width}], not {list(chunk.shape)}: "
            "pad the channels on the right, and mask them"
        )
    if not 1 <= chunk.shape[1] <= config.max_steps:
        raise InputError(
            f"{name} has {chunk.shape[1]} steps but this expert takes 1 to {config.max_steps}: "
            "shorten the chunk or raise max_steps"
        )
    if mask is not None:
        check_shape("mask", mask, chunk.shape)
        if mask.dtype != torch.bool:
            raise ValueError(f"mask must be bool, True on valid entries, not {mask.dtype}")


def check_previous(previous: Continuation | None, noise: Tensor) -> None:
    if previous is not None:
        check_shape("previous.actions", previous.actions, noise.shape)
        check_shape("previous.weights", previous.weights, noise.shape[:2])


def check_context(
    keys: Layers, values: Layers, context_mask: Tensor | None, batch: int, config: ExpertConfig
) -> None:
    if len(keys) == 0 or len(keys) != len(values):
        raise ValueError(
            f"got {len(keys)} layers of keys and {len(values)} of values: give both for each layer"
        )
    tokens = keys[0].shape[-2] if keys[0].ndim > 2 else 0
    for layer in (*keys, *values):
        shape = layer.shape
        found = (shape[0], shape[2], shape[1] * shape[3]) if layer.ndim == 4 else tuple(shape)
        if tokens == 0 or found != (batch, tokens, config.context_width):
            raise ValueError(
                f"each layer's keys and values must be [{batch}, tokens, {config.context_width}], all of one "
                f"length, not {list(shape)}: context_width is the backbone's key/value heads times head size"
            )
    if context_mask is not None:
        check_shape("context_mask", context_mask, (batch, tokens))
        if context_mask.is_floating_point():
            raise ValueError(
                "context_mask must be bool or integer, true on tokens to read, not floating point"
            )
