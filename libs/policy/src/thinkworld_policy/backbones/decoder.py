"""A decoder loop over transformers' layers, with explicit positions and masks."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from thinkworld_episodes import InputError
from thinkworld_policy.backbones.attention import (
    Attention,
    KVCache,
    PaddedAttention,
    SlotAttention,
    frequencies,
    has_varlen,
    rotate,
    rotation,
    turn_mask,
)
from thinkworld_policy.processing.packing import Packing

Layer = Callable[..., Any]


class Decoder(nn.Module):
    """The half of a `Backbone` that works on embeddings, and knows nothing of images or token ids.

    Args:
        language: transformers' decoder, with `embed_tokens`, `layers` and `norm`.
    """

    causal_prefix = True
    """False lets all of a prompt's tokens see each other, as PaliGemma's do. The assistant's turn is causal."""

    def __init__(self, language: Any) -> None:
        super().__init__()
        if getattr(language.config, "attn_logit_softcapping", None):
            raise InputError(
                f"{language.config.model_type} caps its attention logits: use a model that does not."
            )
        self._language = (language,)  # In a tuple, since it is registered as a part of the whole VLM.
        self.width: int = language.config.hidden_size
        self.head_width: int = language.layers[0].self_attn.head_dim
        self.kv_width: int = language.config.num_key_value_heads * self.head_width
        self._compile: Callable[[Layer], Layer] | None = None
        self._compiled: dict[Layer, Layer] = {}
        self.checkpointing: float = 0
        """The share of the layers that the backward pass recomputes, in place of keeping their activations."""

    @property
    def language(self) -> Any:
        return self._language[0]

    # What a subclass may override

    def angles(self, positions: Tensor) -> Tensor:
        """RoPE's FP32 angles `[tokens, head_width / 2]` at the positions `[3, tokens]` (time, row, column).

        The default is plain RoPE. It reads the column, which counts tokens as long as each `Grid` is one row.
        """
        rope = self.language.config.rope_parameters
        if rope.get("rope_type", "default") != "default":
            raise InputError(
                f"This model's RoPE is of type {rope['rope_type']}: define `angles` in its Backbone."
            )
        return positions[2, :, None] * frequencies(rope["rope_theta"], self.head_width // 2, positions.device)

    @staticmethod
    def norm(module: Any, x: Tensor) -> Tensor:
        """Applies one of the decoder's norms. An override can use a fused kernel."""
        return module(x)

    @classmethod
    def before_attention(cls, layer: Any, hidden: Tensor, table: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The first half of a layer, on `[tokens, width]` with RoPE's `table`.

        Returns:
            Queries `[tokens, heads, head_width]`, and keys and values `[tokens, kv_width]`. Attention scales
            their products by `head_width ** -0.5`.
        """
        normed = cls.norm(layer.input_layernorm, hidden)
        key, value = cls._keys_and_values(layer.self_attn, normed, table)
        return cls._heads(layer.self_attn, "q", normed, table).to(value.dtype), key, value

    @classmethod
    def after_attention(cls, layer: Any, hidden: Tensor, attended: Tensor) -> Tensor:
        """The second half of a layer: its output, from its input and attention's `[tokens, heads * head_width]`."""
        hidden = hidden + layer.self_attn.o_proj(attended)
        return hidden + layer.mlp(cls.norm(layer.post_attention_layernorm, hidden))

    # The passes

    def prefill_embeddings(
        self, inputs: Tensor, positions: Tensor, packing: Packing, real: Tensor, depth: int | None = None
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Runs embedded prompts, as far as the last layer's keys and values.

        For two prompts of 3 and 2 tokens, the rows are the tokens of the second, and `x` marks what each sees:

            causal   x . .        not causal   x x .
                     x x .                     x x .

        Padding is on the right, so a causal prefix needs no mask for it.

        Args:
            inputs: `embed`'s result.
            positions: `[3, tokens]`.
            packing: How `tokens` relates to `[B, S]`.
            real: Bool `[B, S]`, false on padding.
            depth: Takes only this many layers, from the first.

        Returns:
            Each layer's keys, and each layer's values, `[B, S, kv_width]`.
        """
        table = rotation(self.angles(positions))
        attention = self._self_attention(inputs, packing, None if self.causal_prefix else real[:, None, None])
        hidden, *levels = inputs.unbind()
        layers = list(self.language.layers)[:depth]
        hidden, keys, values = self._run_layers(layers[:-1], hidden, table, attention, levels)
        key, value = self._last_keys_and_values(layers[-1], hidden, table)
        return padded_layers([*keys, key], packing), padded_layers([*values, value], packing)

    def extend(
        self,
        cache: KVCache,
        embeddings: Tensor,
        mask: Tensor,
        queries: list[Tensor] | None = None,
        packing: Packing | None = None,
    ) -> tuple[Tensor, KVCache]:
        """Continues each of the cache's prompts in `G` ways.

        Args:
            cache: Of the prompts, and of any tokens of these turns so far.
            embeddings: `[B, G, T, width]`.
            mask: Bool `[B, G, T]`, false on padding.
            queries: A list that receives each layer's queries, `[B, G * T, heads, head_width]`.
            packing: That of `mask.flatten(1)`. Without it, the host waits for the device to work it out.

        Returns:
            The final hidden states `[B, G, T, width]`, and a new cache that includes these tokens.
        """
        packing = packing or Packing.of(mask.flatten(1))
        positions = cache.next_position[..., None] + mask.cumsum(-1) - 1
        table = rotation(self.angles(packing.pack(positions.flatten(1)).expand(3, -1)))
        visible, layers = cache.visible_after(mask), self.language.layers
        allowed = turn_mask(visible, mask.shape[2])
        hidden, keys, values = packing.pack(embeddings.flatten(1, 2)), [], []
        for index, (layer, *past) in enumerate(zip(layers, cache.keys, cache.values, strict=True)):
            if queries is not None:
                queries.append(packing.pad(self.before_attention(layer, hidden, table)[0]))
            attention = PaddedAttention(packing, allowed, past)
            hidden, key, value = self.run(index / len(layers), self._layer, layer, hidden, table, attention)
            keys.append(key)
            values.append(value)
        hidden = packing.pad(self.norm(self.language.norm, hidden)).unflatten(1, mask.shape[1:])
        return hidden, KVCache(keys, values, visible, cache.next_position + mask.sum(-1))

    def decode(self, cache: KVCache, embeddings: Tensor, alive: Tensor, slots: Tensor) -> Tensor:
        """Runs one more token of each turn, with fixed shapes and no wait for the device, as a CUDA graph needs.

        Args:
            cache: A `resized` one, which is written in place. The caller advances its `next_position`.
            embeddings: `[B, G, width]`.
            alive: Bool `[B, G]`, false for the turns that have ended.
            slots: `[G]`: a spare slot for each turn.

        Returns:
            The final hidden states `[B, G, width]`.
        """
        cache.visible.scatter_(2, slots.expand_as(alive)[..., None], alive[..., None])
        hidden, table = (
            embeddings.flatten(0, 1),
            rotation(self.angles(cache.next_position.view(1, -1).expand(3, -1))),
        )
        for layer, keys, values in zip(self.language.layers, cache.keys, cache.values, strict=True):
            hidden = self._layer(
                layer, hidden, table, SlotAttention(keys, values, slots, cache.visible[:, None])
            )[0]
        return self.norm(self.language.norm, hidden).view_as(embeddings)

    # Speed and memory

    def compile(self, *args: Any, **options: Any) -> None:
        """Compiles one layer, which serves them all, with `torch.compile`'s arguments."""
        self._compile = partial(torch.compile, *args, **options)
        self._compiled.clear()

    @property
    def is_compiled(self) -> bool:
        return self._compile is not None

    def fused(self, function: Layer) -> Layer:
        """Returns the function, compiled if `compile` was called."""
        if self._compile and function not in self._compiled:
            self._compiled[function] = self._compile(function)
        return self._compiled.get(function, function)

    def run(self, depth: float, function: Layer, *arguments: Any) -> Any:
        """Calls a layer that has the share `depth` of its stack before it, with checkpointing if that reaches it."""
        if depth < self.checkpointing and torch.is_grad_enabled():
            return checkpoint(function, *arguments, use_reentrant=False)
        return function(*arguments)

    def _self_attention(self, hidden: Tensor, packing: Packing, mask: Tensor | None) -> Attention:
        if mask is None and packing.offsets is not None and has_varlen(hidden, self.head_width):
            from thinkworld_policy.backbones.varlen import VarlenAttention

            return VarlenAttention(packing.offsets, packing.shape[1], causal=True)
        return PaddedAttention(packing, mask)

    def _run_layers(
        self,
        layers: Sequence[Any],
        hidden: Tensor,
        table: Tensor,
        attention: Attention,
        levels: list[Tensor],
        rows: Tensor | None = None,
    ) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        """Runs the first layers, and adds `embed`'s further `levels` between them, to all rows or to `rows`."""
        keys, values, function = [], [], self.fused(self._layer)
        for index, layer in enumerate(layers):
            hidden, key, value = self.run(index / len(layers), function, layer, hidden, table, attention)
            if index < len(levels):
                hidden = hidden + levels[index] if rows is None else hidden.index_add(0, rows, levels[index])
            keys.append(key)
            values.append(value)
        return hidden, keys, values

    @classmethod
    def _layer(
        cls, layer: Any, hidden: Tensor, table: Tensor, attention: Attention
    ) -> tuple[Tensor, Tensor, Tensor]:
        """One decoder layer on packed tokens. Also gives the keys and values that its attention read."""
        attended, key, value = attention(*cls.before_attention(layer, hidden, table))
        return cls.after_attention(layer, hidden, attended), key, value

    def _last_keys_and_values(self, layer: Any, hidden: Tensor, table: Tensor) -> tuple[Tensor, Tensor]:
        return self.before_attention(layer, hidden, table)[1:]

    @classmethod
    def _heads(cls, attention: Any, which: str, x: Tensor, table: Tensor) -> Tensor:
        heads = getattr(attention, f"{which}_proj")(x).unflatten(-1, (-1, attention.head_dim))
        norm = getattr(attention, f"{which}_norm", None)
        return rotate(heads if norm is None else cls.norm(norm, heads), table)

    @classmethod
    def _keys_and_values(cls, attention: Any, x: Tensor, table: Tensor) -> tuple[Tensor, Tensor]:
        value = attention.v_proj(x)
        return cls._heads(attention, "k", x, table).flatten(1).to(value.dtype), value


def padded_layers(layers: Sequence[Tensor], packing: Packing) -> list[Tensor]:
    """Keys or values as `[B, S, kv_width]`, in whichever form attention left them."""
    return [layer if layer.ndim == 3 else packing.pad(layer) for layer in layers]
