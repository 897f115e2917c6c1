"""A GRPO step through the policy protocol: roll out and score, standardise, then take the loss."""

from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from cod_rl.advantage import Gather, advantages, flat_share
from cod_rl.agreement import check_sampler
from cod_rl.config import PAPER, GRPOConfig
from cod_rl.errors import InputError
from cod_rl.grpo import GRPOResult, grpo_loss
from cod_rl.policy import Candidates, TokenPolicy
from cod_rl.reward import RewardFn, penalize_malformed, world_reward
from cod_rl.shapes import check_mask

Prompts = TypeVar("Prompts")


@dataclass
class Rollout:
    """The candidates sampled for a batch of prompts, with their rewards."""

    candidates: Candidates
    rewards: Tensor
    """[B, K], after the penalty for malformed candidates."""
    reference_log_probs: Tensor | None
    """[B, K, T] under the reference policy, if there is one."""
    scored: bool = field(default=False, init=False, compare=False)
    """Whether `rollout_loss` has seen it. From then on, the policy may have been updated."""

    @property
    def metrics(self) -> dict[str, Tensor]:
        """The scalars `reward`, `malformed_share` and `flat_share`."""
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
    *,
    reward_fn: RewardFn | None = None,
) -> Rollout:
    """Sample a group of candidates for each prompt, and reward them.

    Args:
        policy: The policy in training.
        reference: The policy as RL began. It may be None when `config.kl` is 0.
        prompts: A batch of B prompts, in whatever form the policy takes.
        future: [B, P, D] features of the frames that were observed later.
        current: [B, P, D] features of the frames in the prompts.
        config: The group size K and the reward's constants.
        valid: Bool [B] or [B, P], true where a future was observed. A sample with none scores 0 throughout.
        reward_fn: `(imagined, future, current) -> [B, K]`, by default `world_reward` with `config.reward`.
            A [B, P] mask is also passed to it, as `valid=`.

    Returns:
        The candidates, their FP32 [B, K] rewards, and their log-probabilities under the reference.
    """
    if reward_fn is None:
        reward_fn = partial(world_reward, config=config.reward)
    candidates = policy.sample(prompts, config.group_size)
    scores = _score(reward_fn, candidates.imagined, future, current, valid)
    rewards = penalize_malformed(scores, candidates.well_formed, config.malformed_margin)
    return Rollout(
        candidates, rewards, None if reference is None else reference.log_probs(prompts, candidates)
    )


def _score(
    reward_fn: RewardFn, imagined: Tensor, future: Tensor, current: Tensor, valid: Tensor | None
) -> Tensor:
    if valid is not None:
        check_mask("valid", valid, future.shape[: 1 if valid.ndim == 1 else 2])
    patch_mask = {"valid": valid} if valid is not None and valid.ndim == 2 else {}
    scores = reward_fn(imagined, future, current, **patch_mask)
    if not isinstance(scores, Tensor) or scores.shape != imagined.shape[:2]:
        found = list(scores.shape) if isinstance(scores, Tensor) else f"a {type(scores).__name__}"
        raise InputError(
            f"the reward function returned {found}: return a tensor with one reward for each candidate, "
            f"{list(imagined.shape[:2])}"
        )
    if valid is None:
        return scores
    return torch.where(valid.any(dim=1, keepdim=True) if patch_mask else valid[:, None], scores, 0.0)


def rollout_loss(
    policy: TokenPolicy[Prompts],
    prompts: Prompts,
    rollout: Rollout,
    advantages: Tensor,
    config: GRPOConfig = PAPER,
    *,
    on_policy: bool = True,
) -> GRPOResult:
    """Score a rollout's tokens with the policy, and take the GRPO loss.

    Args:
        policy: The policy in training.
        prompts: The batch that was given to `roll_out`.
        rollout: What `roll_out` returned.
        advantages: [B, K], from `advantages`.
        config: The objective's constants.
        on_policy: A rollout's first loss runs `check_sampler`, which waits for the device. Pass False to skip it,
            as you must if the policy has been updated since `roll_out`.

    Returns:
        The scalar loss, with the metrics of the rollout and of `grpo_loss`.
    """
    candidates = rollout.candidates
    log_probs = policy.log_probs(prompts, candidates)
    if on_policy and not rollout.scored:
        check_sampler(log_probs, candidates.log_probs, candidates.mask)
    rollout.scored = True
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
    *,
    reward_fn: RewardFn | None = None,
) -> GRPOResult:
    """Run `roll_out`, `advantages` and `rollout_loss` on one batch. The arguments are theirs.

    To accumulate micro-batches, call the three yourself, so that advantages span the whole batch.

    Example:
        >>> loss, metrics = world_grpo_loss(policy, reference, prompts, future, current)
        >>> loss.backward()

    Returns:
        The scalar loss, with the metrics of the rollout and of `grpo_loss`.
    """
    rollout = roll_out(policy, reference, prompts, future, current, config, valid, reward_fn=reward_fn)
    return rollout_loss(policy, prompts, rollout, advantages(rollout.rewards, gather), config)
