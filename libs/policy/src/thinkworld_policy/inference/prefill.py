"""Prefills the rest of a causal prompt whose first tokens' keys and values are known."""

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
        past: `[2, layers, room, kv_width]`: the keys and the values of the first tokens.
        known: A scalar: how many of those tokens are real.
        inputs: `[levels, tokens, width]`: the new tokens, from `Backbone.embed`.
        positions: `[3, tokens]`.

    Returns:
        Each layer's keys, and each layer's values, `[1, room + tokens, kv_width]`, padded on the right.
    """
    room, tokens = past.shape[2], inputs.shape[1]
    index = torch.arange(room + tokens, device=past.device)
    query_order = (index - known).clamp(0, tokens - 1)
    key_order = torch.where(index < known, index, room + query_order)
    new = known + index[:tokens]

    table = rotation(backbone.angles(positions))
    layers, hidden, keys, values = backbone.language.layers, inputs[0], [], []
    for level, (layer, past_key, past_value) in enumerate(zip(layers, *past, strict=True), start=1):
        query, key, value = backbone.fused(backbone.before_attention)(layer, hidden, table)
        keys.append(torch.cat([past_key, key]).index_select(0, key_order)[None])
        values.append(torch.cat([past_value, value]).index_select(0, key_order)[None])
        if level == len(layers):
            break
        attended = attend(query.index_select(0, query_order)[None], keys[-1], values[-1], None)
        hidden = backbone.fused(backbone.after_attention)(layer, hidden, attended[0].index_select(0, new))
        if level < len(inputs):
            hidden = hidden + inputs[level]
    return keys, values
