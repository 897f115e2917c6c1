"""What makes a training step fast changes none of its results."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

from thinkworld_policy import collate, score, think
from thinkworld_policy.backbones import decoder, qwen3_vl, varlen
from thinkworld_policy.model import memory, vla
from thinkworld_policy.processing import prompt
from thinkworld_policy.processing.micro_batches import Footprint, MemoryLimit, group_examples

DEEP = {
    "width": 48,
    "layers": 5,
    "heads": 4,
    "kv_heads": 2,
    "mlp_width": 32,
    "vision_width": 16,
    "vision_layers": 2,
}


@pytest.fixture(scope="module")
def examples(model, make_sample):
    samples = [
        make_sample(0, history=4),
        make_sample(1, history=0, size=(20, 70), future=None),
        make_sample(2, history=1, answer="a red cup", actions=None),
        make_sample(3, history=2, wrists=None, future=None),
        make_sample(4, history=3, size=(64, 48), actions=None),
    ]
    return [model.processor.example(sample, 0) for sample in samples]


@pytest.fixture(scope="module")
def deep(make_model):
    return make_model(backbone=DEEP)


def results(model, examples):
    """Every loss, and the gradient of their sum."""
    batch = collate(examples, 32)
    losses = model.compute_losses(batch, model(batch), target=lambda frames: torch.ones(len(frames), 4, 8))
    return losses, torch.autograd.grad(sum(losses.values()), [*model.parameters()], materialize_grads=True)


def use_varlen(monkeypatch):
    """Takes the GPU's path, with FlashAttention's kernel written out."""

    def kernel(query, key, value, offsets, key_offsets, longest, longest_key, window_size, **_):
        index = torch.arange(len(query))
        sequence = (index[:, None] >= offsets).sum(1)
        mask = sequence[:, None] == sequence
        if window_size == (-1, 0):
            mask = mask & (index[:, None] >= index)
        query, key, value = (x.transpose(0, 1)[None] for x in (query, key, value))
        return F.scaled_dot_product_attention(query, key, value, mask, enable_gqa=True)[0].transpose(0, 1)

    monkeypatch.setattr(varlen, "varlen_attn", kernel)
    for module in decoder, qwen3_vl:
        monkeypatch.setattr(module, "has_varlen", lambda *_: True)


@pytest.mark.parametrize("causal", [True, False])
def test_one_pass_gives_what_two_give(deep, examples, monkeypatch, causal):
    monkeypatch.setattr(deep.backbone, "causal_prefix", causal)
    batch = collate(examples, 32)
    output, cache = deep(batch), deep.prefill(batch.prompts)
    suffix, real = deep.forward_suffix(cache, batch.turns), batch.prompts.mask
    torch.testing.assert_close(
        (output.hidden, output.log_probs, output.imagined), (suffix.hidden, suffix.log_probs, suffix.imagined)
    )
    for ours, theirs in zip(output.cache.keys + output.cache.values, cache.keys + cache.values, strict=True):
        torch.testing.assert_close(ours[real], theirs[real])


def test_attention_without_padding_changes_nothing(deep, examples, monkeypatch):
    expected = [results(deep, examples), results(deep, examples[3:4])]
    use_varlen(monkeypatch)
    torch.testing.assert_close([results(deep, examples), results(deep, examples[3:4])], expected)


def test_logits_in_chunks_change_nothing(model, examples, monkeypatch):
    expected, rows = results(model, examples), []
    monkeypatch.setattr(vla, "LOGITS_AT_ONCE", 3 * len(model.processor.vocabulary))
    with model.backbone.vlm.lm_head.register_forward_hook(lambda _, __, logits: rows.append(len(logits))):
        torch.testing.assert_close(results(model, examples), expected)
    assert max(rows) == 3


def test_only_the_chosen_share_of_the_layers_is_recomputed(deep, examples, monkeypatch):
    expected, calls = results(deep, examples), []
    monkeypatch.setattr(deep.backbone, "checkpointing", 0.5)
    layers = list(deep.backbone.language.layers)
    hooks = [
        layer.mlp.register_forward_pre_hook(lambda *_, i=i: calls.append(i)) for i, layer in enumerate(layers)
    ]
    torch.testing.assert_close(results(deep, examples), expected)
    for hook in hooks:
        hook.remove()
    assert calls == [0, 1, 2, 3, 4, 1, 0]


def test_the_tower_runs_once_and_sees_a_shared_image_once(model, make_sample):
    first, other = make_sample(0, history=2), make_sample(1, history=2)
    wrist = first.observation.images["wrist"].copy()
    wrist[20, 20:24] += 100  # So nearly the same that a sample of its pixels may not tell.
    images = {"front": other.observation.images["front"], "wrist": wrist}
    second = replace(first, observation=replace(first.observation, images=images))
    examples, patches = [model.processor.example(sample, 0) for sample in (first, second)], []
    prompts = collate(examples, 32).prompts
    assert [len(pixels) for pixels in prompts.pixels] == [1, 4]
    with (
        model.backbone.vision[0].blocks[0].mlp.register_forward_hook(lambda _, __, x: patches.append(len(x)))
    ):
        together = model.prefill(prompts).keys[-1]
    assert patches == [sum(pixels[:, 0, 0].numel() for pixels in prompts.pixels) // 64]
    alone = [model.prefill(collate([example], 32).prompts).keys[-1] for example in examples]
    torch.testing.assert_close(together, torch.cat(alone))


def test_a_datasets_frame_is_resized_once_and_then_forgotten():
    frames = [np.random.default_rng(i).integers(0, 256, (20, 30, 3), np.uint8) for i in range(2)]
    for i in range(2):
        frames[i].flags.writeable = False
    before, image = len(prompt._RESIZED), prompt.VisionInput(tuple(frames), (8, 16))
    assert torch.equal(image.remembered_pixels(), image.pixels())
    assert len(prompt._RESIZED) == before + 2
    del frames, image
    assert len(prompt._RESIZED) == before


def test_fifty_batches_of_any_layout_need_at_most_three_graphs(make_model, examples, monkeypatch):
    use_varlen(monkeypatch)
    model, graphs, rng = make_model(backbone=DEEP | {"layers": 3}), [], np.random.default_rng(0)
    torch.compiler.reset()
    model.backbone.compile(
        backend=lambda graph, _: graphs.append(graph) or graph, dynamic=True, fullgraph=True
    )
    for _ in range(50):
        model(collate([examples[i] for i in rng.integers(len(examples), size=rng.integers(1, 5))], 32))
    torch.compiler.reset()
    assert 2 <= len(graphs) <= 3


def test_sampling_goes_on_past_the_caches_room_and_a_scorer_scores_in_passing(make_model, examples):
    model, scorer = make_model(), make_model()
    bias = torch.full((len(model.processor.vocabulary),), -3.0)
    bias[model.processor.vocabulary.motions.start :] = 0
    model.backbone.vlm.lm_head.bias = torch.nn.Parameter(bias)
    batch, uniforms = collate(examples[:2], 32), torch.rand(2, 4, 20, generator=torch.manual_seed(0))
    cache, scorers = model.prefill(batch.prompts), scorer.prefill(batch.prompts)
    thoughts = think(model, cache, batch.windows, uniforms, (scorer, scorers))
    lengths = thoughts.mask.sum(-1)
    assert lengths.min() < 8 and lengths.max() > 16
    torch.testing.assert_close(score(model, cache, thoughts.tokens, thoughts.mask), thoughts.log_probs)
    torch.testing.assert_close(
        score(scorer, scorers, thoughts.tokens, thoughts.mask), thoughts.scorer_log_probs
    )


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 4), min_size=1, max_size=30), st.integers(1, 1000))
def test_micro_batches_hold_every_example_and_fit(examples, chosen, room):
    step = [replace(examples[i], seed=seed) for seed, i in enumerate(chosen)]
    groups = group_examples(step, MemoryLimit(Footprint(1, 0, 0, 0, 0), room))
    assert sorted(example.seed for group in groups for example in group) == list(range(len(step)))
    for group in groups:
        padded = len(group) * max(len(example.prompt.ids) for example in group)
        assert len(group) == 1 or padded + sum(len(example.turn.ids) for example in group) <= room


def test_micro_batches_are_even(examples):
    tokens = len(examples[0].prompt.ids) + len(examples[0].turn.ids)
    groups = group_examples([examples[0]] * 9, MemoryLimit(Footprint(1, 0, 0, 0, 0), 8 * tokens))
    assert list(map(len, groups)) == [5, 4]


def test_layers_are_recomputed_only_as_far_as_memory_needs(make_model, monkeypatch):
    model = make_model(backbone=DEEP)

    def share(room, *options):
        monkeypatch.setattr(memory, "_CPU_ROOM", room)
        memory.fit_to_memory(model, *options)
        return model.backbone.checkpointing

    shares = [share(2**20 * 1.1**i) for i in range(70)]
    assert shares == sorted(shares, reverse=True) and set(shares) == {0, 0.25, 0.5, 0.75, 1}
    assert (share(0, 4, False), share(2**40, 4, True)) == (0, 1)
    assert memory.fit_to_memory(model, 4) == 4


def test_the_footprint_covers_what_the_backward_pass_is_left(deep, examples):
    weights, saved = {weight.untyped_storage().data_ptr() for weight in deep.parameters()}, {}

    def keep(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    batch = collate(examples[:1], 32)
    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        deep.compute_losses(batch, deep(batch), target=lambda frames: torch.ones(1, 4, 8))
    held = sum(storage.nbytes() for address, storage in saved.items() if address not in weights)
    estimate = memory.footprint(deep, bf16=False).of(examples[0], len(examples[0].prompt.ids))
    assert held < estimate < 2 * held
