from dataclasses import replace

import numpy as np
import pytest
import torch

from thinkworld_policy import collate, score, think


def batch_of(model, *samples):
    return collate([model.processor.example(sample, 0) for sample in samples], 32)


def flow_loss(model, batch, context):
    noise, time = model.expert.draw(batch.seeds)
    arguments = context.keys, context.values, batch.actions, batch.action_mask, batch.prompts.mask
    return model.expert.loss(*arguments, noise=noise, time=time)


def test_neither_the_future_nor_the_cod_reaches_the_expert(model, make_sample):
    sample, other = make_sample(0), make_sample(1)
    losses, responses = [], []
    for variant in (sample, replace(sample, future=other.future), replace(sample, wrists=other.wrists)):
        batch = batch_of(model, variant)
        context = model.prefill(batch.prompts)
        responses.append(model.forward_suffix(context, batch.turns))
        losses.append(flow_loss(model, batch, context))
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
        context = model.prefill(batch.prompts)
        (
            flow_loss(model, batch, context) - model.forward_suffix(context, batch.turns).log_probs.sum()
        ).backward()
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
    context = talker.prefill(batch.prompts)
    thoughts = think(talker, context, batch.windows, torch.rand(2, 16, 5, generator=torch.manual_seed(0)))
    torch.testing.assert_close(score(talker, context, thoughts.tokens, thoughts.mask), thoughts.log_probs)

    endings = set()
    for row, sample in enumerate(samples):
        example = talker.processor.example(sample, 0)
        for k, cod in enumerate(thoughts.cods[row]):
            said = thoughts.tokens[row, k][thoughts.mask[row, k]].tolist()
            ending = (
                "closed"
                if said[-1] == vocabulary.end_think
                else "open"
                if said[-1] in vocabulary.motions
                else "foreign"
            )
            endings.add(ending)
            assert ending == "closed" or cod is None
            if cod is not None:
                turn = replace(example.turn, ids=[vocabulary.think, *said, -1, -2, -3], supervised=len(said))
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
    said = torch.tensor([*(vocabulary.motions[i] for i in cod), vocabulary.end_think])
    uniforms = ((said + 0.5) / len(vocabulary)).view(1, 1, -1)
    context = model.prefill(batch_of(model, make_sample()).prompts)
    assert think(model, context, [(4, 6)], uniforms).cods == [[cod]]
    assert think(model, context, [(3, 6)], uniforms).cods == [[None]]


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
