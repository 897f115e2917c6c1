import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from torch._subclasses import FakeTensorMode

from action_expert import ActionExpert, ChunkLayout, ExpertConfig
from action_expert.flow import complete_draws, seeded_draws, training_time
from action_expert.student import Student

TINY = ExpertConfig(width=16, blocks=3, heads=2, mlp_width=24, context_width=12)


def loss_of(expert, batch, rows=slice(None), **options):
    draws = expert.draw(range(3))._asdict()
    return expert.loss(
        [layer[rows] for layer in batch.keys],
        [layer[rows] for layer in batch.values],
        batch.chunk[rows],
        batch.mask[rows],
        batch.context_mask[rows],
        **(options or {name: drawn[rows] for name, drawn in draws.items()}),
    )


def gradients(expert, loss):
    return torch.cat([grad.flatten() for grad in torch.autograd.grad(loss, list(expert.parameters()))])


def test_loss_is_the_mean_over_valid_entries_and_draws(expert, batch, oracle):
    noise, time = (drawn.double().numpy() for drawn in expert.draw(range(3)))
    total = 0.0
    for row in range(3):
        steps, channels, velocity = oracle(batch, row)
        a = batch.chunk[row, :steps].numpy() * channels
        for eps, t in zip(noise[row, :, :steps] * channels, time[row], strict=True):
            total += ((velocity((1 - t) * eps + t * a, t) - (a - eps)) ** 2).sum()
    assert loss_of(expert, batch).item() == pytest.approx(total / (8 * (35 + 42 + 8)), rel=1e-5)


def test_a_fresh_expert_predicts_zero(batch):
    batch.chunk[:] = 3.0
    loss = loss_of(ActionExpert(TINY), batch, noise=torch.ones(3, 2, 6, 32), time=torch.rand(3, 2))
    assert loss.item() == (3 - 1) ** 2


def test_initialisation_is_xavier_with_scaled_residual_outputs():
    block = ActionExpert(ExpertConfig(width=64, blocks=2, heads=2, mlp_width=128)).blocks[0]
    bound = (6 / (64 + 128)) ** 0.5
    assert block.gate_up.weight.abs().max().item() == pytest.approx(bound, rel=0.01)
    assert block.down.weight.abs().max().item() == pytest.approx(bound / 2, rel=0.01)


def test_micro_batches_add_up_to_the_batch(expert, batch):
    whole = loss_of(expert, batch)
    parts = sum(loss_of(expert, batch, [row]) * batch.mask[row].sum() for row in range(3)) / batch.mask.sum()
    torch.testing.assert_close(parts, whole)
    torch.testing.assert_close(gradients(expert, parts), gradients(expert, whole), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.parametrize("layout", [None, ChunkLayout(rows=(0, 1, 2), steps=6, ragged=True)])
@pytest.mark.parametrize("distilled", [False, True])
def test_what_is_masked_out_reaches_neither_loss_nor_gradients(expert, batch, poison, layout, distilled):
    if distilled:
        expert.add_student(1)
    batch.mask[2] = False
    cache = [layer.requires_grad_() for layer in batch.keys + batch.values]
    noise, time = expert.draw(range(3), 6)

    def results():
        loss = loss_of(expert, batch, noise=noise, time=time, layout=layout)
        return loss, torch.autograd.grad(loss, [*cache, *expert.parameters()])

    clean = results()
    batch.chunk[~batch.mask] = noise[~batch.mask[:, None].expand_as(noise)] = poison
    for layer in cache:
        layer.data[~batch.context_mask] = layer.data[2] = poison
    torch.testing.assert_close(results(), clean, atol=0, rtol=0)


def test_a_layout_changes_only_what_is_computed(expert, batch):
    batch.mask[0] = False
    assert ChunkLayout.of(batch.mask) == ((1, 2), 3, True)
    draws = expert.draw(range(3))._asdict()
    cropped, whole = (
        loss_of(expert, batch, **draws, layout=x) for x in (None, ChunkLayout((0, 1, 2), 6, True))
    )
    torch.testing.assert_close(whole, cropped)
    torch.testing.assert_close(gradients(expert, whole), gradients(expert, cropped), atol=1e-5, rtol=1e-4)
    with pytest.raises(ValueError, match="not the layout"):
        loss_of(expert, batch, layout=ChunkLayout((3,), 6, True))


@pytest.mark.parametrize("layout", [None, ChunkLayout(rows=(0, 1), steps=3, ragged=True)])
def test_training_never_reads_a_value_on_the_host(layout):
    # Fake tensors have no values, so anything that would make a GPU wait raises here.
    with FakeTensorMode():
        expert = ActionExpert(TINY.model_copy(update={"blocks": 1, "euler_steps": 2}))
        expert.student = Student(expert.config.model_copy(update={"distilled_steps": 1}))
        cache, actions = torch.randn(2, 3, 9, 12), torch.randn(3, 6, 32)
        expert.loss(cache, cache, actions, actions > 0, cache[0, ..., 0] > 0, layout=layout).backward()
    assert all(weight.grad is not None for weight in expert.parameters())


def test_rows_without_actions_are_not_computed(expert, batch):
    expected = loss_of(expert, batch, [1, 2])
    batch.mask[0] = False
    shapes = []
    expert.blocks[0].register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape))
    torch.testing.assert_close(loss_of(expert, batch), expected)
    assert shapes == [(2, 8, 3, 16)]


