"""Lays a model's weights out for inference: their precision, and their packing on a CPU."""

from collections.abc import Sequence
from importlib.util import find_spec
from typing import Literal, get_args

import torch
from torch import nn

from action_expert.packing import pack_all_linears
from thinkworld_episodes import InputError
from thinkworld_policy.model.precision import has_bf16
from thinkworld_policy.model.vla import ThinkWorld

Precision = Literal["auto", "bf16", "fp32", "int8", "fp8"]
PRECISIONS: tuple[Precision, ...] = get_args(Precision)
_ALIGNMENT = 16
"""The 8-bit kernels need both sides of a matrix to be a multiple of this."""


def float_type(precision: Precision, device: torch.device, *, large: bool) -> torch.dtype:
    """Gives the type of the weights that are not in 8 bits, or raises an `InputError` if `precision` cannot be had."""
    if precision not in PRECISIONS:
        raise InputError(f"The precision is {precision!r}: use one of {', '.join(PRECISIONS)}.")
    if precision in ("int8", "fp8") and not find_spec("torchao"):
        raise InputError(f"The precision {precision} needs torchao: install thinkworld-policy[8bit].")
    if precision == "fp8" and (device.type != "cuda" or torch.cuda.get_device_capability(device) < (8, 9)):
        raise InputError(f"{device} cannot compute in FP8: use an RTX 40, an H100 or a later GPU, or int8.")
    if precision in ("auto", "int8"):
        return torch.bfloat16 if large and has_bf16(device) else torch.float32
    return torch.float32 if precision == "fp32" else torch.bfloat16


def for_inference(
    model: ThinkWorld, device: torch.device, dtype: torch.dtype, precision: Precision = "auto"
) -> ThinkWorld:
    """Frees what only training needs and lays the rest out for speed, in place.

    Args:
        model: With its weights as they were trained or loaded.
        device: Where it will run.
        dtype: Of the weights.
        precision: `int8` and `fp8` hold the decoder's matrices in 8 bits. The others change nothing.
    """
    model.expert.for_inference()
    model.requires_grad_(False).to(device, dtype)
    parts: Sequence[nn.Module] = (model.backbone.language, *model.backbone.vision)
    if precision in ("int8", "fp8"):
        _quantize(model.backbone.language, precision)
        parts = model.backbone.vision
    # With AVX2 alone, oneDNN's products of a whole prompt are up to a quarter slower than torch's default ones.
    if device.type == "cpu" and torch.backends.cpu.get_cpu_capability() != "AVX2":
        for part in parts:
            pack_all_linears(part, rows=1024)
    return model


def _quantize(part: nn.Module, precision: Precision) -> None:
    """Rounds the matrices with one scale for each row. FP8 also rounds their inputs, and multiplies in 8 bits."""
    from torchao import quantization  # Optional, and slow to import.

    # torchao would otherwise change the compiler's settings for the whole process.
    if precision == "fp8":
        config = quantization.Float8DynamicActivationFloat8WeightConfig(
            granularity=quantization.PerRow(), set_inductor_config=False
        )
    else:
        # Not the inputs: on a CPU without VNNI, torch multiplies integers over 20 times more slowly than floats.
        config = quantization.Int8WeightOnlyConfig(set_inductor_config=False)
    quantization.quantize_(part, config, _fits_kernels)


def _fits_kernels(module: nn.Module, _name: str) -> bool:
    return isinstance(module, nn.Linear) and all(side % _ALIGNMENT == 0 for side in module.weight.shape)
