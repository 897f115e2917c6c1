import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.fft import dct, idct
from tokenizers import ByteLevelBPETokenizer

from motion_tokenizer import InputError, MotionTokenizer, path_errors, wrist_deltas
from motion_tokenizer.coding import alphabet
from motion_tokenizer.fitting import corpus


def mean_length(ids):
    return np.mean([len(sequence) for sequence in ids])


def joint_chunks(count, seed):
    """Six joints far from zero, and a gripper that snaps between 0 and 100."""
    random = np.random.default_rng(seed)
    joints = np.arange(6) + np.cumsum(np.cumsum(random.normal(0, 0.002, (count, 20, 6)), axis=1), axis=1)
    gripper = 100.0 * (np.arange(20) > random.integers(40, size=(count, 1)))
    return np.dstack([joints, gripper])


def test_a_fit_is_deterministic_and_takes_any_iterable(make_motion):
    windows = make_motion(30, 10, 6)
    first, second = (MotionTokenizer.fit(each, vocab_size=256) for each in (windows, iter(windows.tolist())))
    assert first._codec.tokens == second._codec.tokens


def test_merged_tokens_shorten_unseen_motion(fitted, make_motion):
    plain = MotionTokenizer.fit(make_motion(1, 15, 6), 0.004, 0.02, vocab_size=alphabet.SIZE)
    unseen = make_motion(100, 15, 6, seed=5)
    assert mean_length(fitted.encode(unseen)) < 0.75 * mean_length(plain.encode(unseen))


@pytest.mark.parametrize("still", [slice(3, 6), slice(0, 6)], ids=["no rotation", "no motion"])
def test_plain_data_fills_the_vocabulary_and_unseen_rotation_still_round_trips(make_motion, still):
    windows, unseen = make_motion(24, 3, 6), make_motion(24, 50, 12, seed=1)
    windows[..., still] = 0
    tokenizer = MotionTokenizer.fit(windows)
    assert tokenizer.vocab_size == len(set(tokenizer._codec.tokens)) == 2048
    assert not tokenizer.decode(tokenizer.encode(windows), steps=3, channels=6)[..., still].any()
    metres, radians = path_errors(unseen, tokenizer.decode(tokenizer.encode(unseen), steps=50, channels=12))
    assert metres.max() <= 0.003
    assert radians.max() <= tokenizer.budget.rotation_tolerance == pytest.approx(0.00674, abs=1e-5)


@pytest.mark.parametrize(("channels", "kind"), [(7, None), (6, "values"), (1, None)])
def test_other_chunks_are_held_to_the_error_of_their_values(channels, kind):
    tokenizer = MotionTokenizer.fit(joint_chunks(20, 0)[..., :channels], 0.01, vocab_size=256, kind=kind)
    unseen = joint_chunks(50, 1)[..., :channels]
    decoded = tokenizer.decode(tokenizer.encode(unseen), steps=20, channels=channels)
    errors = np.sqrt(np.square(decoded - unseen).mean(axis=(1, 2)))
    assert tokenizer.budget.kind == "values"
    assert 0.004 < errors.mean() < errors.max() <= 0.01


@pytest.mark.parametrize("arms", [1, 2])
@pytest.mark.parametrize("unit", [1, 180 / np.pi, 4096 / (2 * np.pi)], ids=["radians", "degrees", "ticks"])
def test_joint_positions_are_not_taken_for_wrist_deltas(arms, unit):
    with pytest.raises(InputError, match="kind='values'"):
        MotionTokenizer.fit(unit * np.tile(joint_chunks(20, 0)[..., :6], arms), 0.005, vocab_size=128)


@pytest.fixture(scope="module")
def guessed(make_motion):
    return MotionTokenizer.fit(make_motion(10, 15, 6), 0.005, vocab_size=128)


@settings(derandomize=True, max_examples=30, deadline=None)
@given(st.integers(1, 60), st.sampled_from([6, 12]), st.floats(-3, 0), st.sampled_from([0, 0.1, 2]))
def test_a_guessed_kind_holds_the_budget_of_both_kinds(guessed, steps, channels, log_spread, offset):
    windows = np.random.default_rng(steps).normal(offset, 10**log_spread, (20, steps, channels))
    decoded = guessed.decode(guessed.encode(windows), steps=steps, channels=channels)
    metres, radians = path_errors(windows, decoded)
    assert metres.max() <= 0.005 and radians.max() <= guessed.budget.rotation_tolerance
    assert np.sqrt(np.square(decoded - windows).mean(axis=(1, 2))).max() <= 0.005


