"""Qwen3-VL, the paper's backbone."""

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from thinkworld_episodes import Image
from thinkworld_policy.backbones.attention import (
    Attention,
    ImageAttention,
    frequencies,
    has_varlen,
    rotate,
    rotation,
)
from thinkworld_policy.backbones.base import LlamaStyleBackbone
from thinkworld_policy.backbones.chat import ChatFormat
from thinkworld_policy.processing.batch import to_device
from thinkworld_policy.processing.prompt import Grid, Piece, VisionInput
from thinkworld_policy.processing.vocabulary import Vocabulary

CONTROL_TOKENS = (
    "<|im_start|>",
    "<|im_end|>",
    "<|vision_start|>",
    "<|vision_end|>",
    "<|image_pad|>",
    "<|video_pad|>",
)


def time_stamp(first: int, second: int, rate: float) -> str:
    """The text before a pair of video frames, from their indices."""
    return f"<{(first / rate + second / rate) / 2:.1f} seconds>"


@lru_cache(1024)
def _size(height: int, width: int, cell: int, min_pixels: int, max_pixels: int) -> tuple[int, int]:
    """A height and width of whole cells, with about the same aspect ratio and an area within the limits."""
    area = round(height / cell) * round(width / cell) * cell**2
    scale, whole = 1.0, round
    if area > max_pixels:
        scale, whole = math.sqrt(height * width / max_pixels), math.floor  # type: ignore[assignment]
    elif area < min(min_pixels, max_pixels):
        scale, whole = math.sqrt(height * width / min(min_pixels, max_pixels)), math.ceil  # type: ignore[assignment]
    rows, columns = (max(1, whole(side / scale / cell)) for side in (height, width))
    return rows * cell, columns * cell


