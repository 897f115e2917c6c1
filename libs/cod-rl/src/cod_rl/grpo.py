"""The clipped GRPO objective with its KL penalty, and its mixture with supervised replay."""

from typing import NamedTuple

import torch
from torch import Tensor

from cod_rl.config import PAPER, GRPOConfig
from cod_rl.shapes import check_axes, check_mask, check_shape


class GRPOResult(NamedTuple):
    """A loss, with its metrics."""

    loss: Tensor
    metrics: dict[str, Tensor]
    """Detached scalars."""


def grpo_loss(
    log_probs: Tensor,
    sampler_log_probs: Tensor,
    reference_log_probs: Tensor | None,
    advantages: Tensor,
    mask: Tensor,
    config: GRPOConfig = PAPER,
) -> GRPOResult:
    """Compute the clipped GRPO loss, -min(r A, clip(r) A) + kl (exp(d) - d - 1), in FP32.

    r = exp(log_probs - sampler_log_probs) and d = reference_log_probs - log_probs. The loss is averaged over a
    candidate's tokens, then over candidates. To add up micro-batches, weight each by its B.

    Example:
        >>> loss, metrics = grpo_loss(log_probs, sampled, reference, advantages(rewards), mask)

    Args:
        log_probs: [B, K, T], of K candidates for each of B prompts, under the policy. Only these get a gradient.
        sampler_log_probs: [B, K, T], under the distribution that the tokens were drawn from.
        reference_log_probs: [B, K, T], under the policy as RL began. It may be None when `config.kl` is 0.
        advantages: A, [B, K].
        mask: Bool [B, K, T], true on the sampled tokens. What lies outside it is ignored, even NaN.
        config: The clip's bounds and the KL weight.

    Returns:
        The scalar loss, and three metrics: `kl`; `clipped_share`, the share of tokens whose gradient the clip
        removed; and `sampler_gap`, the largest |log_probs - sampler_log_probs|.
    """
    check_axes("log_probs", log_probs, "batch", "candidates", "tokens")
    if log_probs.numel() == 0:
        raise ValueError(f"log_probs is empty ({list(log_probs.shape)}): give at least one sampled token")
    check_shape("sampler_log_probs", sampler_log_probs, log_probs.shape)
    check_shape("advantages", advantages, log_probs.shape[:2])
    check_mask("mask", mask, log_probs.shape)
    if reference_log_probs is None:
        if config.kl:
            raise ValueError(f"kl={config.kl} needs a reference policy: pass one, or set kl=0")
        reference_log_probs = log_probs
    check_shape("reference_log_probs", reference_log_probs, log_probs.shape)

    def mean(per_token: Tensor) -> Tensor:
        return ((per_token * mask).sum(dim=2) / mask.sum(dim=2).clamp(min=1)).mean()

    log_ratio = torch.where(mask, log_probs.float() - sampler_log_probs.detach().float(), 0.0)
    ratio, advantage = log_ratio.exp(), torch.where(mask, advantages.detach().float()[..., None], 0.0)
    plain, clipped = ratio * advantage, ratio.clamp(config.clip_low, config.clip_high) * advantage
    drift = torch.where(mask, reference_log_probs.detach().float() - log_probs.float(), 0.0)
    kl = mean(drift.expm1() - drift)
    metrics = {
        "kl": kl.detach(),
        "clipped_share": (clipped < plain).sum() / mask.sum().clamp(min=1),
        "sampler_gap": log_ratio.detach().abs().max(),
    }
    return GRPOResult(config.kl * kl - mean(torch.minimum(plain, clipped)), metrics)


def rl_loss(grpo: Tensor | GRPOResult, replay: Tensor, config: GRPOConfig = PAPER) -> Tensor:
    """Mix GRPO with supervised replay: (1 - w) grpo + w replay, with w = 0.001.

    Args:
        grpo: The scalar GRPO loss, or the result that holds it.
        replay: A scalar cross-entropy on a separate batch of labelled sequences.
        config: Its `replay_weight` is w.

    Returns:
        The scalar loss.
    """
    loss = grpo.loss if isinstance(grpo, GRPOResult) else grpo
    return (1 - config.replay_weight) * loss + config.replay_weight * replay.float()
