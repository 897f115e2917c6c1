"""From a backbone's KV cache to the keys and values that the blocks attend to."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from action_expert.config import ExpertConfig
from action_expert.layers import EPS

Layers = Sequence[Tensor] | Tensor
"""One tensor per backbone layer: [B, S, kv_width], or [B, kv_heads, S, head_size] as caches hold them."""


def merge_heads(layer: Tensor) -> Tensor:
    """Bring either layout of a layer to [B, S, kv_width]."""
    return layer.transpose(1, 2).flatten(2) if layer.ndim == 4 else layer


class ContextProjection(nn.Module):
    """K' = R_head(R(W_k K)) and V' = R(W_v V), with R a weightless RMS norm. All blocks share it."""

    def __init__(self, config: ExpertConfig) -> None:
        super().__init__()
        self.heads = config.heads
        self.keys = nn.Linear(config.context_width, config.width, bias=False)
        self.values = nn.Linear(config.context_width, config.width, bias=False)

    def forward(
        self, keys: Sequence[Tensor], values: Sequence[Tensor], used: Tensor | None, dtype: torch.dtype
    ) -> list[tuple[Tensor, Tensor]]:
        """Project some layers of the cache, and normalise them in one pass.

        Args:
            keys: The layers' keys, in either layout.
            values: The same layers' values.
            used: Bool [B, S] or [B, 1]. Whatever the other tokens hold is ignored, even NaN.
            dtype: That of the weights.

        Returns:
            For each layer, its keys and values as [B, heads, S, head_size].
        """
        k = _project(self.keys, keys, used, dtype).unflatten(-1, (self.heads, -1))
        v = _project(self.values, values, used, dtype)
        # The keys' two norms collapse into one factor per head, which saves a pass and a stored activation.
        power = _mean_square(k)
        k = k * (power + EPS * (power.mean(dim=-2, keepdim=True) + EPS)).rsqrt().to(dtype)
        v = (v * (_mean_square(v) + EPS).rsqrt().to(dtype)).unflatten(-1, (self.heads, -1))
        k, v = k.transpose(2, 3).contiguous(), v.transpose(2, 3).contiguous()
        return list(zip(k.unbind(), v.unbind(), strict=True))


def _project(linear: nn.Module, layers: Sequence[Tensor], used: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Returns [layers, B, S, width]."""
    cache = _stack([merge_heads(layer) for layer in layers])
    if used is not None:
        # A zero attention weight does not stop a NaN. Ones, because the norm of zeros overflows FP16.
        cache = torch.where(used[..., None], cache, 1.0)
    # One product for each layer, so that rounding does not depend on how many are passed together.
    projected = [linear(tokens) for tokens in cache.to(dtype).flatten(1, 2).unbind()]
    return _stack(projected).unflatten(1, cache.shape[1:3])


def _stack(tensors: list[Tensor]) -> Tensor:
    """`torch.stack`, without its copy of a lone tensor."""
    return tensors[0][None] if len(tensors) == 1 else torch.stack(tensors)


def _mean_square(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x, dim=-1, keepdim=True).float().square() / x.shape[-1]