def test_nothing_valid_gives_zero_and_a_gradient_for_every_weight(expert, batch):
    batch.mask[:] = batch.context_mask[:] = False
    loss = loss_of(expert, batch)
    assert loss == 0
    assert (gradients(expert, loss) == 0).all()


def test_each_layer_is_projected_once_and_the_context_is_not_copied_per_draw(expert, batch):
    projections, contexts = [], []
    expert.context.keys.register_forward_hook(lambda *_: projections.append(1))
    expert.blocks[0].register_forward_pre_hook(lambda _, inputs: contexts.append(inputs[2].shape))
    loss_of(expert, batch)
    assert (len(projections), contexts) == (2, [(3, 2, 9, 8)])


def test_checkpointing_keeps_the_gradients_and_reaches_the_backbone(expert, batch):
    layers = [layer.requires_grad_() for layer in batch.keys + batch.values]
    results = []
    for expert.checkpointing in (False, True):
        results.append(torch.autograd.grad(loss_of(expert, batch), [*layers, *expert.parameters()]))
    torch.testing.assert_close(*results)
    assert all(grad.any() for grad in results[1])


def test_the_expert_stays_in_fp32_under_the_backbones_autocast(expert, batch):
    batch.keys = [layer.bfloat16() for layer in batch.keys]
    expected = loss_of(expert, batch)
    with torch.autocast("cpu", torch.bfloat16):
        loss = loss_of(expert, batch)
    assert loss.dtype == torch.float32 and loss == expected


def test_a_generator_decides_the_draws(expert, batch):
    first, again, other = (
        loss_of(expert, batch, generator=torch.Generator().manual_seed(s)) for s in (5, 5, 6)
    )
    assert first == again != other


def test_times_are_the_scaled_beta_quantiles():
    uniform = torch.linspace(0, 1, 11, dtype=torch.float64)
    np.testing.assert_allclose(training_time(uniform, TINY), 0.001 + 0.999 * stats.beta(1, 1.5).ppf(uniform))


def test_both_sources_of_draws_have_the_papers_distributions():
    generator = torch.Generator().manual_seed(0)
    from_generator = complete_draws(torch.zeros(200, 1, 32), None, None, generator, TINY)
    for noise, time in (from_generator, seeded_draws(range(200), 1, TINY)):
        assert (noise.shape, time.shape) == ((200, 8, 1, 32), (200, 8))
        assert stats.kstest(time.flatten(), stats.beta(1, 1.5, 0.001, 0.999).cdf).pvalue > 0.001
        assert stats.kstest(noise.flatten()[:5000], "norm").pvalue > 0.001


@settings(derandomize=True, max_examples=15, deadline=None)
@given(st.integers(0, 2**64), st.integers(1, 30))
def test_an_examples_draws_depend_on_its_seed_alone(seed, steps):
    alone, batched = seeded_draws([(seed, 1)], steps, TINY), seeded_draws([(seed, 2), (seed, 1)], 30, TINY)
    assert torch.equal(alone.noise[0], batched.noise[1, :, :steps])
    torch.testing.assert_close(alone.time[0], batched.time[1])
    assert not torch.equal(batched.noise[0], batched.noise[1])


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("chunk", lambda x: x[..., :7], "pad the channels"),
        ("chunk", lambda x: x.repeat(1, 6, 1), "raise max_steps"),
        ("mask", lambda x: x[:, :1], "mask must have shape"),
        ("mask", lambda x: x.float(), "must be bool"),
        ("keys", lambda x: x[:1], "1 layers of keys and 2 of values"),
        ("values", lambda x: [layer[:1] for layer in x], r"must be \[3, tokens, 12\]"),
        ("keys", lambda x: [layer[..., :8] for layer in x], "context_width"),
        ("context_mask", lambda x: x[:, :1], "context_mask must have shape"),
        ("context_mask", lambda x: x.float(), "bool or integer"),
    ],
)
def test_bad_input_is_refused(expert, batch, name, change, message):
    setattr(batch, name, change(getattr(batch, name)))
    with pytest.raises(ValueError, match=message):
        loss_of(expert, batch)


@pytest.mark.parametrize("draws", [{"noise": torch.zeros(3, 6, 32)}, {"time": torch.zeros(3)}])
def test_draws_without_their_axis_are_refused(expert, batch, draws):
    with pytest.raises(ValueError, match="must have shape"):
        loss_of(expert, batch, **draws)


def test_seeds_may_be_a_tensor(expert):
    torch.testing.assert_close(expert.draw(torch.tensor([[7, 0], [7, 1]])), expert.draw([(7, 0), (7, 1)]))
