import copy
import math

import numpy as np
import pytest
import torch

from action_expert import ActionExpert, Continuation, ExpertConfig, GraphedSampler, continuation


def inputs(batch):
    return batch.keys, batch.values, batch.chunk, batch.mask, batch.context_mask


@pytest.fixture
def wide_expert():
    """Wide enough for its MLP to be packed on a CPU."""
    torch.manual_seed(0)
    expert = ActionExpert(ExpertConfig(width=64, blocks=1, mlp_width=2048, context_width=12, euler_steps=2))
    for weight in expert.parameters():
        torch.nn.init.normal_(weight, std=0.1)
    return expert


@pytest.mark.parametrize(("layer_map", "layers"), [(None, (0, 0, 1)), ((1, 0, 1), (1, 0, 1))])
def test_sampling_is_ten_euler_steps_on_each_unpadded_example(export, batch, oracle, layer_map, layers):
    sampled = ActionExpert.from_molmoact2(export(), layer_map=layer_map).sample(*inputs(batch))
    for row in range(3):
        steps, channels, velocity = oracle(batch, row, layers)
        x = batch.chunk[row, :steps].numpy() * channels
        for i in range(10):
            x = x + 0.1 * velocity(x, i / 10)
        np.testing.assert_allclose(sampled[row, :steps], x, atol=1e-5)
    assert not sampled[~batch.mask].any()


@pytest.mark.parametrize("scale", [1e-6, 1e-3, 1e3])
def test_context_norms_hold_where_epsilon_matters(expert, batch, scale):
    def norm(x):
        return x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt()

    layer = batch.keys[0] * scale
    [(keys, _)] = expert.context([layer], [layer], None, torch.float32)
    torch.testing.assert_close(keys.transpose(1, 2), norm(norm(expert.context.keys(layer)).view(3, 9, 2, 8)))


def test_36_blocks_read_28_layers_in_order():
    layers = ExpertConfig().layers_read(28)
    assert layers == sorted([*range(28), 0, 3, 7, 10, 14, 17, 21, 24])
    with pytest.raises(ValueError, match="reads layer 5"):
        ExpertConfig(blocks=2, layer_map=(0, 5)).layers_read(5)


@pytest.mark.parametrize("fields", [{"depth": 2}, {"width": 24}, {"layer_map": (0,)}, {"euler_steps": 0}])
def test_bad_configs_are_refused(fields):
    with pytest.raises(ValueError):
        ExpertConfig(**fields)


def test_a_cache_layout_and_an_integer_mask_give_the_same_actions(expert, batch):
    keys, values = ([x.view(3, 9, 3, 4).transpose(1, 2) for x in half] for half in (batch.keys, batch.values))
    sampled = expert.sample(keys, values, batch.chunk, batch.mask, batch.context_mask.long())
    assert torch.equal(sampled, expert.sample(*inputs(batch)))


def test_what_is_masked_out_does_not_reach_a_sample(expert, batch):
    previous = continuation(batch.chunk[:, :3], 1, steps=6)
    clean = expert.sample(*inputs(batch), previous=previous)
    batch.chunk[~batch.mask] = previous.actions[~batch.mask] = previous.actions[:, 3:] = torch.nan
    for layer in batch.keys + batch.values:
        layer[~batch.context_mask] = torch.nan
    assert torch.equal(expert.sample(*inputs(batch), previous=previous), clean)


def test_for_inference_keeps_the_actions_through_copies_and_casts(wide_expert, batch):
    expected = wide_expert.sample(*inputs(batch))
    fast = wide_expert.for_inference().for_inference()
    assert not any("modulation" in name for name, _ in fast.named_parameters())
    torch.testing.assert_close(fast.sample(*inputs(batch)), expected)
    torch.testing.assert_close(copy.deepcopy(fast).to("cpu").sample(*inputs(batch)), expected)
    rounded = fast.bfloat16().sample(*inputs(batch))
    assert rounded.dtype == torch.float32
    assert 0 < (rounded - expected).norm() / expected.norm() < 0.02


