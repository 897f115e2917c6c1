import copy
import json

import pytest
import torch

from action_expert import ActionExpert, ExpertConfig, GraphedSampler, InputError, continuation, distill

STEPS = 6
CACHE = torch.linspace(-1, 1, 4).expand(1, 2, 1, 4)
TWO_MODES = torch.tensor([1.0, -1.0])[:, None, None].expand(2, STEPS, 1)
BATCH = (CACHE, CACHE, TWO_MODES, torch.ones_like(TWO_MODES, dtype=torch.bool))


def inputs(batch, rows=slice(None)):
    keys, values = ([layer[rows] for layer in half] for half in (batch.keys, batch.values))
    return keys, values, batch.chunk[rows], batch.mask[rows], batch.context_mask[rows]


@pytest.fixture(scope="module")
def teacher():
    """An expert that has seen the same observation lead to a chunk of +1 and to a chunk of -1."""
    torch.manual_seed(0)
    sizes = {"width": 32, "blocks": 1, "heads": 2, "mlp_width": 64, "time_features": 16}
    expert = ActionExpert(ExpertConfig(**sizes, action_width=1, context_width=4, draws=16))
    optimizer = torch.optim.Adam(expert.parameters(), lr=1e-2, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 120)
    for _ in range(120):
        expert.loss(*BATCH).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return expert


def behaviour(name, expert):
    """The shares of chunks in the upper mode, between the modes, and in the upper mode when continuing it."""
    cache = CACHE[:, :1].expand(1, 400, 1, 4)
    noise = torch.randn(400, STEPS, 1, generator=torch.Generator().manual_seed(1))
    levels = expert.sample(cache, cache, noise).mean(dim=(1, 2))
    joined = expert.sample(cache, cache, noise, previous=continuation(torch.ones(400, 3, 1), 1, STEPS))
    assert (joined[:, 0] == 1).all()
    shares = [x.float().mean().item() for x in (levels > 0.5, levels.abs() < 0.5, joined[:, -1] > 0.5)]
    print(name, *(f"{share:.0%}" for share in shares))
    return shares


@pytest.mark.parametrize(("steps", "updates"), [(1, 120), (2, 50)])
def test_a_student_keeps_both_modes_and_continues_the_one_in_progress(teacher, steps, updates):
    expert = copy.deepcopy(teacher)
    expert.add_student(steps)
    _, between_before, _ = behaviour(f"{steps} undistilled", expert)
    distill(expert, [BATCH], steps=steps, updates=updates, learning_rate=1e-2)
    upper, between, continued = behaviour(f"{steps} distilled", expert)
    assert 0.35 < upper < 0.65 and 1 - upper - between > 0.25
    assert between < min(0.2, between_before / 2)
    assert continued > 0.8
    assert behaviour("flow network", expert.remove_student()) == behaviour("teacher", teacher)


@pytest.mark.parametrize("steps", [1, 2])
def test_a_new_student_is_the_expert_with_fewer_euler_steps(export, batch, steps):
    previous, state = continuation(batch.chunk[:, :3], 1, steps=6), torch.get_rng_state()
    student, plain = (
        ActionExpert.from_molmoact2(export(), **{field: steps})
        for field in ("distilled_steps", "euler_steps")
    )
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(*(each.sample(*inputs(batch), previous=previous) for each in (student, plain)))


def test_only_the_student_learns_and_micro_batches_add_up(expert, batch):
    student, (noise, time) = expert.add_student(2), expert.draw(range(3))
    batch.keys[0].requires_grad_()
    whole = expert.distillation_loss(*inputs(batch), noise=noise, time=time)
    parts = sum(
        expert.distillation_loss(*inputs(batch, [i]), noise=noise[[i]], time=time[[i]]) * batch.mask[i].sum()
        for i in range(3)
    )
    torch.testing.assert_close(parts / batch.mask.sum(), whole)
    whole.backward()
    assert {weight for weight in expert.parameters() if weight.grad is not None} == set(student.parameters())
    assert batch.keys[0].grad is None


def test_finetuning_trains_the_flow_network_as_before_and_the_student_too(expert, batch):
    draws, weights = expert.draw(range(3))._asdict(), list(expert.parameters())
    expected = torch.autograd.grad(expert.loss(*inputs(batch), **draws), weights)
    student = expert.add_student(1)
    assert expert.add_student(1) is student
    expert.loss(*inputs(batch), **draws).backward()
    torch.testing.assert_close([weight.grad for weight in weights], list(expected), atol=0, rtol=0)
    assert (
        all(weight.grad is not None for weight in student.parameters()) and student.output.weight.grad.any()
    )


def test_a_saved_student_samples_with_its_own_steps(expert, batch, tmp_path):
    def saved():
        expert.save_pretrained(tmp_path)
        header = json.loads((tmp_path / "config.json").read_text())
        return header["version"], header["config"].get("distilled_steps", "absent")

    assert saved() == (1, "absent")
    distill(expert, [inputs(batch)], steps=2, updates=2, learning_rate=0.01)
    assert saved() == (2, 2)
    expected, loaded, passes = expert.sample(*inputs(batch)), ActionExpert.from_pretrained(tmp_path), []
    assert torch.equal(loaded.sample(*inputs(batch)), expected)
    loaded.for_inference().student.output.register_forward_hook(lambda *_: passes.append(1))
    torch.testing.assert_close(
        GraphedSampler(loaded, layers=2, tokens=9, batch=3, steps=6)(*inputs(batch)), expected
    )
    assert len(passes) == loaded.config.sampling_steps == 2
    assert set(loaded.parameters()) == set(loaded.student.parameters())


def test_bad_distillation_is_refused(expert, batch):
    with pytest.raises(ValueError, match="add_student"):
        expert.distillation_loss(*inputs(batch))
    for steps in (0, 10):
        with pytest.raises(InputError, match="use fewer"):
            expert.add_student(steps)
    with pytest.raises(InputError, match="ran out"):
        distill(expert, iter([inputs(batch)]), updates=2)
