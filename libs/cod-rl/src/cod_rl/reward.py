"""The world-imagination reward: how well a candidate's imagined future matches the observed one."""

from collections.abc import Callable

import torch
from torch import Tensor

from cod_rl.config import PAPER, RewardConfig
from cod_rl.shapes import check_axes, check_mask, check_shape

RewardFn = Callable[..., Tensor]
"""`(imagined [B, K, P, D], future [B, P, D], current [B, P, D]) -> [B, K]`, where more is better."""

# Samples are compared a few at a time, so that the FP32 products stay small beside the features.
_VALUES_PER_BLOCK = 1 << 20


def _cosine(a: Tensor, b: Tensor) -> Tensor:
    samples = max(1, _VALUES_PER_BLOCK // max(1, a[:1].numel()))
    return torch.cat(list(map(_block_cosine, a.split(samples), b.split(samples))))


def _block_cosine(a: Tensor, b: Tensor) -> Tensor:
    # No matrix product: autocast or TF32 would round it by more than candidates differ.
    a, b = a.float(), b.float()
    lengths = torch.linalg.vector_norm(a, dim=-1) * torch.linalg.vector_norm(b, dim=-1)
    return (a * b).sum(dim=-1) / lengths.clamp(min=torch.finfo(torch.float32).tiny)


def _valid_patches(valid: Tensor | None, future: Tensor) -> Tensor:
    if valid is None:
        return future.new_ones(future.shape[:2], dtype=torch.bool)
    check_mask("valid", valid, future.shape[: 1 if valid.ndim == 1 else 2])
    return valid[:, None].expand(future.shape[:2]) if valid.ndim == 1 else valid


@torch.no_grad()
def motion_weights(
    future: Tensor, current: Tensor, valid: Tensor | None = None, config: RewardConfig = PAPER.reward
) -> Tensor:
    """Weigh each patch by how much it changed, 1 - cos(current, future).

    The weight is 0.2 up to a sample's median change, and rises linearly to 1 at its 90th percentile.

    Args:
        future: [B, P, D] patch features of the later frames.
        current: [B, P, D] patch features of the earlier frames.
        valid: Bool [B] or [B, P], true where a future was observed.
        config: The least weight and the two quantiles.

    Returns:
        FP32 [B, P]. It is 1 throughout a nearly static scene, and 0 on invalid patches.
    """
    check_axes("future", future, "batch", "patches", "features")
    check_shape("current", current, future.shape)
    valid = _valid_patches(valid, future)
    change = torch.where(valid, 1 - _cosine(current, future), torch.nan)
    if change.numel() == 0:
        return change
    quantiles = change.new_tensor([config.low_quantile, config.high_quantile])
    low, high = change.nanquantile(quantiles, dim=1, keepdim=True)
    ramp = ((change - low) / (high - low)).clamp(0, 1)
    ramp = torch.where(high - low < config.static_spread, 1.0, ramp)
    return torch.where(valid, config.min_weight + (1 - config.min_weight) * ramp, 0.0)


@torch.no_grad()
def world_reward(
    imagined: Tensor,
    future: Tensor,
    current: Tensor,
    valid: Tensor | None = None,
    config: RewardConfig = PAPER.reward,
) -> Tensor:
    """Reward each candidate by how well it imagined the future: r = (mean(s) + sum(w s) / sum(w)) / 2.

    s = cos(imagined, future) for each valid patch, and w is `motion_weights`.

    Example:
        >>> world_reward(future[:, None], future, current)  # a perfect guess
        tensor([[1.]])

    Args:
        imagined: [B, K, P, D] patch features, of K candidates for each of B prompts.
        future: [B, P, D] patch features of the frames that were observed later.
        current: [B, P, D] patch features of the frames in the prompts.
        valid: Bool [B] or [B, P], true where a future was observed. The rest is ignored, even NaN.
        config: The constants of w.

    Returns:
        FP32 [B, K], from -1 to 1. A sample with no valid patch scores 0 for every candidate.
    """
    check_axes("imagined", imagined, "batch", "candidates", "patches", "features")
    check_shape("future", future, (len(imagined), *imagined.shape[2:]))
    valid = _valid_patches(valid, future)
    both = torch.stack([valid.float(), motion_weights(future, current, valid, config)])
    shares = (both / both.sum(dim=2, keepdim=True)).mean(dim=0)
    terms = _cosine(imagined, future[:, None]) * shares[:, None]
    return torch.where(valid[:, None], terms, 0.0).sum(dim=2)


def penalize_malformed(
    rewards: Tensor, well_formed: Tensor, margin: float = PAPER.malformed_margin
) -> Tensor:
    """Give each malformed candidate `margin` less than the lowest reward in its group.

    Args:
        rewards: [B, K]. A malformed candidate's own reward counts towards the lowest, unless it is NaN or infinite,
            which is how to say that no future was imagined for it.
        well_formed: Bool [B, K].
        margin: In the reward's units.

    Returns:
        FP32 [B, K].
    """
    check_axes("rewards", rewards, "batch", "candidates")
    check_mask("well_formed", well_formed, rewards.shape)
    rewards = rewards.float()
    lowest = torch.where(rewards.isfinite(), rewards, torch.inf).amin(dim=1, keepdim=True)
    return torch.where(well_formed, rewards, lowest.nan_to_num(posinf=0.0) - margin)