def test_for_inference_refuses_training_and_saving(expert, batch, tmp_path):
    expert.for_inference()
    for refused in (
        lambda: expert.loss(*inputs(batch)),
        lambda: expert.save_pretrained(tmp_path / "saved"),
        torch.nn.Sequential(expert).state_dict,
    ):
        with pytest.raises(ValueError, match="load the expert again"):
            refused()
    assert not (tmp_path / "saved").exists()


def test_sampling_follows_the_weights_while_they_train(expert, batch):
    before = expert.sample(*inputs(batch))
    expert.modulation.table.bias.data += 0.1
    assert not torch.allclose(expert.sample(*inputs(batch)), before)


def test_sampling_traces_as_one_graph(wide_expert, batch):
    sample = wide_expert.for_inference().sample
    previous = continuation(batch.chunk[:, :3], 1, steps=6)
    traced = torch.compile(sample, fullgraph=True, backend="eager")(*inputs(batch), previous=previous)
    torch.testing.assert_close(traced, sample(*inputs(batch), previous=previous))


def test_sampling_never_reads_a_value_on_the_host(wide_expert, batch):
    # Meta tensors have no values, so anything that would make a GPU wait raises here.
    sampler = GraphedSampler(wide_expert.for_inference().to("meta"), layers=2, tokens=9, batch=3, steps=6)
    keys, values = (torch.stack(half).to("meta") for half in (batch.keys, batch.values))
    assert sampler(keys, values, batch.chunk.to("meta")).shape == (3, 6, 32)


def test_the_graphed_sampler_keeps_nothing_between_calls(expert, batch):
    sampler = GraphedSampler(expert, layers=2, tokens=20, batch=3, steps=6)
    previous = continuation(batch.chunk[:, :3], 1, steps=6)
    poisoned = torch.full((2, 3, 20, 12), torch.nan)
    sampler(poisoned, poisoned, batch.chunk)
    torch.testing.assert_close(
        sampler(*inputs(batch), previous=previous), expert.sample(*inputs(batch), previous=previous)
    )
    torch.testing.assert_close(sampler(*inputs(batch)[:3]), expert.sample(*inputs(batch)[:3]))
    with pytest.raises(ValueError, match="up to 64"):
        sampler(*torch.zeros(2, 2, 3, 65, 12), batch.chunk)


def test_continuation_weights_keep_the_committed_steps_and_decay_over_the_rest():
    previous = continuation(torch.ones(2, 5, 32), torch.tensor([2, 9]), steps=7)
    decay = [c * (math.exp(c) - 1) / (math.e - 1) for c in (0.75, 0.5, 0.25)]
    torch.testing.assert_close(previous.weights, torch.tensor([[1, 1, *decay, 0, 0], [1, 1, 1, 1, 1, 0, 0]]))
    assert previous.actions[0, :, 0].tolist() == [1, 1, 1, 1, 1, 0, 0]
    with pytest.raises(ValueError, match="committed"):
        continuation(torch.ones(2, 5, 32), -1, steps=7)


@pytest.mark.parametrize(("time", "strength"), [(0.0, 10), (0.05, 10), (0.2, 4.25), (0.5, 2)])
def test_steering_by_hand(time, strength):
    previous = Continuation(torch.full((1, 1, 1), 4.0), torch.full((1, 1), 0.5))
    steered = previous.steer(torch.ones(1, 1, 1), torch.full((1, 1, 1), 2.0), time, limit=10)
    assert steered.item() == pytest.approx(2 + strength * 0.5 * (4 - (1 + (1 - time) * 2)))


def test_real_time_chunking_joins_the_last_chunk(expert, batch):
    keys, values, noise, *_ = inputs(batch)
    old, free = expert.sample(keys, values, noise.flip(0)), expert.sample(keys, values, noise)
    joined = expert.sample(keys, values, noise, previous=continuation(old[:, 1:], 2, steps=6))
    assert torch.equal(joined[:, :2], old[:, 1:3])
    gaps = (joined[:, 2:5] - old[:, 3:]).norm(dim=(0, 2)) / (free[:, 2:5] - old[:, 3:]).norm(dim=(0, 2))
    assert gaps[0] < gaps[1] < gaps[2] < 1
    assert torch.equal(
        expert.sample(keys, values, noise, previous=continuation(old[:, :0], 2, steps=6)), free
    )
