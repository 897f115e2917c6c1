"""An expert whose network outputs the actions in place of the velocity."""

import json

import numpy as np
import pytest
import torch

from action_expert import ActionExpert, Continuation, ExpertConfig, continuation


@pytest.fixture
def expert(export):
    return ActionExpert.from_molmoact2(export(), prediction="actions", euler_steps=3)


def inputs(batch):
    return batch.keys, batch.values, batch.chunk, batch.mask, batch.context_mask


def test_the_loss_is_each_chunks_distance_from_the_actions(expert, batch, oracle):
    draws, total = expert.draw(range(3)), 0.0
    noise, time = (drawn.double().numpy() for drawn in draws)
    for row in range(3):
        steps, channels, network = oracle(batch, row)
        a = batch.chunk[row, :steps].numpy() * channels
        for eps, t in zip(noise[row, :, :steps] * channels, time[row], strict=True):
            error = (network((1 - t) * eps + t * a, t) - a)[:, channels]
            total += error.size * (np.sqrt((error**2).mean() + 0.03**2) - 0.03)
    batch.chunk[~batch.mask] = torch.nan
    loss = expert.loss(*inputs(batch), **draws._asdict())
    assert loss.item() == pytest.approx(total / (8 * (35 + 42 + 8)), rel=1e-5)
    loss.backward()
    assert all(weight.grad.isfinite().all() for weight in expert.parameters())


def test_each_step_covers_its_share_of_the_way_to_the_predicted_actions(expert, batch, oracle):
    found = expert.sample(*inputs(batch))
    for row in range(3):
        steps, channels, network = oracle(batch, row)
        x = batch.chunk[row, :steps].numpy() * channels
        x = (2 * x + network(x, 0)) / 3
        x = (x + network(x, 1 / 3)) / 2
        np.testing.assert_allclose(found[row, :steps], network(x, 2 / 3), atol=1e-4)


def test_a_continuation_with_no_weight_changes_nothing(expert, batch):
    unused = Continuation(torch.ones_like(batch.chunk), torch.zeros(3, 6))
    assert torch.equal(expert.sample(*inputs(batch), previous=unused), expert.sample(*inputs(batch)))


def test_it_is_saved_as_a_version_that_older_releases_refuse(expert, batch, tmp_path):
    expert.save_pretrained(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["version"] == 3
    loaded = ActionExpert.from_pretrained(tmp_path).for_inference()
    torch.testing.assert_close(loaded.sample(*inputs(batch)), expert.sample(*inputs(batch)))


def test_two_steps_keep_both_modes_and_continue_the_one_in_progress():
    torch.manual_seed(0)
    sizes = {"width": 32, "blocks": 1, "heads": 2, "mlp_width": 64, "time_features": 16, "context_width": 4}
    expert = ActionExpert(
        ExpertConfig(**sizes, action_width=1, draws=16, prediction="actions", euler_steps=2)
    )
    cache = torch.linspace(-1, 1, 4).expand(1, 400, 1, 4)
    modes = torch.tensor([1.0, -1.0])[:, None, None].expand(2, 6, 1)
    optimizer = torch.optim.Adam(expert.parameters(), lr=1e-2, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 120)
    for _ in range(120):
        expert.loss(cache[:, :2], cache[:, :2], modes, torch.ones(2, 6, 1, dtype=torch.bool)).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    noise = torch.randn(400, 6, 1)
    levels = expert.sample(cache, cache, noise).mean(dim=(1, 2))
    joined = expert.sample(cache, cache, noise, previous=continuation(torch.ones(400, 3, 1), 1, 6))
    upper, between, continued = (
        x.float().mean().item() for x in (levels > 0.5, levels.abs() < 0.5, joined[:, -1] > 0.5)
    )
    print(f"{upper:.0%} {between:.0%} {continued:.0%}")
    assert 0.35 < upper < 0.65 and between < 0.1
    assert (joined[:, 0] == 1).all() and continued > 0.8
