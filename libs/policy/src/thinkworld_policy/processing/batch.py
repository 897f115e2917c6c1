"""Examples, and the tensors that a batch of them becomes."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from thinkworld_policy.processing.prompt import Prompt

T = TypeVar("T")


@dataclass(frozen=True)
class Turn:
    """What the assistant says. Future query `i` has the id `-1 - i`."""

    ids: Sequence[int] = ()
    supervised: int = 0
    """How many of the tokens after the first take the cross-entropy."""


@dataclass(frozen=True)
class Frame:
    """A picture for the DINO target."""

    pixels: Tensor
    id: Hashable
    """None if its features must not be cached, as when it was augmented."""


@dataclass(frozen=True)
class Example:
    """A sample in the model's terms."""

    prompt: Prompt
    pixels: tuple[Tensor, ...]
    """Of each picture in the prompt."""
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
    """Prompts side by side, padded on the right."""

    ids: Tensor
    """`[B, S]`."""
    positions: Tensor
    """`[3, B, S]`."""
    mask: Tensor
    """`[B, S]`: true on real tokens."""
    pixels: tuple[Tensor, ...]
    """One uint8 `[pictures, frames, 3, H, W]` for each size of picture."""
    slots: Tensor
    """For each visual token of `pixels`, in order, its place among the batch's real tokens."""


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
    prompts: Prompts
    turns: Turns
    windows: list[tuple[int, int]]
    currents: list[Frame]
    futures: list[Frame]
    """One for each example that has a future, in order; `currents` likewise."""
    actions: Tensor
    """`[B, steps, action width]`."""
    action_mask: Tensor
    seeds: list[int]
    counts: Counts

    def __len__(self) -> int:
        return len(self.seeds)


def lay_side_by_side(prompts: Sequence[Prompt]) -> tuple[Tensor, Tensor, Tensor]:
    """The `ids`, `positions` and `mask` of `Prompts`."""
    ids, mask = _pad([prompt.ids for prompt in prompts])
    positions = np.zeros((3, *ids.shape), dtype=np.int64)
    positions[:, mask.numpy()] = np.concatenate([prompt.positions for prompt in prompts], axis=1)
    return ids, torch.from_numpy(positions), mask


def collate_prompts(prompts: Sequence[Prompt], pixels: Sequence[Sequence[Tensor]]) -> Prompts:
    by_size: dict[torch.Size, list[tuple[Tensor, NDArray[np.int64]]]] = {}
    offset = 0
    for prompt, pictures in zip(prompts, pixels, strict=True):
        for picture, span in zip(pictures, prompt.spans, strict=True):
            by_size.setdefault(picture.shape, []).append((picture, np.arange(span.start, span.stop) + offset))
        offset += len(prompt.ids)
    stacked = tuple(torch.stack([picture for picture, _ in group]) for group in by_size.values())
    slots = [slot for group in by_size.values() for _, slot in group]
    return Prompts(*lay_side_by_side(prompts), stacked, torch.from_numpy(np.concatenate(slots)))


def collate_turns(turns: Sequence[Turn]) -> Turns:
    ids, mask = _pad([turn.ids for turn in turns])
    place = torch.arange(ids.shape[1])
    supervised = (place > 0) & (place <= torch.tensor([turn.supervised for turn in turns])[:, None])
    return Turns(ids[:, None], mask[:, None], supervised[:, None])


def collate(examples: Sequence[Example], action_width: int) -> Batch:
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
    )


def to_device(value: T, device: torch.device) -> T:
    """Moves the tensors of any of this module's types. `Frame`s stay, since most may be cached."""
    moved: Any = value
    if isinstance(value, Tensor):
        moved = value.to(device, non_blocking=True)
    elif type(value) is tuple:
        moved = tuple(to_device(item, device) for item in value)
    elif is_dataclass(value) and not isinstance(value, type):
        moved = replace(value, **{f.name: to_device(getattr(value, f.name), device) for f in fields(value)})
    return moved


def _pad(rows: Sequence[Sequence[int] | NDArray[np.int64]]) -> tuple[Tensor, Tensor]:
    lengths = np.array([len(row) for row in rows])
    mask = np.arange(lengths.max()) < lengths[:, None]
    ids = np.zeros(mask.shape, dtype=np.int64)
    ids[mask] = np.concatenate(rows)
    return torch.from_numpy(ids), torch.from_numpy(mask)
