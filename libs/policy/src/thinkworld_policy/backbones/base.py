"""What the backbones share: a decoder loop over transformers' layers, with explicit positions and masks."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from thinkworld_episodes import InputError
from thinkworld_policy.backbones.attention import (
    KVCache,
    Packing,
    attend,
    frequencies,
    rotate,
    rotation,
    turn_mask,
)
from thinkworld_policy.backbones.chat import ChatFormat
from thinkworld_policy.backbones.pretrained import load_config, load_weights, published_form
from thinkworld_policy.processing.batch import Prompts
from thinkworld_policy.processing.vocabulary import Vocabulary

Layer = Callable[..., Any]


class Backbone(nn.Module, ABC):
    """A transformers VLM, run in two passes: `prefill` over prompts, then `extend` over assistant turns.

    Nothing flows from the second pass to the first, whose keys and values are all that the action expert reads.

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
        self.checkpointing = False
        """Recompute each layer in the backward pass rather than keep its activations."""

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

    # The two passes

    def features(self, prompts: Prompts) -> Tensor:
        """`encode_images` for all the images of a batch, in the order of `prompts.slots`."""
        features = torch.cat([self.encode_images(pixels) for pixels in prompts.pixels], dim=1)
        return features if prompts.kept is None else features.index_select(1, prompts.kept)

    def embed(self, ids: Tensor, features: Tensor, slots: Tensor) -> Tensor:
        """Embeds packed ids `[tokens]`, with visual features at their slots, as `[levels, tokens, width]`."""
        text = self.language.embed_tokens(ids)[None]
        return F.pad(text, (0, 0, 0, 0, 0, len(features) - 1)).index_copy(1, slots, features.to(text.dtype))

    def prefill(self, prompts: Prompts, features: Tensor | None = None) -> KVCache:
        """Runs the prompts. Pass their `features` to reuse them."""
        packing = Packing.of(prompts.mask)
        features = self.features(prompts) if features is None else features
        inputs = self.embed(packing.pack(prompts.ids), features, prompts.slots)
        positions = packing.pack(prompts.positions.permute(1, 2, 0)).T
        keys, values = self.prefill_embeddings(inputs, positions, packing, prompts.mask)
        return KVCache(keys, values, prompts.mask[:, None], prompts.positions.amax((0, 2))[:, None] + 1)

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
        allowed = None if self.causal_prefix else real[:, None, None]
        *layers, last = self.language.layers
        hidden, keys, values = inputs[0], [], []
        for level, layer in enumerate(layers, start=1):
            hidden, key, value = self.run(self._layer, layer, hidden, table, packing, (), allowed)
            if level < len(inputs):
                hidden = hidden + inputs[level]
            keys.append(key)
            values.append(value)
        key, value = self._last_keys_and_values(last, hidden, table)
        return [*keys, packing.pad(key)], [*values, packing.pad(value)]

    def extend(
        self, cache: KVCache, embeddings: Tensor, mask: Tensor, queries: list[Tensor] | None = None
    ) -> tuple[Tensor, KVCache]:
        """Continues each of the cache's prompts in `G` ways.

        Args:
            cache: Of the prompts, and of any tokens of these turns so far.
            embeddings: `[B, G, T, width]`.
            mask: Bool `[B, G, T]`, false on padding.
            queries: A list that receives each layer's queries, `[B, G * T, heads, head_width]`.

        Returns:
            The final hidden states `[B, G, T, width]`, and a new cache that includes these tokens.
        """
        packing = Packing.of(mask.flatten(1))
        positions = cache.next_position[..., None] + mask.cumsum(-1) - 1
        table = rotation(self.angles(packing.pack(positions.flatten(1)).expand(3, -1)))
        visible = cache.visible_after(mask)
        allowed = turn_mask(visible, mask.shape[2])
        hidden, keys, values = packing.pack(embeddings.flatten(1, 2)), [], []
        for layer, *past in zip(self.language.layers, cache.keys, cache.values, strict=True):
            if queries is not None:
                queries.append(packing.pad(self.before_attention(layer, hidden, table)[0]))
            hidden, key, value = self.run(self._layer, layer, hidden, table, packing, past, allowed)
            keys.append(key)
            values.append(value)
        hidden = packing.pad(self.norm(self.language.norm, hidden)).unflatten(1, mask.shape[1:])
        return hidden, KVCache(keys, values, visible, cache.next_position + mask.sum(-1))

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

    def compile(self, *args: Any, **options: Any) -> None:
        """Compiles one layer, which serves them all, with `torch.compile`'s arguments."""
        self._compile = partial(torch.compile, *args, **options)
        self._compiled.clear()

    def fused(self, function: Layer) -> Layer:
        """Returns the function, compiled if `compile` was called."""
        if self._compile and function not in self._compiled:
            self._compiled[function] = self._compile(function)
        return self._compiled.get(function, function)

    def run(self, function: Layer, *arguments: Any) -> Any:
        """Calls the function, with activation checkpointing if that is on."""
        if self.checkpointing and torch.is_grad_enabled():
            return checkpoint(function, *arguments, use_reentrant=False)
        return function(*arguments)

    def _layer(
        self,
        layer: Any,
        hidden: Tensor,
        table: Tensor,
        packing: Packing,
        past: Sequence[Tensor],
        allowed: Tensor | None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """One decoder layer on packed tokens. Also gives its padded keys and values, after any `past` ones."""
        # The two halves see only packed tokens, so one compilation of each serves every layout of a batch.
        query, key, value = map(packing.pad, self.fused(self.before_attention)(layer, hidden, table))
        if past:
            key, value = torch.cat([past[0], key], dim=1), torch.cat([past[1], value], dim=1)
        attended = packing.pack(attend(query, key, value, allowed))
        return self.fused(self.after_attention)(layer, hidden, attended), key, value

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
