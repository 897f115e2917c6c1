"""Each stage's loss against the paper's formulas, worked out one sample at a time."""

import copy

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from cod_rl import world_reward
from future_imagination import DinoTarget
from thinkworld_policy import collate, think
from thinkworld_policy.processing.loading import StepBatches


def drawn(run, name="main"):
    """The first step's samples, and the examples made of them."""
    stream = next(stream for stream in run.streams if stream.name == name)
    return [
        (stream.mixture[i], run.stage.batches.example(stream, i, StepBatches())) for i in range(stream.batch)
    ]


def states(model, example, ids):
    ids = torch.tensor(list(ids))[None, None]
    context = model.prefill(collate([example], 6).prompts)
    return model.extend(context, ids, torch.ones_like(ids, dtype=torch.bool))[0][0, 0]


def surprise(model, example, ids, count):
    """The cross-entropy of each of the `count` tokens after the first."""
    logits = model.backbone.vlm.lm_head(states(model, example, ids)[:count])
    return F.cross_entropy(logits, torch.tensor(list(ids)[1 : count + 1]), reduction="none")


def token_loss(model, examples):
    return torch.cat(
        [surprise(model, e, e.turn.ids, e.turn.supervised) for e in examples if e.turn.supervised]
    ).mean()


def future_loss(model, examples):
    dino = DinoTarget(model.manifest.target)
    z = torch.cat([model.future_head(states(model, e, e.turn.ids)[None, -2:]) for e in examples])
    z, goal = F.normalize(z, dim=-1), F.normalize(dino([e.future.pixels for e in examples]), dim=-1)
    gap = (z - goal).abs()
    smooth_l1 = torch.where(gap < 0.01, gap**2 / 0.02, gap - 0.005).mean(-1)
    return (1 - (z * goal).sum(-1) + 0.25 * 21.792413 * smooth_l1).mean()


@torch.no_grad()
def flow_loss(model, pairs):
    """Makes the expert's velocity 0.3 everywhere, which gives the loss a closed form."""
    model.expert.output.weight.zero_()
    model.expert.output.bias.fill_(0.3)
    scale, errors = model.manifest.statistics["metaworld"].actions, []
    for sample, example in pairs:
        actions = 2 * (sample.actions - scale.low) / np.subtract(scale.high, scale.low) - 1
        noise = model.expert.draw([example.seed]).noise[0, :, : len(actions), :4].numpy()
        errors += ((0.3 - (actions - noise)) ** 2).ravel().tolist()
    return np.mean(errors)


def gradient(run, loss=None):
    """Of `loss`, or else of the stage's first step."""
    run.model.zero_grad()
    shares = run.stage.losses(run.batches(0))
    for part in (share.loss for share in shares) if loss is None else [loss]:
        part.backward()
    return torch.cat(
        [(torch.zeros_like(p) if p.grad is None else p.grad).ravel() for p in run.optimizer.parameters]
    )


def test_vlm_sft_is_cross_entropy_plus_three_future_losses(prepare):
    run = prepare("vlm_sft", "vlm_sft.batch=12", "machine.micro_batch=5")
    pairs = drawn(run)
    kinds = {(s.answer is not None, s.wrists is not None, s.future is not None) for s, _ in pairs}
    assert kinds >= {(True, False, False), (False, True, True), (False, False, True)}
    tokens = token_loss(run.model, [e for _, e in pairs]).item()
    future = future_loss(run.model, [e for s, e in pairs if s.future is not None]).item()
    metrics = run.step()
    found = metrics["token_loss"], metrics["future_loss"], metrics["loss"]
    assert found == pytest.approx((tokens, future, tokens + 3 * future), rel=1e-5)


def test_action_sft_is_flow_matching_over_the_real_entries(prepare):
    run = prepare("action_sft", "action_sft.batch=12", "machine.micro_batch=5")
    pairs = drawn(run)
    assert len({len(sample.actions) for sample, _ in pairs}) > 1
    expected = flow_loss(run.model, pairs)
    assert run.step()["loss"] == pytest.approx(expected, rel=1e-5)


