"""The DINO features of observed frames."""

from collections.abc import Hashable, Sequence
from functools import cached_property

import torch
from torch import Tensor

from future_imagination import DinoTarget, TargetConfig
from thinkworld_policy.checkpoint.folders import require_hub
from thinkworld_policy.processing.batch import Frame
from thinkworld_trainer.machine import Machine

_AT_ONCE = 4


class Features:
    """Loads the encoder when it is first needed, and keeps what it encodes until the cache is full."""

    def __init__(self, config: TargetConfig, machine: Machine) -> None:
        self._config, self._machine = config, machine
        self._dtype = torch.bfloat16 if machine.bf16 else torch.float32
        self._cache: dict[Hashable, Tensor] = {}
        self._room = machine.config.feature_cache_mb * 2**20

    @cached_property
    def encoder(self) -> DinoTarget:
        if not self._config.random_init:
            require_hub(self._config.model)
        return DinoTarget(self._config).to(self._machine.device, self._dtype)

    def __call__(self, frames: Sequence[Frame]) -> Tensor:
        """FP32 `[frames, patches, features]`."""
        maps = {i: self._cache[frame.id] for i, frame in enumerate(frames) if frame.id in self._cache}
        if missing := [i for i in range(len(frames)) if i not in maps]:
            encode = self._encode_evenly if self._caches(frames) else self.encoder
            encoded = encode([frames[i].pixels for i in missing]).to(self._dtype)
            for i, features in zip(missing, encoded, strict=True):
                maps[i] = features
                if frames[i].id is not None and self._room >= features.nbytes:
                    self._cache[frames[i].id] = features.clone()  # A view would keep its whole batch.
                    self._room -= features.nbytes
        return torch.stack([maps[i] for i in range(len(frames))]).float()

    def _caches(self, frames: Sequence[Frame]) -> bool:
        return self._machine.config.feature_cache_mb > 0 and any(frame.id is not None for frame in frames)

    def _encode_evenly(self, pictures: list[Tensor]) -> Tensor:
        """Kernels round by the batch's size, which must not depend on what is cached: a resumed run has nothing."""
        padded = pictures + pictures[-1:] * (-len(pictures) % _AT_ONCE)
        batches = [self.encoder(padded[i : i + _AT_ONCE]) for i in range(0, len(padded), _AT_ONCE)]
        return torch.cat(batches)[: len(pictures)]
