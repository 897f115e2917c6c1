import dataclasses
import math
import re
import runpy
from pathlib import Path

import pytest
import torch

from cod_rl import (
    GRPOConfig,
    InputError,
    advantages,
    check_sampler,
    grpo_loss,
    penalize_malformed,
    rl_loss,
    roll_out,
    rollout_loss,
    world_grpo_loss,
    world_reward,
)

ROOT = Path(__file__).parents[2]
NO_KL = GRPOConfig(kl=0)


@pytest.fixture(scope="module")
def toy():
    return runpy.run_path(str(ROOT / "examples/rl_toy_policy.py"))


@pytest.mark.parametrize(
    ("ratio", "advantage", "loss", "gradient"),
    [
        (1.25, 2, -2.5, -2.5),
        (1.5, 2, -2.56, 0),
        (0.5, 2, -1.0, -1.0),
        (1.5, -2, 3.0, 3.0),
        (0.5, -2, 1.6, 0),
        (1.0, 2, -2.0, -2.0),
    ],
)
def test_each_side_of_the_clip(ratio, advantage, loss, gradient):
    sampler = torch.full((1, 1, 1), -2.0)
    log_probs = (sampler + math.log(ratio)).requires_grad_()
    result = grpo_loss(log_probs, sampler, None, torch.tensor([[advantage]]), sampler < 0, NO_KL)
    result.loss.backward()
    assert (result.loss.item(), log_probs.grad.item()) == pytest.approx((loss, gradient))
    assert result.metrics["clipped_share"] == (gradient == 0)
    assert result.metrics["sampler_gap"].item() == pytest.approx(abs(math.log(ratio)))


def test_tokens_are_averaged_before_candidates_and_padding_is_ignored():
    log_probs = torch.tensor([[[0.5, 0.25], [0.1, math.nan]]]).log().requires_grad_()
    reference = torch.tensor([[[0.25, 0.25], [0.2, 0.0]]]).log()
    mask = ~log_probs.isnan()
    # The same tensor as sampler and policy: the gradient must still flow.
    loss, metrics = grpo_loss(log_probs, log_probs, reference, torch.tensor([[1.0, -3.0]]), mask)
    kl = ((0.5 + math.log(2) - 1) / 2 + (2 - math.log(2) - 1)) / 2
    assert metrics["kl"].item() == pytest.approx(kl)
    assert loss.item() == pytest.approx(-(1 - 3) / 2 + 0.04 * kl)
    assert not any(value.requires_grad for value in metrics.values())
    loss.backward()
    expected = [[[(-1 + 0.04 * 0.5) / 4, -1 / 4], [(3 - 0.04) / 2, 0]]]
    torch.testing.assert_close(log_probs.grad, torch.tensor(expected))


def test_bf16_log_probs_give_an_fp32_loss():
    log_probs, sampler, reference = -torch.rand(3, 2, 4, 5).bfloat16()
    rest = (torch.randn(2, 4), torch.ones(2, 4, 5, dtype=torch.bool))
    expected = grpo_loss(log_probs.float(), sampler.float(), reference.float(), *rest).loss
    assert torch.equal(grpo_loss(log_probs, sampler, reference, *rest).loss, expected)


def test_replay_is_a_thousandth():
    assert rl_loss(torch.tensor(2.0), torch.tensor(5.0)).item() == pytest.approx(2.003)


def test_bad_input_is_refused():
    x, mask = torch.zeros(2, 4, 4), torch.ones(2, 4, 4, dtype=torch.bool)
    with pytest.raises(ValueError, match="needs a reference"):
        grpo_loss(x, x, None, x[..., 0], mask)
    with pytest.raises(ValueError, match="advantages must have shape"):
        grpo_loss(x, x, x, torch.zeros(4), mask)
    with pytest.raises(ValueError, match="mask must be bool"):
        grpo_loss(x, x, x, x[..., 0], mask.float())
    for fields in ({"clip_high": 0.28}, {"group_size": 1}, {"beta": 0.1}, {"reward": {"low_quantile": 0.95}}):
        with pytest.raises(ValueError):
            GRPOConfig(**fields)


def test_micro_batches_through_the_phases_equal_the_whole_step(toy):
    torch.manual_seed(0)
    policy, reference, prompts = toy["Walker"](), toy["Walker"](), torch.arange(6)
    torch.nn.init.normal_(policy.logits)
    future, current = toy["render"](prompts), toy["render"](prompts.flip(0))
    with torch.no_grad():
        drawn = policy.sample(prompts, 4)
    drawn.well_formed[0, 1] = False
    policy.sample = lambda rows, _: type(drawn)(*(field[rows] for field in dataclasses.astuple(drawn)))

    whole = world_grpo_loss(policy, reference, prompts, future, current)
    parts = prompts.split([4, 2])
    rollouts = [roll_out(policy, reference, rows, future[rows], current[rows]) for rows in parts]
    shared = advantages(torch.cat([rollout.rewards for rollout in rollouts]))
    summed = sum(
        rollout_loss(policy, rows, rollout, shared[rows]).loss * len(rows) / 6
        for rows, rollout in zip(parts, rollouts, strict=True)
    )
    torch.testing.assert_close(*(torch.autograd.grad(loss, policy.logits) for loss in (summed, whole.loss)))
    assert rollouts[0].rewards[0].argmin() == 1
    assert whole.metrics["malformed_share"].item() == pytest.approx(1 / 24)
    assert whole.metrics["sampler_gap"] < 1e-6 < whole.metrics["kl"]
    with pytest.raises(ValueError, match="well_formed"):
        dataclasses.replace(drawn, well_formed=drawn.mask)


