"""A DINO target that encodes each frame once."""

from collections.abc import Hashable, Sequence
from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor

from future_imagination.target import DinoTarget, TargetConfig

_BATCH = 4


class Frame(Protocol):
    """An image to encode."""

    @property
    def pixels(self) -> Tensor:
        """RGB `[3, height, width]`: uint8, or floats from 0 to 1."""

    @property
    def id(self) -> Hashable:
        """The key of its features. None if they must not be kept, as when the image was augmented."""


class CachedTarget:
    """Loads the encoder when it is first needed, and keeps the features of frames until the cache is full.

    A frame's features do not depend on what is cached, so a resumed run repeats the original.

    Example:
        >>> target = CachedTarget(TargetConfig(), "cuda", torch.bfloat16, megabytes=2000)
        >>> future = target([SimpleNamespace(pixels=image, id=(episode, frame))])

    Args:
        config: The encoder.
        device: Where it runs and where the features are kept.
        dtype: Of its weights and of the kept features.
        megabytes: The size of the cache. With 0, nothing is kept.
    """

    def __init__(
        self,
        config: TargetConfig,
        device: torch.device | str = "cpu",
        dtype: torch.dtype = torch.float32,
        megabytes: float = 0,
    ) -> None:
        self.config, self._device, self._dtype = config, device, dtype
        self._features: dict[Hashable, Tensor] = {}
        self._enabled, self._free_bytes = megabytes > 0, megabytes * 2**20

    @cached_property
    def encoder(self) -> DinoTarget:
        """The DINO itself."""
        return DinoTarget(self.config).to(self._device, self._dtype)

    def __call__(self, frames: Sequence[Frame]) -> Tensor:
        """Returns the frames' features, FP32 `[frames, patches, features]`."""
        if not frames:
            return torch.zeros(0, *self.config.shape(), device=self._device)
        maps = {i: self._features[frame.id] for i, frame in enumerate(frames) if frame.id in self._features}
        if missing := [i for i in range(len(frames)) if i not in maps]:
            cacheable = self._enabled and any(frame.id is not None for frame in frames)
            encode = self._encode_in_equal_batches if cacheable else self.encoder
            encoded = encode([frames[i].pixels for i in missing]).to(self._dtype)
            for i, features in zip(missing, encoded, strict=True):
                maps[i] = features
                if frames[i].id is not None and self._free_bytes >= features.nbytes:
                    self._features[frames[i].id] = features.clone()  # A view would keep its whole batch.
                    self._free_bytes -= features.nbytes
        return torch.stack([maps[i] for i in range(len(frames))]).float()

    def _encode_in_equal_batches(self, images: list[Tensor]) -> Tensor:
        """Kernels round by the batch's size, which must not depend on what is cached: a resumed run has nothing."""
        padded = images + images[-1:] * (-len(images) % _BATCH)
        batches = [self.encoder(padded[i : i + _BATCH]) for i in range(0, len(padded), _BATCH)]
        return torch.cat(batches)[: len(images)]
