import copy

import pytest
import torch
from torch import nn

from thinkworld_trainer.engine import Engine, OptimizerConfig
from thinkworld_trainer.machine import Machine, MachineConfig
from thinkworld_trainer.muon import orthogonalise
from thinkworld_trainer.recipe import load_recipe
from thinkworld_trainer.stages.base import StageConfig

CPU = Machine(MachineConfig(precision="fp32"), torch.device("cpu"))


def test_the_papers_schedules():
    paper = load_recipe("paper")
    assert [paper.vlm_sft.rate(step) for step in (0, 3749, 7499, 149_999)] == [1 / 7500, 0.5, 1, 1]
    assert [paper.rl.rate(step) for step in (0, 24, 49, 1999)] == [1 / 50, 0.5, 1, 1]
    assert [paper.action_sft.rate(step) for step in (499, 25_250, 49_999)] == pytest.approx([1, 0.75, 0.5])


@pytest.mark.parametrize("warmup", [0, 0.3, 1])
@pytest.mark.parametrize("steps", [1, 2, 10])
def test_no_step_of_a_short_schedule_is_wasted(steps, warmup):
    config = StageConfig(steps=steps, learning_rate=1, warmup=warmup, final_rate=0)
    rates = [config.rate(step) for step in range(steps)]
    assert min(rates) > 0 and max(rates) == 1


def test_the_engine_is_clipped_adamw_that_spares_biases_and_gives_each_part_its_rate():
    torch.manual_seed(0)
    ours = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2))
    theirs, x = copy.deepcopy(ours), 10 * torch.randn(5, 3)
    engine = Engine(
        ours, [(list(ours[0].parameters()), 0.1), (list(ours[1].parameters()), 0.02)], OptimizerConfig(), CPU
    )
    groups = [
        {"params": [weight], "lr": rate / 2, "weight_decay": decay}
        for layer, rate in zip(theirs, (0.1, 0.02), strict=True)
        for weight, decay in ((layer.weight, 0.1), (layer.bias, 0))
    ]
    adamw = torch.optim.AdamW(groups, betas=(0.9, 0.95), eps=1e-8)
    for _ in range(3):
        engine.backward(ours(x).square().mean(), last=True)
        adamw.zero_grad()
        theirs(x).square().mean().backward()
        norm = nn.utils.clip_grad_norm_(theirs.parameters(), 1.0)
        adamw.step()
        assert engine.step(0.5) == pytest.approx(norm.item()) and norm > 1
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize("shape", [(6, 20), (20, 6)])
def test_muon_keeps_the_singular_vectors_and_evens_out_the_values(shape):
    matrices = torch.randn(3, *shape, generator=torch.Generator().manual_seed(0))
    u, values, vh = torch.linalg.svd(matrices.double(), full_matrices=False)
    values /= values.norm(dim=1, keepdim=True)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    assert values.min() > 0.65 and values.max() < 1.25
    expected = (u * values[:, None] @ vh).float()
    torch.testing.assert_close(orthogonalise(matrices, torch.float32), expected, atol=1e-4, rtol=0)


def test_muon_follows_torchs():
    torch.manual_seed(0)
    ours = nn.Linear(16, 8, bias=False)
    theirs, start = copy.deepcopy(ours), ours.weight.detach().clone()
    engine = Engine(ours, [([ours.weight], 0.1)], OptimizerConfig(muon=True, max_gradient_norm=1e9), CPU)
    muon = torch.optim.Muon(
        [theirs.weight], lr=0.1, weight_decay=0.1, momentum=0.9, adjust_lr_fn="match_rms_adamw"
    )
    for _ in range(3):
        theirs.weight.grad = torch.randn(8, 16)
        engine.backward((ours.weight * theirs.weight.grad).sum(), last=True)
        engine.step(1)
        muon.step()
    # torch orthogonalises in BF16.
    assert (ours.weight - theirs.weight).norm() < 0.05 * (theirs.weight - start).norm()
