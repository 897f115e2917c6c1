"""The tensor work of a policy call, over the model's own layers: images to features, prompts to actions."""

import gc
import shutil
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from importlib.util import find_spec
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from action_expert import Continuation, Graphed
from thinkworld_policy.inference.prefill import prefill_after
from thinkworld_policy.model.vla import ThinkWorld
from thinkworld_policy.processing.batch import pad_prompts
from thinkworld_policy.processing.packing import Packing
from thinkworld_policy.processing.prompt import Prompt, VisionInput, resize

_SPARE_TOKENS = 32
"""The usual graphs have room for an instruction at least this much longer than the first."""
_ALIGNMENT = 64
"""Matrix products are fastest on lengths that are a multiple of this."""


class _Room(NamedTuple):
    """The numbers of tokens that the parts of a prompt are padded to for CUDA graphs."""

    history: int
    current: int
    """For the current views and the text."""
    longest: int
    """For any prompt that does not fit the other two."""


class Actor:
    """Runs the model for all the episodes that one set of weights serves. Use it inside `working()`.

    Args:
        model: On its device.
        graphs: On a GPU, pad to fixed shapes and replay CUDA graphs.
        compiled: With graphs, also compile the layers.
        prefetch: Prefill the history of a lone prompt in a pass of its own, which can then be run ahead.
    """

    def __init__(self, model: ThinkWorld, *, graphs: bool, compiled: bool, prefetch: bool) -> None:
        self.model, self._device = model, model.device
        self._cuda = self._device.type == "cuda"
        self.graphs = graphs and self._cuda
        self._compiled = compiled and self.graphs and bool(find_spec("triton") and shutil.which("cc"))
        self.prefetches = prefetch and model.backbone.causal_prefix
        self.background = ThreadPoolExecutor(1, "thinkworld-prefetch")
        """Its thread starts with the first task."""
        self.warm: set[Hashable] = set()
        """The sets of image sizes for which graphs have been captured."""
        self._lock = threading.RLock()
        self._room: _Room | None = None
        if self._compiled:
            model.backbone.compile(dynamic=False)
            model.expert.compile(dynamic=False)
        self._act, self._act_after = self._replayed(self.act), self._replayed(self.act_after)
        self._prefill = self._replayed(self.prefill)
        encode = model.backbone.encode_images
        self._encode = self._replayed(encode) if model.backbone.vision_is_graphable else encode

    def _replayed(self, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        return Graphed(function, self._device) if self.graphs else function

    @property
    def path(self) -> str:
        parts = [str(self._device), str(self.model.backbone.vlm.dtype).removeprefix("torch.")]
        if self._compiled:
            parts.append("compiled")
        parts.append("CUDA graphs" if self.graphs else "eager")
        return ", ".join(parts)

    @contextmanager
    def working(self) -> Iterator[None]:
        """Waits for any other thread's work, and sets torch's per-thread modes so that all threads compute alike."""
        with self._lock, ExitStack() as modes:
            # A small model on a CPU spends its time dispatching, and inference mode has less of that to do.
            modes.enter_context(torch.inference_mode(self._device.type == "cpu"))
            modes.enter_context(torch.no_grad())
            modes.enter_context(self.model.autocast())  # On only for a model that is being trained in BF16.
            if self._cuda:
                # On one stream, a call runs after the background's work without waiting for it on the host.
                modes.enter_context(torch.cuda.device(self._device))
                modes.enter_context(torch.cuda.stream(torch.cuda.default_stream(self._device)))
            yield

    def uncompiled(self) -> AbstractContextManager[object]:
        """For work of changing shapes, such as generation, which would compile the layers again for each."""
        return torch.compiler.set_stance("force_eager") if self._compiled else nullcontext()

    def capture(self, prompt: Prompt, views: int, sampling: Sequence[Tensor]) -> None:
        """Captures every graph that one episode can need, so that neither a call nor the background has to.

        Args:
            prompt: With a full history. The first one fixes the lengths that all are padded to.
            views: How many of its images are current.
            sampling: The last arguments of `act`.
        """
        gc.collect()  # Collecting an old policy's graphs in the middle of a capture would spoil it.
        start = _history_tokens(prompt, views)
        if self._room is None:
            current, longest = len(prompt.ids) - start + _SPARE_TOKENS, self.model.manifest.prompt.max_tokens
            self._room = _Room(_aligned(start), _aligned(current), longest)
        history = [self.encode_images([image])[0] for image in prompt.images[:-views]]
        current_views = self.encode_images(prompt.images[-views:])
        if self.split(prompt, views):
            self.sample_after(self.prefill_history(prompt, history), prompt, current_views, sampling)
        rest = _part(prompt, start, len(prompt.ids))
        for length in self._lengths(rows=1):
            if length >= len(rest.ids):
                self._act(*self._embed([rest], current_views, length), *map(self._upload, sampling))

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

    def sample(
        self, prompts: Sequence[Prompt], features: Sequence[Tensor], sampling: Sequence[Tensor]
    ) -> Tensor:
        """Samples normalised actions `[prompts, steps, action width]` in one pass.

        Args:
            prompts: One for each episode.
            features: Of every image of the prompts, in order.
            sampling: The last arguments of `act`.
        """
        tokens = max(len(prompt.ids) for prompt in prompts)
        length = min((length for length in self._lengths(len(prompts)) if length >= tokens), default=tokens)
        return self._act(*self._embed(prompts, features, length), *map(self._upload, sampling))

    def split(self, prompt: Prompt, views: int) -> int:
        """How many of a lone prompt's tokens go to `prefill_history`, or 0 if it is run in one pass."""
        start, room = _history_tokens(prompt, views), self._room
        fits = room is None or (start <= room.history and len(prompt.ids) - start <= room.current)
        return start if self.prefetches and fits else 0

    def prefill_history(self, prompt: Prompt, features: Sequence[Tensor]) -> Tensor:
        """Gives the `past` of `sample_after`, from the features of the prompt's history images."""
        start = prompt.spans[len(features) - 1].stop
        length = self._room.history if self._room else start
        return self._prefill(*self._embed([_part(prompt, 0, start)], features, length))

    def sample_after(
        self, past: Tensor, prompt: Prompt, features: Sequence[Tensor], sampling: Sequence[Tensor]
    ) -> Tensor:
        """`sample` for one prompt whose history has been prefilled. `features` are those of its current views."""
        start, stop = _history_tokens(prompt, len(features)), len(prompt.ids)
        length = self._room.current if self._room else stop - start
        inputs, positions, _ = self._embed([_part(prompt, start, stop)], features, length)
        bounds = torch.tensor([start, stop])
        return self._act_after(past, inputs, positions, *map(self._upload, (bounds, *sampling)))

    # What is replayed: fixed shapes, and no synchronisation with the host.

    def act(
        self, inputs: Tensor, positions: Tensor, real: Tensor, noise: Tensor, mask: Tensor, *previous: Tensor
    ) -> Tensor:
        """Maps embedded prompts to normalised actions."""
        keys, values = self._keys_and_values(inputs, positions, real)
        return self.model.expert.sample(keys, values, noise, mask, real, previous=Continuation(*previous))

    def prefill(self, inputs: Tensor, positions: Tensor, real: Tensor) -> Tensor:
        """Maps one embedded history to its keys and values, `[2, layers, tokens, kv_width]`."""
        keys, values = self._keys_and_values(inputs, positions, real)
        return torch.cat([*keys, *values]).unflatten(0, (2, -1))

    def act_after(
        self,
        past: Tensor,
        inputs: Tensor,
        positions: Tensor,
        bounds: Tensor,
        noise: Tensor,
        mask: Tensor,
        *previous: Tensor,
    ) -> Tensor:
        """`act` for the tokens from `bounds[0]` to `bounds[1]` of a prompt, after `prefill` of those before."""
        keys, values = prefill_after(self.model.backbone, past, bounds[0], inputs, positions.flatten(1))
        real = torch.arange(keys[0].shape[1], device=past.device)[None] < bounds[1]
        return self.model.expert.sample(keys, values, noise, mask, real, previous=Continuation(*previous))

    def _keys_and_values(
        self, inputs: Tensor, positions: Tensor, real: Tensor
    ) -> tuple[list[Tensor], list[Tensor]]:
        packing = Packing((real.shape[0], real.shape[1]))
        depth = self.model.acting_depth
        return self.model.backbone.prefill_embeddings(inputs, positions.flatten(1), packing, real, depth)

    def _lengths(self, rows: int) -> set[int]:
        """The lengths that prompts are padded to in one pass. Each costs a compilation and a graph."""
        if self._room is None:
            return set()
        history, current, longest = self._room
        if rows > 1:
            usual = [history + current]
        elif self.prefetches:
            usual = [current]
        else:
            usual = [current, history + current]
        return {min(length, longest) for length in [*usual, longest]}

    def _embed(
        self, prompts: Sequence[Prompt], features: Sequence[Tensor], length: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Pads prompts to `length`, and gives the first three arguments of `act`."""
        # Padding on the right changes nothing before it: both the backbone and the expert leave it out.
        ids, positions, real = (F.pad(x, (0, length - x.shape[-1])) for x in pad_prompts(prompts))
        spans = [(row * length, span) for row, prompt in enumerate(prompts) for span in prompt.spans]
        slots = torch.cat([torch.arange(start + span.start, start + span.stop) for start, span in spans])
        ids, slots, positions, real = map(self._upload, (ids, slots, positions, real))
        inputs = self.model.backbone.embed(ids.flatten(), torch.cat(list(features), dim=1), slots)
        return inputs, positions, real

    def _upload(self, tensor: Tensor) -> Tensor:
        """From pinned memory, so that the host goes on preparing the next input while the GPU works."""
        source = tensor.contiguous().pin_memory() if self._cuda else tensor
        return source.to(self._device, non_blocking=self._cuda)


def _kind(image: VisionInput) -> tuple[int, tuple[int, ...], tuple[int, int]]:
    return len(image.frames), image.frames[0].shape, image.size


def _aligned(tokens: int) -> int:
    return tokens + -tokens % _ALIGNMENT


def _history_tokens(prompt: Prompt, views: int) -> int:
    """How many tokens there are up to the end of the last history image."""
    return prompt.spans[-views - 1].stop if len(prompt.spans) > views else 0


def _part(prompt: Prompt, start: int, stop: int) -> Prompt:
    """The tokens from `start` to `stop`, at the positions that they had, with the images among them."""
    inside = [index for index, span in enumerate(prompt.spans) if start <= span.start < stop]
    spans = [prompt.spans[index] for index in inside]
    return Prompt(
        prompt.ids[start:stop],
        prompt.positions[:, start:stop],
        tuple(prompt.images[index] for index in inside),
        tuple(range(span.start - start, span.stop - start) for span in spans),
    )
