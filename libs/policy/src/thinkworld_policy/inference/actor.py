"""The tensor work of a policy call, over the model's own layers: images to features, prompts to actions."""

import shutil
import threading
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from importlib.util import find_spec
from itertools import groupby

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from action_expert import Continuation, Graphed
from thinkworld_policy.backbones.attention import Packing
from thinkworld_policy.model.vla import ThinkWorld
from thinkworld_policy.processing.batch import pad_prompts
from thinkworld_policy.processing.prompt import Prompt, VisionInput, resize

_SPARE_TOKENS = 32
"""The usual graph has room for an instruction at least this much longer than the first."""


class Actor:
    """Runs the model for all the episodes that one set of weights serves. Hold `lock` while using it."""

    def __init__(self, model: ThinkWorld, *, graphs: bool, compiled: bool) -> None:
        self.model, self.lock = model, threading.RLock()
        self._device = model.device
        self._cuda = self._device.type == "cuda"
        self.graphs = graphs and self._cuda
        compiled = compiled and self.graphs and bool(find_spec("triton") and shutil.which("cc"))
        if compiled:
            model.backbone.compile(dynamic=False)
            model.expert.compile(dynamic=False)
        self.warm: set[Hashable] = set()
        """The sets of image sizes for which graphs have been captured."""
        self._lengths: list[int] = []
        self._act: Callable[..., Tensor] = self.act
        self._encode: Callable[[Tensor], Tensor] = model.backbone.encode_images
        if self.graphs:
            self._act = Graphed(self._act, self._device)
            if model.backbone.vision_is_graphable:
                self._encode = Graphed(self._encode, self._device)
        dtype = str(model.backbone.vlm.dtype).removeprefix("torch.")
        how = "CUDA graphs" if self.graphs else "eager"
        if compiled:
            how = f"compiled, {how}"
        self.path = f"{model.device}, {dtype}, {how}"
        self._compiled = compiled

    def on_device(self) -> torch.cuda.device | nullcontext[None]:
        return torch.cuda.device(self._device) if self._cuda else nullcontext()

    def uncompiled(self) -> AbstractContextManager[object]:
        """For work of changing shapes, such as generation, which would compile the layers again for each."""
        return torch.compiler.set_stance("force_eager") if self._compiled else nullcontext()

    def encode_images(self, images: Sequence[VisionInput]) -> list[Tensor]:
        """Gives each image's visual features, `[levels, tokens, width]`."""
        features: list[Tensor] = []
        for (count, shape, size), alike in groupby(images, _kind):
            frames = [frame for image in alike for frame in image.frames]
            raw = torch.empty(len(frames), *shape, dtype=torch.uint8, pin_memory=self._cuda)
            np.stack(frames, out=raw.numpy())
            pixels = resize(self._upload(raw).permute(0, 3, 1, 2), size).unflatten(0, (-1, count))
            features += self._encode(pixels).chunk(len(pixels), dim=1)
        return features

    def __call__(self, prompts: Sequence[Prompt], features: Sequence[Tensor], *sampling: Tensor) -> Tensor:
        """Samples normalised actions `[prompts, steps, action width]`.

        `features` are those of every image of the prompts, in order, and `sampling` is passed on to `act`.
        """
        tokens = max(len(prompt.ids) for prompt in prompts)
        if self.graphs and not self._lengths:
            # Two graphs: one a little longer than the first prompt, and one that holds any other.
            longest, usual = self.model.manifest.prompt.max_tokens, tokens + _SPARE_TOKENS
            self._lengths = [min(longest, usual + -usual % 64), longest]
            self._padded(longest, prompts, features, sampling)
        length = next((length for length in self._lengths if length >= tokens), tokens)
        return self._padded(length, prompts, features, sampling)

    def _padded(
        self, length: int, prompts: Sequence[Prompt], features: Sequence[Tensor], sampling: Sequence[Tensor]
    ) -> Tensor:
        # Padding on the right changes nothing before it: both the backbone and the expert leave it out.
        ids, positions, real = (F.pad(x, (0, length - x.shape[-1])) for x in pad_prompts(prompts))
        spans = [(row * length, span) for row, prompt in enumerate(prompts) for span in prompt.spans]
        slots = torch.cat([torch.arange(start + span.start, start + span.stop) for start, span in spans])
        ids, slots, *rest = map(self._upload, (ids, slots, positions, real, *sampling))
        inputs = self.model.backbone.embed(ids.flatten(), torch.cat(list(features), dim=1), slots)
        return self._act(inputs, *rest)

    def act(
        self, inputs: Tensor, positions: Tensor, real: Tensor, noise: Tensor, mask: Tensor, *previous: Tensor
    ) -> Tensor:
        """Maps embedded prompts to normalised actions, with fixed shapes and no synchronisation with the host."""
        packing = Packing((real.shape[0], real.shape[1]))
        keys, values = self.model.backbone.prefill_embeddings(inputs, positions.flatten(1), packing, real)
        return self.model.expert.sample(keys, values, noise, mask, real, previous=Continuation(*previous))

    def _upload(self, tensor: Tensor) -> Tensor:
        """From pinned memory, so that the host goes on preparing the next input while the GPU works."""
        source = tensor.contiguous().pin_memory() if self._cuda else tensor
        return source.to(self._device, non_blocking=self._cuda)


def _kind(image: VisionInput) -> tuple[int, tuple[int, ...], tuple[int, int]]:
    return len(image.frames), image.frames[0].shape, image.size