def test_post_training_imagines_only_where_there_are_no_actions(prepare):
    run = prepare("post_train", "post_train.batch=12", "machine.micro_batch=5")
    pairs = drawn(run)
    flow = flow_loss(run.model, [(s, e) for s, e in pairs if s.actions is not None])
    future = future_loss(run.model, [e for s, e in pairs if s.actions is None]).item()
    metrics = run.step()
    assert "token_loss" not in metrics
    assert metrics["loss"] == pytest.approx(flow + 3 * future, rel=1e-5)


def test_rl_follows_the_policy_gradient_with_kl_and_replay(prepare):
    run = prepare("rl", "rl.replay_batch=3", "machine.micro_batch=3")
    model, reference, dino = run.model, copy.deepcopy(run.model), DinoTarget(run.model.manifest.target)
    with torch.no_grad():
        for weight in run.optimizer.parameters:  # Away from the reference, so that the KL term counts.
            weight.mul_(1 + 0.1 * torch.randn_like(weight))

    rewards, scores, drifts = [], [], []
    for _, example in drawn(run):
        uniforms = torch.from_numpy(np.random.default_rng(example.seed).random((1, 4, 8), dtype=np.float32))
        thoughts = think(model, model.prefill(collate([example], 6).prompts), [example.window], uniforms)
        seen = [dino([frame.pixels]) for frame in (example.future, example.current)]
        similar = world_reward(thoughts.imagined, *seen)[0].double().numpy()
        rewards.append(np.where([cod is not None for cod in thoughts.cods[0]], similar, similar.min() - 0.05))
        for tokens, mask in zip(thoughts.tokens[0], thoughts.mask[0], strict=True):
            ids = [model.processor.vocabulary.think, *tokens[mask].tolist()]
            own, before = (-surprise(m, example, ids, len(ids) - 1) for m in (model, reference))
            scores.append(own.mean())
            drifts.append(((before.detach() - own).exp() - (before.detach() - own) - 1).mean())
    rewards = np.array(rewards)
    within = (rewards - rewards.mean(1, keepdims=True)) / (rewards.std(1, ddof=1, keepdims=True) + 1e-6)
    advantages = torch.tensor((within - within.mean()) / (within.std(ddof=1) + 1e-6)).ravel()
    assert advantages.abs().max() > 0.5
    kl, replay = torch.stack(drifts).mean(), token_loss(model, [e for _, e in drawn(run, "replay")])
    penalty = 0.999 * 0.04 * kl + 0.001 * replay

    expected = gradient(run, penalty - 0.999 * (advantages * torch.stack(scores)).mean())
    assert (gradient(run) - expected).norm() < 1e-3 * expected.norm()
    metrics = run.step()
    found = metrics["reward"], metrics["kl"], metrics["replay_loss"], metrics["loss"]
    assert found == pytest.approx(
        (rewards.mean(), kl.item(), replay.item(), penalty.item()), rel=1e-3, abs=1e-5
    )
    assert metrics["sampler_gap"] < 1e-4 and metrics["clipped_share"] == 0


def test_equal_candidates_make_a_flat_group_however_their_rows_round(prepare):
    run = prepare("rl")
    run.model.future_head.register_forward_hook(lambda _, __, maps: maps + 1e-3 * torch.randn_like(maps))
    run.model.backbone.vlm.lm_head.register_forward_hook(
        lambda _, __, logits: 1e4 * logits
    )  # Always the likeliest.
    assert run.step()["flat_share"] == 1


@pytest.mark.parametrize("stage", ["vlm_sft", "action_sft", "rl", "post_train"])
def test_micro_batches_and_checkpointing_leave_the_gradient_as_it_is(prepare, stage):
    settings = [f"{stage}.batch=7", "rl.replay_batch=3"]
    whole = gradient(prepare(stage, *settings))
    split = gradient(
        prepare(stage, *settings, "machine.micro_batch=2", "machine.activation_checkpointing=true")
    )
    assert whole.norm() > 0
    assert (split - whole).norm() < 1e-3 * whole.norm()