@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -torch.inf])
def test_what_is_masked_out_reaches_no_reward_loss_or_gradient(poison):
    torch.manual_seed(0)
    features, scores = torch.randn(2, 5, 6, 4), -torch.rand(3, 2, 3, 4)
    valid, mask = torch.arange(6) < torch.tensor([[4], [0]]), torch.arange(4) < torch.tensor([[4], [2], [0]])
    mask, extra = mask.expand(2, 3, 4), torch.zeros(2, 3)

    def results():
        rewards = world_reward(features[:, :3], features[:, 3], features[:, 4], valid)
        log_probs = scores[0].clone().requires_grad_()
        loss, metrics = grpo_loss(log_probs, scores[1], scores[2], advantages(rewards) + extra, mask)
        return rewards, loss, metrics, torch.autograd.grad(loss, log_probs)

    clean = results()
    features.transpose(1, 2)[~valid] = scores[:, ~mask] = extra[:, 2] = poison
    torch.testing.assert_close(results(), clean, atol=0, rtol=0)
    penalised = penalize_malformed(torch.tensor([[0.5, poison]]), torch.tensor([[True, False]]))
    assert penalised.tolist() == [[0.5, pytest.approx(0.45)]]


def test_any_reward_takes_the_world_rewards_place(toy):
    policy, prompts = toy["Walker"](), torch.arange(3)
    future, current = toy["render"](prompts), toy["render"](prompts.flip(0))

    def rollout(valid=None, **options):
        torch.manual_seed(0)
        return roll_out(policy, None, prompts, future, current, NO_KL, valid, **options)

    def distance(imagined, future, current):
        return -(imagined - future[:, None]).square().sum(dim=(2, 3))

    own = rollout(torch.tensor([True, False, True]), reward_fn=distance)
    expected = distance(own.candidates.imagined, future, current) * torch.tensor([[1], [0], [1]])
    assert torch.equal(own.rewards, expected)
    patches = torch.arange(7) < torch.tensor([[7], [3], [0]])
    expected = world_reward(own.candidates.imagined, future, current, patches)
    assert torch.equal(rollout(patches).rewards, expected)
    assert torch.equal(rollout(patches, reward_fn=world_reward).rewards, expected)
    with pytest.raises(InputError, match=r"returned \[3\].*\[3, 4\]"):
        rollout(reward_fn=lambda *_: torch.zeros(3))


def sample_and_score(logits, sampler_logits):
    sampler = torch.distributions.Categorical(logits=sampler_logits)
    tokens = sampler.sample()
    scores = torch.distributions.Categorical(logits=logits).log_prob(tokens)
    return scores, sampler.log_prob(tokens), torch.ones_like(tokens, dtype=torch.bool)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: x / 0.7,
        lambda x: x / 1.5,
        lambda x: x.masked_fill(x < x.topk(50).values[..., -1:], -torch.inf),
        lambda x: x.roll(1, dims=2),
    ],
    ids=["cold", "hot", "top-k", "shifted"],
)
def test_another_distribution_is_refused(mistake):
    torch.manual_seed(0)
    logits = 2 * torch.randn(4, 4, 32, 500)
    with pytest.raises(ValueError, match="more than rounding"):
        check_sampler(*sample_and_score(logits, mistake(logits)))


@pytest.mark.parametrize("tokens", [1, 4, 30, 2000])
def test_bf16_rounding_and_a_rare_outlier_never_stop_a_run(tokens):
    torch.manual_seed(0)
    for _ in range(min(200, 4000 // tokens)):
        logits = 20 + 2 * torch.randn(1, 4, tokens, 20)  # BF16 rounds these to eighths.
        first, second = ((logits + 0.03 * torch.randn_like(logits)).bfloat16().float() for _ in range(2))
        scores, sampled, mask = sample_and_score(first, second)
        scores[0, 0, 0] -= 5
        check_sampler(scores, sampled, mask)


def test_a_rollout_is_checked_once_and_only_on_policy(toy):
    torch.manual_seed(0)
    policy, prompts = toy["Walker"](), torch.arange(7).repeat(4)
    seen, unseen = (
        roll_out(policy, None, prompts, *toy["render"](prompts).expand(2, -1, -1, -1)) for _ in "ab"
    )
    rollout_loss(policy, prompts, seen, seen.rewards, NO_KL)
    torch.nn.init.normal_(policy.logits, std=2)
    assert rollout_loss(policy, prompts, seen, seen.rewards, NO_KL).metrics["clipped_share"] > 0
    with pytest.raises(ValueError, match="on_policy=False"):
        rollout_loss(policy, prompts, unseen, unseen.rewards, NO_KL)
    assert rollout_loss(policy, prompts, unseen, unseen.rewards, NO_KL, on_policy=False).loss.isfinite()


def test_the_example_learns_from_images_alone(toy):
    before, after = toy["main"]()
    assert before < 0.2 and after > 0.8


def test_the_readme_runs():
    names = {}
    for code in re.findall(r"```python\n(.*?)```", (ROOT / "libs/cod-rl/README.md").read_text(), re.S):
        exec(code, names)
    assert names["log_probs"].grad.any()
    assert names["metrics"]["reward"] < -1 and names["metrics"]["sampler_gap"] < 1e-5
