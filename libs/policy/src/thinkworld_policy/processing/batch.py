"""Examples, and the tensors that a batch of them becomes."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from action_expert import ChunkLayout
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
class Prompts:
    """A batch of prompts, padded on the right."""

    ids: Tensor
    """`[B, S]`."""
    positions: Tensor
    """`[3, B, S]`."""
    mask: Tensor
    """`[B, S]`: true on real tokens."""
    pixels: tuple[Tensor, ...]
    """One uint8 `[images, frames, 3, H, W]` for each size of image."""
    slots: Tensor
    """For each visual token of `pixels`, in order, its index among the batch's real tokens."""
    kept: Tensor | None = None
    """With patch dropout, the indices of the visual tokens that are used. `slots` lists only those."""


@dataclass(frozen=True)
class Turns:
    """`G` alternative assistant turns for each prompt, each `[B, G, T]` and padded on the right."""

    ids: Tensor
    mask: Tensor
    supervised: Tensor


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


def pad_prompts(prompts: Sequence[Prompt]) -> tuple[Tensor, Tensor, Tensor]:
    """Pads prompts to one length, and returns the `ids`, `positions` and `mask` of `Prompts`."""
    ids, mask = _pad([prompt.ids for prompt in prompts])
    positions = np.zeros((3, *ids.shape), dtype=np.int64)
    positions[:, mask.numpy()] = np.concatenate([prompt.positions for prompt in prompts], axis=1)
    return ids, torch.from_numpy(positions), mask


def collate_prompts(prompts: Sequence[Prompt], pixels: Sequence[Sequence[Tensor]]) -> Prompts:
    """Batches prompts. `pixels` holds, for each prompt, `VisionInput.pixels` of each of its images."""
    # Images of one shape go through the tower together, so visual tokens are ordered by shape first.
    by_shape: dict[torch.Size, list[tuple[Tensor, range, NDArray[np.bool_] | None]]] = {}
    offset = 0
    for prompt, images in zip(prompts, pixels, strict=True):
        for index, (image, span) in enumerate(zip(images, prompt.spans, strict=True)):
            slots = range(offset + span.start, offset + span.stop)
            by_shape.setdefault(image.shape, []).append(
                (image, slots, prompt.kept[index] if prompt.kept else None)
            )
        offset += len(prompt.ids)
    stacked = tuple(torch.stack([image for image, _, _ in group]) for group in by_shape.values())
    ordered = [entry for group in by_shape.values() for entry in group]
    all_slots = np.concatenate([np.arange(slots.start, slots.stop) for _, slots, _ in ordered])
    kept = None
    if any(prompt.kept for prompt in prompts):
        masks = [np.ones(len(slots), bool) if mask is None else mask for _, slots, mask in ordered]
        kept = torch.from_numpy(np.flatnonzero(np.concatenate(masks)))
    return Prompts(*pad_prompts(prompts), stacked, torch.from_numpy(all_slots), kept)


def collate_turns(turns: Sequence[Turn]) -> Turns:
    """Batches one turn for each prompt. For a CoD of two tokens and two future queries:

    ids          <think>  m  m  </think>  -1  -2
    supervised   .        x  x  x         .   .
    """
    ids, mask = _pad([turn.ids for turn in turns])
    index = torch.arange(ids.shape[1])
    supervised = (index > 0) & (index <= torch.tensor([turn.supervised for turn in turns])[:, None])
    return Turns(ids[:, None], mask[:, None], supervised[:, None])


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
    return Batch(
        prompts=collate_prompts([e.prompt for e in examples], [e.pixels for e in examples]),
        turns=collate_turns([example.turn for example in examples]),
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
    """Moves the tensors of any of this module's types. `Frame`s stay, since most may be cached."""
    moved: Any = value
    if isinstance(value, Tensor):
        moved = value.to(device, non_blocking=True)
    elif type(value) is tuple:  # Named tuples hold only numbers.
        moved = tuple(to_device(item, device) for item in moved)
    elif is_dataclass(value) and not isinstance(value, type):
        moved = replace(value, **{f.name: to_device(getattr(value, f.name), device) for f in fields(value)})
    return moved


def _pad(rows: Sequence[Sequence[int] | NDArray[np.int64]]) -> tuple[Tensor, Tensor]:
    lengths = np.array([len(row) for row in rows])
    mask = np.arange(lengths.max()) < lengths[:, None]
    ids = np.zeros(mask.shape, dtype=np.int64)
    ids[mask] = np.concatenate(rows)
    return torch.from_numpy(ids), torch.from_numpy(mask)
