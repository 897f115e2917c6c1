"""Examples, and the tensors that a batch of them becomes."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from action_expert import ChunkLayout
from thinkworld_policy.processing.packing import Packing, Sequences, true_indices
from thinkworld_policy.processing.prompt import Prompt
from thinkworld_policy.processing.vocabulary import Vocabulary

T = TypeVar("T")


@dataclass(frozen=True)
class Turn:
    """The assistant's turn. Future query `i` has the id `-1 - i`."""

    ids: Sequence[int] = ()
    supervised: int = 0
    """How many of the tokens after the first take the cross-entropy."""


def assistant_turn(
    vocabulary: Vocabulary, cod: Sequence[int] | None, queries: int, *, supervised: bool = True
) -> Turn:
    """Builds `<think>`, the CoD, `</think>` and the future queries.

    Args:
        vocabulary: The model's.
        cod: The motion tokenizer's ids. None leaves out the tags too.
        queries: How many future queries follow.
        supervised: Whether the CoD and `</think>` take the cross-entropy.
    """
    query_ids = range(-1, -1 - queries, -1)
    if cod is None:
        return Turn(list(query_ids))
    motions = [vocabulary.motions[token] for token in cod]
    ids = [vocabulary.think, *motions, vocabulary.end_think, *query_ids]
    return Turn(ids, len(cod) + 1 if supervised else 0)


@dataclass(frozen=True)
class Frame:
    """An image for the DINO target."""

    pixels: Tensor
    id: Hashable
    """None if its features must not be cached, as when it was augmented."""


@dataclass(frozen=True)
class Example:
    """A sample as token ids, pixels and targets. `Processor.example` makes it."""

    prompt: Prompt
    pixels: tuple[Tensor, ...]
    """uint8 `[frames, 3, H, W]` for each image in the prompt."""
    turn: Turn
    window: tuple[int, int]
    """The steps and channels that a CoD for this sample decodes to."""
    current: Frame | None
    future: Frame | None
    actions: NDArray[np.float32] | None
    """Normalised, `[steps, channels]`."""
    seed: int
    """For flow noise and CoD sampling, which thus do not depend on the rest of the batch."""


@dataclass(frozen=True)
class ColorNoise:
    """For each visual token of a batch: the colour change that it gets, the token within that, and the gain."""

    changes: Tensor
    tokens: Tensor
    gains: Tensor


@dataclass(frozen=True)
class Prompts:
    """A batch of prompts, padded on the right."""

    ids: Tensor
    """`[B, S]`."""
    positions: Tensor
    """`[3, B, S]`."""
    mask: Tensor
    """`[B, S]`: true on real tokens."""
    packing: Packing
    pixels: tuple[Tensor, ...]
    """One uint8 `[images, frames, 3, H, W]` for each size of image. An image that prompts share is there once."""
    slots: Tensor
    """For each visual token of the prompts, its index among the batch's real tokens."""
    used: Tensor | None = None
    """For each of `slots`, the index of its token among those of `pixels`. None if each is used once, in order."""
    color_noise: ColorNoise | None = None


@dataclass(frozen=True)
class Turns:
    """`G` alternative assistant turns for each prompt. The first three fields are `[B, G, T]`."""

    ids: Tensor
    mask: Tensor
    supervised: Tensor
    packing: Packing
    """That of `mask.flatten(1)`."""
    label_indices: Tensor
    """Of the supervised tokens, among the flattened `ids`."""
    labels: Tensor
    query_indices: Tensor
    """Of the future queries, likewise."""

    @classmethod
    def of(cls, ids: Tensor, mask: Tensor, supervised: Tensor) -> "Turns":
        """Works out the indices, which waits for the tensors' device."""
        indices, packing = true_indices(supervised), Packing.of(mask.flatten(1))
        return cls(ids, mask, supervised, packing, indices, ids.flatten()[indices], true_indices(ids < 0))


class Counts(NamedTuple):
    """How many targets of each kind a batch holds. Each loss is a mean over one of them."""

    tokens: int
    """Supervised tokens of CoDs and answers."""
    futures: int
    action_entries: int
    """Real entries of the action chunks: steps times channels, summed over the examples."""


