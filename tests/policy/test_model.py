from dataclasses import replace

import numpy as np
import pytest
import torch

from future_imagination import future_loss
from thinkworld_episodes import Scale, Statistics
from thinkworld_policy import collate, score, think, to_device
from thinkworld_policy.model.memory import MemoryEstimate, parameter_counts


def batch_of(model, *samples):
    return collate([model.processor.example(sample, 0) for sample in samples], 32)


def flow_loss(model, batch, cache):
    noise, time = model.expert.draw(batch.seeds)
    arguments = cache.keys, cache.values, batch.actions, batch.action_mask, batch.prompts.mask
    return model.expert.loss(*arguments, noise=noise, time=time)


def test_neither_the_future_nor_the_cod_reaches_the_expert(model, make_sample):
    sample, other = make_sample(0), make_sample(1)
    losses, responses = [], []
    for variant in (sample, replace(sample, future=other.future), replace(sample, wrists=other.wrists)):
        batch = batch_of(model, variant)
        cache = model.prefill(batch.prompts)
        responses.append(model.forward_suffix(cache, batch.turns))
        losses.append(flow_loss(model, batch, cache))
    assert losses[0] == losses[1] == losses[2]
    assert torch.equal(responses[0].imagined, responses[1].imagined), "the future frame is no input at all"
    assert not torch.equal(responses[0].imagined, responses[2].imagined), "the CoD does steer imagination"

    table = model.backbone.language.embed_tokens.weight
    tokens, queries = torch.autograd.grad(losses[0], [table, model.future_head.queries], allow_unused=True)
    vocabulary = model.processor.vocabulary
    assert queries is None
    assert tokens.any()
    assert not tokens[[vocabulary.think, vocabulary.end_think, *vocabulary.motions]].any()

    seen = batch_of(model, replace(sample, observation=other.observation))
    assert flow_loss(model, seen, model.prefill(seen.prompts)) != losses[0], "the observation does reach it"


@torch.no_grad()
def test_results_do_not_depend_on_the_rest_of_the_batch(model, make_sample):
    samples = [
        make_sample(0, history=4),
        make_sample(1, history=0, size=(20, 70), future=None),
        make_sample(2, history=1, answer="a red cup", actions=None),
        make_sample(3, history=2, wrists=None),
    ]
    batch = batch_of(model, *samples)
    together = model.forward_suffix(model.prefill(batch.prompts), batch.turns)
    alone = [
        model.forward_suffix(model.prefill(one.prompts), one.turns)
        for one in (batch_of(model, s) for s in samples)
    ]
    torch.testing.assert_close(
        together.log_probs.sum((1, 2)), torch.stack([r.log_probs.sum() for r in alone])
    )
    torch.testing.assert_close(together.imagined, torch.cat([alone[0].imagined, alone[3].imagined]))


def test_checkpointing_changes_no_gradient(make_model, make_sample):
    gradients = []
    for checkpointing in (False, True):
        model = make_model()
        model.backbone.checkpointing = checkpointing
        batch = batch_of(model, make_sample(0), make_sample(1, history=0))
        cache = model.prefill(batch.prompts)
        (flow_loss(model, batch, cache) - model.forward_suffix(cache, batch.turns).log_probs.sum()).backward()
        gradients.append([weight.grad for weight in model.backbone.parameters()])
    torch.testing.assert_close(*gradients)


@pytest.fixture(scope="module")
def talker(make_model):
    """Mostly says one of two motion tokens, and now and then closes its thought or says something foreign."""
    model = make_model()
    vocabulary = model.processor.vocabulary
    bias = torch.full((len(vocabulary),), -6.0)
    bias[[*vocabulary.motions[:2], vocabulary.end_think]] = 2.0
    model.backbone.vlm.lm_head.bias = torch.nn.Parameter(bias)
    return model