def test_a_guess_costs_smooth_wrist_motion_nothing(guessed, make_motion):
    stated = MotionTokenizer.fit(make_motion(10, 15, 6), 0.005, vocab_size=128, kind="wrist")
    unseen = make_motion(50, 30, 12, seed=1)
    assert stated.budget.value_tolerance is None
    assert guessed.encode(unseen) == stated.encode(unseen)


def test_each_channel_may_have_its_own_tolerance():
    tolerances = [0.005] * 6 + [2]
    tokenizer = MotionTokenizer.fit(joint_chunks(20, 0), tolerances, vocab_size=256)
    unseen = joint_chunks(50, 1)
    errors = np.sqrt(
        np.square(tokenizer.decode(tokenizer(unseen), steps=20, channels=7) - unseen).mean(axis=1)
    )
    assert (errors <= tolerances).all()
    assert (errors.max(axis=0) > 0.5 * np.array(tolerances)).all()
    with pytest.raises(ValueError, match="7 tolerances but 6 channels"):
        tokenizer.encode(unseen[..., :6])


def test_a_long_stream_is_sampled_evenly_in_bounded_memory(monkeypatch):
    monkeypatch.setattr(corpus, "MAX_NUMBERS", 400 * corpus.MIN_WINDOW_COST)
    stream = (np.full((steps, 6), index) for steps in (3, 4) for index in range(4000))
    for windows, seen in corpus.sample_by_shape(stream):
        assert (len(windows), seen) == (201, 4000)
        assert windows.mean() == pytest.approx(2000, abs=250)


@pytest.mark.parametrize(
    ("windows", "options", "message"),
    [
        ([], {}, "no windows"),
        (None, {}, "give a list"),
        (np.zeros((15, 6)), {}, r"window 0 has shape \(6,\)"),
        ([np.zeros((5, 6)), np.full((5, 6), np.nan)], {}, "window 1 holds NaN"),
        (np.full((2, 5, 6), 1e9), {"kind": "wrist"}, "too large"),
        (np.zeros((2, 5, 6)), {"tolerance": 0}, "positive"),
        (np.zeros((2, 5, 6)), {"tolerance": "3 mm"}, "give numbers"),
        (np.zeros((2, 5, 6)), {"rotation_tolerance": np.nan}, "positive"),
        (np.zeros((2, 5, 6)), {"vocab_size": 16}, "vocab_size is 16"),
        (np.zeros((2, 5, 6)), {"kind": "joints"}, "'wrist' or 'values'"),
        (np.zeros((2, 5, 7)), {"rotation_tolerance": 0.01}, "6 or 12 channels"),
        ([np.zeros((5, 6)), np.zeros((5, 7))], {}, "pass kind"),
        (np.zeros((2, 5, 6)), {"rotation_tolerance": 0.01, "kind": "values"}, "is for wrist deltas"),
    ],
)
def test_a_bad_fit_names_its_cause(windows, options, message):
    with pytest.raises(ValueError, match=message):
        MotionTokenizer.fit(windows, **options)


def test_held_out_droid_takes_far_fewer_tokens_than_under_fast_at_less_error(samples):
    stored = np.load(samples / "trajectories/droid_15hz.npz")
    episodes = [
        np.array([wrist_deltas(poses[start : start + 16]) for start in range(len(poses) - 15)])
        for poses in np.split(stored["pose"], stored["offsets"][1:-1])
    ]
    training, unseen = np.concatenate(episodes[:8]), np.concatenate(episodes[8:])
    ours = MotionTokenizer.fit(training, tolerance=0.0045)
    ids = ours.encode(unseen)

    step_sizes = np.repeat([0.3448, 0.9119], 3) / 140
    seen, rounded = (np.rint(dct(each, axis=1, norm="ortho") / step_sizes) for each in (training, unseen))
    # Zero lands in the middle of a long run of letters, FAST's best case.
    texts = [["".join(chr(0x1E0 + int(c)) for c in row.flat) for row in each] for each in (seen, rounded)]
    bpe = ByteLevelBPETokenizer()
    bpe.train_from_iterator(texts[0], vocab_size=2048, show_progress=False)

    our_errors = np.square(path_errors(unseen, ours.decode(ids, steps=15, channels=6))).mean(axis=1)
    fast_errors = np.square(path_errors(unseen, idct(rounded * step_sizes, axis=1, norm="ortho"))).mean(
        axis=1
    )
    assert (our_errors < fast_errors).all()
    assert mean_length(ids) < mean_length(bpe.encode(text).ids for text in texts[1]) / 1.5


def test_digits_rise_in_even_steps_through_zero(fitted):
    first = fitted.decode([[digit] for digit in fitted.digits], steps=4, channels=6).sum(axis=1)
    np.testing.assert_allclose(first[:, 0] / first[-1, 0], np.linspace(-1, 1, 31), atol=1e-6)
    assert first[-1, 0] > 0 and not first[:, 1:].any()
