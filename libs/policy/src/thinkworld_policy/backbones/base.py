"""What the backbones share: a decoder loop over transformers' layers, with explicit positions and masks."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from thinkworld_episodes import Image
from thinkworld_policy.backbones.attention import KVCache, Packing, attend, rotate, rotation, turn_mask
from thinkworld_policy.processing.batch import Prompts
from thinkworld_policy.processing.prompt import Piece
from thinkworld_policy.processing.vocabulary import Vocabulary

Layer = Callable[..., Any]


@dataclass(frozen=True)
class ChatFormat(ABC):
    """How a backbone expects pictures and turns to be written."""

    vocabulary: Vocabulary
    cell: int
    """The side, in pixels, of what one visual token covers."""

    @abstractmethod
    def size(self, frame: Image, min_pixels: int, max_pixels: int) -> tuple[int, int]: ...

    @abstractmethod
    def image(self, frame: Image, size: tuple[int, int]) -> list[Piece]: ...

    @abstractmethod
    def video(self, frames: Sequence[Image], size: tuple[int, int], rate: float) -> list[Piece]: ...

    @abstractmethod
    def user_turn(self, content: Sequence[Piece]) -> list[Piece]:
        """The user's turn and the opening of the assistant's."""

    @abstractmethod
    def answer(self, text: str) -> list[Piece]:
        """The rest of an assistant's turn that is plain text."""


