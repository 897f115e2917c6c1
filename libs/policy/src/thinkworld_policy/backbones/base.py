"""What the backbones share: from a batch's images and token ids to its KV cache and hidden states."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from thinkworld_policy.backbones.attention import (
    KVCache,
    PaddedAttention,
    rotation,
    turn_mask,
)
from thinkworld_policy.backbones.chat import ChatFormat
from thinkworld_policy.backbones.decoder import Decoder, padded_layers
from thinkworld_policy.backbones.pretrained import load_config, load_weights, published_form
from thinkworld_policy.processing.batch import Prompts, Turns
from thinkworld_policy.processing.packing import Sequences
from thinkworld_policy.processing.vocabulary import Vocabulary


class Backbone(Decoder, ABC):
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

    vision_is_graphable = False
    """Whether `encode_images` never waits for the device, and so can be part of a CUDA graph."""

    def __init__(self, vlm: Any, language: Any, vision: Sequence[nn.Module]) -> None:
        super().__init__(language)
        self.vlm = vlm
        self._vision = tuple(vision)  # In a tuple, so that they are not registered a second time.
        self._originals: list[tuple[Any, Tensor]] = []

    @property
    def vision(self) -> Sequence[nn.Module]:
        """The vision tower and its projector."""
        return self._vision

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

    def start_training(self, feature_cache_mb: int, bf16: bool) -> None:
        """Called before each stage, with the memory for a `frozen` tower's features and whether it may use BF16."""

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

    def prefill(self, prompts: Prompts, features: Tensor | None = None, depth: int | None = None) -> KVCache:
        """Runs the prompts through all layers, or the first `depth`. Pass their `features` to reuse them."""
        packing = prompts.packing
        positions = packing.pack(prompts.positions.permute(1, 2, 0)).T
        keys, values = self.prefill_embeddings(
            self._inputs(prompts, features), positions, packing, prompts.mask, depth
        )
        return _prompt_cache(prompts, keys, values)

    read = prefill  # Its name in the manual of 0.2.0.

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
        *layers, last = self.language.layers
        hidden, keys, values = self._run_layers(layers, hidden, table, attention, levels, rows[: counts[0]])

        # Of the last layer, the prompts need only the keys and values.
        (before, hidden), tables = hidden.index_select(0, rows).split(counts), table[:, rows].split(counts, 1)
        past = padded_layers(self._last_keys_and_values(last, before, tables[0]), prompts.packing)
        visible = torch.cat([prompts.mask[:, None], turns.mask], dim=2)
        attention = PaddedAttention(turns.packing, turn_mask(visible, turns.mask.shape[2]), past)
        hidden = self._layer(last, hidden, tables[1], attention)[0]

        def cache() -> KVCache:
            length = prompts.mask.shape[1]
            earlier = (
                [x[:, :length] for x in padded_layers(part, sequences.packing)] for part in (keys, values)
            )
            return _prompt_cache(prompts, *([*part, own] for part, own in zip(earlier, past, strict=True)))

        return turns.packing.pad(self.norm(self.language.norm, hidden))[:, None], cache

    # Memory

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

    def _inputs(self, prompts: Prompts, features: Tensor | None = None) -> Tensor:
        features = self.features(prompts) if features is None else features
        return self.embed(prompts.packing.pack(prompts.ids), features, prompts.slots)


class LlamaStyleBackbone(Backbone):
    """Two shortcuts for a decoder with Llama's layers and RMSNorm, as Qwen3's and SmolLM2's are."""

    @staticmethod
    def norm(module: Any, x: Tensor) -> Tensor:
        return F.rms_norm(x, x.shape[-1:], module.weight.to(x.dtype), module.variance_epsilon)

    def _last_keys_and_values(self, layer: Any, hidden: Tensor, table: Tensor) -> tuple[Tensor, Tensor]:
        return self._keys_and_values(layer.self_attn, self.norm(layer.input_layernorm, hidden), table)


def _prompt_cache(prompts: Prompts, keys: list[Tensor], values: list[Tensor]) -> KVCache:
    return KVCache(keys, values, prompts.mask[:, None], prompts.positions.amax((0, 2))[:, None] + 1)
