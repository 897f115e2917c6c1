"""Rewards standardised within each group, then over the whole rollout batch."""

from collections.abc import Callable

import torch
from torch import Tensor

from cod_rl.errors import InputError
from cod_rl.shapes import check_axes

Gather = Callable[[Tensor], Tensor]
"""Concatenates a [B, K] tensor over all ranks along its first axis."""

_EPS = 1e-6


@torch.no_grad()
def advantages(rewards: Tensor, gather: Gather | None = None) -> Tensor:
    """Standardise rewards by (x - mean) / (sample std + 1e-6), within each group and then over the whole batch.

    Example:
        >>> advantages(torch.tensor([[0.1, 0.3], [0.5, 0.5]]))
        tensor([[-1.2247,  1.2247], [ 0.0000,  0.0000]])

    Args:
        rewards: [B, K], of K candidates for each of B prompts.
        gather: Concatenates a tensor over ranks, so that the second step spans all of them.

    Returns:
        This rank's FP32 [B, K] advantages.
    """
    check_axes("rewards", rewards, "batch", "candidates")
    if rewards.shape[1] < 2:
        raise ValueError(f"a group of {rewards.shape[1]} has nothing to compare: sample 2 or more candidates")
    # The mean of equal floats can differ from them by a rounding error, which the division would blow up into
    # a signal. Differences from one member are exactly 0.
    offsets = rewards.float() - rewards[:, :1].float()
    centred = offsets - offsets.mean(dim=1, keepdim=True)
    spread = (centred.square().sum(dim=1, keepdim=True) / (rewards.shape[1] - 1)).sqrt()
    within = centred / (spread + _EPS)

    everyone = within if gather is None else gather(within)
    # Checked after the gather, so that all ranks stop together.
    if not everyone.isfinite().all():
        raise InputError("a reward is NaN or infinite: check the reward function and the features")
    if everyone.numel() == 0:
        return within
    return (within - everyone.mean()) / (everyone.std() + _EPS)


def flat_share(rewards: Tensor) -> Tensor:
    """Return the share of groups in `rewards` [B, K] whose candidates all scored the same, and so teach nothing."""
    check_axes("rewards", rewards, "batch", "candidates")
    return (rewards == rewards[:, :1]).all(dim=1).sum() / max(len(rewards), 1)
