"""Attention, the KV cache and RoPE. Linear layers run on real tokens alone; at most attention sees padding."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from thinkworld_policy.processing.packing import Packing

Attention = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor, Tensor]]
"""Decides which tokens see which.

It takes packed queries `[tokens, heads, d]`, and keys and values `[tokens, kv_width]`. It returns its result
`[tokens, heads * d]`, and all the keys and values that it read: padded `[B, S, kv_width]`, or still packed.
"""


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

    def resized(self, length: int, groups: int) -> "KVCache":
        """A copy for `groups` turns, cut to `length` slots or padded with slots that no turn sees."""
        extra = length - self.visible.shape[2]
        keys, values = ([F.pad(x, (0, 0, 0, extra)) for x in layers] for layers in (self.keys, self.values))
        visible = F.pad(self.visible.expand(-1, groups, -1), (0, extra))
        return KVCache(keys, values, visible, self.next_position.expand(-1, groups).clone())


@dataclass(frozen=True)
class PaddedAttention:
    """An `Attention` that pads the batch's rows to one length."""

    packing: Packing
    mask: Tensor | None
    """As for `attend`."""
    past: Sequence[Tensor] = ()
    """The keys and the values that come before these tokens, if any."""

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        query, key, value = (self.packing.pad(x) for x in (query, key, value))
        if self.past:
            key, value = torch.cat([self.past[0], key], dim=1), torch.cat([self.past[1], value], dim=1)
        return self.packing.pack(attend(query, key, value, self.mask)), key, value


@dataclass(frozen=True)
class SlotAttention:
    """An `Attention` for one new token of each turn. It writes into the cache's spare slots, so no shape changes."""

    keys: Tensor
    values: Tensor
    slots: Tensor
    """`[G]`: where each turn's token goes."""
    mask: Tensor

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        query, key, value = (x.unflatten(0, (-1, len(self.slots))) for x in (query, key, value))
        keys, values = (
            self.keys.index_copy_(1, self.slots, key),
            self.values.index_copy_(1, self.slots, value),
        )
        return attend(query, keys, values, self.mask).flatten(0, 1), keys, values


@dataclass(frozen=True)
class ImageAttention:
    """An `Attention` in which each image's patches see each other. Images of one size make a batch."""

    shapes: tuple[tuple[int, int], ...]
    """For each size, in order: how many images there are, and how many patches each has."""

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        sizes = [images * patches for images, patches in self.shapes]
        attended = []
        for shape, *parts in zip(self.shapes, *(x.split(sizes) for x in (query, key, value)), strict=True):
            q, k, v = (x.view(*shape, *query.shape[1:]).transpose(1, 2) for x in parts)
            attended.append(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).reshape(-1, key.shape[1]))
        return attended[0] if len(attended) == 1 else torch.cat(attended), key, value


def has_varlen(hidden: Tensor, head_width: int) -> bool:
    """Whether FlashAttention's kernel for packed sequences can serve the layers that `hidden` is about to enter."""
    if not hidden.is_cuda or torch.version.hip or head_width % 8 or head_width > 128:
        return False
    dtype = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else hidden.dtype
    enabled = torch.backends.cuda.is_flash_attention_available() and torch.backends.cuda.flash_sdp_enabled()
    return enabled and dtype.itemsize == 2 and torch.cuda.get_device_capability(hidden.device) >= (8, 0)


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
