import dataclasses
import math
import re
import runpy
from pathlib import Path

import pytest
import torch

from cod_rl import GRPOConfig, advantages, grpo_loss, rl_loss, roll_out, rollout_loss, world_grpo_loss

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
    future, current = toy["picture"](prompts), toy["picture"](prompts.flip(0))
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


def test_the_example_learns_from_pictures_alone(toy):
    before, after = toy["main"]()
    assert before < 0.2 and after > 0.8


def test_the_readme_runs():
    names = {}
    for code in re.findall(r"```python\n(.*?)```", (ROOT / "libs/cod-rl/README.md").read_text(), re.S):
        exec(code, names)
    assert names["log_probs"].grad.any()
