import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cod_rl import advantages, flat_share


def test_both_steps_by_hand():
    # Within groups: (-1, 0, 1) and (0, 0, 0). Those six have a sample deviation of sqrt(2 / 5).
    rewards = torch.tensor([[1.0, 2, 3], [5, 5, 5]])
    torch.testing.assert_close(advantages(rewards), torch.tensor([[-1.0, 0, 1], [0, 0, 0]]) / 0.4**0.5)
    assert flat_share(rewards) == 0.5


@settings(derandomize=True, max_examples=20, deadline=None)
@given(st.integers(0, 10**6), st.integers(1, 6), st.integers(2, 8), st.sampled_from([1e-6, 0.02, 10]))
def test_matches_float64_numpy(seed, batch, group, spread):
    rewards = np.random.default_rng(seed).normal(0.7, spread, (batch, group)).astype(np.float32)
    x = rewards.astype(np.float64)
    x = (x - x.mean(axis=1, keepdims=True)) / (x.std(axis=1, ddof=1, keepdims=True) + 1e-6)
    expected = (x - x.mean()) / (x.std(ddof=1) + 1e-6)
    np.testing.assert_allclose(advantages(torch.from_numpy(rewards)), expected, atol=1e-5)


@pytest.mark.parametrize("group", [3, 4, 7])
def test_rounding_never_turns_flat_groups_into_a_signal(group):
    assert not advantages(torch.linspace(0.1, 0.9, 50)[:, None].expand(-1, group)).any()


def test_the_batch_step_spans_ranks_even_an_empty_one():
    rewards = torch.tensor([[0.1, 0.5, 0.2], [0.3, 0.3, 0.3], [0.9, 0.8, 0.1]])
    ranks, sent = rewards.split([2, 1, 0]), []
    for rank in ranks:
        advantages(rank, lambda local: sent.append(local) or local)
    together = torch.cat([advantages(rank, lambda _: torch.cat(sent)) for rank in ranks])
    torch.testing.assert_close(together, advantages(rewards))
    assert not torch.allclose(advantages(ranks[0]), together[:2])


@pytest.mark.parametrize(
    ("rewards", "message"),
    [([[1.0], [2.0]], "2 or more"), ([1.0, 2.0], "batch, candidates"), ([[1.0, np.nan]], "NaN")],
)
def test_bad_rewards_are_refused(rewards, message):
    with pytest.raises(ValueError, match=message):
        advantages(torch.tensor(rewards))
