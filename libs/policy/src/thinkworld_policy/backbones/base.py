"""What the backbones share: a decoder loop over transformers' layers, with explicit positions and masks."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F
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
from thinkworld_policy.backbones.chat import ChatFormat
from thinkworld_policy.backbones.pretrained import load_config, load_weights, published_form
from thinkworld_policy.processing.batch import Prompts, Turns
from thinkworld_policy.processing.packing import Packing, Sequences
from thinkworld_policy.processing.vocabulary import Vocabulary

Layer = Callable[..., Any]


class Backbone(nn.Module, ABC):
    """A transformers VLM, run over prompts (`prefill`), over assistant turns (`extend`), or over both at once.

    Nothing flows from a turn to its prompt, whose keys and values are all that the action expert reads.

    A subclass takes the transformers model as its one argument, and defines `chat_format` and `encode_images`.
    The defaults fit a pre-norm decoder with RoPE and full attention, whose modules have transformers' usual
    names. Where yours differs, override `causal_prefix`, `angles`, `before_attention`, `after_attention` or
    `log_probs`, and compare the logits with stock transformers', as `examples/extend_vlm.py` does.

    Args:
        vlm: The whole transformers model, with its `lm_head`.
        language: Its decoder, with `embed_tokens`, `layers` and `norm`.
        vision: Its vision tower and projector.
    """

    causal_prefix = True
    """False lets all of a prompt's tokens see each other, as PaliGemma's do. The assistant's turn is causal."""
    vision_is_graphable = False
    """Whether `encode_images` never waits for the device, and so can be part of a CUDA graph."""

    def __init__(self, vlm: Any, language: Any, vision: Sequence[nn.Module]) -> None:
        super().__init__()
        if getattr(language.config, "attn_logit_softcapping", None):
            raise InputError(
                f"{language.config.model_type} caps its attention logits: use a model that does not."
            )
        self.vlm = vlm
        self._parts = language, vision  # In a tuple, so that they are not registered a second time.
        self.width: int = language.config.hidden_size
        self.head_width: int = language.layers[0].self_attn.head_dim
        self.kv_width: int = language.config.num_key_value_heads * self.head_width
        self._compile: Callable[[Layer], Layer] | None = None
        self._compiled: dict[Layer, Layer] = {}
        self._originals: list[tuple[Any, Tensor]] = []
        self.checkpointing: float = 0
        """The share of the layers that the backward pass recomputes, in place of keeping their activations."""

    @property
    def language(self) -> Any:
        return self._parts[0]

    @property
    def vision(self) -> Sequence[nn.Module]:
        """The vision tower and its projector."""
        return self._parts[1]

    @property
    def frozen(self) -> Sequence[nn.Module]:
        """The parts of `vision` that no stage trains."""
        return ()

    # What a subclass defines

    @abstractmethod
    def chat_format(self, vocabulary: Vocabulary) -> ChatFormat: ...

    @abstractmethod
    def encode_images(self, pixels: Tensor) -> Tensor:
        """Runs the vision tower and its projector.

        Args:
            pixels: uint8 RGB `[images, frames, 3, H, W]`. `frames` is the number in each `VisionInput`.

        Returns:
            `[levels, images * tokens, width]`. Level 0 replaces the placeholders' embeddings. Most models have no
            other; level `i` is added to the hidden states after layer `i - 1`.
        """

    # What a subclass may override

    @classmethod
    def from_pretrained(
        cls,
        name: str | Path,
        *,
        weights: bool = True,
        dtype: torch.dtype = torch.float32,
        exact: bool = False,
    ) -> Self:
        """Opens the backbone from a hub id or a folder.

        Args:
            name: The hub id or folder.
            weights: False takes the architecture alone, with random weights.
            dtype: Of the weights.
            exact: Refuse tensors that the config has no use for, which a published model may carry.
        """
        from transformers import AutoModelForImageTextToText

        wrap: Callable[..., Self] = cls
        if weights:
            return wrap(load_weights(AutoModelForImageTextToText, name, dtype, exact=exact))
        return wrap(AutoModelForImageTextToText.from_config(load_config(name), dtype=dtype))

    def stored_form(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """The `config.json` and the tensors of a folder that `from_pretrained` opens."""
        return published_form(self.vlm)

    def encode_groups(self, groups: Sequence[Tensor]) -> Tensor:
        """`encode_images` for several sizes of image, joined along the tokens. A tower may take them in one pass."""
        return torch.cat([self.encode_images(pixels) for pixels in groups], dim=1)

    def start_training(self, feature_cache_mb: int) -> None:
        """Called before each stage, with the memory that may hold the features of a `frozen` tower."""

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

    def log_probs(self, hidden: Tensor) -> Tensor:
        """FP32 log-probabilities `[..., vocabulary]` of the next token, from final hidden states."""
        return self.vlm.lm_head(hidden).log_softmax(-1, dtype=torch.float32)

    # The passes

    def features(self, prompts: Prompts) -> Tensor:
        """The visual features of a batch, in the order of `prompts.slots`."""
        features = self.encode_groups(prompts.pixels)
        return features if prompts.used is None else features.index_select(1, prompts.used)

    def embed(self, ids: Tensor, features: Tensor, slots: Tensor) -> Tensor:
        """Embeds packed ids `[tokens]`, with visual features at their slots, as `[levels, tokens, width]`."""
        text = self.language.embed_tokens(ids)[None]
        return F.pad(text, (0, 0, 0, 0, 0, len(features) - 1)).index_copy(1, slots, features.to(text.dtype))

    def prefill(self, prompts: Prompts, features: Tensor | None = None) -> KVCache:
        """Runs the prompts. Pass their `features` to reuse them."""
        packing = prompts.packing
        positions = packing.pack(prompts.positions.permute(1, 2, 0)).T
        keys, values = self.prefill_embeddings(
            self._inputs(prompts, features), positions, packing, prompts.mask
        )
        return _prompt_cache(prompts, keys, values)

    read = prefill  # Its name in the manual of 0.2.0.

    def prefill_embeddings(
        self, inputs: Tensor, positions: Tensor, packing: Packing, real: Tensor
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

        Returns:
            Each layer's keys, and each layer's values, `[B, S, kv_width]`.
        """
        table = rotation(self.angles(positions))
        attention = self._self_attention(inputs, packing, None if self.causal_prefix else real[:, None, None])
        hidden, *levels = inputs.unbind()
        hidden, keys, values = self._all_but_last(hidden, table, attention, levels)
        key, value = self._last_keys_and_values(self.language.layers[-1], hidden, table)
        return _padded([*keys, key], packing), _padded([*values, value], packing)

    def prefill_and_extend(
        self, prompts: Prompts, turns: Turns, embeddings: Tensor, sequences: Sequences
    ) -> tuple[Tensor, Callable[[], KVCache]]:
        """Gives what `prefill` and then `extend` give for one turn after each prompt, in one pass.

        Returns:
            The turns' final hidden states `[B, 1, T, width]`, and a function that gives the prompts' cache.
        """
        rows, (hidden, *levels) = sequences.rows, self._inputs(prompts).unbind()
        counts = [len(hidden), len(rows) - len(hidden)]
        hidden = torch.cat([hidden, turns.packing.pack(embeddings[:, 0])])
        hidden = torch.empty_like(hidden).index_copy_(0, rows, hidden)
        table, allowed = rotation(self.angles(sequences.positions)), None
        if not self.causal_prefix:
            length = sequences.packing.shape[1]
            in_prompt = F.pad(prompts.mask, (0, length - prompts.mask.shape[1]))
            allowed = in_prompt[:, None, None] | in_prompt.new_ones(length, length).tril()
        attention = self._self_attention(hidden, sequences.packing, allowed)
        hidden, keys, values = self._all_but_last(hidden, table, attention, levels, rows[: counts[0]])

        # Of the last layer, the prompts need only the keys and values.
        (before, hidden), tables = hidden.index_select(0, rows).split(counts), table[:, rows].split(counts, 1)
        last = self.language.layers[-1]
        past = _padded(self._last_keys_and_values(last, before, tables[0]), prompts.packing)
        visible = torch.cat([prompts.mask[:, None], turns.mask], dim=2)
        attention = PaddedAttention(turns.packing, turn_mask(visible, turns.mask.shape[2]), past)
        hidden = self._layer(last, hidden, tables[1], attention)[0]

        def cache() -> KVCache:
            length = prompts.mask.shape[1]
            earlier = ([x[:, :length] for x in _padded(part, sequences.packing)] for part in (keys, values))
            return _prompt_cache(prompts, *([*part, own] for part, own in zip(earlier, past, strict=True)))

        return turns.packing.pad(self.norm(self.language.norm, hidden))[:, None], cache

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

    def frozen_matrices(self) -> list[Tensor]:
        """The weights of the linear layers that are not trained and that run under autocast."""
        # The output's weight may be the embeddings, which autocast does not round.
        exempt = {self.vlm.lm_head, *(module for part in self.frozen for module in part.modules())}
        linears = [
            module for module in self.modules() if isinstance(module, nn.Linear) and module not in exempt
        ]
        return [linear.weight for linear in linears if not linear.weight.requires_grad]

    def round_frozen(self) -> None:
        """Holds frozen matrices in BF16, as autocast would round them anyway, and their originals on the host."""
        for weight in self.frozen_matrices():
            if weight.dtype == torch.float32:
                self._originals.append((weight, weight.data.cpu()))
                weight.data = weight.data.bfloat16()

    def restore_frozen(self) -> None:
        """Undoes `round_frozen`, bit for bit."""
        while self._originals:
            weight, original = self._originals.pop()
            weight.data = original.to(weight.device)

    @contextmanager
    def unrounded(self) -> Iterator[None]:
        """Gives the rounded matrices their originals for a while, on the host, so that they can be saved."""
        rounded = [(weight, weight.data) for weight, _ in self._originals]
        try:
            for weight, original in self._originals:
                weight.data = original
            yield
        finally:
            for weight, data in rounded:
                weight.data = data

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

    def _inputs(self, prompts: Prompts, features: Tensor | None = None) -> Tensor:
        features = self.features(prompts) if features is None else features
        return self.embed(prompts.packing.pack(prompts.ids), features, prompts.slots)

    def _self_attention(self, hidden: Tensor, packing: Packing, mask: Tensor | None) -> Attention:
        if mask is None and packing.offsets is not None and has_varlen(hidden, self.head_width):
            from thinkworld_policy.backbones.varlen import VarlenAttention

            return VarlenAttention(packing.offsets, packing.shape[1], causal=True)
        return PaddedAttention(packing, mask)

    def _all_but_last(
        self,
        hidden: Tensor,
        table: Tensor,
        attention: Attention,
        levels: list[Tensor],
        rows: Tensor | None = None,
    ) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        """Runs those layers, and adds `embed`'s further `levels` between them, to all rows or to `rows`."""
        *layers, _ = self.language.layers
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


class LlamaStyleBackbone(Backbone):
    """Two shortcuts for a decoder with Llama's layers and RMSNorm, as Qwen3's and SmolLM2's are."""

    @staticmethod
    def norm(module: Any, x: Tensor) -> Tensor:
        return F.rms_norm(x, x.shape[-1:], module.weight.to(x.dtype), module.variance_epsilon)

    def _last_keys_and_values(self, layer: Any, hidden: Tensor, table: Tensor) -> tuple[Tensor, Tensor]:
        return self._keys_and_values(layer.self_attn, self.norm(layer.input_layernorm, hidden), table)


def _padded(layers: Sequence[Tensor], packing: Packing) -> list[Tensor]:
    """Keys or values as `[B, S, kv_width]`, in whichever form attention left them."""
    return [layer if layer.ndim == 3 else packing.pad(layer) for layer in layers]


def _prompt_cache(prompts: Prompts, keys: list[Tensor], values: list[Tensor]) -> KVCache:
    return KVCache(keys, values, prompts.mask[:, None], prompts.positions.amax((0, 2))[:, None] + 1)
