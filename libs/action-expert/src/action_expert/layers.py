"""The weightless pieces of the transformer: norms, positions and attention."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

EPS = 1e-6
_BASE = 10_000.0
_BIAS_ALIGNMENT = 16


def rms_norm(x: Tensor) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], eps=EPS)


def modulate(hidden: Tensor, shift: Tensor, gain: Tensor, dtype: torch.dtype) -> Tensor:
    """Adaptive norm of the FP32 residual stream, handed on in the weights' `dtype`."""
    return torch.addcmul(shift, rms_norm(hidden), gain).to(dtype)


def _frequencies(count: int, span: int, device: torch.device) -> Tensor:
    """10,000 ** (-i / span) for i below `count`."""
    return (torch.arange(count, device=device, dtype=torch.float32) * (-math.log(_BASE) / span)).exp()


def time_features(time: Tensor, count: int) -> Tensor:
    """[...] -> [..., count]: sines then cosines, at frequencies from 1 down to exactly 1 / 10,000."""
    half = count // 2
    angles = time.float()[..., None] * _frequencies(half, half - 1, time.device)
    return torch.cat([angles.sin(), angles.cos()], dim=-1)


class Rotary(NamedTuple):
    """Rotary positions that pair channel j with channel j + size / 2. Tables are [steps, 1, size]."""

    cos: Tensor
    signed_sin: Tensor

    def apply(self, x: Tensor) -> Tensor:
        """Rotate [..., steps, heads, size]."""
        return torch.addcmul(x * self.cos, x.roll(x.shape[-1] // 2, dims=-1), self.signed_sin)


def rotary(steps: int, size: int, like: Tensor) -> Rotary:
    # Built per call: a buffer would lose its precision to a cast of the module.
    frequencies = _frequencies(size // 2, size // 2, like.device)
    angles = torch.arange(steps, device=like.device, dtype=torch.float32)[:, None, None] * frequencies
    angles = torch.cat([-angles, angles], dim=-1)
    return Rotary(angles.cos().to(like.dtype), angles.sin().to(like.dtype))


def attention_bias(visible: Tensor, dtype: torch.dtype) -> Tensor:
    """Bool [B, keys] -> additive [B, 1, 1, keys]."""
    keys = visible.shape[1]
    # CUDA's fused attention copies a bias on every call unless its rows are aligned in memory.
    padded = F.pad(visible, (0, -keys % _BIAS_ALIGNMENT))[:, None, None]
    return torch.where(padded, 0.0, -math.inf).to(dtype)[..., :keys]


def attend(queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None) -> Tensor:
    """Attention of a chunk's few queries, each argument [B, heads, length, size]."""
    if torch.is_grad_enabled():
        return F.scaled_dot_product_attention(queries, keys, values, bias)
    # The fused kernels save memory for a backward pass, but share out their work by query, and a chunk has
    # too few queries to fill them.
    scale = queries.shape[-1] ** -0.5
    scores = queries @ keys.mT
    scores = scores * scale if bias is None else torch.add(bias, scores, alpha=scale)
    return scores.softmax(dim=-1) @ values
