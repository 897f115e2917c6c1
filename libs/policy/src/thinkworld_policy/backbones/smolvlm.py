"""SmolVLM2, a pretrained backbone small enough for a laptop."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from thinkworld_episodes import Image
from thinkworld_policy.backbones.base import LlamaStyleBackbone
from thinkworld_policy.backbones.chat import ChatFormat
from thinkworld_policy.processing.prompt import Grid, Piece, VisionInput
from thinkworld_policy.processing.vocabulary import Vocabulary


@dataclass(frozen=True)
class SmolVLMFormat(ChatFormat):
    native_side: int

    def size(self, frame: Image, min_pixels: int, max_pixels: int) -> tuple[int, int]:
        """Square, and as near the size that the tower was trained at as the limit allows."""
        side = max(1, min(self.native_side, math.isqrt(max_pixels)) // self.cell) * self.cell
        return side, side

    def image(self, frame: Image, size: tuple[int, int]) -> list[Piece]:
        token = self.vocabulary.id
        # One row of tokens: positions here are a plain count, which is what the column axis then holds.
        grid = Grid(VisionInput((frame,), size), token("<image>"), 1, (size[0] // self.cell) ** 2)
        edge = token("<fake_token_around_image>")
        return [edge, token("<global-img>"), grid, edge]

    def video(self, frames: Sequence[Image], size: tuple[int, int], rate: float) -> list[Piece]:
        pieces: list[Piece] = []
        for index, frame in enumerate(frames):
            minutes, seconds = divmod(int(index / rate), 60)
            pieces += [f"\nFrame from {minutes:02d}:{seconds:02d}:", *self.image(frame, size)]
        return [*pieces, "\n\n"]

    def user_turn(self, content: Sequence[Piece]) -> list[Piece]:
        token = self.vocabulary.id
        return [token("<|im_start|>"), "User:", *content, token("<end_of_utterance>"), "\nAssistant:"]

    def answer(self, text: str) -> list[Piece]:
        return [f" {text}", self.vocabulary.id("<end_of_utterance>")]


class SmolVLM(LlamaStyleBackbone):
    def __init__(self, vlm: Any) -> None:
        super().__init__(vlm, vlm.model.text_model, [vlm.model.vision_model, vlm.model.connector])

    def chat_format(self, vocabulary: Vocabulary) -> ChatFormat:
        vision = self.vlm.config.vision_config
        return SmolVLMFormat(vocabulary, vision.patch_size * self.vlm.config.scale_factor, vision.image_size)

    def encode_images(self, pixels: Tensor) -> Tensor:
        tower = self.vlm.model.vision_model
        hidden = tower(pixel_values=(pixels[:, 0] / 127.5 - 1).to(tower.dtype)).last_hidden_state
        return self.vlm.model.connector(hidden).flatten(0, 1)[None]
