from dataclasses import replace

import numpy as np
import pytest
import torch

from thinkworld_policy import Policy, collate, motion_of, save_model
from thinkworld_policy.inference import weights


def test_actions_are_the_experts_sample_in_native_units(model, make_sample):
    sample = make_sample()
    batch = collate([model.processor.example(sample, 0)], 32)
    noise = torch.from_numpy(np.random.default_rng(7).standard_normal((1, 4, 32), dtype=np.float32))
    context = model.prefill(batch.prompts)
    chunk = model.expert.sample(context.keys, context.values, noise, batch.action_mask)[0, :, :2].clamp(-1, 1)
    expected = chunk.numpy() * (50, 0.5) + (150, 0.5)
    np.testing.assert_allclose(
        Policy(model, seed=7).infer(sample.observation), expected, rtol=1e-5, atol=1e-5
    )


def test_history_is_kept_until_reset(model, make_sample):
    first, second = (make_sample(seed, history=0).observation for seed in (0, 1))
    policy, stateless = Policy(model), Policy(model)
    opening = policy.infer(first)
    stateless.infer(second)
    expected = stateless.infer(replace(second, history=(first.images["front"].copy(),)))
    first.images["front"][:] = 0  # A camera driver reuses its buffer.
    np.testing.assert_array_equal(policy.infer(second), expected)
    policy.reset()
    np.testing.assert_array_equal(policy.infer(make_sample(0, history=0).observation), opening)


def test_named_state_channels_may_come_in_any_order(model, make_sample):
    observation = replace(make_sample().observation, state=[0.5, 3, 1])
    named = replace(observation, state={"grip": 1, "shoulder": 0.5, "elbow": 3})
    np.testing.assert_array_equal(Policy(model).infer(named), Policy(model).infer(observation))


IMAGE = np.zeros((32, 32, 3), np.uint8)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"images": {"wrist": IMAGE}}, "trained with"),
        ({"images": {"front": IMAGE, "wirst": IMAGE}}, "wirst"),
        ({"images": {"front": IMAGE / 255}}, "uint8"),
        ({"images": {"front": IMAGE.T}}, r"\[3, 32, 32\]"),
        ({"state": None}, "no state"),
        ({"state": [0, [1, 2], 0]}, "one array"),
        ({"state": [500, 5000, 0]}, "other units"),
        ({"state": np.zeros(4)}, "needs 3 numbers"),
        ({"state": np.array([0, np.nan, 0])}, "elbow"),
        ({"state": {"shoulder": 0, "elbow": 0, "gripper": 0}}, "gripper"),
        ({"instruction": " "}, "instruction"),
        ({"instruction": "x y " * 2000}, "max_tokens"),
        ({"time": float("nan")}, "seconds"),
    ],
)
def test_a_bad_observation_is_refused_and_changes_nothing(model, make_sample, change, message):
    observation, policy = make_sample(history=0).observation, Policy(model)
    with pytest.raises(ValueError, match=message):
        policy.infer(replace(observation, **change))
    np.testing.assert_array_equal(policy.infer(observation), Policy(model).infer(observation))


def test_time_may_not_run_backwards(model, make_sample):
    observation, policy = make_sample(history=0).observation, Policy(model)
    policy.infer(replace(observation, time=3.0))
    with pytest.raises(ValueError, match=r"reset\(\)"):
        policy.infer(replace(observation, time=0.0))


def test_an_untrained_expert_does_not_act(make_model):
    model = make_model()
    with pytest.raises(ValueError, match="acts for arm"):
        Policy(model, "other")
    model.manifest = model.manifest.model_copy(update={"acts_for": ()})
    with pytest.raises(ValueError, match="untrained"):
        Policy(model)


def test_cached_history_features_change_nothing_and_stay_bounded(model, make_sample, monkeypatch):
    observations = [make_sample(seed, history=0).observation for seed in range(10)]
    policy, stateless = Policy(model), Policy(model)
    encoded, encode = [], policy._actor.encode_images
    monkeypatch.setattr(
        policy._actor, "encode_images", lambda images: encoded.extend(images) or encode(images)
    )
    for step, observation in enumerate(observations):
        history = tuple(earlier.images["front"] for earlier in observations[max(0, step - 4) : step])
        encoded.clear()
        np.testing.assert_array_equal(
            policy.infer(observation), stateless.infer(replace(observation, history=history))
        )
    assert [len(image.frames) for image in encoded] == [1, 1, 2], "the two views, and one new pair"
    assert len(policy._episodes[0]._features) == 3


def test_a_callers_own_history_may_be_overwritten_in_place(model, make_sample):
    observation, policy, fresh = make_sample().observation, Policy(model), Policy(model)
    policy.infer(observation)
    fresh.infer(make_sample().observation)
    observation.history[0][:] = 0
    copied = replace(observation, history=tuple(frame.copy() for frame in observation.history))
    np.testing.assert_array_equal(policy.infer(observation), fresh.infer(copied))


def test_a_batch_is_that_many_separate_episodes(model, make_sample):
    batched, singles = Policy(model), [Policy(model), Policy(model).fork()]
    for step in range(4):
        if step == 2:
            batched.reset(1)
            singles[1].reset()
        observations = [
            make_sample(10 * i + step, history=0, size=(48, 64 - 32 * i)).observation for i in (0, 1)
        ]
        expected = [policy.infer(o) for policy, o in zip(singles, observations, strict=True)]
        np.testing.assert_allclose(batched.infer_batch(observations), expected, rtol=1e-4, atol=1e-5)
    with pytest.raises(ValueError, match="1 observations for 2 episodes"):
        batched.infer(observations[0])


