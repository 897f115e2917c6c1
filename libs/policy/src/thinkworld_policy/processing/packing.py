"""The indices that take a batch's padding out. They are made on the host, so that no step waits for the device."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from thinkworld_policy.processing.prompt import Prompt


@dataclass(frozen=True)
class Packing:
    """Moves between padded `[B, S, ...]` and packed `[tokens, ...]`.

    The mask `[[1, 1, 0], [1, 0, 0]]` has the slots `[0, 1, 3]` and the offsets `[0, 2, 3]`, and packs
    `[[a, b, -], [c, -, -]]` as `[a, b, c]`.
    """

    shape: tuple[int, int]
    slots: Tensor | None = None
    """The indices of the real tokens in the flattened padded layout. None if all are real."""
    offsets: Tensor | None = None
    """int32 `[B + 1]`: where each row starts among the packed tokens, and their number."""

    @classmethod
    def of(cls, mask: Tensor) -> "Packing":
        """Reads a bool `[B, S]` mask, which waits for its device."""
        slots, offsets = true_indices(mask), F.pad(mask.sum(1).cumsum(0), (1, 0)).int()
        return cls((mask.shape[0], mask.shape[1]), None if len(slots) == mask.numel() else slots, offsets)

    def pack(self, padded: Tensor) -> Tensor:
        flat = padded.flatten(0, 1)
        return flat if self.slots is None else flat.index_select(0, self.slots)

    def pad(self, packed: Tensor) -> Tensor:
        if self.slots is not None:
            rows = self.shape[0] * self.shape[1]
            packed = packed.new_zeros(rows, *packed.shape[1:]).index_copy_(0, self.slots, packed)
        return packed.unflatten(0, self.shape)


@dataclass(frozen=True)
class Sequences:
    """Each prompt followed by its assistant's turn, so that one pass serves both.

    sequences   p p a | q q q b b
    rows        0 1 3 4 5 | 2 6 7
    """

    packing: Packing
    positions: Tensor
    """`[3, tokens]`."""
    rows: Tensor
    """For the prompts' packed tokens and then the turns', the index of each among the sequences' tokens."""

    @classmethod
    def of(cls, prompts: Sequence[Prompt], turn_lengths: Sequence[int]) -> "Sequences":
        lengths = np.array([[len(prompt.ids) for prompt in prompts], turn_lengths]).T
        in_turn = np.tile([False, True], len(lengths)).repeat(lengths.ravel())
        counting, positions = np.arange(1, 1 + max(turn_lengths))[None].repeat(3, axis=0), []
        for prompt, length in zip(prompts, turn_lengths, strict=True):
            positions += [prompt.positions, prompt.positions.max() + counting[:, :length]]
        totals = lengths.sum(1, keepdims=True)
        return cls(
            Packing.of(torch.from_numpy(np.arange(totals.max()) < totals)),
            torch.from_numpy(np.concatenate(positions, axis=1)),
            torch.from_numpy(in_turn.argsort(kind="stable")),
        )


def true_indices(mask: Tensor) -> Tensor:
    """The indices of the true entries in the flattened mask."""
    return mask.flatten().nonzero()[:, 0]
