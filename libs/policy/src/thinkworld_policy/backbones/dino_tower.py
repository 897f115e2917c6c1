"""The first layers of a pretrained DINO as a frozen vision tower, with a cache of its features."""

import copy
import hashlib
from collections import OrderedDict
from collections.abc import Hashable
from typing import Any, Self

import torch
from pydantic import BaseModel, ConfigDict, NonNegativeInt, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from action_expert.packing import pack_all_linears
from future_imagination import TargetConfig
from thinkworld_episodes import InputError
from thinkworld_policy.backbones.pretrained import load_config, load_weights
from thinkworld_policy.checkpoint.folders import require_hub

_IMAGENET_MEAN, _IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_DEPLOYED_CACHE_MB = 64
"""Enough for a policy to find its history frames, which were current views a moment ago."""
_CPU_BATCH, _GPU_BATCH = 8, 32


class VisionConfig(BaseModel):
    """Pretrained vision for the small model. It sets the images' sizes, in place of the prompt's pixel limits."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    model: str = "facebook/dinov2-small"
    """A DINOv2 or DINOv3 ViT: a hub id, or a folder in transformers' format."""
    random_init: dict[str, Any] | None = None
    """A transformers config with its `model_type`, to build with random weights in place of `model`."""
    layers: PositiveInt = 6
    """How many of its layers are kept, from the first."""
    image_size: PositiveInt = 84
    """Every frame is resized to a square of this side, a multiple of the model's patch size."""
    merge: PositiveInt = 1
    """One token of a current view is made of `merge` x `merge` patches."""
    history_grid: PositiveInt = 1
    """Each pair of history frames is pooled to `history_grid` x `history_grid` tokens."""
    bidirectional: bool = False
    """Lets a prompt's tokens see each other, so that the images see the instruction that follows them."""
    instructed: bool = False
    """Adds the sum of the prompt's words to each token of its current views and its state. A shallow model
    otherwise tells the task from the looks of the scene, and of the body in it."""
    body_directions: NonNegativeInt = 0
    """How many directions of the features are erased, those in which retargeted video and the robot differ most."""


