"""FAST folders, against `tokenizers` and scipy used as FAST uses them."""

import json
import pickle
import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.fft import dct, idct
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from motion_tokenizer import MotionTokenizer

quick = settings(derandomize=True, max_examples=150, deadline=None, database=None)
# What the word pattern treats specially, and characters of one to three bytes.
AWKWARD = " \t\n\x1c\x85\xa0'stmdrevl09!\xb2\xd7\u0162\u0163\u0301\u0660\u2003\u4e00"


def write_fast(folder, texts, min_token, alphabet):
    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer, bpe.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    bpe.train_from_iterator(
        texts, trainers.BpeTrainer(vocab_size=700, initial_alphabet=alphabet, show_progress=False)
    )
    bpe.save(str(folder / "tokenizer.json"))
    (folder / "processor_config.json").write_text(json.dumps({"scale": 10, "min_token": min_token}))
    return folder


def actions(count, steps=12, channels=4, seed=0):
    return np.tanh(np.cumsum(np.random.default_rng(seed).normal(0, 0.2, (count, steps, channels)), axis=1))


def as_text(windows, min_token):
    codes = np.around(dct(windows, axis=1, norm="ortho") * 10) - min_token
    return ["".join(map(chr, row.ravel().astype(int))) for row in codes]


def assert_same_as_fast(folder, tokenizer, windows):
    bpe = Tokenizer.from_file(str(folder / "tokenizer.json"))
    min_token = json.loads((folder / "processor_config.json").read_text())["min_token"]
    _, steps, channels = windows.shape
    ids = [bpe.encode(text).ids for text in as_text(windows, min_token)]
    assert tokenizer(windows) == ids
    for sequence, decoded in zip(
        ids, tokenizer.decode(ids, time_horizon=steps, action_dim=channels), strict=True
    ):
        codes = np.array(list(map(ord, bpe.decode(sequence)))).reshape(steps, channels) + min_token
        np.testing.assert_array_equal(decoded, idct(codes / 10, axis=0, norm="ortho"))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    random = np.random.default_rng(0)
    texts = as_text(actions(300), -354) + ["".join(random.choice(list(AWKWARD), 40)) for _ in range(200)]
    return write_fast(tmp_path_factory.mktemp("fast"), texts, -354, pre_tokenizers.ByteLevel.alphabet())


@pytest.fixture(scope="module")
def fast(folder):
    return MotionTokenizer.from_pretrained(folder)


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.float16, np.int64])
def test_ids_and_values_are_exactly_fasts(folder, fast, dtype):
    assert_same_as_fast(folder, fast, (2 * actions(100, seed=1)).astype(dtype))
    # Coefficients that fall halfway between two steps.
    assert_same_as_fast(
        folder, fast, np.tile(np.arange(-40, 40)[:, None, None] / 40, (1, 4, 2)).astype(dtype)
    )


@quick
@given(st.text(AWKWARD, min_size=1, max_size=30))
def test_words_are_cut_as_fast_cuts_them(folder, fast, text):
    assert_same_as_fast(folder, fast, np.array([[[(ord(character) - 354) / 10 for character in text]]]))


def test_the_published_vocabulary(samples):
    folder = samples / "fast_tokenizer"
    published = MotionTokenizer.from_pretrained(folder)
    assert published.vocab_size == 2048
    for steps, channels, gain in [
        (50, 14, 1),
        (15, 7, 1),
        (50, 32, 0.02),
        (1, 1, 30),
        (30, 8, 5),
        (20, 7, 0),
    ]:
        windows = gain * actions(30, steps, channels)
        assert_same_as_fast(folder, published, windows)
        assert_same_as_fast(folder, published, np.pad(windows, [(0, 0), (0, 0), (0, 18)]).astype(np.float32))


def test_code_that_decodes_by_hand_finds_fasts_attributes(folder, fast, default):
    bpe = Tokenizer.from_file(str(folder / "tokenizer.json"))
    assert (fast.scale, fast.min_token) == (10, -354)
    for ids in np.random.default_rng(0).integers(fast.vocab_size, size=(20, 8)):
        assert fast.bpe_tokenizer.decode(ids) == bpe.decode(ids.tolist())
    assert not hasattr(default, "bpe_tokenizer")


def test_what_fast_would_clamp_is_refused(fast):
    with pytest.raises(ValueError, match=r"window 1 .* would clamp"):
        fast.encode([[[0.0]], [[-35.5]]])
    with pytest.raises(ValueError, match=r"window 0 .* would lose"):
        fast.encode([[[1e4]]])