def test_sampling_scoring_and_teacher_forcing_agree(talker, make_sample):
    samples = [make_sample(0), make_sample(1, history=0)]
    batch, vocabulary = batch_of(talker, *samples), talker.processor.vocabulary
    cache = talker.prefill(batch.prompts)
    thoughts = think(talker, cache, batch.windows, torch.rand(2, 16, 5, generator=torch.manual_seed(0)))
    torch.testing.assert_close(score(talker, cache, thoughts.tokens, thoughts.mask), thoughts.log_probs)

    endings = set()
    for row, sample in enumerate(samples):
        example = talker.processor.example(sample, 0)
        for k, cod in enumerate(thoughts.cods[row]):
            sampled = thoughts.tokens[row, k][thoughts.mask[row, k]].tolist()
            ending = (
                "closed"
                if sampled[-1] == vocabulary.end_think
                else "open"
                if sampled[-1] in vocabulary.motions
                else "foreign"
            )
            endings.add(ending)
            assert ending == "closed" or cod is None
            if cod is not None:
                turn = replace(
                    example.turn, ids=[vocabulary.think, *sampled, -1, -2, -3], supervised=len(sampled)
                )
                alone = collate([replace(example, turn=turn)], 32)
                forced = talker.forward_suffix(talker.prefill(alone.prompts), alone.turns)
                torch.testing.assert_close(forced.imagined[0], thoughts.imagined[row, k])
                torch.testing.assert_close(forced.log_probs.sum(), thoughts.log_probs[row, k].sum())
    assert endings == {"closed", "open", "foreign"}
    assert any(cod for group in thoughts.cods for cod in group)


def test_a_cod_with_more_coefficients_than_its_window_is_malformed(make_model, make_sample):
    model = make_model()
    vocabulary, tokenizer = model.processor.vocabulary, model.processor.motion_tokenizer
    (cod,) = tokenizer.encode(np.random.default_rng(0).normal(0, 0.05, (1, 4, 6)))
    # With every token equally likely, the numbers that it is given decide what the model says.
    torch.nn.init.zeros_(model.backbone.vlm.lm_head.weight)
    sampled = torch.tensor([*(vocabulary.motions[i] for i in cod), vocabulary.end_think])
    uniforms = ((sampled + 0.5) / len(vocabulary)).view(1, 1, -1)
    cache = model.prefill(batch_of(model, make_sample()).prompts)
    assert think(model, cache, [(4, 6)], uniforms).cods == [[cod]]
    assert think(model, cache, [(3, 6)], uniforms).cods == [[None]]


def test_tokens_are_drawn_in_proportion_to_their_probability(talker, make_sample):
    batch = batch_of(talker, make_sample())
    evenly = (torch.arange(1000) + 0.5).view(1, -1, 1) / 1000
    thoughts = think(talker, talker.prefill(batch.prompts), batch.windows, evenly)
    closed = thoughts.tokens.flatten() == talker.processor.vocabulary.end_think
    assert closed.float().mean() == pytest.approx(
        thoughts.log_probs.flatten()[closed][0].exp().item(), abs=0.002
    )


def test_rounding_frozen_weights_changes_no_result_and_is_undone(make_model, make_sample):
    model = make_model().requires_grad_(False)
    model.bf16 = True
    before = {name: weight.clone() for name, weight in model.state_dict().items()}
    prompts = batch_of(model, make_sample()).prompts
    expected = model.prefill(prompts).keys
    model.backbone.round_frozen()
    assert model.backbone.language.layers[0].mlp.up_proj.weight.dtype == torch.bfloat16
    torch.testing.assert_close(model.prefill(prompts).keys, expected, atol=0, rtol=0)
    model.backbone.restore_frozen()
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)


def ones(frames):
    return torch.ones(len(frames), 4, 8)


@torch.no_grad()
def test_micro_batches_add_up_to_the_mean_over_each_kind_of_target(model, make_sample):
    samples = [make_sample(0), make_sample(1, actions=None), make_sample(2, wrists=None, future=None)]
    whole = batch_of(model, *samples)
    assert whole.counts == (whole.turns.supervised.sum(), 2, 2 * 4 * 2)
    output = model(whole)
    expected = model.compute_losses(whole, output, target=ones)
    torch.testing.assert_close(expected["token_loss"], -output.log_probs[whole.turns.supervised].mean())
    assert expected["future_loss"] == future_loss(output.imagined, ones(whole.futures))
    assert expected["flow_loss"] == flow_loss(model, whole, output.cache)

    batches = [batch_of(model, sample) for sample in samples]
    parts = [model.compute_losses(batch, model(batch), whole.counts, ones) for batch in batches]
    assert [list(part) for part in parts[1:]] == [["token_loss", "future_loss"], ["flow_loss"]]
    torch.testing.assert_close(
        {name: sum(part.get(name, 0) for part in parts) for name in expected}, expected
    )
    assert to_device(whole, model.device).counts.futures == 2
    with pytest.raises(ValueError, match="pass target="):
        model.compute_losses(whole, output)


