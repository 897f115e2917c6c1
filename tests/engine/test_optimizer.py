import copy

import pytest
import torch
from torch import nn

from thinkworld_trainer.engine import LoopConfig, Machine, MachineConfig, OptimizerConfig, ParameterGroup
from thinkworld_trainer.engine.muon import orthogonalise
from thinkworld_trainer.engine.optimizer import Optimizer

CPU = Machine(MachineConfig(precision="fp32"), torch.device("cpu"))


@pytest.mark.parametrize("warmup", [0, 0.3, 1])
@pytest.mark.parametrize("steps", [1, 2, 10])
def test_no_step_of_a_short_schedule_is_wasted(steps, warmup):
    config = LoopConfig(steps=steps, warmup=warmup, final_rate=0)
    rates = [config.lr_scale(step) for step in range(steps)]
    assert min(rates) > 0 and max(rates) == 1


def test_the_optimizer_is_clipped_adamw_that_spares_biases_and_gives_each_part_its_rate():
    torch.manual_seed(0)
    ours = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2))
    theirs, x = copy.deepcopy(ours), 10 * torch.randn(5, 3)
    rates = [
        ParameterGroup(list(layer.parameters()), rate) for layer, rate in zip(ours, (0.1, 0.02), strict=True)
    ]
    optimizer = Optimizer(ours, rates, OptimizerConfig(), CPU)
    optimizer.schedule(lambda step: 0.5)
    groups = [
        {"params": [weight], "lr": rate / 2, "weight_decay": decay}
        for layer, rate in zip(theirs, (0.1, 0.02), strict=True)
        for weight, decay in ((layer.weight, 0.1), (layer.bias, 0))
    ]
    adamw = torch.optim.AdamW(groups, betas=(0.9, 0.95), eps=1e-8)
    for _ in range(3):
        optimizer.backward(ours(x).square().mean(), last=True)
        adamw.zero_grad()
        theirs(x).square().mean().backward()
        norm = nn.utils.clip_grad_norm_(theirs.parameters(), 1.0)
        adamw.step()
        assert optimizer.step().item() == pytest.approx(norm.item()) and norm > 1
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
    optimizer = Optimizer(
        ours, [ParameterGroup([ours.weight], 0.1)], OptimizerConfig(muon=True, max_gradient_norm=1e9), CPU
    )
    muon = torch.optim.Muon(
        [theirs.weight], lr=0.1, weight_decay=0.1, momentum=0.9, adjust_lr_fn="match_rms_adamw"
    )
    for _ in range(3):
        theirs.weight.grad = torch.randn(8, 16)
        optimizer.backward((ours.weight * theirs.weight.grad).sum(), last=True)
        optimizer.step()
        muon.step()
    # torch orthogonalises in BF16.
    assert (ours.weight - theirs.weight).norm() < 0.05 * (theirs.weight - start).norm()
