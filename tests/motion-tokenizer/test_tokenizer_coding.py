import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy.fft import idct

from motion_tokenizer import ErrorBudget, MotionTokenizer, path_errors
from motion_tokenizer.coding import alphabet
from motion_tokenizer.coding.codec import BudgetCodec
from motion_tokenizer.coding.quantiser import Quantiser

quick = settings(derandomize=True, max_examples=60, deadline=None, database=None)


def round_trip(tokenizer, windows):
    return tokenizer.decode(tokenizer.encode(windows), steps=windows.shape[1], channels=windows.shape[2])


def assert_within_budget(tokenizer, windows):
    metres, radians = path_errors(windows, round_trip(tokenizer, windows))
    assert metres.max() <= tokenizer.budget.tolerance
    assert radians.max() <= tokenizer.budget.rotation_tolerance


def test_ids_worked_out_by_hand():
    """With one step a coefficient is the value. Ids 0-30 are the digits, 35 is +31 and 71 is finer by root 2."""
    tokenizer = MotionTokenizer(
        BudgetCodec(Quantiser(ErrorBudget("values", 1.0), 1.0, {}), [bytes([18, 11])])
    )
    assert tokenizer.encode([[3, -4, 0, 36, 0]]) == [[alphabet.SIZE, 15, 35, 20]]
    np.testing.assert_allclose(tokenizer.decode([[71, 17]], steps=1, channels=2), [[[np.sqrt(2), 0]]])


@pytest.mark.parametrize("steps", [1, 3, 5, 15, 30, 50, 200])
@pytest.mark.parametrize("channels", [6, 12])
def test_every_window_is_within_the_budget(default, fitted, make_motion, steps, channels):
    smooth = make_motion(40, steps, channels, seed=1)
    noise = np.random.default_rng(2).normal(size=(10, steps, channels))
    for windows in (smooth, 0.02 * smooth, 1000 * smooth, 0.002 * noise, noise):
        assert_within_budget(default, windows)
        assert_within_budget(fitted, windows)


@quick
@given(arrays(float, st.tuples(st.just(1), st.integers(1, 20), st.just(6)), elements=st.floats(-2, 2)))
def test_any_window_is_within_the_budget(default, windows):
    assert_within_budget(default, windows)


def test_the_longest_window_with_the_worst_rounding_fits(default):
    layout = default._codec.quantiser.layout(1024, 6)
    halfway = np.full((1024, 6), 0.5 / alphabet.FINENESS[-1] + 1 / 16) * layout.step_sizes[:6]
    assert_within_budget(default, (layout.synthesis @ halfway)[None])


@pytest.mark.parametrize("size", [1e5, 1e20, 1e300])
def test_motion_too_large_to_write_is_refused(default, make_motion, size):
    windows = make_motion(900, 15, 6)
    windows[800] = size
    with pytest.raises(ValueError, match="window 800 is too large"):
        default.encode(windows)


def test_no_motion_is_the_empty_sequence(default):
    assert default.encode(np.zeros((1, 15, 6))) == [[]]
    assert default.is_valid([], steps=15, channels=6)
    assert not default.decode([[]], steps=15, channels=6).any()
    assert default.decode(default.encode(np.zeros((0, 15, 6))), steps=15, channels=6).shape == (0, 15, 6)


