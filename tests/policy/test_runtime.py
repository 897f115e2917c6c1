from dataclasses import replace

import numpy as np
import pytest
import torch

from thinkworld_policy import Policy, collate


def test_actions_are_the_experts_sample_in_native_units(model, make_sample):
    sample = make_sample()
    batch = collate([model.processor.example(sample, 0)], 32)
    noise = torch.from_numpy(np.random.default_rng(7).standard_normal((1, 4, 32), dtype=np.float32))
    context = model.read(batch.prompts)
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


PICTURE = np.zeros((32, 32, 3), np.uint8)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"images": {"wrist": PICTURE}}, "trained with"),
        ({"images": {"front": PICTURE, "wirst": PICTURE}}, "wirst"),
        ({"images": {"front": PICTURE / 255}}, "uint8"),
        ({"images": {"front": PICTURE.T}}, r"\[3, 32, 32\]"),
        ({"state": None}, "no state"),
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
