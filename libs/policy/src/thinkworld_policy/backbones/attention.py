"""Attention masks, the KV cache and RoPE. Linear layers run on real tokens alone; only attention sees padding."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F


@dataclass(frozen=True)
class Packing:
    """Moves between padded `[B, S, ...]` and packed `[tokens, ...]`.

    The mask `[[1, 1, 0], [1, 0, 0]]` has the slots `[0, 1, 3]`, and packs `[[a, b, -], [c, -, -]]` as `[a, b, c]`.
    """

    shape: tuple[int, int]
    slots: Tensor | None = None
    """The indices of the real tokens in the flattened padded layout. None if all are real."""

    @classmethod
    def of(cls, mask: Tensor) -> "Packing":
        slots = mask.flatten().nonzero()[:, 0]
        return cls((mask.shape[0], mask.shape[1]), None if len(slots) == mask.numel() else slots)

    def pack(self, padded: Tensor) -> Tensor:
        flat = padded.flatten(0, 1)
        return flat if self.slots is None else flat.index_select(0, self.slots)

    def pad(self, packed: Tensor) -> Tensor:
        if self.slots is not None:
            rows = self.shape[0] * self.shape[1]
            packed = packed.new_zeros(rows, *packed.shape[1:]).index_copy_(0, self.slots, packed)
        return packed.unflatten(0, self.shape)


@dataclass(frozen=True)
class KVCache:
    """The keys and values of prompts, and of any turns that follow them. Turns share their prompt's."""

    keys: list[Tensor]
    """Per layer `[B, S, kv_width]`, after the key norm and RoPE."""
    values: list[Tensor]
    visible: Tensor
    """`[B, G, S]`: which of them each turn may see. `G` is 1 for prompts alone."""
    next_position: Tensor
    """`[B, G]`: the RoPE position of each turn's next token."""

    def visible_after(self, mask: Tensor) -> Tensor:
        """`visible` once turns with this `[B, G, T]` mask have been added: each sees the prompt and itself.

        For a prompt `p` of 2 tokens, a turn `a` of 2 and a turn `b` of 1, which is padded to 2:

                      p p a a b -
            turn a    x x x x . .
            turn b    x x . . x .
        """
        own = torch.eye(mask.shape[1], dtype=torch.bool, device=mask.device)[:, :, None] & mask[:, None]
        return torch.cat([self.visible.expand(-1, mask.shape[1], -1), own.flatten(2)], dim=2)


def turn_mask(visible: Tensor, length: int) -> Tensor:
    """Makes `KVCache.visible_after` causal among the `G * length` newest tokens: `[B, 1, G * length, S]`.

    For the example there, with a row for each new token. The padding's row is computed and then dropped.

             p p a a b -
        a    x x x . . .
        a    x x x x . .
        b    x x . . x .
        -    x x . . x .
    """
    groups, keys = visible.shape[1:]
    query = torch.arange(groups * length, device=visible.device).view(groups, length, 1)
    causal = torch.arange(keys, device=visible.device) <= query + (keys - groups * length)
    return (visible[:, :, None] & causal).flatten(1, 2)[:, None]


def attend(query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
    """Grouped-query attention.

    Args:
        query: `[B, T, heads, d]`.
        keys: `[B, S, kv_width]`, as are `values`.
        mask: Bool `[B, 1, T or 1, S]`, true where a query sees a key. None is causal.

    Returns:
        `[B, T, heads * d]`.
    """
    query = query.transpose(1, 2)
    keys, values = (x.unflatten(-1, (-1, query.shape[-1])).transpose(1, 2) for x in (keys, values))
    if mask is None:
        out = F.scaled_dot_product_attention(query, keys, values, is_causal=True, enable_gqa=True)
    else:
        # The fused kernels that take a mask cannot share heads, so those that share become more queries.
        folded = query.reshape(*keys.shape[:2], -1, query.shape[-1])
        if mask.shape[2] > 1:
            mask = mask.repeat(1, 1, query.shape[1] // keys.shape[1], 1)
        out = F.scaled_dot_product_attention(folded, keys, values, mask).reshape(query.shape)
    return out.transpose(1, 2).flatten(2)


def attention_weights(query: Tensor, keys: Tensor, mask: Tensor) -> Tensor:
    """The attention probabilities for `attend`'s arguments, which it never forms itself: FP32 `[B, heads, T, S]`."""
    heads, width = query.shape[2:]
    keys = keys.unflatten(-1, (-1, width))
    keys = keys.repeat_interleave(heads // keys.shape[2], dim=2)
    scores = torch.einsum("bthd,bshd->bhts", query.float(), keys.float()) / width**0.5
    return scores.masked_fill(~mask, -torch.inf).softmax(-1)


def rotation(angles: Tensor) -> Tensor:
    """The table that `rotate` needs, from FP32 angles `[tokens, d / 2]`: `[2, tokens, 1, d]`."""
    cos, sin = angles.cos(), angles.sin()
    return torch.stack([torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)])[:, :, None]


def rotate(x: Tensor, table: Tensor) -> Tensor:
    """RoPE on `[..., tokens, heads, d]`, with channel `j` paired with `j + d / 2`."""
    cos, sin = table.to(x.dtype)
    return torch.addcmul(x * cos, x.roll(x.shape[-1] // 2, -1), sin)


def frequencies(theta: float, count: int, device: torch.device) -> Tensor:
    """RoPE's `count` frequencies. They are not kept in a buffer, which a cast to BF16 would round."""
    return 1.0 / theta ** (torch.arange(count, dtype=torch.float32, device=device) / count)