def test_committed_actions_are_kept(model, make_sample):
    observation, remaining = make_sample().observation, [[110, 0.25], [120, 0.5], [130, 0.75]]
    actions = Policy(model).infer(observation, remaining=remaining, committed=2)
    np.testing.assert_allclose(actions[:2], remaining[:2], rtol=1e-6)
    with pytest.raises(ValueError, match="remaining"):
        Policy(model).infer(observation, remaining=[[1, 2, 3]])


def test_the_whole_call_traces_as_one_graph_that_never_waits_for_the_device(make_model, make_sample):
    model = make_model(expert={"width": 16, "blocks": 1, "heads": 2, "mlp_width": 16, "euler_steps": 2})
    policy, calls, operations = Policy(model), [], []
    actor = policy._actor
    actor._act = lambda *arguments: calls.append(arguments) or actor.act(*arguments)
    policy.infer(make_sample(history=0).observation)
    pixels, slots = torch.zeros(2, 1, 3, 32, 32, dtype=torch.uint8), torch.arange(8)
    inputs, *rest = calls[0]

    def call(ids):
        return actor.act(model.backbone.embed(ids, model.backbone.encode_images(pixels), slots), *rest)

    def backend(graph, _):
        operations.extend(str(node.target) for node in graph.graph.nodes)
        return graph

    ids = torch.zeros(inputs.shape[1], dtype=torch.long)
    with torch.no_grad():
        torch.testing.assert_close(torch.compile(call, backend=backend, fullgraph=True)(ids), call(ids))
    assert len(operations) > 100
    assert not {"item", "tolist", "nonzero", "cpu"} & set(operations)


def test_images_are_shrunk_as_the_readers_shrank_them(make_model, make_sample):
    model, small = make_model(), make_sample(history=0, size=(16, 16)).observation
    large = replace(
        small, images={name: image.repeat(4, 0).repeat(4, 1) for name, image in small.images.items()}
    )
    expected = Policy(model).infer(small)
    assert not np.array_equal(Policy(model).infer(large), expected)
    model.manifest = model.manifest.model_copy(update={"max_side": 16})
    np.testing.assert_array_equal(Policy(model).infer(large), expected)


def test_a_fork_without_history_remembers_nothing(model, make_sample):
    first, second = (replace(make_sample(seed, history=0).observation, time=3 - seed) for seed in (0, 1))
    policy, other = Policy(model).fork(history=False), Policy(model).fork(history=False)
    policy.infer(first)
    other.infer(make_sample(2, history=0, size=(32, 32)).observation)
    np.testing.assert_array_equal(policy.infer(second), other.infer(second))


def test_imagining_loads_the_head_and_disturbs_no_action(make_model, make_sample, tmp_path):
    model = make_model()
    first, second, third = (make_sample(seed, history=0).observation for seed in range(3))
    with pytest.raises(ValueError, match="writes no CoD"):
        Policy(model).imagine(first)
    model.manifest = model.manifest.model_copy(update={"thinks": True})
    save_model(model, tmp_path / "checkpoint")
    policy = Policy.from_pretrained(tmp_path, device="cpu")
    undisturbed = policy.fork()

    for observation in first, second:
        before = policy.imagine(observation)
        np.testing.assert_array_equal(policy.infer(observation), undisturbed.infer(observation))
        np.testing.assert_array_equal(policy.imagine(observation).features, before.features)
    np.testing.assert_array_equal(policy.infer(third), undisturbed.infer(third))
    expected = Policy(model).imagine(replace(second, history=(first.images["front"],)))
    assert before.features.shape == (4, 8)
    np.testing.assert_allclose(before.features, expected.features, atol=1e-4)


def test_a_plan_is_the_decoded_cod(make_model, make_sample, monkeypatch):
    model, sample = make_model(), make_sample()
    model.manifest = model.manifest.model_copy(update={"thinks": True})
    assert Policy(model).imagine(sample.observation).wrist_path is None, "random weights write no valid CoD"

    vocabulary, cod = (
        model.processor.vocabulary,
        model.processor.motion_tokenizer.encode(motion_of(sample.wrists))[0],
    )
    script = iter([*(vocabulary.motions[token] for token in cod), vocabulary.end_think])
    monkeypatch.setattr(
        model, "next_log_probs", lambda _: torch.eye(len(vocabulary))[next(script)].log()[None, None]
    )
    plan = Policy(model).imagine(sample.observation)
    assert plan.tokens == tuple(cod)
    positions = sample.wrists.poses[..., :3]
    np.testing.assert_allclose(plan.wrist_path, positions - positions[0], atol=0.01)


def test_int8_weights_are_a_quarter_of_the_size_and_act_alike(model, make_sample, tmp_path):
    pytest.importorskip("torchao")
    observation = make_sample().observation
    save_model(model, tmp_path / "checkpoint")
    exact, rounded = (Policy.from_pretrained(tmp_path, precision=name) for name in ("fp32", "int8"))
    weight, original = (p.model.backbone.language.layers[0].mlp.up_proj.weight for p in (rounded, exact))
    assert weight.qdata.nbytes == original.nbytes / 4
    assert (weight.dequantize() - original).abs().max() <= original.abs().max() / 250
    np.testing.assert_allclose(rounded.infer(observation), exact.infer(observation), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    ("precision", "installed", "message"),
    [("int4", True, "one of auto"), ("fp8", True, "cpu cannot compute in FP8"), ("int8", False, r"\[8bit\]")],
)
def test_a_precision_that_cannot_be_had_is_refused(precision, installed, message, monkeypatch):
    monkeypatch.setattr(weights, "find_spec", lambda _: installed)
    with pytest.raises(ValueError, match=message):
        weights.float_type(precision, torch.device("cpu"), large=True)
