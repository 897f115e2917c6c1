"""The analyses against stock transformers and known answers."""

import weakref
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.distance import pdist
from transformers import Qwen3VLForConditionalGeneration, SmolVLMConfig, SmolVLMForConditionalGeneration

from future_imagination import DinoTarget
from thinkworld_episodes import WristPath
from thinkworld_policy import Policy, ThinkWorld, collate, probes, think
from thinkworld_policy.backbones.qwen3_vl import Qwen3VL
from thinkworld_policy.backbones.smolvlm import SmolVLM
from thinkworld_policy.probes.cods import _shuffle, _with_donors
from thinkworld_policy.processing.vocabulary import Vocabulary, fit_text_tokenizer


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def talkative(model):
    """Random weights would all but never write a motion token."""
    vocabulary = model.processor.vocabulary
    bias = torch.zeros(len(vocabulary))
    bias[vocabulary.motions.start : vocabulary.motions.start + 8] = 12
    bias[vocabulary.end_think] = 12.7
    model.backbone.vlm.lm_head.register_forward_hook(lambda _, __, logits: logits + bias)
    model.manifest = model.manifest.model_copy(update={"thinks": True})
    return model.eval()


@pytest.fixture(scope="module")
def thinker(make_model):
    return talkative(make_model())


@pytest.fixture(scope="module")
def target(thinker):
    return DinoTarget(thinker.manifest.target)


def with_backbone(model, kind):
    vocabulary, config = model.processor.vocabulary, model.backbone.vlm.config
    if kind == "scratch":
        return talkative(model)
    if kind == "qwen":
        config.vision_config.depth, config.vision_config.deepstack_visual_indexes = 2, [0, 1]
        config.text_config.num_hidden_layers = 5
        backbone = Qwen3VL(Qwen3VLForConditionalGeneration(config))
    else:
        controls = [
            "<|im_start|>",
            "<end_of_utterance>",
            "<image>",
            "<fake_token_around_image>",
            "<global-img>",
        ]
        vocabulary = Vocabulary(fit_text_tokenizer(["open"], [], controls, 256), len(vocabulary.motions))
        text = {"hidden_size": 48, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4}
        vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
        config = SmolVLMConfig(
            text_config=text
            | {"model_type": "llama", "num_key_value_heads": 2, "vocab_size": len(vocabulary)},
            vision_config=vision | {"image_size": 32, "patch_size": 8},
            image_token_id=vocabulary.id("<image>"),
            pad_token_id=0,
            scale_factor=2,
        )
        backbone = SmolVLM(SmolVLMForConditionalGeneration(config))
    for weight in backbone.parameters():
        weight.add_(0.1 * torch.randn_like(weight))
    parts = model.processor.motion_tokenizer, backbone, model.expert, model.future_head
    return talkative(ThinkWorld(model.manifest, vocabulary, *parts))


