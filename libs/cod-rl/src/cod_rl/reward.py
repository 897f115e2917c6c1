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
    """Two [B, P, D] feature maps -> w [B, P], from each patch's change 1 - cos(current, future).

    w is 0.2 up to a sample's median change and rises linearly to 1 at its 90th percentile. It is 1 throughout
    a nearly static scene, and 0 on invalid patches.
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
    """r = (mean(s) + sum(w s) / sum(w)) / 2 over valid patches, with s = cos(imagined, future).

    [B, K, P, D], [B, P, D], [B, P, D] -> FP32 [B, K]. `valid` is bool [B] or [B, P]; a sample with no valid
    patch scores 0 for every candidate.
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
    """Give each malformed candidate `margin` less than the lowest similarity in its group. [B, K] -> [B, K].

    The malformed candidates' own similarities count towards the lowest, unless they are NaN, which is how to
    say that no future was imagined for one.
    """
    check_axes("rewards", rewards, "batch", "candidates")
    check_mask("well_formed", well_formed, rewards.shape)
    rewards = rewards.float()
    lowest = torch.where(rewards.isnan(), torch.inf, rewards).amin(dim=1, keepdim=True)
    return torch.where(well_formed, rewards, lowest.nan_to_num(posinf=0.0) - margin)