@dataclass(frozen=True)
class Batch:
    """What `collate` makes of examples, and what the model takes."""

    prompts: Prompts
    turns: Turns
    sequences: Sequences | None
    """None if no turn has a target."""
    windows: list[tuple[int, int]]
    currents: list[Frame]
    futures: list[Frame]
    """One for each example that has a future, in order; `currents` likewise."""
    actions: Tensor
    """Normalised, `[B, steps, action width]`."""
    action_mask: Tensor
    """Of the same shape: true on the real entries."""
    seeds: list[int]
    counts: Counts
    layout: ChunkLayout
    """Which rows and steps hold actions, so that the expert need not wait for the device to find out."""

    def __len__(self) -> int:
        return len(self.seeds)

    def pin_memory(self) -> "Batch":
        """A copy in page-locked memory, from which a GPU reads while the host goes on."""
        currents, futures = (
            [map_tensors(f, Tensor.pin_memory) for f in part] for part in (self.currents, self.futures)
        )
        return replace(map_tensors(self, Tensor.pin_memory), currents=currents, futures=futures)


def pad_prompts(prompts: Sequence[Prompt]) -> tuple[Tensor, Tensor, Tensor]:
    """Pads prompts to one length, and returns the `ids`, `positions` and `mask` of `Prompts`."""
    ids, mask = _pad([prompt.ids for prompt in prompts])
    positions = np.zeros((3, *ids.shape), dtype=np.int64)
    positions[:, mask.numpy()] = np.concatenate([prompt.positions for prompt in prompts], axis=1)
    return ids, torch.from_numpy(positions), mask


def collate_prompts(prompts: Sequence[Prompt], pixels: Sequence[Sequence[Tensor]]) -> Prompts:
    """Batches prompts. `pixels` holds, for each prompt, `VisionInput.pixels` of each of its images."""
    # Images of one shape go through the tower together, so visual tokens are ordered by shape first.
    groups: defaultdict[torch.Size, _ImageGroup] = defaultdict(_ImageGroup)
    offset = 0
    for prompt, images in zip(prompts, pixels, strict=True):
        for index, (image, span) in enumerate(zip(images, prompt.spans, strict=True)):
            kept = prompt.kept[index] if prompt.kept else np.ones(len(span), bool)
            noise = prompt.color_noise[index] if prompt.color_noise else (0, 0.0)
            groups[image.shape].add(image, offset + span.start, kept, noise)
        offset += len(prompt.ids)
    all_slots, all_used, offset = [], [], 0
    for group in groups.values():
        kept, tokens = np.array(group.kept), len(group.kept[0])
        all_slots.append((np.array(group.starts)[:, None] + kept.cumsum(1) - 1)[kept])
        all_used.append((offset + tokens * np.array(group.numbers)[:, None] + np.arange(tokens))[kept])
        offset += len(group.images) * tokens
    ids, positions, mask = pad_prompts(prompts)
    stacked = tuple(torch.stack(group.images) for group in groups.values())
    slots, used = np.concatenate(all_slots), np.concatenate(all_used)
    selection = None if np.array_equal(used, np.arange(offset)) else torch.from_numpy(used)
    color_noise = _color_noise(groups.values()) if any(prompt.color_noise for prompt in prompts) else None
    return Prompts(
        ids, positions, mask, Packing.of(mask), stacked, torch.from_numpy(slots), selection, color_noise
    )


def _color_noise(groups: Iterable["_ImageGroup"]) -> ColorNoise:
    parts = []
    for group in groups:
        uses, tokens = np.nonzero(group.kept)
        changes, gains = np.array(group.noise)[uses].T
        # A history has other tokens than a view, and no gain.
        parts.append((changes.astype(np.int64), tokens * (gains != 0), gains.astype(np.float32)))
    return ColorNoise(*(torch.from_numpy(np.concatenate(column)) for column in zip(*parts, strict=True)))


