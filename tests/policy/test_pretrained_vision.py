"""The small model on a frozen DINO."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F
from transformers import AutoConfig, AutoModel

from thinkworld_episodes import InputError
from thinkworld_episodes.sampling.scale import ActionChannel
from thinkworld_policy import (
    AugmentationConfig,
    Policy,
    VisionConfig,
    collate,
    load_model,
    probes,
    save_model,
)
from thinkworld_policy.backbones.dino_tower import DinoTower

DINO = {
    "model_type": "dinov2",
    "hidden_size": 8,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "patch_size": 4,
}
SIZES = {"width": 24, "layers": 2, "heads": 2, "kv_heads": 1, "mlp_width": 16}
VISION = {"random_init": DINO, "layers": 1, "image_size": 16}
CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def make(make_model):
    return lambda **vision: make_model(backbone=SIZES | {"vision": VISION | vision})


@pytest.fixture(scope="module")
def seeing(make):
    return make()


def frames(count, seed=0):
    return torch.randint(256, (count, 3, 16, 16), dtype=torch.uint8, generator=torch.manual_seed(seed))


def inputs_of(model, *examples):
    prompts = collate(examples, 32).prompts
    return model.backbone.embed(prompts.ids[prompts.mask], model.encode_images(prompts), prompts.slots)[0]


@pytest.mark.parametrize("kind", ["dinov2", "dinov3_vit"])
@torch.no_grad()
def test_features_are_the_published_models_and_the_checkpoint_needs_it_no_more(
    make, make_sample, tmp_path, kind
):
    stock = AutoModel.from_config(
        AutoConfig.for_model(**DINO | {"model_type": kind, "intermediate_size": 8})
    ).eval()
    for weight in stock.parameters():
        weight.normal_(std=0.3)
    stock.save_pretrained(tmp_path / "dino")
    model = make(model=str(tmp_path / "dino"), random_init=None, merge=2, history_grid=2).train()

    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    first = stock((frames(2) / 255 - mean) / std, output_hidden_states=True).hidden_states[1]
    patches = F.layer_norm((stock.layernorm if kind == "dinov2" else stock.norm)(first)[:, -16:], (8,))
    top_right = patches[:, [2, 3, 6, 7]]
    tokens, pooled = (
        model.backbone.tower(frames(2), pooled=pooled)[:, 1].float() for pooled in (False, True)
    )
    torch.testing.assert_close(tokens, top_right.flatten(1), atol=2e-3, rtol=0)
    torch.testing.assert_close(pooled, top_right.mean(1), atol=2e-3, rtol=0)

    save_model(model, tmp_path / "checkpoint")
    shutil.rmtree(tmp_path / "dino")
    torch.testing.assert_close(
        load_model(tmp_path / "checkpoint").state_dict(), model.state_dict(), atol=0, rtol=0
    )
    assert all(weight.is_meta for weight in load_model(tmp_path / "checkpoint", weights=False).parameters())
    observation = make_sample().observation
    for precision, tolerance in ("fp32", 1e-3), ("bf16", 2):
        deployed = Policy.from_pretrained(tmp_path / "checkpoint", precision=precision).infer(observation)
        np.testing.assert_allclose(deployed, Policy(model).infer(observation), atol=tolerance)


@pytest.mark.parametrize("bf16", [False, True])
def test_a_frame_is_encoded_once_and_gives_the_same_bits_cached_or_not(make, bf16):
    cached, uncached, encoded = make(), make(), []
    cached.backbone.tower.model.register_forward_hook(lambda _, __, out: encoded.append(len(out[0])))
    cached.prepare(CPU, tower_bf16=bf16)
    uncached.prepare(CPU, tower_bf16=bf16, feature_cache_mb=0)
    pool = frames(6)
    for chosen in [0], [1, 0, 1, 2, 3, 4], [4, 3, 2, 1, 0]:
        for pooled in False, True:
            ours, theirs = (model.backbone.tower(pool[chosen], pooled=pooled) for model in (cached, uncached))
            assert torch.equal(ours, theirs)
        cached.prepare(CPU, tower_bf16=bf16)  # The next stage.
    assert encoded == [8, 8]


def test_a_tower_in_bf16_gives_nearly_the_same_features_and_keeps_its_exact_weights(make):
    model = make()
    weights = {name: weight.clone() for name, weight in model.state_dict().items()}
    exact = model.backbone.tower(frames(3), pooled=False)
    model.prepare(CPU, tower_bf16=True)
    assert 0 < (model.backbone.tower(frames(3), pooled=False) - exact).abs().max() < 0.1
    torch.testing.assert_close(model.state_dict(), weights, atol=0, rtol=0)


def test_the_cache_keeps_within_its_memory_and_drops_the_oldest():
    tower = DinoTower.from_config(
        VisionConfig(**VISION | {"random_init": DINO | {"hidden_size": 64}, "image_size": 192})
    )
    tower.cache_mb, encoded = 1, []  # Three frames of 48 x 48 patches.
    tower._patches = lambda batch: (
        encoded.extend(batch[:, 0, 0, 0].tolist()) or torch.zeros(len(batch), 48, 48, 64)
    )
    for shade in 0, 1, 2, 0, 3, 0, 2, 1:
        tower(torch.full((1, 3, 2, 2), shade, dtype=torch.uint8), pooled=False)
    assert encoded == [0, 1, 2, 3, 1]


def test_all_but_the_tower_learns_also_in_bf16(make, make_sample):
    model = make()
    model.prepare(CPU, bf16=True)
    model.set_trainable(model.vlm_parameters())
    batch = collate([model.processor.example(make_sample(), 0, {"actions", "wrists"})], 32)
    sum(model.compute_losses(batch, model(batch)).values()).backward()
    learning = {name for name, weight in model.backbone.named_parameters() if weight.grad is not None}
    assert learning == {
        name for name, _ in model.backbone.named_parameters() if not name.startswith("tower.")
    }
    assert model.frozen_copy().backbone.tower is model.backbone.tower


@torch.no_grad()
def test_tokens_tell_their_camera_their_patch_and_their_state_channel(seeing, make_sample):
    sample, grey = make_sample(history=3), np.full((20, 20, 3), 128, np.uint8)
    alike = replace(sample.observation, images={"front": grey, "wrist": grey}, state=np.array([0, 5, 0.5]))
    example = seeing.processor.example(replace(sample, observation=alike), 0, ())
    assert [len(span) for span in example.prompt.spans] == [1, 1, 16, 16]
    inputs, ids, states = inputs_of(seeing, example), example.prompt.ids, seeing.processor.vocabulary.states
    is_state = (ids >= states.start) & (ids < states.stop)
    assert len(set(ids[is_state])) == 1
    assert len(inputs[is_state].unique(dim=0)) == 3
    assert len(inputs[2:34].unique(dim=0)) == 32
    text = ~is_state & (np.arange(len(ids)) >= 34)
    assert torch.equal(inputs[text], seeing.embed(torch.from_numpy(ids[text])))

    # With the camera before it missing, a camera is still itself.
    only_wrist = replace(sample, observation=replace(alike, images={"wrist": grey}))
    torch.testing.assert_close(
        inputs_of(seeing, seeing.processor.example(only_wrist, 0, ()))[2:18], inputs[18:34]
    )

    (maps,) = probes.attention_maps(seeing, [sample])
    assert [heat.shape for heat in maps.future.values()] == [(1, 1), (1, 1), (4, 4), (4, 4)]


@settings(derandomize=True, max_examples=10, deadline=None)
@given(seed=st.integers(0, 2**70), share=st.floats(0, 0.99), history=st.integers(0, 4))
@torch.no_grad()
def test_patch_dropout_removes_seeded_tokens_and_changes_no_other(seeing, make_sample, seed, share, history):
    sample = make_sample(history=history)
    config = AugmentationConfig(images=False, state_dropout=0, wrist_dropout=0, patch_dropout=share)
    whole = seeing.processor.example(sample, seed, ())
    thinned, again = (seeing.processor.example(sample, seed, (), config) for _ in range(2))
    assert np.array_equal(thinned.prompt.positions, again.prompt.positions)
    assert len(whole.prompt.ids) - len(thinned.prompt.ids) == 2 * int(16 * share)
    positions = whole.prompt.positions.T.tolist()
    left = [positions.index(position) for position in thinned.prompt.positions.T.tolist()]
    expected = inputs_of(seeing, whole)
    torch.testing.assert_close(inputs_of(seeing, thinned, whole), torch.cat([expected[left], expected]))


@pytest.mark.parametrize("bidirectional", [False, True])
@torch.no_grad()
def test_images_see_the_instruction_only_if_bidirectional(make, make_sample, bidirectional):
    model, sample = make(bidirectional=bidirectional), make_sample()
    other = replace(sample, observation=replace(sample.observation, instruction="close it"))
    keys = model(collate([model.processor.example(s, 0, ()) for s in (sample, other)], 32)).cache.keys[1]
    assert torch.allclose(keys[0, 0], keys[1, 0], atol=1e-5) != bidirectional


@torch.no_grad()
def test_an_instructed_model_adds_each_prompts_own_words_to_its_views_and_state(make, make_sample):
    model, sample = make(instructed=True), make_sample(history=2)
    model.backbone.unused_words = None  # As in a checkpoint of 0.3.2, where every token counts.
    other = replace(sample, observation=replace(sample.observation, instruction="close it now"))
    examples = [model.processor.example(own, 0, ()) for own in (sample, other)]
    found = inputs_of(model, *examples)
    observations = [sample.observation, other.observation]
    padded = Policy(model).infer_batch(observations)
    np.testing.assert_allclose(padded, [Policy(model).infer(own) for own in observations], atol=1e-5)

    tower, vocabulary = model.backbone.tower, model.processor.vocabulary
    tower.config, expected = tower.config.model_copy(update={"instructed": False}), []
    for example in examples:
        ids, plain = example.prompt.ids, inputs_of(model, example)
        words = model.embed(torch.from_numpy(ids[ids < vocabulary.id("<|assistant|>")]))
        views = [index for span in example.prompt.spans[-2:] for index in span]
        state = np.flatnonzero(np.isin(ids, vocabulary.states)).tolist()
        plain[views + state] += 2 * words.sum(0) / len(words) ** 0.5
        expected.append(plain)
    torch.testing.assert_close(found, torch.cat(expected))


@torch.no_grad()
def test_words_that_training_never_had_leave_an_instructed_models_views_alone(make, make_sample, tmp_path):
    save_model(make(instructed=True), tmp_path / "checkpoint")
    model, sample = load_model(tmp_path / "checkpoint"), make_sample()

    def views(instruction):
        own = replace(sample, observation=replace(sample.observation, instruction=instruction))
        example = model.processor.example(own, 0, ())
        return inputs_of(model, example)[example.prompt.spans[-1]]

    torch.testing.assert_close(views("quickly open the big drawer"), views("open the drawer"))
    assert not torch.allclose(views("open the"), views("open the drawer"), atol=1e-3)


def test_state_noise_blurs_the_prompts_bins_and_leaves_the_actions(seeing, make_sample):
    processor, sample = seeing.processor, make_sample()
    scale = processor.scale(sample.embodiment, "state")
    middle = scale.denormalize(np.zeros(len(scale.low)))
    sample = replace(sample, observation=replace(sample.observation, state=middle))
    config = AugmentationConfig(images=False, state_dropout=0, wrist_dropout=0, state_noise=0.02)
    clean = processor.example(sample, 0, {"actions"})
    noisy = [processor.example(sample, seed, {"actions"}, config) for seed in range(100)]
    is_state = np.isin(clean.prompt.ids, processor.vocabulary.states)
    moved = np.array([example.prompt.ids - clean.prompt.ids for example in noisy])
    assert moved[:, is_state].std() == pytest.approx(0.02 * 255, rel=0.15)
    assert not moved[:, ~is_state].any()
    assert all(np.array_equal(example.actions, clean.actions) for example in noisy)


@pytest.mark.parametrize("relative_actions", [True, False])
def test_anchor_noise_blurs_only_what_relative_actions_are_measured_from(
    seeing, make_sample, relative_actions
):
    sample = make_sample()
    name, manifest = sample.embodiment.name, seeing.manifest
    own = manifest.statistics[name]
    channels = [ActionChannel(kind="position", state=1, relative=True)]
    channels += [ActionChannel(kind="other")] * (len(own.actions.low) - 1)
    statistics = {name: own.model_copy(update={"channels": tuple(channels)})}
    processor = replace(seeing.processor, statistics=statistics, relative_actions=relative_actions)
    middle = own.state.denormalize(np.zeros(len(own.state.low)))
    sample = replace(sample, observation=replace(sample.observation, state=middle))
    config = AugmentationConfig(images=False, state_dropout=0, wrist_dropout=0, anchor_noise=0.02)
    prompts = np.array([processor.example(sample, seed, set(), config).prompt.ids for seed in range(100)])
    spread = prompts[:, np.isin(prompts[0], processor.vocabulary.states)].std(axis=0)
    assert spread[1] == pytest.approx(0.02 * 255 if relative_actions else 0, rel=0.2)
    assert not np.delete(spread, 1).any()


@pytest.mark.parametrize(
    ("vision", "message"),
    [
        ({"layers": 3}, "the model has 2"),
        ({"merge": 3}, "merge must divide 4"),
        ({"image_size": 18}, "multiple of 4"),
        ({"random_init": {"model_type": "bert"}}, "use one of dinov2"),
    ],
)
def test_sizes_that_do_not_fit_are_refused(make, vision, message):
    with pytest.raises(ValueError, match=message) as caught:
        make(**vision)
    assert caught.value.is_input_error == InputError.is_input_error
