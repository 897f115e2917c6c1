import copy

import pytest
import torch
import transformers
from scipy import stats

from cod_rl import CausalLMPolicy, GRPOConfig, InputError, world_grpo_loss

VOCABULARY, EOS = 80, 1
PROMPTS = {
    "input_ids": torch.tensor([[5, 6, 7, 8], [9, 10, 0, 0], [0, 0, 0, 11]]),
    "attention_mask": torch.tensor([[1, 1, 1, 1], [1, 1, 0, 0], [0, 0, 0, 1]]),
}
SIZES = {"vocab_size": VOCABULARY, "eos_token_id": EOS, "bos_token_id": 0, "initializer_range": 0.2}


def imagine(prompts, tokens, mask):
    return torch.nn.functional.one_hot(tokens[..., :1] % 4, 4).float()


@pytest.fixture
def model():
    """It has learned positions, dropout that is on, and a generation config full of traps."""
    torch.manual_seed(0)
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_embd=16, n_layer=1, n_head=2, **SIZES))
    model.generation_config.update(
        do_sample=True, temperature=0.6, top_p=0.8, min_p=0.1, repetition_penalty=1.5, no_repeat_ngram_size=1,
        min_new_tokens=3, num_beams=2, suppress_tokens=[2, 3], forced_eos_token_id=EOS,
    )  # fmt: skip
    return model


def test_tokens_follow_the_models_plain_softmax(model):
    before = model.generation_config.to_dict()
    drawn = CausalLMPolicy(model, imagine, max_new_tokens=1).sample(
        {"input_ids": torch.tensor([[5, 6]])}, 3000
    )
    assert model.training and model.generation_config.to_dict() == before
    expected = model.eval()(torch.tensor([[5, 6]])).logits[0, -1].double().softmax(dim=0).detach()
    counts = drawn.tokens.flatten().bincount(minlength=VOCABULARY)
    assert stats.chisquare(counts, 3000 * expected).pvalue > 0.001


def test_both_sides_give_the_unpadded_models_log_probs(model):
    ends = list(range(1, 12))
    policy = CausalLMPolicy(model, imagine, max_new_tokens=6, eos_token_id=ends)
    drawn = policy.sample(PROMPTS, 4)
    scored = policy.log_probs(PROMPTS, drawn)
    torch.testing.assert_close(scored, drawn.log_probs, atol=1e-5, rtol=0)
    assert drawn.well_formed.any() and not drawn.well_formed.all()
    model.eval()
    for row, (ids, real) in enumerate(zip(*PROMPTS.values(), strict=True)):
        for tokens, mask, closed, found in zip(
            drawn.tokens[row], drawn.mask[row], drawn.well_formed[row], scored[row], strict=True
        ):
            *body, last = tokens[mask].tolist()
            assert not set(body) & set(ends) and closed == (last in ends) and (closed or len(body) == 5)
            logits = model(torch.cat([ids[real.bool()], tokens[mask]])[None]).logits[0, -len(body) - 2 : -1]
            expected = logits.log_softmax(dim=1).gather(1, tokens[mask][:, None])[:, 0]
            torch.testing.assert_close(found[mask], expected, atol=1e-5, rtol=0)


def test_a_policy_learns_within_its_allowed_tokens(model):
    policy, reference = (
        CausalLMPolicy(each, imagine, max_new_tokens=1, eos_token_id=[], allowed_tokens=range(40, 44))
        for each in (model, copy.deepcopy(model))
    )
    future, optimizer = torch.eye(4)[:3, None], torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(25):
        world_grpo_loss(policy, reference, PROMPTS, future, future, GRPOConfig(group_size=32)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    tokens = policy.sample(PROMPTS, 50).tokens[..., 0]
    assert set(tokens.flatten().tolist()) <= {40, 41, 42, 43}
    assert (tokens == torch.tensor([[40], [41], [42]])).float().mean() > 0.8
    with pytest.raises(InputError, match="from 0 to 79"):
        CausalLMPolicy(model, imagine, max_new_tokens=1, allowed_tokens=[80])


def test_a_vlm_with_images_of_different_sizes_agrees_with_itself():
    torch.manual_seed(0)
    rope = {
        "rope_type": "default",
        "rope_theta": 100.0,
        "mrope_section": [2, 1, 1],
        "mrope_interleaved": True,
    }
    text = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 8}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 1, "rope_parameters": rope, **SIZES}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 16}
    vision |= {"patch_size": 2, "temporal_patch_size": 1, "deepstack_visual_indexes": [0]}
    config = transformers.Qwen3VLConfig(
        text_config=text, vision_config=vision, image_token_id=4, video_token_id=5, vision_start_token_id=3
    )
    ids = torch.tensor([[3, 4, 4, 4, 4, 9], [3, 4, 9, 0, 0, 0]])
    prompts = {"input_ids": ids, "attention_mask": ids > 0, "mm_token_type_ids": (ids == 4).int()}
    prompts |= {"pixel_values": torch.randn(20, 12), "image_grid_thw": torch.tensor([[1, 4, 4], [1, 2, 2]])}
    policy = CausalLMPolicy(transformers.Qwen3VLForConditionalGeneration(config), imagine, max_new_tokens=8)
    drawn = policy.sample(prompts, 16)
    torch.testing.assert_close(policy.log_probs(prompts, drawn), drawn.log_probs, atol=1e-4, rtol=0)