class Qwen3VLFormat(ChatFormat):
    def size(self, frame: Image, min_pixels: int, max_pixels: int) -> tuple[int, int]:
        return _size(*frame.shape[:2], self.cell, min_pixels, max_pixels)

    def image(self, frame: Image, size: tuple[int, int]) -> list[Piece]:
        return self._wrap(VisionInput((frame,), size), "<|image_pad|>")

    def video(self, frames: Sequence[Image], size: tuple[int, int], rate: float) -> list[Piece]:
        pieces: list[Piece] = []
        for first in range(0, len(frames), 2):
            second = min(first + 1, len(frames) - 1)
            pair = VisionInput((frames[first], frames[second]), size)
            pieces += [time_stamp(first, second, rate), *self._wrap(pair, "<|video_pad|>")]
        return pieces

    def user_turn(self, content: Sequence[Piece]) -> list[Piece]:
        start, end = self.vocabulary.id("<|im_start|>"), self.vocabulary.id("<|im_end|>")
        return [start, "user\n", *content, end, "\n", start, "assistant\n"]

    def answer(self, text: str) -> list[Piece]:
        return [text, self.vocabulary.id("<|im_end|>")]

    def _wrap(self, image: VisionInput, placeholder: str) -> list[Piece]:
        token = self.vocabulary.id
        grid = Grid(image, token(placeholder), image.size[0] // self.cell, image.size[1] // self.cell)
        return [token("<|vision_start|>"), grid, token("<|vision_end|>")]


class Qwen3VL(LlamaStyleBackbone):
    vision_is_graphable = True

    def __init__(self, vlm: Any) -> None:
        super().__init__(vlm, vlm.model.language_model, [vlm.model.visual])

    def chat_format(self, vocabulary: Vocabulary) -> ChatFormat:
        config = self.vlm.config.vision_config
        return Qwen3VLFormat(vocabulary, cell=config.patch_size * config.spatial_merge_size)

    def angles(self, positions: Tensor) -> Tensor:
        # Interleaved M-RoPE: frequencies take turns at time, row and column, and time has those left over.
        rope = self.language.config.rope_parameters
        _, rows, columns = rope["mrope_section"]
        index = torch.arange(self.head_width // 2, device=positions.device)
        axis = (index % 3 == 1) * (index < 3 * rows) + 2 * (index % 3 == 2) * (index < 3 * columns)
        return positions[axis].T * frequencies(rope["rope_theta"], len(index), positions.device)

    def encode_images(self, pixels: Tensor) -> Tensor:
        return self._encode([pixels], varlen=False)

    def encode_groups(self, groups: Sequence[Tensor]) -> Tensor:
        return self._encode(groups, varlen=True)

    def _encode(self, groups: Sequence[Tensor], *, varlen: bool) -> Tensor:
        """One pass over all the patches. transformers' own attends to one image at a time, and waits for the device."""
        tower = self.vlm.model.visual
        config, embedded, cells, shapes = tower.config, [], [], []
        for pixels in groups:
            rows, columns = (side // config.patch_size for side in pixels.shape[-2:])
            embedded.append((self._embed_patches(pixels) + self._position_table(rows, columns)).flatten(0, 1))
            row, column = (torch.arange(count, device=pixels.device) for count in (rows, columns))
            grid = self._in_merge_order(torch.stack(torch.meshgrid(row, column, indexing="ij"), dim=-1))
            cells.append(grid.repeat(len(pixels), 1))
            shapes.append((len(pixels), rows * columns))
        hidden, head_width = torch.cat(embedded), config.hidden_size // config.num_heads
        speeds = frequencies(config.rope_parameters["rope_theta"], head_width // 4, hidden.device)
        table = rotation((torch.cat(cells)[..., None] * speeds).flatten(1))

        attention: Attention = ImageAttention(tuple(shapes))
        function = self.fused(_vision_block)
        if varlen and has_varlen(hidden, head_width):
            attention = _varlen_attention(shapes, hidden.device)
        elif len(shapes) > 1:
            function = _vision_block  # It would be compiled again for every number of sizes.
        mergers = dict(zip(config.deepstack_visual_indexes, tower.deepstack_merger_list, strict=True))
        deep = []
        for index, block in enumerate(tower.blocks):
            hidden = self.run(index / len(tower.blocks), function, block, hidden, table, attention)
            if index in mergers:
                deep.append(mergers[index](hidden))
        return torch.stack([tower.merger(hidden), *deep])

    def _embed_patches(self, pixels: Tensor) -> Tensor:
        """Applies the tower's Conv3d as the linear map that it is, which is many times faster."""
        projection = self.vlm.model.visual.patch_embed.proj
        weight, side = projection.weight, projection.weight.shape[-1]
        if pixels.shape[1] == 1:  # A still image is a pair of equal frames.
            weight = weight.sum(2, keepdim=True)
        patches = pixels.unfold(3, side, side).unfold(4, side, side).permute(3, 4, 0, 2, 1, 5, 6)
        patches = self._in_merge_order(patches).transpose(0, 1).flatten(2).contiguous()
        return F.linear((patches / 127.5 - 1).to(weight.dtype), weight.flatten(1), projection.bias)

    def _position_table(self, rows: int, columns: int) -> Tensor:
        weight = self.vlm.model.visual.pos_embed.weight
        side = math.isqrt(len(weight))
        square = weight.view(1, side, side, -1).permute(0, 3, 1, 2).float()
        table = F.interpolate(square, (rows, columns), mode="bilinear", align_corners=True)
        return self._in_merge_order(table[0].permute(1, 2, 0)).to(weight.dtype)

    def _in_merge_order(self, grid: Tensor) -> Tensor:
        """Flattens `[rows, columns, ...]` to `[patches, ...]`, with the patches of each token next to each other."""
        merge = self.vlm.config.vision_config.spatial_merge_size
        return grid.unflatten(1, (-1, merge)).unflatten(0, (-1, merge)).transpose(1, 2).flatten(0, 3)


def _varlen_attention(shapes: Sequence[tuple[int, int]], device: torch.device) -> Attention:
    from thinkworld_policy.backbones.varlen import VarlenAttention

    lengths = [patches for images, patches in shapes for _ in range(images)]
    offsets = to_device(torch.tensor([0, *accumulate(lengths)], dtype=torch.int32), device)
    return VarlenAttention(offsets, max(lengths), causal=False)


def _vision_block(block: Any, hidden: Tensor, table: Tensor, attention: Attention) -> Tensor:
    heads = block.attn.qkv(block.norm1(hidden)).unflatten(-1, (3, block.attn.num_heads, -1))
    query, key, value = heads.unbind(1)
    attended, _, _ = attention(rotate(query, table), rotate(key, table).flatten(1), value.flatten(1))
    hidden = hidden + block.attn.proj(attended)
    return hidden + block.mlp(block.norm2(hidden))