def test_lora_is_merged_and_a_frozen_copy_stays_as_it_was(make_model, make_sample):
    model = make_model()
    batch, names, reference = batch_of(model, make_sample()), list(model.state_dict()), model.frozen_copy()
    before = model(batch).log_probs
    model.set_trainable(adapters := model.add_lora(2))
    assert list(parameter_counts(model, trainable=True)) == ["LoRA"]
    with torch.no_grad():
        for weight in adapters:
            weight.normal_(std=0.1)
    adapted = model(batch).log_probs
    model.finish_training()
    assert list(model.state_dict()) == names
    assert not torch.allclose(adapted, before, atol=1e-2)
    torch.testing.assert_close(model(batch).log_probs, adapted, atol=1e-4, rtol=0)
    assert torch.equal(reference(batch).log_probs, before)
    assert reference.backbone.vision[0] is model.backbone.vision[0]


@pytest.fixture(scope="module")
def humanoid(arm):
    return arm.model_copy(update={"name": "humanoid", "fps": 50, "action_names": tuple(map(str, range(44)))})


def test_a_new_expert_grows_to_fit_the_robots_that_act(make_model, model, make_sample, humanoid):
    scales = model.manifest.statistics["arm"].model_copy(
        update={"actions": Scale(low=(0,) * 44, high=(1,) * 44)}
    )
    grown = make_model(embodiment=humanoid, statistics=scales)
    grown.check_fits(humanoid)
    batch = collate(
        [
            grown.processor.example(
                make_sample(embodiment=humanoid, actions=np.ones((50, 44))), 0, {"actions"}
            )
        ],
        44,
    )
    assert grown.compute_losses(batch, grown(batch))["flow_loss"].isfinite()
    assert grown.sample_actions(batch.prompts, batch.action_mask).shape == (1, 50, 44)

    watched = make_model(embodiment=humanoid, statistics=Statistics()).expert.config
    assert (watched.max_steps, watched.action_width) == (30, 32)
    chosen = make_model(
        embodiment=humanoid, statistics=scales, expert={"width": 16, "blocks": 1, "max_steps": 20}
    )
    with pytest.raises(ValueError, match="50 steps, but the expert takes 20"):
        chosen.check_fits(humanoid)


def test_a_loaded_expert_takes_longer_chunks_and_more_channels_only_if_untrained(make_model, humanoid):
    model = make_model()
    weights = model.expert.output.weight
    model.manifest = model.manifest.model_copy(update={"acts_for": ()})  # As MolmoAct2's weights would be.
    model.fit_chunks([humanoid])
    assert model.expert.output.weight is weights
    model.check_fits(humanoid.model_copy(update={"action_names": ("a",)}))
    with pytest.raises(ValueError, match="44 action channels"):
        model.check_fits(humanoid)
    torch.nn.init.zeros_(weights)
    model.fit_chunks([humanoid])
    model.check_fits(humanoid)


def test_the_memory_estimate_counts_the_bytes_that_the_weights_take(make_model, make_sample):
    model = make_model()
    model.prepare(model.device, bf16=True)
    model.set_trainable(model.expert.parameters())
    estimate = MemoryEstimate(
        model, model.processor.example(make_sample(), 0, {"actions"}), batch=8, micro_batch=8
    )
    assert estimate.weights() == sum(weight.nbytes for weight in model.parameters())
    assert estimate.optimizer() == 3 * sum(weight.nbytes for weight in model.expert.parameters())
    assert estimate.total(8) < estimate.total(1)
    assert sum(parameter_counts(model).values()) == sum(weight.numel() for weight in model.parameters())
