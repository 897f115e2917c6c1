import numpy as np
import pytest

from motion_tokenizer import MotionTokenizer


@pytest.fixture(scope="session")
def make_motion():
    def make(count, steps, channels, seed=0):
        """Wrist deltas of smooth one-second motions of about 10 cm and 0.3 rad, with a little sensor noise."""
        random = np.random.default_rng(seed)
        time = (np.arange(steps) + 0.5) / steps
        powers = np.polynomial.legendre.legvander(2 * time - 1, 3) / [1, 2, 4, 8]
        velocity = powers @ random.normal(size=(count, 4, channels)) + random.normal(
            0, 0.02, (count, steps, 1)
        )
        return velocity / steps * np.resize([0.06] * 3 + [0.18] * 3, channels)

    return make


@pytest.fixture(scope="session")
def default():
    return MotionTokenizer.default()


@pytest.fixture(scope="session")
def fitted(make_motion):
    windows = [*make_motion(20, 5, 6), *make_motion(20, 15, 6), *make_motion(10, 30, 12)]
    return MotionTokenizer.fit(windows, tolerance=0.004, rotation_tolerance=0.02, vocab_size=256)