class Backbone(nn.Module, ABC):
    """A transformers VLM, run in two passes: `prefill` over prompts, then `extend` over assistant turns.

    Nothing flows from the second pass to the first, which is all that the action expert reads.
    """

    vision_is_graphable = True
    """Whether `encode_images` never waits for the device, and so can be part of a CUDA graph."""

    def __init__(self, vlm: Any, language: Any, vision: Sequence[nn.Module]) -> None:
        super().__init__()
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

    @abstractmethod
    def chat_format(self, vocabulary: Vocabulary) -> ChatFormat: ...

    @abstractmethod
    def encode_images(self, pixels: Tensor) -> Tensor:
        """uint8 `[pictures, frames, 3, H, W]` to `[levels, pictures * tokens, width]`.

        Level 0 replaces the placeholders' embeddings; level `i` is added after layer `i - 1`.
        """

    @abstractmethod
    def angles(self, positions: Tensor) -> Tensor:
        """RoPE's angles `[tokens, head_width / 2]` at `[3, tokens]`."""

    def features(self, prompts: Prompts) -> Tensor:
        """`encode_images` for all the pictures of a batch, in the order of `prompts.slots`."""
        return torch.cat([self.encode_images(pixels) for pixels in prompts.pixels], dim=1)

    def embed(self, ids: Tensor, features: Tensor, slots: Tensor) -> Tensor:
        """Packed ids, and visual features at their slots, as `[levels, tokens, width]`."""
        text = self.language.embed_tokens(ids)[None]
        return F.pad(text, (0, 0, 0, 0, 0, len(features) - 1)).index_copy(1, slots, features.to(text.dtype))

    def prefill(self, prompts: Prompts, features: Tensor | None = None) -> KVCache:
        """Runs the prompts. Pass their `features` to reuse them."""
        packing = Packing.of(prompts.mask)
        features = self.features(prompts) if features is None else features
        inputs = self.embed(packing.pack(prompts.ids), features, prompts.slots)
        keys, values = self.prefill_embeddings(
            inputs, packing.pack(prompts.positions.permute(1, 2, 0)).T, packing
        )
        return KVCache(keys, values, prompts.mask[:, None], prompts.positions.amax((0, 2))[:, None] + 1)

    def prefill_embeddings(
        self, inputs: Tensor, positions: Tensor, packing: Packing
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Each layer's keys and values for `embed`'s result. The last layer stops there."""
        table = rotation(self.angles(positions))
        *layers, last = self.language.layers
        hidden, keys, values = inputs[0], [], []
        for level, layer in enumerate(layers, start=1):
            hidden, key, value = self.run(self._layer, layer, hidden, table, packing)
            if level < len(inputs):
                hidden = hidden + inputs[level]
            keys.append(key)
            values.append(value)
        key, value = _keys_and_values(last.self_attn, _norm(last.input_layernorm, hidden), table)
        return [*keys, packing.pad(key)], [*values, packing.pad(value)]

    def extend(
        self, context: KVCache, embeddings: Tensor, mask: Tensor, queries: list[Tensor] | None = None
    ) -> tuple[Tensor, KVCache]:
        """Continues each prompt in `G` ways: `[B, G, T, width]` to final hidden states of the same shape.

        A list given as `queries` receives each layer's, `[B, G * T, heads, head_width]`.
        """
        packing = Packing.of(mask.flatten(1))
        positions = context.next_position[..., None] + mask.cumsum(-1) - 1
        table = rotation(self.angles(packing.pack(positions.flatten(1)).expand(3, -1)))
        visible = context.visible_after(mask)
        allowed = turn_mask(visible, mask.shape[2])
        hidden, keys, values = packing.pack(embeddings.flatten(1, 2)), [], []
        for layer, *past in zip(self.language.layers, context.keys, context.values, strict=True):
            if queries is not None:
                queries.append(packing.pad(_before_attention(layer, hidden, table)[0]))
            hidden, key, value = self.run(self._layer, layer, hidden, table, packing, past, allowed)
            keys.append(key)
            values.append(value)
        hidden = packing.pad(_norm(self.language.norm, hidden)).unflatten(1, mask.shape[1:])
        return hidden, KVCache(keys, values, visible, context.next_position + mask.sum(-1))

    def log_probs(self, hidden: Tensor) -> Tensor:
        """Over the whole vocabulary, in FP32."""
        return self.vlm.lm_head(hidden).log_softmax(-1, dtype=torch.float32)

    def frozen_matrices(self) -> list[Tensor]:
        """The weights of the linear layers that are not trained, except the output's, which may be the embeddings."""
        linears = [m for m in self.modules() if isinstance(m, nn.Linear) and m is not self.vlm.lm_head]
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
        """The function, compiled if that is switched on."""
        if self._compile and function not in self._compiled:
            self._compiled[function] = self._compile(function)
        return self._compiled.get(function, function)

    def run(self, function: Layer, *arguments: Any) -> Any:
        if self.checkpointing and torch.is_grad_enabled():
            return checkpoint(function, *arguments, use_reentrant=False)
        return function(*arguments)

    def _layer(
        self,
        layer: Any,
        hidden: Tensor,
        table: Tensor,
        packing: Packing,
        past: Sequence[Tensor] = (),
        allowed: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """One decoder layer on packed tokens. Also gives its padded keys and values, after any `past` ones."""
        # The two halves see only packed tokens, so one compilation of each serves every layout of a batch.
        query, key, value = map(packing.pad, self.fused(_before_attention)(layer, hidden, table))
        if past:
            key, value = torch.cat([past[0], key], dim=1), torch.cat([past[1], value], dim=1)
        mixed = packing.pack(attend(query, key, value, allowed))
        return self.fused(_after_attention)(layer, hidden, mixed), key, value


def _before_attention(layer: Any, hidden: Tensor, table: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    normed = _norm(layer.input_layernorm, hidden)
    key, value = _keys_and_values(layer.self_attn, normed, table)
    return _heads(layer.self_attn, "q", normed, table).to(value.dtype), key, value


def _after_attention(layer: Any, hidden: Tensor, mixed: Tensor) -> Tensor:
    hidden = hidden + layer.self_attn.o_proj(mixed)
    return hidden + layer.mlp(_norm(layer.post_attention_layernorm, hidden))


def _norm(norm: Any, x: Tensor) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], norm.weight.to(x.dtype), norm.variance_epsilon)


def _heads(attention: Any, which: str, x: Tensor, table: Tensor) -> Tensor:
    heads = getattr(attention, f"{which}_proj")(x).unflatten(-1, (-1, attention.head_dim))
    norm = getattr(attention, f"{which}_norm", None)
    return rotate(heads if norm is None else _norm(norm, heads), table)


def _keys_and_values(attention: Any, x: Tensor, table: Tensor) -> tuple[Tensor, Tensor]:
    value = attention.v_proj(x)
    return _heads(attention, "k", x, table).flatten(1).to(value.dtype), value
