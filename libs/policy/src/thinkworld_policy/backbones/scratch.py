"""The small model, whose decoder is trained from scratch, with a text tokenizer fitted to its data."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from pydantic import BaseModel, ConfigDict, Field, PositiveInt, model_validator
from tokenizers import Tokenizer
from torch import Tensor, nn

from thinkworld_episodes import Embodiment, InputError
from thinkworld_policy.backbones import dino_vlm, qwen3_vl
from thinkworld_policy.backbones.base import Backbone
from thinkworld_policy.backbones.dino_tower import DinoTower, VisionConfig
from thinkworld_policy.processing.template import fixed_phrases
from thinkworld_policy.processing.vocabulary import fit_text_tokenizer


class ScratchConfig(BaseModel):
    """The sizes of a small VLM: a Qwen3-VL, or with `vision` a Qwen3 decoder on a frozen pretrained DINO."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    width: PositiveInt = 128
    layers: PositiveInt = 3
    heads: PositiveInt = 4
    kv_heads: PositiveInt = 4
    mlp_width: PositiveInt = 256
    vision: VisionConfig | None = None
    """A pretrained tower. With one, the `vision_*` sizes, `patch` and `position_grid` are not used."""
    vision_width: PositiveInt = 64
    vision_layers: int = Field(1, ge=0)
    vision_heads: PositiveInt = 2
    vision_mlp_width: PositiveInt = 128
    patch: PositiveInt = 8
    """In pixels. One visual token covers 2 x 2 patches."""
    position_grid: PositiveInt = 8
    """The side of the learned position table, which is interpolated to each image's patches."""
    text_tokens: int = Field(1024, ge=256)
    """The most that the text tokenizer may learn, its 256 bytes included."""

    @model_validator(mode="after")
    def _heads_fit(self) -> "ScratchConfig":
        if self.width % (2 * self.heads) or self.heads % self.kv_heads:
            raise InputError("width must be a multiple of 2 * heads, and heads of kv_heads")
        if self.vision_width % (4 * self.vision_heads):
            raise InputError("vision_width must be a multiple of 4 * vision_heads")
        return self


def scratch_tokenizer(
    config: ScratchConfig, instructions: Iterable[str], embodiments: Iterable[Embodiment], history_frames: int
) -> Tokenizer:
    """Fits a text tokenizer to the instructions, in which each fixed phrase of the prompt is one token."""
    controls = dino_vlm.CONTROL_TOKENS if config.vision else qwen3_vl.CONTROL_TOKENS
    phrases = _phrases(embodiments, history_frames)
    return fit_text_tokenizer(_as_prompted(instructions), phrases, controls, config.text_tokens)


def unused_words(
    tokenizer: Tokenizer, instructions: Iterable[str], embodiments: Iterable[Embodiment], history_frames: int
) -> Tensor:
    """Marks the tokens that neither an instruction nor a fixed phrase has. Their embeddings will stay random."""
    texts = [*set(_as_prompted(instructions)), *_phrases(embodiments, history_frames)]
    unused = torch.ones(tokenizer.get_vocab_size(), dtype=torch.bool)
    unused[[token for encoding in tokenizer.encode_batch(texts) for token in encoding.ids]] = False
    return unused


def _as_prompted(instructions: Iterable[str]) -> list[str]:
    return [f" {instruction.lower()}" for instruction in instructions]


def _phrases(embodiments: Iterable[Embodiment], history_frames: int) -> list[str]:
    phrases = {"user\n", "assistant\n"}
    for embodiment in embodiments:
        phrases |= fixed_phrases(embodiment, history_frames)
        pairs = [(first, first + apart) for first in range(0, history_frames, 2) for apart in (0, 1)]
        phrases |= {qwen3_vl.time_stamp(*pair, embodiment.history_rate) for pair in pairs}
    return sorted(phrases)


def scratch_backbone(config: ScratchConfig, tokenizer: Tokenizer, *, weights: bool = True) -> Backbone:
    """Builds the backbone from torch's global generator. Without `weights`, a pretrained tower's are not fetched."""
    if config.vision is None:
        return _qwen3_vl(config, tokenizer)
    return _dino_vlm(config, tokenizer, DinoTower.from_config(config.vision, weights=weights))


