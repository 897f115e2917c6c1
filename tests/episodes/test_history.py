import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from thinkworld_episodes import history_indices


def by_definition(ticks, now, period, limit):
    """In whole ticks, so that nothing rounds."""
    before = [i for i, tick in enumerate(ticks) if tick < now]
    picked = {min(before, key=lambda i: abs(ticks[i] - point)) for point in range(0, now, period) if before}
    return sorted(picked)[max(0, len(picked) - limit) :]


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.sets(st.integers(0, 400), max_size=40), st.integers(0, 420), st.integers(1, 60), st.integers(0, 17))
def test_matches_the_definition(ticks, now, period, limit):
    ticks = sorted(ticks)
    picked = history_indices([tick / 30 for tick in ticks], now / 30, 30 / period, limit)
    assert picked == by_definition(ticks, now, period, limit)


def test_the_papers_history():
    times = np.arange(1000) / 30
    assert history_indices(times, 0, 2, 16) == []
    assert history_indices(times, 1.0, 2, 16) == [0, 15]
    assert history_indices(times, 31 / 30, 2, 16) == [0, 15, 30]
    assert history_indices(times, 20, 2, 16) == list(range(360, 600, 15))


def test_a_robot_that_was_called_on_the_grid_gets_the_frames_of_training():
    times = np.arange(300) / 30
    seen = times[:200:5]
    assert (
        seen[history_indices(seen, times[200], 2, 16)].tolist()
        == times[history_indices(times, times[200], 2, 16)].tolist()
    )


def test_cost_grows_with_neither_length_nor_gaps():
    class Counted:
        reads = 0

        def __len__(self):
            return 10**9

        def __getitem__(self, index):
            self.reads += 1
            return index * 1000.0

    times = Counted()
    assert history_indices(times, 1e12, 2, 16) == list(range(10**9 - 16, 10**9))
    assert times.reads < 2000


def test_a_rate_of_zero_is_refused():
    with pytest.raises(ValueError, match="positive"):
        history_indices([0.0], 1, 0, 16)
