"""Prefills the rest of a causal prompt whose first tokens' keys and values are known."""

from typing import Any

import torch
from torch import Tensor

from thinkworld_policy.backbones import Backbone
from thinkworld_policy.backbones.attention import attend, rotation


def prefill_after(
    backbone: Backbone, past: Tensor, known: Tensor, inputs: Tensor, positions: Tensor
) -> tuple[list[Tensor], list[Tensor]]:
    """Gives what `Backbone.prefill_embeddings` gives for one whole prompt, but runs only its new tokens.

    Both parts may be padded on the right, and no shape depends on `known`, so one CUDA graph serves every
    length of history. The gap between the parts is closed before attention, which is then plainly causal: the
    kernels that take a mask are several times slower. With 2 known tokens `h` and 2 new ones `n`:

        keys as they come    h h - - n n -
        keys in attention    h h n n - - -
        queries              - - n n - - -

    Args:
        backbone: One with a causal prefix.
        past: `[2, layers, room, kv_width]`: the keys and the values of the first tokens. No further layer is run.
        known: A scalar: how many of those tokens are real.
        inputs: `[levels, tokens, width]`: the new tokens, from `Backbone.embed`.
        positions: `[3, tokens]`.

    Returns:
        Each layer's keys, and each layer's values, `[1, room + tokens, kv_width]`, padded on the right.
    """
    table, run = rotation(backbone.angles(positions)), backbone.fused(_layer)
    *layers, last = list(backbone.language.layers)[: past.shape[1]]
    (hidden, *levels), keys, values = inputs.unbind(), [], []
    for index, layer in enumerate(layers):
        hidden, key, value = run(type(backbone), layer, hidden, table, past[0, index], past[1, index], known)
        if index < len(levels):
            hidden = hidden + levels[index]
        keys.append(key)
        values.append(value)
    _, key, value = backbone.before_attention(last, hidden, table)
    return [*keys, _joined(past[0, -1], known, key)], [*values, _joined(past[1, -1], known, value)]


def _layer(
    backbone: type[Backbone],
    layer: Any,
    hidden: Tensor,
    table: Tensor,
    past_key: Tensor,
    past_value: Tensor,
    known: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    query, key, value = backbone.before_attention(layer, hidden, table)
    key, value = _joined(past_key, known, key), _joined(past_value, known, value)
    index = torch.arange(key.shape[1], device=key.device)
    query = query.index_select(0, (index - known).clamp(0, len(hidden) - 1))
    attended = attend(query[None], key, value, None)[0].index_select(0, known + index[: len(hidden)])
    return backbone.after_attention(layer, hidden, attended), key, value


def _joined(past: Tensor, known: Tensor, new: Tensor) -> Tensor:
    """The first `known` rows of `past`, then `new`, then padding: `[1, len(past) + len(new), kv_width]`."""
    both = torch.cat([past, new])
    index = torch.arange(len(both), device=both.device)
    order = torch.where(index < known, index, index - known + len(past))
    return both.index_select(0, order.clamp(max=len(both) - 1))[None]
