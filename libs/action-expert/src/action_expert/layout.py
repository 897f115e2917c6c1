"""Which part of a padded batch of action chunks needs computing, and that part cut out."""

from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from action_expert.flow import FlowDraws
from action_expert.network import Conditioning


class ChunkLayout(NamedTuple):
    """The rows and steps of a batch that hold actions, as plain numbers.

    Reading them from a mask on a GPU would make the host wait, so read them when the batch is collated.

    Example:
        >>> layout = ChunkLayout.of(mask)
        >>> expert.loss(keys, values, actions.cuda(), mask.cuda(), layout=layout)
    """

    rows: tuple[int, ...]
    """The examples that have an action."""
    steps: int
    """The length of the longest chunk."""
    ragged: bool
    """Whether one of those examples has a padded step among those steps."""

    @classmethod
    def of(cls, mask: Tensor) -> Self:
        """Read the layout from a bool [B, steps, action_width] mask."""
        valid = mask.any(dim=2).cpu().numpy()
        # One row always stays, so that every weight gets a gradient: distributed training hangs otherwise.
        rows = np.flatnonzero(valid.any(axis=1)).tolist() or [0]
        steps = max(np.flatnonzero(valid.any(axis=0)).tolist(), default=0) + 1
        return cls(tuple(rows), steps, not valid[rows, :steps].all())

    @classmethod
    def without_waiting(cls, mask: Tensor) -> Self:
        """Read the layout if the mask's values are in the host's memory, and otherwise keep everything."""
        # The type of a result tells whether a tracer is at work: it has no values to read.
        if mask.is_cpu and not torch.compiler.is_compiling() and type(mask.detach()) is Tensor:
            return cls.of(mask)
        return cls(tuple(range(len(mask))), mask.shape[1], ragged=True)


class TrainingBatch(NamedTuple):
    """The arguments of a loss."""

    given: Conditioning
    actions: Tensor
    mask: Tensor
    draws: FlowDraws

    def cropped(self, layout: ChunkLayout) -> "TrainingBatch":
        """Leave out the examples with no action, and the steps that are padding in every example."""
        (keys, values, context_mask, _), actions, mask, (noise, time) = self
        if max(layout.rows) >= len(mask) or layout.steps > mask.shape[1]:
            raise ValueError(f"{layout} is not the layout of a mask of shape {list(mask.shape)}")
        if len(layout.rows) < len(actions):
            index = torch.tensor(layout.rows).to(actions.device, non_blocking=True)
            keys, values = [layer[index] for layer in keys], [layer[index] for layer in values]
            actions, mask, noise, time = actions[index], mask[index], noise[index], time[index]
            context_mask = None if context_mask is None else context_mask[index]
        steps = layout.steps
        mask = mask[:, :steps]
        given = Conditioning(keys, values, context_mask, mask.any(dim=2) if layout.ragged else None)
        return TrainingBatch(given, actions[:, :steps].float(), mask, FlowDraws(noise[:, :, :steps], time))
