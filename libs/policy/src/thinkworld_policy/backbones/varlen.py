"""FlashAttention over packed sequences of any lengths. Import it only where `has_varlen`: the import is slow."""

import inspect
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

# torch 2.11 shares key heads without being asked, and has no such argument.
_SHARED_HEADS: dict[str, Any] = (
    {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}
)


@dataclass(frozen=True)
class VarlenAttention:
    """An `Attention` in which each sequence sees itself. Keys and values stay packed."""

    offsets: Tensor
    """As in `Packing`."""
    longest: int
    causal: bool

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        keys, values = (x.unflatten(-1, (-1, query.shape[-1])) for x in (key, value))
        lengths = self.offsets, self.offsets, self.longest, self.longest
        window = (-1, 0) if self.causal else (-1, -1)
        attended: Any = varlen_attn(query, keys, values, *lengths, window_size=window, **_SHARED_HEADS)
        return attended.flatten(1), key, value
