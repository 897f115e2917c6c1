"""From a backbone's cached keys and values to what the blocks attend to."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from action_expert.config import ExpertConfig
from action_expert.layers import EPS

Layers = Sequence[Tensor] | Tensor
"""One tensor per backbone layer: [B, S, kv_width], or [B, kv_heads, S, head_size] as caches hold them."""


def side_by_side(layer: Tensor) -> Tensor:
    """Either layout of a layer -> [B, S, kv_width]."""
    return layer.transpose(1, 2).flatten(2) if layer.ndim == 4 else layer


class ContextProjection(nn.Module):
    """K' = R_head(R(W_k K)) and V' = R(W_v V), with R a weightless RMS norm. All blocks share it."""

    def __init__(self, config: ExpertConfig) -> None:
        super().__init__()
        self.heads = config.heads
        self.keys = nn.Linear(config.context_width, config.width, bias=False)
        self.values = nn.Linear(config.context_width, config.width, bias=False)

    def forward(self, keys: Tensor, values: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """One backbone layer -> two [B, heads, S, size] tensors."""
        keys = self.keys(side_by_side(keys).to(dtype)).unflatten(-1, (self.heads, -1))
        values = self.values(side_by_side(values).to(dtype))
        # The keys' two norms collapse into one factor per head, which saves a pass and a stored activation.
        power = _mean_square(keys)
        keys = keys * (power + EPS * (power.mean(dim=-2, keepdim=True) + EPS)).rsqrt().to(dtype)
        values = (values * (_mean_square(values) + EPS).rsqrt().to(dtype)).unflatten(-1, (self.heads, -1))
        return keys.transpose(1, 2).contiguous(), values.transpose(1, 2).contiguous()


def _mean_square(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x, dim=-1, keepdim=True).float().square() / x.shape[-1]
