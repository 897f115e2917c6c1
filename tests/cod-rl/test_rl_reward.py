import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.distance import cosine

from cod_rl import motion_weights, penalize_malformed, world_reward


def at_cosine(cosines):
    """Features with these cosines to (1, 0)."""
    cosines = torch.tensor(cosines)
    return torch.stack([cosines, (1 - cosines**2).sqrt()], dim=-1)


def test_weights_and_reward_by_hand():
    # The changes are 0, 0.1, ..., 1: their median is 0.5 and their 90th percentile 0.9.
    future, current = at_cosine([[1.0] * 11]), at_cosine([[1 - i / 10 for i in range(11)]])
    weights = [0.2] * 6 + [0.4, 0.6, 0.8, 1, 1]
    torch.testing.assert_close(motion_weights(future, current), torch.tensor([weights]))
    imagined = at_cosine([[[1.0] * 6 + [0.0] * 5, [0.0] * 6 + [1.0] * 5]])
    expected = torch.tensor([[(6 / 11 + 1.2 / 5) / 2, (5 / 11 + 3.8 / 5) / 2]])
    torch.testing.assert_close(world_reward(7 * imagined, 0.01 * future, current), expected)


@pytest.mark.parametrize(("change", "expected"), [(0.0, 0.5), (0.0009, 0.5), (0.003, (0.5 + 1 / 1.2) / 2)])
def test_a_nearly_static_scene_is_weighted_evenly(change, expected):
    reward = world_reward(at_cosine([[[0.0, 1.0]]]), at_cosine([[1.0, 1.0]]), at_cosine([[1.0, 1 - change]]))
    assert reward.item() == pytest.approx(expected)


@settings(derandomize=True, max_examples=20, deadline=None)
@given(st.integers(0, 10**6), st.integers(1, 12))
def test_reward_matches_numpy_on_the_valid_patches(seed, patches):
    random = np.random.default_rng(seed)
    imagined = random.normal(size=(2, 3, patches, 5))
    future, current = random.normal(size=(2, 2, patches, 5))
    valid = random.random((2, patches)) < 0.7
    future[~valid] = np.nan
    expected = np.zeros((2, 3))
    for b in np.flatnonzero(valid.any(axis=1)):
        kept = np.flatnonzero(valid[b])
        change = [cosine(current[b, p], future[b, p]) for p in kept]
        low, high = np.percentile(change, [50, 90])
        weights = np.interp(change, [low, high], [0.2, 1]) if high - low >= 1e-3 else None
        s = np.array([[1 - cosine(z[p], future[b, p]) for p in kept] for z in imagined[b]])
        expected[b] = (s.mean(axis=1) + np.average(s, axis=1, weights=weights)) / 2
    found = world_reward(*map(torch.from_numpy, (imagined, future, current, valid)))
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_reward_is_fp32_for_bf16_features_under_autocast():
    torch.manual_seed(0)
    features = [torch.randn(shape).bfloat16() for shape in ((2, 4, 9, 64), (2, 9, 64), (2, 9, 64))]
    with torch.autocast("cpu", torch.bfloat16):
        reward = world_reward(*features, torch.tensor([True, False]))
    assert torch.equal(reward[0], world_reward(*(x.float() for x in features))[0])
    assert not reward[1].any()


def test_malformed_candidates_fall_below_the_lowest_similarity_of_their_group():
    nan = math.nan
    rewards = torch.tensor([[0.7, 0.9, 0.6], [0.7, 0.4, 0.6], [0.3, 0.2, 0.1], [0.5, nan, 0.6], [nan] * 3])
    well_formed = torch.tensor([[1, 0, 1], [1, 0, 0], [0, 0, 0], [1, 0, 1], [0, 0, 0]]).bool()
    expected = [[0.7, 0.55, 0.6], [0.7, 0.35, 0.35], [0.05] * 3, [0.5, 0.45, 0.6], [-0.05] * 3]
    torch.testing.assert_close(penalize_malformed(rewards, well_formed), torch.tensor(expected))


@pytest.mark.parametrize(
    "shapes",
    [
        ((2, 9, 5), (2, 9, 5), (2, 9, 5)),
        ((2, 4, 9, 5), (1, 9, 5), (1, 9, 5)),
        ((2, 4, 9, 5), (2, 9, 5), (9, 5)),
    ],
)
def test_shapes_that_would_broadcast_are_refused(shapes):
    with pytest.raises(ValueError, match="must"):
        world_reward(*map(torch.ones, shapes))


def test_a_large_batch_scores_as_its_samples_do_alone():
    torch.manual_seed(0)
    imagined, (future, current) = torch.randn(7, 4, 196, 400), torch.randn(2, 7, 196, 400)
    alone = [world_reward(imagined[[i]], future[[i]], current[[i]]) for i in range(7)]
    torch.testing.assert_close(world_reward(imagined, future, current), torch.cat(alone), atol=1e-7, rtol=0)
