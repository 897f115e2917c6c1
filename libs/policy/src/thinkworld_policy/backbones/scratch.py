"""A small Qwen3-VL to train from nothing, with a text tokenizer fitted to its data."""

import math
from collections.abc import Iterable

import torch
from pydantic import BaseModel, ConfigDict, Field, PositiveInt, model_validator
from tokenizers import Tokenizer
from torch import Tensor, nn

from thinkworld_episodes import Embodiment, InputError
from thinkworld_policy.backbones.qwen3_vl import CONTROL_TOKENS, Qwen3VL, time_stamp
from thinkworld_policy.processing.template import fixed_phrases
from thinkworld_policy.processing.vocabulary import fit_text_tokenizer


class ScratchConfig(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    width: PositiveInt = 128
    layers: PositiveInt = 3
    heads: PositiveInt = 4
    kv_heads: PositiveInt = 4
    mlp_width: PositiveInt = 256
    vision_width: PositiveInt = 64
    vision_layers: int = Field(1, ge=0)
    vision_heads: PositiveInt = 2
    vision_mlp_width: PositiveInt = 128
    patch: PositiveInt = 8
    """In pixels. One visual token covers 2 x 2 patches."""
    position_grid: PositiveInt = 8
    """The side of the learned position table, which is interpolated to each picture's patches."""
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
    phrases = {"user\n", "assistant\n"}
    for embodiment in embodiments:
        phrases |= fixed_phrases(embodiment, history_frames)
        pairs = [(first, first + apart) for first in range(0, history_frames, 2) for apart in (0, 1)]
        phrases |= {time_stamp(*pair, embodiment.history_rate) for pair in pairs}
    texts = [f" {instruction.lower()}" for instruction in instructions]
    return fit_text_tokenizer(texts, sorted(phrases), CONTROL_TOKENS, config.text_tokens)


def scratch_backbone(config: ScratchConfig, tokenizer: Tokenizer) -> Qwen3VL:
    from transformers import Qwen3VLConfig, Qwen3VLForConditionalGeneration  # Slow to import.

    head_width = config.width // config.heads
    third = head_width // 2 // 3
    text = {
        "vocab_size": tokenizer.get_vocab_size(),
        "hidden_size": config.width,
        "intermediate_size": config.mlp_width,
        "num_hidden_layers": config.layers,
        "num_attention_heads": config.heads,
        "num_key_value_heads": config.kv_heads,
        "head_dim": head_width,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1000.0,
            "mrope_interleaved": True,
            "mrope_section": [head_width // 2 - 2 * third, third, third],
        },
    }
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
    _initialise(vlm, config)
    return Qwen3VL(vlm)


def waves(count: int, width: int, most_cycles: float) -> Tensor:
    """`[count, width]` with unit variance, where neighbouring rows are alike: sines of random phase."""
    cycles = torch.logspace(-2, math.log2(most_cycles), width, base=2)[torch.randperm(width)]
    # transformers patches `linspace` while it loads a model, after which that can miss the default device.
    phases = torch.linspace(0, 1, count, device=cycles.device)[:, None] * cycles + torch.rand(width)
    return math.sqrt(2) * torch.sin(2 * math.pi * phases)


@torch.no_grad()
def _initialise(vlm: nn.Module, config: ScratchConfig) -> None:
    """transformers' standard deviation of 0.02 suits widths in the thousands; here it would mute every layer."""
    for name, module in vlm.named_modules():
        if isinstance(module, nn.Linear | nn.Conv3d):
            gain = (
                0.5
                if name.endswith(("o_proj", "down_proj", "attn.proj", "mlp.linear_fc2", "lm_head"))
                else 1.0
            )
            module.weight.normal_(std=gain / math.sqrt(module.weight[0].numel()))
    vlm.get_parameter("model.language_model.embed_tokens.weight").normal_(std=0.5)
    side, half = config.position_grid, config.vision_width // 2
    rows, columns = (waves(side, half, side / 4) for _ in range(2))
    table = torch.cat([rows[:, None].expand(-1, side, -1), columns[None].expand(side, -1, -1)], dim=-1)
    vlm.get_parameter("model.visual.pos_embed.weight").copy_(0.3 * table.flatten(0, 1))