class DinoTower(nn.Module):
    """Frames to patch features. It is never trained, so each frame is encoded once and then found by its content.

    Args:
        model: A transformers DINO.
        config: The sizes.
    """

    def __init__(self, model: Any, config: VisionConfig) -> None:
        super().__init__()
        self.model, self.config = model.requires_grad_(False).eval(), config
        self.width: int = model.config.hidden_size
        self.side: int = config.image_size // model.config.patch_size
        """In patches."""
        if self.side % config.merge or config.history_grid > self.side:
            raise InputError(
                f"An image has {self.side} x {self.side} patches: vision.merge must divide {self.side}, and"
                " vision.history_grid must not exceed it."
            )
        if config.body_directions >= self.width:
            raise InputError(f"vision.body_directions would erase all {self.width} features: give fewer.")
        self.cache_mb = _DEPLOYED_CACHE_MB
        self.equal_batches = False
        """Pads the tower's batches to one size. Kernels round by that size, so it must not depend on what is
        cached, or a resumed run, which has nothing cached, would differ from an unbroken one."""
        self._cache: OrderedDict[Hashable, tuple[Tensor, Tensor]] = OrderedDict()
        self._rounded: Any = None

    @classmethod
    def from_config(cls, config: VisionConfig, *, weights: bool = True) -> Self:
        """Fetches the DINO that `config` names. Without `weights` it fetches only the architecture."""
        from transformers import AutoConfig, AutoModel

        if config.random_init is None:
            require_hub(config.model)
        # The target takes the same models, and refuses another type, an unknown setting or an uneven size.
        TargetConfig(model=config.model, image_size=config.image_size, random_init=config.random_init).shape()
        fields = config.random_init or load_config(config.model).to_diff_dict()
        if config.layers > (depth := AutoConfig.for_model(**fields).num_hidden_layers):
            raise InputError(f"vision.layers is {config.layers}, but the model has {depth}: give fewer.")
        # These name the layers of the whole model.
        fields = {k: v for k, v in fields.items() if k not in ("stage_names", "out_features", "out_indices")}
        architecture = AutoConfig.for_model(**fields | {"num_hidden_layers": config.layers})
        if weights and config.random_init is None:
            model = load_weights(AutoModel, config.model, torch.float32, exact=False, config=architecture)
        else:
            model = AutoModel.from_config(architecture, dtype=torch.float32)
        return cls(model, config)

    def start_training(self, cache_mb: int, bf16: bool) -> None:
        """With `bf16`, frames go through a rounded copy of the model, which takes a third of the time."""
        self.cache_mb, self.equal_batches = cache_mb, True
        rounded = None
        if bf16:
            rounded = self._encoder if self._encoder is not self.model else self._rounded_copy()
        # Past `nn.Module`'s own way, so that it is neither saved nor counted as a parameter.
        object.__setattr__(self, "_rounded", rounded)

    def _rounded_copy(self) -> Any:
        rounded = copy.deepcopy(self.model).bfloat16()
        pack_all_linears(rounded, rows=_CPU_BATCH * self.side**2)
        return rounded

    @property
    def _encoder(self) -> Any:
        is_usable = self._rounded is not None and self._rounded.device == self.model.device
        return self._rounded if is_usable else self.model

    def train(self, mode: bool = True) -> Self:
        # In training mode DINOv3 jitters its positions, and its features could not be cached.
        return super().train(False)

    @torch.no_grad()
    def forward(self, frames: Tensor, *, pooled: bool) -> Tensor:
        """Encodes frames, or finds them in the cache.

        Args:
            frames: uint8 RGB `[N, 3, H, W]`.
            pooled: Give the history's coarse grid in place of a view's tokens.

        Returns:
            FP16 `[N, tokens, merge ** 2 * width]`, or if `pooled` `[N, history_grid ** 2, width]`, row by row.
        """
        # Under a caller's autocast, cached and fresh features would differ.
        with torch.autocast(frames.device.type, enabled=False):
            return torch.stack([coarse if pooled else tokens for tokens, coarse in self._entries(frames)])

    def _entries(self, frames: Tensor) -> list[tuple[Tensor, Tensor]]:
        kind = frames.shape[1:], frames.device, self._encoder.dtype, self.equal_batches
        contents = frames.contiguous().cpu().numpy()
        keys: list[Hashable] = [(hashlib.sha256(content).digest(), kind) for content in contents]
        found = {key: entry for key in keys if (entry := self._cache.pop(key, None)) is not None}
        if missing := {key: index for index, key in enumerate(keys) if key not in found}:
            found.update(zip(missing, self._encode(frames[list(missing.values())]), strict=True))

        # Entries go back in at the end, so those that have been unused for longest are dropped.
        self._cache.update(found)
        capacity = self.cache_mb * 2**20 // sum(part.nbytes for part in found[keys[0]])
        while len(self._cache) > capacity:
            self._cache.popitem(last=False)
        return [found[key] for key in keys]

    def _encode(self, frames: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Each frame's tokens and its pooled grid, rounded to FP16, which halves the cache."""
        size, merge, entries = _CPU_BATCH if frames.is_cpu else _GPU_BATCH, self.config.merge, []
        for batch in frames.split(size):
            count = len(batch)
            if self.equal_batches:
                batch = torch.cat([batch, batch[-1:].expand(size - count, -1, -1, -1)])
            grid = self._patches(batch)
            pooled = F.adaptive_avg_pool2d(grid.permute(0, 3, 1, 2), self.config.history_grid).flatten(2).mT
            merged = grid.unflatten(2, (-1, merge)).unflatten(1, (-1, merge)).transpose(2, 3)
            tokens = merged.flatten(3).flatten(1, 2)
            # One by one, since a view would keep its whole batch alive.
            entries += [(tokens[i].half(), pooled[i].half()) for i in range(count)]
        return entries

    def _patches(self, frames: Tensor) -> Tensor:
        """Normalised FP32 features `[N, side, side, width]`."""
        side = self.config.image_size
        pixels = F.interpolate(frames.contiguous() / 255, (side, side), mode="bilinear", antialias=True)
        mean, std = pixels.new_tensor([_IMAGENET_MEAN, _IMAGENET_STD])[..., None, None]
        tokens = self._encoder(pixel_values=((pixels - mean) / std).to(self._encoder.dtype)).last_hidden_state
        patches = tokens[:, -(self.side**2) :].float()  # The class token and any registers come first.
        return F.layer_norm(patches, (self.width,)).unflatten(1, (self.side, self.side))