def qwen_patches(pixels):
    frames = (pixels / 127.5 - 1).expand(2, -1, -1, -1)
    split = frames.reshape(2, 3, pixels.shape[2] // 16, 2, 8, pixels.shape[3] // 16, 2, 8)
    return split.permute(2, 5, 3, 6, 1, 0, 4, 7).flatten(4).flatten(0, 3)


def stock(model, example, cod):
    """transformers' own forward pass over the prompt, the CoD and the future queries."""
    vlm, words, queries = model.backbone.vlm, model.processor.vocabulary, model.future_head.queries
    said = [] if cod is None else [words.think, *(words.motions[i] for i in cod), words.end_think]
    ids = torch.tensor([[*example.prompt.ids, *said, *[words.think] * len(queries)]])
    if isinstance(model.backbone, SmolVLM):
        images = {"pixel_values": torch.cat(example.pixels)[None] / 127.5 - 1}
    else:
        pair, *stills = example.pixels
        images = {
            "mm_token_type_ids": (ids == vlm.config.image_token_id) + 2 * (ids == vlm.config.video_token_id),
            "pixel_values": torch.cat([qwen_patches(still) for still in stills]),
            "image_grid_thw": torch.tensor([[1, s.shape[2] // 8, s.shape[3] // 8] for s in stills]),
            "pixel_values_videos": qwen_patches(pair),
            "video_grid_thw": torch.tensor([[1, pair.shape[2] // 8, pair.shape[3] // 8]]),
        }
    vlm.set_attn_implementation("eager")
    with vlm.get_input_embeddings().register_forward_hook(
        lambda _, __, rows: torch.cat([rows[:, : -len(queries)], queries[None]], dim=1)
    ):
        return vlm.model(input_ids=ids, output_attentions=True, **images)


def cosine(a, b):
    return ((a * b).sum(-1) / a.norm(dim=-1) / b.norm(dim=-1)).numpy()


@pytest.mark.parametrize("kind", ["scratch", "qwen", "smolvlm"])
def test_cosines_states_and_attention_equal_stock_transformers(make_model, make_sample, target, kind):
    model = with_backbone(make_model(prompt={"history_pixels": 1024}), kind)
    samples = [make_sample(0, history=0), make_sample(1, history=2)]
    cods = probes.write_cods(model, samples, seed=1)
    table = probes.similarities(model, samples, cods=cods, target=target)
    own, example = cods[1], model.processor.example(samples[1], 0, {"future", "current"})
    assert len(own.generated) > 1

    future, current = target([example.future.pixels, example.current.pixels])
    moved = cosine(current, future).argmin()  # A quarter of the four patches.
    said = {"generated": own.generated, "true": own.true, "shuffled": own.shuffled, "empty": ()}
    outputs = {
        n: stock(model, example, cod)
        for n, cod in (said | {"donor": cods[0].generated, "absent": None}).items()
    }
    imagined = {name: model.future_head(out.last_hidden_state[:, -3:])[0] for name, out in outputs.items()}
    for name, features in (imagined | {"copy": current}).items():
        assert table.all[name][1] == pytest.approx(cosine(features, future).mean(), abs=1e-6), name
        assert table.moving[name][1] == pytest.approx(cosine(features, future)[moved], abs=1e-6), name
    # A mix-up would show: no two conditions agree in both figures.
    pairs = [(table.all[name][1], table.moving[name][1]) for name in table.all]
    assert pdist(pairs, "chebyshev").min() > 3e-6

    states = probes.thought_states(model, samples, cods=cods).states
    np.testing.assert_allclose(states[1], outputs["generated"].last_hidden_state[0, -4], atol=2e-4)

    for layers, wanted in [(None, slice(-4, None)), ([-2], slice(-2, -1))]:
        (maps,) = probes.attention_maps(model, samples[1:], cods=cods[1:], layers=layers)
        weights = torch.cat(outputs["generated"].attentions[wanted]).mean((0, 1))[len(example.prompt.ids) :]
        assert list(maps.cod)[-3:] == [f"history {int(kind == 'smolvlm')}", "front", "wrist"]
        assert maps.cod["front"].shape == (2, 2)
        for name, span in zip(maps.cod, example.prompt.spans, strict=True):
            np.testing.assert_allclose(maps.cod[name].ravel(), weights[:-3, span].mean(0), atol=1e-6)
            np.testing.assert_allclose(maps.future[name].ravel(), weights[-3:, span].mean(0), atol=1e-6)


def test_an_attention_map_has_its_images_shape(thinker, make_sample):
    (maps,) = probes.attention_maps(thinker, [make_sample(size=(16, 64), history=0)])
    assert {name: heat.shape for name, heat in maps.future.items()} == {"front": (1, 4), "wrist": (1, 4)}


def test_generated_is_what_rl_would_sample_and_imagine(thinker, make_sample, target):
    sample = make_sample()
    example = thinker.processor.example(sample, 0)
    uniforms = torch.from_numpy(np.random.default_rng([3, 1]).random((1, 1, 256), dtype=np.float32))
    thoughts = think(thinker, thinker.prefill(collate([example], 32).prompts), [example.window], uniforms)
    assert list(probes.write_cods(thinker, [sample], seed=3)[0].generated) == thoughts.cods[0][0]
    expected = cosine(thoughts.imagined[0, 0], target([example.future.pixels])[0]).mean()
    assert probes.similarities(thinker, [sample], seed=3).all["generated"] == pytest.approx(
        expected, abs=1e-5
    )


def test_results_follow_the_seed_and_not_the_batch(thinker, make_sample, target):
    samples = [make_sample(i, history=i % 3) for i in range(5)]
    one, many, other = (
        probes.similarities(thinker, samples, target=target, seed=seed, batch=batch).all
        for seed, batch in [(0, 1), (0, 4), (1, 4)]
    )
    np.testing.assert_allclose(list(one.values()), list(many.values()), atol=1e-5)
    assert not np.allclose(many["generated"], other["generated"], atol=1e-4)


def test_a_missing_condition_is_nan_and_an_unshuffled_cod_is_flagged(thinker, make_sample, target):
    samples = [make_sample(0), make_sample(1, wrists=None)]
    first, second = probes.write_cods(thinker, samples)
    cods = [replace(first, generated=(1, 2), shuffled=(2, 1)), replace(second, generated=(), shuffled=())]
    table = probes.similarities(thinker, samples, cods=cods, target=target)
    assert np.isnan(table.moving["true"]).tolist() == [False, True]
    assert table.unchanged["shuffled"].tolist() == table.unchanged["empty"].tolist() == [False, True]
    colors = probes.feature_colors(thinker, samples, cods=cods, target=target)[1]
    assert list(colors.imagined) == [name for name in probes.CONDITIONS if name != "true"]
    np.testing.assert_array_equal(colors.imagined["generated"], colors.imagined["empty"])


def test_a_still_scene_is_copied_exactly(thinker, make_sample, target):
    sample = make_sample()
    samples = [replace(sample, future=sample.observation.images["front"])]
    assert probes.similarities(thinker, samples, target=target).moving["copy"] == pytest.approx(1)
    (colors,) = probes.feature_colors(thinker, samples, target=target)
    np.testing.assert_array_equal(colors.observed, colors.imagined["copy"])


def test_a_model_without_cods_has_only_the_conditions_that_need_none(model, make_sample, target):
    table = probes.similarities(model, [make_sample()], target=target)
    assert [name for name, values in table.all.items() if not np.isnan(values[0])] == [
        "empty",
        "absent",
        "copy",
    ]
    for analysis in probes.thought_states, probes.decoded_paths:
        with pytest.raises(ValueError, match="writes no CoD"):
            analysis(model, [make_sample()])


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.lists(st.integers(0, 2), max_size=5).map(tuple))
def test_shuffling_changes_every_cod_that_it_can(tokens):
    shuffled = _shuffle(tokens, np.random.default_rng(0))
    assert Counter(shuffled) == Counter(tokens)
    assert (shuffled == tokens) == (len(set(tokens)) < 2)


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.lists(st.tuples(st.sampled_from("ab"), st.integers(0, 2)), max_size=7))
def test_a_donor_has_the_same_embodiment_and_another_episode_if_there_is_one(rows):
    written = [probes.Cods(embodiment=embodiment, generated=(i,)) for i, (embodiment, _) in enumerate(rows)]
    for i, cods in enumerate(_with_donors(written, [row[1] for row in rows], np.random.default_rng(0))):
        kin = [j for j, row in enumerate(rows) if j != i and row[0] == rows[i][0]]
        far = [j for j in kin if rows[j] != rows[i]]
        assert cods.donor in ([(j,) for j in far or kin] or [None])
        assert cods.donor_shares_episode == bool(kin and not far)


def moving(sample, *ways):
    """One hand for each way, which it goes at an even pace."""
    positions = np.linspace(0, 1, 5)[:, None, None] * np.array(ways) + 7
    poses = np.concatenate([positions, np.broadcast_to([0, 0, 0, 1.0], (5, len(ways), 4))], axis=-1)
    return replace(
        sample, wrists=WristPath(poses), embodiment=sample.embodiment.model_copy(update={"hands": len(ways)})
    )


def test_directions_are_those_of_the_hand_that_goes_furthest(thinker, make_sample):
    ways = [
        [(0.1, 0.09, 0)],
        [(0, 0.1, 0.3)],
        [(-0.1, 0, 0)],
        [(0.02, 0, 0), (0, -0.1, 0)],
        [(0.003, 0, 0.1)],
    ]
    samples = [*(moving(make_sample(i), *way) for i, way in enumerate(ways)), make_sample(wrists=None)]
    person = replace(samples[0].wrists, forward=np.array([0, 1.0, 0]), up=np.array([0, 0, 1.0]))
    found = probes.thought_states(thinker, [*samples, replace(samples[0], wrists=person)])
    assert found.directions == [*probes.DIRECTIONS, "-y"]
    with pytest.raises(ValueError, match="4 or more"):
        found._replace(states=found.states[:3]).tsne()


def test_paths_survive_malformed_and_huge_cods(thinker, make_sample):
    samples = [moving(make_sample(), (0.08, 0, 0))] * 3 + [make_sample(wrists=None)]
    cods = probes.write_cods(thinker, samples)
    huge = tuple(thinker.processor.motion_tokenizer.encode(np.full((1, 4, 6), 100.0))[0])
    said = [(cods[0].true, True), ((3,) * 300, False), (huge, True), ((), True)]
    cods = [
        replace(own, generated=cod, well_formed=fine) for own, (cod, fine) in zip(cods, said, strict=True)
    ]
    paths = probes.decoded_paths(thinker, samples, cods=cods)
    np.testing.assert_allclose(paths.true[0][:, 0, 0], [0, 0.02, 0.04, 0.06, 0.08], atol=1e-9)
    np.testing.assert_allclose(paths.decoded[0], paths.true[0], atol=0.006)
    np.testing.assert_allclose(paths.no_motion, [0.02 * 7.5**0.5] * 3 + [np.nan])
    assert paths.error[0] <= 0.003
    assert paths.error[2] == 1, "474 m counts as 1"
    assert (paths.decoded[1], paths.true[3]) == (None, None)
    assert paths.error[1] == paths.no_motion[1], "a malformed CoD moves nothing"
    assert np.isnan(paths.error[3])


def test_a_cod_that_never_closes_is_malformed(thinker, make_sample):
    cods = probes.write_cods(thinker, [make_sample(i) for i in range(6)], max_tokens=2)
    assert max(len(own.generated) for own in cods) == 1
    assert not all(own.well_formed for own in cods)


def test_only_a_few_samples_are_alive_at_once(thinker, make_sample, target):
    alive, counts = weakref.WeakValueDictionary(), []

    class Lazy(Sequence):
        def __len__(self):
            return 10

        def __getitem__(self, i):
            sample = make_sample(i, history=0)
            alive[len(counts)] = sample.future
            counts.append(len(alive))
            return sample

    probes.similarities(thinker, Lazy(), target=target, batch=2)
    assert max(counts) <= 4


def test_a_wrapped_policy_acts_the_same_and_pairs_each_call_with_its_future(thinker, make_sample, target):
    plain, wrapped = Policy(thinker), probes.ImaginingPolicy(Policy(thinker), thinker, keep=1)
    frames = [make_sample(i, history=0).observation for i in range(5)]
    buffer = {name: np.empty_like(image) for name, image in frames[0].images.items()}
    for episode in frames[:1], frames:
        plain.reset()
        wrapped.reset()
        for frame in episode:
            for name in buffer:
                buffer[name][:] = frame.images[name]
            np.testing.assert_array_equal(wrapped.infer(replace(frame, images=buffer)), plain.infer(frame))

    # Calls come every half horizon, which here is also the history's rate.
    fronts = [frame.images["front"] for frame in frames]
    expected = [
        replace(
            make_sample(), observation=replace(frames[i], history=tuple(fronts[:i])), future=fronts[i + 2]
        )
        for i in range(3)
    ]
    seen, table = wrapped.imagination(target=target), probes.similarities(thinker, expected, target=target)
    assert (len(wrapped.episodes), seen.times.tolist()) == (1, [0, 0.5, 1])
    np.testing.assert_array_equal([seen.current, seen.reached], [fronts[:3], fronts[2:]])
    np.testing.assert_allclose(seen.cosines.T, [table.all["generated"], table.moving["generated"]], atol=1e-5)
    wrapped.reset()
    wrapped.infer(frames[0])
    with pytest.raises(ValueError, match="run a longer one"):
        wrapped.imagination(target=target)


@pytest.mark.parametrize(
    ("analysis", "changes", "options", "message"),
    [
        ("similarities", {"future": None}, {}, "Sample 0 has no future"),
        ("write_cods", {"answer": "red"}, {}, "is a question"),
        ("write_cods", {}, {"episodes": [1, 2]}, "2 episodes for 1"),
        ("write_cods", {}, {"batch": 0}, "batch is 0"),
        ("decoded_paths", {}, {"cods": []}, "0 CoDs for 1"),
        ("attention_maps", {}, {"layers": [2]}, "0 to 1"),
    ],
)
def test_bad_input_is_refused(thinker, make_sample, analysis, changes, options, message):
    with pytest.raises(ValueError, match=message):
        getattr(probes, analysis)(thinker, [make_sample(**changes)], **options)
