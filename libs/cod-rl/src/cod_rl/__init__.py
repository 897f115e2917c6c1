"""GRPO with a world-imagination reward, for any token policy."""

from cod_rl.advantage import advantages, flat_share
from cod_rl.agreement import check_sampler
from cod_rl.causal_lm import CausalLMPolicy
from cod_rl.config import GRPOConfig, RewardConfig
from cod_rl.errors import InputError
from cod_rl.grpo import GRPOResult, grpo_loss, rl_loss
from cod_rl.policy import Candidates, TokenPolicy
from cod_rl.reward import RewardFn, motion_weights, penalize_malformed, world_reward
from cod_rl.rollout import Rollout, roll_out, rollout_loss, world_grpo_loss

__all__ = [
    "Candidates",
    "CausalLMPolicy",
    "GRPOConfig",
    "GRPOResult",
    "InputError",
    "RewardConfig",
    "RewardFn",
    "Rollout",
    "TokenPolicy",
    "advantages",
    "check_sampler",
    "flat_share",
    "grpo_loss",
    "motion_weights",
    "penalize_malformed",
    "rl_loss",
    "roll_out",
    "rollout_loss",
    "world_grpo_loss",
    "world_reward",
]
