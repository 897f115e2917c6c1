"""Real-time chunking (Black, Galliker and Levine, 2025): a chunk that continues the one being executed."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F


class Continuation(NamedTuple):
    """What a new chunk should agree with. No shape depends on the delay, so one graph serves all calls."""

    actions: Tensor
    """[B, steps, action_width], normalised and aligned with the new chunk."""
    weights: Tensor
    """[B, steps]: 1 keeps a step exactly, 0 leaves it free, and values between pull towards it."""

    def steer(self, x: Tensor, velocity: Tensor, time: float, limit: float) -> Tensor:
        """v + min(limit, (t^2 + (1 - t)^2) / (t (1 - t))) * weights * (actions - (x + (1 - t) v)).

        The Jacobian of the denoised chunk is taken as the identity, so steering needs no backward pass.
        """
        strength = min(limit, (time**2 + (1 - time) ** 2) / (time * (1 - time))) if time else limit
        error = self.actions - torch.add(x, velocity, alpha=1 - time)
        return torch.addcmul(velocity, self.weights[..., None], error, value=strength)

    def pin(self, x: Tensor) -> Tensor:
        """Put the committed steps into the chunk `x`."""
        return torch.where(self.weights[..., None] >= 1, self.actions, x)

    def within(self, mask: Tensor | None) -> "Continuation":
        """Zero the actions that have no weight or lie outside `mask`, so that a NaN there cannot spread."""
        used = self.weights[..., None] > 0
        return Continuation(
            torch.where(used if mask is None else used & mask, self.actions, 0.0), self.weights
        )


def continuation(remaining: Tensor, committed: int | Tensor, steps: int) -> Continuation:
    """Continue from the part of the last chunk that had not been executed when the observation was taken.

    Args:
        remaining: [B, left, action_width] normalised actions; `left` may be 0.
        committed: how many of them the robot will execute while it waits, as a number or one per example.
            Those are kept. The pull on the others decays exponentially, to 0 where they end.
        steps: the new chunk's length.

    Returns:
        The `previous` argument of `ActionExpert.sample`.

    Example:
        >>> previous = continuation(chunk[:, 7:], committed=2, steps=15)  # 7 steps have been executed
        >>> following = expert.sample(keys, values, mask=mask, previous=previous)
    """
    if remaining.ndim != 3:
        raise ValueError(f"remaining must be [batch, left, action_width], not {list(remaining.shape)}")
    kept = torch.as_tensor(committed).reshape(-1, 1)
    if len(kept) not in (1, len(remaining)) or (kept < 0).any():
        raise ValueError(f"committed must be a count of 0 or more, or one for each example, not {committed}")
    left = min(remaining.shape[1], steps)
    weights = continuation_weights(left, kept.to(remaining.device).clamp(max=left), steps)
    actions = F.pad(remaining[:, :left].float(), (0, 0, 0, steps - left))
    return Continuation(actions, weights.expand(len(remaining), -1).contiguous())


def continuation_weights(left: int | Tensor, committed: Tensor, steps: int) -> Tensor:
    """Returns [..., steps]: 1 for the first `committed` [..., 1] steps, then a decay that is 0 from `left` on."""
    index = torch.arange(steps, device=committed.device)
    ramp = ((left - index) / (left - committed + 1)).clamp(0, 1)
    return torch.where(index < committed, 1.0, ramp * ramp.expm1() / (math.e - 1))
