"""The small model with pretrained vision: a frozen DINO, a linear projector, and a Qwen3 decoder from scratch."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from thinkworld_episodes import Image
from thinkworld_policy.backbones.attention import frequencies
from thinkworld_policy.backbones.base import LlamaStyleBackbone
from thinkworld_policy.backbones.chat import ChatFormat
from thinkworld_policy.backbones.dino_tower import DinoTower, VisionConfig
from thinkworld_policy.backbones.pretrained import WEIGHTS, load_config_fields, load_weights, published_form
from thinkworld_policy.processing.batch import Prompts
from thinkworld_policy.processing.prompt import Grid, Piece, VisionInput
from thinkworld_policy.processing.vocabulary import Vocabulary

MODEL_TYPE = "thinkworld_dino_vlm"
_CAMERAS = tuple(f"<|camera_{i}|>" for i in range(8))
_HISTORY = tuple(f"<|history_{i}|>" for i in range(8))
STATE_MARKS = "<state_start>", "<state_end>"
CONTROL_TOKENS = ("<|assistant|>", "<|end|>", *_CAMERAS, *_HISTORY, *STATE_MARKS)
_STATE_CHANNELS = 128
"""Channels beyond this many share their gates with earlier ones."""
_WORDS_GAIN = 2.0
"""At first, this makes the sum of a prompt's words as large as an image's features."""
_TOWER = "tower.model."


@dataclass(frozen=True)
class DinoFormat(ChatFormat):
    """As few tokens as possible. An image's placeholder token says which camera it is from, or how old it is."""

    image_size: int
    history_grid: int

    def size(self, frame: Image, min_pixels: int, max_pixels: int) -> tuple[int, int]:
        """A small frame stays as it is, since the tower resizes only those that it has not cached."""
        height, width = frame.shape[:2]
        return (height, width) if height * width <= 4 * self.image_size**2 else (self.image_size,) * 2

    def image(self, frame: Image, size: tuple[int, int]) -> list[Piece]:
        return self.view(frame, size, 0)

    def view(self, frame: Image, size: tuple[int, int], camera: int) -> list[Piece]:
        return [self._grid(VisionInput((frame,), size), _CAMERAS, camera)]

    def video(self, frames: Sequence[Image], size: tuple[int, int], rate: float) -> list[Piece]:
        """In pairs, counted from the newest. An odd oldest frame is paired with itself."""
        pairs = [(frames[max(0, last - 1)], frames[last]) for last in range(len(frames) - 1, -1, -2)]
        grids: list[Piece] = [
            self._grid(VisionInput(pair, size), _HISTORY, age) for age, pair in enumerate(pairs)
        ]
        return grids[::-1]

    def user_turn(self, content: Sequence[Piece]) -> list[Piece]:
        return [*content, self.vocabulary.id("<|assistant|>")]

    def answer(self, text: str) -> list[Piece]:
        return [text, self.vocabulary.id("<|end|>")]

    def token_rows(self, image: VisionInput) -> int:
        return self.image_size // self.cell if len(image.frames) == 1 else self.history_grid

    def _grid(self, image: VisionInput, placeholders: Sequence[str], index: int) -> Grid:
        # Images beyond the last placeholder share it, and are told apart by their positions.
        token, side = (
            self.vocabulary.id(placeholders[min(index, len(placeholders) - 1)]),
            self.token_rows(image),
        )
        return Grid(image, token, side, side)


class Projector(nn.Module):
    """Maps the tower's normalised features `[images, tokens, features]` to the decoder's width, and adds positions."""

    def __init__(self, tokens: int, features: int, width: int) -> None:
        super().__init__()
        self.linear = nn.Linear(features, width, bias=False)
        self.positions = nn.Parameter(torch.zeros(tokens, width))

    def forward(self, features: Tensor) -> Tensor:
        return self.linear(features.to(self.positions.dtype)) + self.positions