class _ImageGroup:
    """The images of one shape. Neighbouring samples share most of their history, which the tower need see only once.

    `numbers`, `starts`, `kept` and `noise` have an entry for each use: which of the distinct `images` it is, where its
    tokens start among the batch's, which of them are left after patch dropout, and its colour noise.
    """

    def __init__(self) -> None:
        self.images: list[Tensor] = []
        self.numbers: list[int] = []
        self.starts: list[int] = []
        self.kept: list[NDArray[np.bool_]] = []
        self.noise: list[tuple[int, float]] = []
        self._by_sample: dict[bytes, int] = {}

    def add(self, image: Tensor, start: int, kept: NDArray[np.bool_], noise: tuple[int, float]) -> None:
        # A few of the pixels find the one candidate, at a fraction of the cost of hashing them all.
        array = image.numpy()
        sample = array[:, 1, ::8, ::8].tobytes()
        number = self._by_sample.get(sample)
        if number is None or not np.array_equal(self.images[number].numpy(), array):
            number = self._by_sample[sample] = len(self.images)
            self.images.append(image)
        self.numbers.append(number)
        self.starts.append(start)
        self.kept.append(kept)
        self.noise.append(noise)


def collate_turns(turns: Sequence[Turn]) -> Turns:
    """Batches one turn for each prompt. For a CoD of two tokens and two future queries:

    ids          <think>  m  m  </think>  -1  -2
    supervised   .        x  x  x         .   .
    """
    ids, mask = _pad([turn.ids for turn in turns])
    index = torch.arange(ids.shape[1])
    supervised = (index > 0) & (index <= torch.tensor([turn.supervised for turn in turns])[:, None])
    return Turns.of(ids[:, None], mask[:, None], supervised[:, None])


def collate(examples: Sequence[Example], action_width: int) -> Batch:
    """Batches `Processor.example`'s results, with actions padded to `model.expert.config.action_width`."""
    steps = max((len(example.actions) for example in examples if example.actions is not None), default=0)
    actions = np.zeros((len(examples), steps, action_width), dtype=np.float32)
    action_mask = np.zeros(actions.shape, dtype=bool)
    for row, example in enumerate(examples):
        if example.actions is not None:
            length, channels = example.actions.shape
            actions[row, :length, :channels], action_mask[row, :length, :channels] = example.actions, True
    futures = [example.future for example in examples if example.future]
    tokens = sum(example.turn.supervised for example in examples)
    prompts, turns = [example.prompt for example in examples], [example.turn for example in examples]
    return Batch(
        prompts=collate_prompts(prompts, [example.pixels for example in examples]),
        turns=collate_turns(turns),
        sequences=Sequences.of(prompts, [len(turn.ids) for turn in turns]) if tokens or futures else None,
        windows=[example.window for example in examples],
        currents=[example.current for example in examples if example.current],
        futures=futures,
        actions=torch.from_numpy(actions),
        action_mask=torch.from_numpy(action_mask),
        seeds=[example.seed for example in examples],
        counts=Counts(tokens, len(futures), int(action_mask.sum())),
        layout=ChunkLayout.of(torch.from_numpy(action_mask)),
    )


def to_device(value: T, device: torch.device) -> T:
    """Moves the tensors of any of this module's types, without waiting. `Frame`s stay, since most may be cached."""

    def move(tensor: Tensor) -> Tensor:
        if tensor.is_cpu and device.type == "cuda":
            return tensor.pin_memory().to(device, non_blocking=True)
        return tensor.to(device)

    return map_tensors(value, move)


def map_tensors(value: T, function: Callable[[Tensor], Tensor]) -> T:
    """Applies the function to every tensor within dataclasses and plain tuples."""
    mapped: Any = value
    if isinstance(value, Tensor):
        mapped = function(value)
    elif type(value) is tuple:  # Named tuples hold only numbers.
        mapped = tuple(map_tensors(item, function) for item in mapped)
    elif is_dataclass(value) and not isinstance(value, type):
        mapped = replace(
            value, **{f.name: map_tensors(getattr(value, f.name), function) for f in fields(value)}
        )
    return mapped


def _pad(rows: Sequence[Sequence[int] | NDArray[np.int64]]) -> tuple[Tensor, Tensor]:
    lengths = np.array([len(row) for row in rows])
    mask = np.arange(lengths.max()) < lengths[:, None]
    ids = np.zeros(mask.shape, dtype=np.int64)
    ids[mask] = np.concatenate(rows)
    return torch.from_numpy(ids), torch.from_numpy(mask)