def test_each_token_brings_the_prefix_closer(default, make_motion):
    for window in make_motion(20, 30, 12):
        [ids] = default.encode(window)
        decoded = default.decode([ids[:end] for end in range(len(ids) + 1)], steps=30, channels=12)
        errors = np.array(path_errors(np.broadcast_to(window, decoded.shape), decoded))
        assert (np.diff(errors) <= 1e-12).all()
        assert errors[0, 3 * len(ids) // 4] < 0.25 * errors[0, 0]


def test_the_first_coefficients_draw_the_best_path_that_the_first_cosines_can(default, make_motion):
    [window], layout = make_motion(1, 15, 6), default._codec.quantiser.layout(15, 6)
    paths = np.cumsum(idct(np.eye(15), axis=0, norm="ortho")[:, :3], axis=0)
    best = paths @ np.linalg.lstsq(paths, np.cumsum(window, axis=0))[0]
    np.testing.assert_allclose(np.cumsum(layout.synthesis[:, :3] @ layout.analysis[:3] @ window, 0), best)


def test_tokens_mean_about_the_same_motion_at_any_rate(default, make_motion):
    windows = make_motion(20, 30, 6)
    slower = default.decode(default.encode(windows), steps=15, channels=6)
    metres, _ = path_errors(windows.reshape(20, 15, 2, 6).sum(axis=2), slower)
    assert metres.max() < 0.006


def test_batching_layout_and_container_do_not_change_the_result(default, make_motion):
    windows = make_motion(200, 30, 12).astype(np.float32)
    ids = default.encode(windows)
    assert ids == [default.encode(window)[0] for window in windows]
    assert ids == default(np.asfortranarray(windows, float)) == default.encode(windows.tolist())
    decoded = default.decode(ids, steps=30, channels=12)
    np.testing.assert_array_equal(default.decode(map(np.array, ids), time_horizon=30, action_dim=12), decoded)


@quick
@given(st.lists(st.integers(0, 255), max_size=14))
def test_is_valid_and_the_mask_agree_with_decode(fitted, ids):
    shape = {"steps": 3, "channels": 6}
    if not fitted.is_valid(ids, **shape):
        with pytest.raises(ValueError, match="coefficients but the window has 18"):
            fitted.decode([ids], **shape)
        with pytest.raises(ValueError, match="the prefix holds"):
            fitted.allowed_next(ids, **shape)
        return
    mask = fitted.allowed_next(ids, **shape)
    assert mask.tolist() == [fitted.is_valid([*ids, token], **shape) for token in range(256)]
    assert np.isfinite(
        fitted.decode([ids, *([*ids, token] for token in np.flatnonzero(mask))], **shape)
    ).all()


def test_sequences_nearly_always_survive_a_replaced_token(default, make_motion):
    random, valid = np.random.default_rng(0), []
    for ids in default.encode(make_motion(200, 15, 6)):
        ids[random.integers(len(ids))] = int(random.integers(default.vocab_size))
        valid.append(default.is_valid(ids, steps=15, channels=6))
    assert np.mean(valid) > 0.99


@pytest.mark.parametrize("token", [-1, 2048, 2**40, 1.5, "7", None, [3]])
def test_a_foreign_id_is_named(default, token):
    assert not default.is_valid([5, token], steps=15, channels=6)
    with pytest.raises(ValueError, match="sequence 1 holds the id"):
        default.decode([[5], [5, token]], steps=15, channels=6)


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        (np.zeros(6), r"shape \(6,\)"),
        (np.zeros((1, 1, 5, 6)), "give .n, steps, channels"),
        (np.zeros((1, 0, 6)), "0 steps"),
        (np.zeros((1, 2000, 6)), "1 to 1024 steps"),
        (np.zeros((1, 5, 7)), "6 or 12 channels, not 7"),
        ([np.zeros((5, 6)), np.zeros((4, 6))], "not one array"),
        (np.zeros((1, 5, 6), complex), "real numbers"),
        (np.where(np.arange(60).reshape(2, 5, 6) == 44, np.nan, 0), "window 1 .* NaN .* step 2, channel 2"),
        (np.full((1, 5, 6), -np.inf), "infinity"),
    ],
)
def test_a_bad_batch_names_its_cause(default, batch, message):
    with pytest.raises(ValueError, match=message):
        default.encode(batch)


def test_decode_needs_a_shape_and_a_list_of_sequences(default):
    ids = default.encode(np.full((5, 6), 0.01))
    with pytest.raises(ValueError, match="give steps and channels"):
        default.decode(ids)
    with pytest.raises(ValueError, match=r"such as \[ids\]"):
        default.decode(ids[0], steps=5, channels=6)
    with pytest.raises(ValueError, match="give a list"):
        default.decode(None, steps=5, channels=6)