class DinoVLM(LlamaStyleBackbone):
    """The backbone of `ScratchConfig(vision=...)`.

    Args:
        decoder: A `Qwen3ForCausalLM`.
        tower: The frozen DINO.
        state_marks: The ids of the tokens around the state's.
    """

    def __init__(self, decoder: Any, tower: DinoTower, state_marks: Sequence[int]) -> None:
        config, width = tower.config, decoder.config.hidden_size
        views = Projector((tower.side // config.merge) ** 2, config.merge**2 * tower.width, width)
        history = Projector(config.history_grid**2, 2 * tower.width, width)
        super().__init__(decoder, decoder.model, [tower, views, history])
        self.tower, self.views, self.history = tower, views, history
        self.state_marks, self.causal_prefix = tuple(state_marks), not config.bidirectional
        self.state_gates = nn.Embedding(1 + _STATE_CHANNELS, width, padding_idx=0)
        """A state token's embedding is multiplied by 1 plus its channel's row. All channels share the bins'
        tokens, and a decoder this shallow could otherwise tell them apart only by counting positions."""
        self.body_directions = nn.Buffer(
            torch.zeros(config.body_directions, tower.width), persistent=config.body_directions > 0
        )
        """Orthonormal rows that are erased from each patch's features. They are zero until `erase_bodies`."""
        self.unused_words: Tensor | None
        """Bool `[text tokens]`: those that no instruction of the first training has. `instructed` leaves them out."""
        self.register_buffer("unused_words", None)
        self.color_changes: Tensor | None = None
        """`[changes, tokens, features]`, from `measure_color_changes`. They serve training alone, and are not saved."""

    @property
    def awaits_body_directions(self) -> bool:
        return len(self.body_directions) > 0 and not self.body_directions.any()

    @property
    def frozen(self) -> Sequence[nn.Module]:
        return (self.tower,)

    def start_training(self, feature_cache_mb: int, bf16: bool) -> None:
        self.tower.start_training(feature_cache_mb, bf16)

    def chat_format(self, vocabulary: Vocabulary) -> ChatFormat:
        config = self.tower.config
        cell = config.image_size // self.tower.side * config.merge
        return DinoFormat(vocabulary, cell, config.image_size, config.history_grid)

    def encode_images(self, pixels: Tensor) -> Tensor:
        if pixels.shape[1] == 1:
            tokens = self.views(self.patch_features(pixels[:, 0], pooled=False))
        else:
            pairs = self.patch_features(pixels.flatten(0, 1), pooled=True).unflatten(0, (-1, 2))
            tokens = self.history(pairs.transpose(1, 2).flatten(2))
        return tokens.flatten(0, 1)[None]

    def features(self, prompts: Prompts) -> Tensor:
        features, noise, changes = super().features(prompts), prompts.color_noise, self.color_changes
        if noise is None or changes is None:
            return features
        # The projector is linear, so the noise can follow it, where prompts no longer share an image's tokens.
        own = changes.flatten(0, 1).index_select(0, noise.changes * changes.shape[1] + noise.tokens)
        return features + self.views.linear(own * noise.gains[:, None])

    def patch_features(self, frames: Tensor, *, pooled: bool) -> Tensor:
        """What `DinoTower` gives, without the `body_directions`."""
        features, erased = self.tower(frames, pooled=pooled), self.body_directions
        if not len(erased):
            return features
        patches = features.reshape(-1, self.tower.width).to(erased.dtype)
        return (patches - patches @ erased.T @ erased).view(features.shape)

    def embed(self, ids: Tensor, features: Tensor, slots: Tensor) -> Tensor:
        """Adds the features to their placeholders' embeddings, which name the camera, and gates the state."""
        # ids       a  <state_start>  s  s  s  <state_end>  b
        # channel   0  0              1  2  3  0            0
        opens, closes = (ids == mark for mark in self.state_marks)
        index = torch.arange(len(ids), device=ids.device)
        inside = (opens.cumsum(0) > closes.cumsum(0)) & ~opens
        channel = inside * (1 + (index - (index * opens).cummax(0).values - 1) % _STATE_CHANNELS)
        text = self.language.embed_tokens(ids)
        text = text.addcmul(text, self.state_gates(channel))
        if self.tower.config.instructed:
            text = self._instructed(text, ids, inside)
        return text.index_add(0, slots, features[0].to(text.dtype))[None]

    def _instructed(self, embeddings: Tensor, ids: Tensor, is_state: Tensor) -> Tensor:
        """Adds each prompt's words to its views and state. The history gets none, so that it can be prefilled."""
        # The control tokens follow the words in the vocabulary, in the order of CONTROL_TOKENS.
        control = ids - self.state_marks[0] + CONTROL_TOKENS.index(STATE_MARKS[0])
        first_camera = CONTROL_TOKENS.index(_CAMERAS[0])
        is_view = (control >= first_camera) & (control < first_camera + len(_CAMERAS))
        is_end = control == CONTROL_TOKENS.index("<|assistant|>")
        # Words lie between a prompt's views and its end. What follows the end is padding.
        place = torch.arange(1, len(ids) + 1, device=ids.device)
        is_word = (control < 0) & ((place * is_view).cummax(0).values > (place * is_end).cummax(0).values)
        if self.unused_words is not None:
            is_word &= ~self.unused_words[ids * is_word]
        prompt = is_end.cumsum(0) - is_end.long()
        counts = torch.zeros_like(ids).index_add_(0, prompt, is_word.long()).clamp(min=1)
        sums = torch.zeros_like(embeddings).index_add_(0, prompt, embeddings * is_word[:, None])
        gains = _WORDS_GAIN * (is_view | is_state) * counts[prompt].rsqrt()
        return embeddings.addcmul(sums.index_select(0, prompt), gains[:, None].to(embeddings.dtype))

    def angles(self, positions: Tensor) -> Tensor:
        # As in Qwen3-VL, the frequencies take turns at time, row and column.
        theta, count = self.language.config.rope_parameters["rope_theta"], self.head_width // 2
        axis = torch.arange(count, device=positions.device) % 3
        return positions[axis].T * frequencies(theta, count, positions.device)

    def stored_form(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        tower_config, tower_tensors = published_form(self.tower.model)
        config = {
            "model_type": MODEL_TYPE,
            "decoder": published_form(self.vlm)[0],
            "tower": tower_config,
            "vision": self.tower.config.model_dump(),
            "state_marks": self.state_marks,
        }
        tensors = {name: tensor for name, tensor in self.state_dict().items() if not name.startswith(_TOWER)}
        return config, tensors | {_TOWER + name: tensor for name, tensor in tower_tensors.items()}

    @classmethod
    def from_pretrained(
        cls,
        name: str | Path,
        *,
        weights: bool = True,
        dtype: torch.dtype = torch.float32,
        exact: bool = False,
    ) -> Self:
        """Opens a checkpoint's `backbone` folder, which holds the tower too."""
        from transformers import MODEL_MAPPING, AutoConfig, AutoModel, Qwen3Config, Qwen3ForCausalLM

        fields = load_config_fields(name)
        architecture = AutoConfig.for_model(**fields["tower"])
        tensors = load_file(Path(name) / WEIGHTS) if weights else {}
        if weights:
            stored = {
                key.removeprefix(_TOWER): tensors.pop(key) for key in list(tensors) if key.startswith(_TOWER)
            }
            kind = MODEL_MAPPING[type(architecture)]
            dino = load_weights(kind, name, dtype, exact=True, config=architecture, state_dict=stored)
        else:
            dino = AutoModel.from_config(architecture)
        tower = DinoTower(dino, VisionConfig.model_validate(fields["vision"]))
        with torch.random.fork_rng(devices=[]):  # Opening a checkpoint must not use up the caller's seed.
            backbone = cls(Qwen3ForCausalLM(Qwen3Config(**fields["decoder"])), tower, fields["state_marks"])
        if weights:
            backbone.unused_words = tensors.get("unused_words")
            backbone.load_state_dict(tensors | dino.state_dict(prefix=_TOWER))
        return backbone.to(dtype)
