"""A GRPO step through the policy protocol: roll out and score, standardise, then take the loss."""

from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from cod_rl.advantage import Gather, advantages, flat_share
from cod_rl.config import PAPER, GRPOConfig
from cod_rl.grpo import GRPOResult, grpo_loss
from cod_rl.policy import Candidates, TokenPolicy
from cod_rl.reward import penalize_malformed, world_reward

Prompts = TypeVar("Prompts")


@dataclass(frozen=True)
class Rollout:
    candidates: Candidates
    rewards: Tensor
    """[B, K], after the penalty for malformed candidates."""
    reference_log_probs: Tensor | None

    @property
    def metrics(self) -> dict[str, Tensor]:
        return {
            "reward": self.rewards.mean(),
            "malformed_share": (~self.candidates.well_formed).float().mean(),
            "flat_share": flat_share(self.rewards),
        }


@torch.no_grad()
def roll_out(
    policy: TokenPolicy[Prompts],
    reference: TokenPolicy[Prompts] | None,
    prompts: Prompts,
    future: Tensor,
    current: Tensor,
    config: GRPOConfig = PAPER,
    valid: Tensor | None = None,
) -> Rollout:
    """Sample a group for each prompt, and score it against the [B, P, D] features of the observed frames.

    `reference` is the policy as RL began; it may be None when `config.kl` is 0.
    """
    candidates = policy.sample(prompts, config.group_size)
    similarity = world_reward(candidates.imagined, future, current, valid, config.reward)
    rewards = penalize_malformed(similarity, candidates.well_formed, config.malformed_margin)
    return Rollout(
        candidates, rewards, None if reference is None else reference.log_probs(prompts, candidates)
    )


def rollout_loss(
    policy: TokenPolicy[Prompts],
    prompts: Prompts,
    rollout: Rollout,
    advantages: Tensor,
    config: GRPOConfig = PAPER,
) -> GRPOResult:
    """The GRPO loss of one rollout, with the metrics of both."""
    candidates = rollout.candidates
    log_probs = policy.log_probs(prompts, candidates)
    loss, metrics = grpo_loss(
        log_probs, candidates.log_probs, rollout.reference_log_probs, advantages, candidates.mask, config
    )
    return GRPOResult(loss, rollout.metrics | metrics)


def world_grpo_loss(
    policy: TokenPolicy[Prompts],
    reference: TokenPolicy[Prompts] | None,
    prompts: Prompts,
    future: Tensor,
    current: Tensor,
    config: GRPOConfig = PAPER,
    valid: Tensor | None = None,
    gather: Gather | None = None,
) -> GRPOResult:
    """All three phases on one batch. To accumulate micro-batches, call them one by one."""
    rollout = roll_out(policy, reference, prompts, future, current, config, valid)
    return rollout_loss(policy, prompts, rollout, advantages(rollout.rewards, gather), config)