def _decoder_fields(config: ScratchConfig, tokenizer: Tokenizer) -> dict[str, Any]:
    return {
        "vocab_size": tokenizer.get_vocab_size(),
        "hidden_size": config.width,
        "intermediate_size": config.mlp_width,
        "num_hidden_layers": config.layers,
        "num_attention_heads": config.heads,
        "num_key_value_heads": config.kv_heads,
        "head_dim": config.width // config.heads,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1000.0},
    }


@torch.no_grad()
def _dino_vlm(config: ScratchConfig, tokenizer: Tokenizer, tower: DinoTower) -> Backbone:
    from transformers import Qwen3Config, Qwen3ForCausalLM  # Slow to import.

    decoder = Qwen3ForCausalLM(Qwen3Config(**_decoder_fields(config, tokenizer)))
    backbone = dino_vlm.DinoVLM(
        decoder, tower, [tokenizer.get_vocab()[mark] for mark in dino_vlm.STATE_MARKS]
    )
    _initialise(decoder)
    for projector in backbone.views, backbone.history:
        projector.linear.weight.normal_(std=projector.linear.in_features**-0.5)
        projector.positions.copy_(0.5 * _position_table(math.isqrt(len(projector.positions)), config.width))
    # Each channel starts with its own pattern of signs, so a sum of state tokens still holds every channel's value.
    backbone.state_gates.weight[1:].bernoulli_().mul_(-2)
    return backbone


@torch.no_grad()
def _qwen3_vl(config: ScratchConfig, tokenizer: Tokenizer) -> Backbone:
    from transformers import Qwen3VLConfig, Qwen3VLForConditionalGeneration  # Slow to import.

    text = _decoder_fields(config, tokenizer)
    pairs = text["head_dim"] // 2
    third = pairs // 3
    text["rope_parameters"] |= {"mrope_interleaved": True, "mrope_section": [pairs - 2 * third, third, third]}
    vision = {
        "depth": config.vision_layers,
        "hidden_size": config.vision_width,
        "intermediate_size": config.vision_mlp_width,
        "num_heads": config.vision_heads,
        "patch_size": config.patch,
        "out_hidden_size": config.width,
        "num_position_embeddings": config.position_grid**2,
        "deepstack_visual_indexes": [],
    }
    roles = {
        "image_token_id": tokenizer.token_to_id("<|image_pad|>"),
        "video_token_id": tokenizer.token_to_id("<|video_pad|>"),
        "vision_start_token_id": tokenizer.token_to_id("<|vision_start|>"),
        "vision_end_token_id": tokenizer.token_to_id("<|vision_end|>"),
    }
    vlm = Qwen3VLForConditionalGeneration(Qwen3VLConfig(text_config=text, vision_config=vision, **roles))
    _initialise(vlm)
    table = _position_table(config.position_grid, config.vision_width)
    vlm.get_parameter("model.visual.pos_embed.weight").copy_(0.3 * table)
    return qwen3_vl.Qwen3VL(vlm)


def waves(count: int, width: int, most_cycles: float) -> Tensor:
    """`[count, width]` with unit variance, where neighbouring rows are alike: sines of random phase."""
    cycles = torch.logspace(-2, math.log2(most_cycles), width, base=2)[torch.randperm(width)]
    # transformers patches `linspace` while it loads a model, after which that can miss the default device.
    phases = torch.linspace(0, 1, count, device=cycles.device)[:, None] * cycles + torch.rand(width)
    return math.sqrt(2) * torch.sin(2 * math.pi * phases)


def _initialise(vlm: Any) -> None:
    """transformers' standard deviation of 0.02 suits widths in the thousands; here it would mute every layer."""
    for name, module in vlm.named_modules():
        if isinstance(module, nn.Linear | nn.Conv3d):
            writes_output = name.endswith(("o_proj", "down_proj", "attn.proj", "mlp.linear_fc2", "lm_head"))
            gain = 0.5 if writes_output else 1.0
            module.weight.normal_(std=gain / math.sqrt(module.weight[0].numel()))
    vlm.get_input_embeddings().weight.normal_(std=0.5)


def _position_table(side: int, width: int) -> Tensor:
    """`[side * side, width]`, row by row: half of the channels tell the row, and half the column."""
    rows, columns = (waves(side, width // 2, side / 4) for _ in range(2))
    table = torch.cat([rows[:, None].expand(-1, side, -1), columns[None].expand(side, -1, -1)], dim=-1)
    return table.flatten(0, 1)