def test_a_vocabulary_from_fasts_own_fit_lacks_bytes_that_fast_would_drop(tmp_path):
    windows = actions(100)
    folder = write_fast(tmp_path, as_text(windows, -35), -35, [chr(code) for code in range(71)])
    tokenizer = MotionTokenizer.from_pretrained(folder)
    assert_same_as_fast(folder, tokenizer, windows)
    with pytest.raises(ValueError, match="would lose"):
        tokenizer.encode([[[6.0]]])


def test_what_fast_would_decode_to_zeros_is_refused(fast):
    [ids] = fast.encode(actions(1))
    for wrong in (ids[:-1], ids[1:], ids + ids, []):
        assert not fast.is_valid(wrong, steps=12, channels=4)
        with pytest.raises(ValueError, match=r"sequence 0 (holds|splits)"):
            fast.decode([wrong], steps=12, channels=4)


@quick
@given(
    st.lists(st.sampled_from(b"a\x80\x8f\x90\x9f\xa0\xbf\xc1\xc2\xe0\xed\xef\xf0\xf4\xf5\xff"), max_size=5)
)
def test_bytes_decode_exactly_when_they_are_utf8(fast, data):
    ids = [fast._codec._bytes.index(bytes([byte])) for byte in data]
    text = bytes(data).decode(errors="surrogateescape")
    is_utf8 = bool(text) and not any(0xDC80 <= ord(character) <= 0xDCFF for character in text)
    for channels in range(1, 6):
        assert fast.is_valid(ids, steps=1, channels=channels) == (is_utf8 and channels == len(text))
        if is_utf8 and channels == len(text):
            codes = fast.decode([ids], steps=1, channels=channels).ravel() * 10 + 354
            np.testing.assert_allclose(codes, list(map(ord, text)))
        else:
            with pytest.raises(ValueError, match="sequence 0"):
                fast.decode([ids], steps=1, channels=channels)


def test_sampling_under_the_mask_always_ends_in_a_sequence_that_decodes(fast):
    random, shape = np.random.default_rng(0), {"steps": 4, "channels": 3}
    for _ in range(20):
        ids = []
        while (mask := fast.allowed_next(ids, **shape)).any():
            assert not fast.is_valid(ids, **shape)
            ids.append(random.choice(np.flatnonzero(mask)))
        assert np.isfinite(fast.decode([ids], **shape)).all()
    [ids] = fast.encode(actions(1, 4, 3))
    assert all(fast.allowed_next(ids[:end], **shape)[ids[end]] for end in range(len(ids)))


def test_it_survives_saving_and_pickling_and_leaves_a_models_tokenizer_alone(folder, fast, tmp_path):
    (tmp_path / "tokenizer.json").write_text("the language model's")
    fast.save_pretrained(tmp_path)
    assert (tmp_path / "tokenizer.json").read_text() == "the language model's"
    for copy in (MotionTokenizer.from_pretrained(tmp_path), pickle.loads(pickle.dumps(fast))):
        assert_same_as_fast(folder, copy, actions(5))


def test_a_stored_shape_and_a_tokenizer_subfolder_are_used(folder, fast, tmp_path):
    (tmp_path / "bpe_tokenizer").mkdir()
    shutil.copy(folder / "tokenizer.json", tmp_path / "bpe_tokenizer")
    config = {"scale": 10, "min_token": -354, "time_horizon": 12, "action_dim": 4}
    (tmp_path / "processor_config.json").write_text(json.dumps(config))
    assert MotionTokenizer.from_pretrained(tmp_path).decode(fast(actions(2))).shape == (2, 12, 4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda stored: stored.update(normalizer={"type": "NFC"}), "normalizer"),
        (lambda stored: stored["pre_tokenizer"].update(add_prefix_space=True), "add_prefix_space"),
        (lambda stored: stored["model"]["merges"].reverse(), "earlier ones"),
        (lambda stored: stored["model"]["vocab"].pop("!"), "consecutive"),
    ],
)
def test_a_file_whose_ids_we_would_not_match_is_refused(folder, tmp_path, change, message):
    stored = json.loads((folder / "tokenizer.json").read_bytes())
    change(stored)
    (tmp_path / "tokenizer.json").write_text(json.dumps(stored))
    shutil.copy(folder / "processor_config.json", tmp_path)
    with pytest.raises(ValueError, match=message):
        MotionTokenizer.from_pretrained(tmp_path)
