import json
import multiprocessing
import pickle
import subprocess
import sys

import huggingface_hub.constants
import numba
import numpy as np
import pytest

from motion_tokenizer import MotionTokenizer
from motion_tokenizer.coding import jit

FILE = "motion_tokenizer.json"


@pytest.mark.parametrize(("channels", "tolerance"), [(6, 0.002), (7, 0.002), (2, [0.001, 0.1])])
def test_saving_and_pickling_keep_ids_and_values(make_motion, tmp_path, channels, tolerance):
    windows = 0.1 + make_motion(5, 8, channels)
    tokenizer = MotionTokenizer.fit(windows, tolerance, vocab_size=128)
    tokenizer.save_pretrained(tmp_path / "new/folder")
    assert [path.name for path in (tmp_path / "new/folder").iterdir()] == [FILE]
    ids, shape = tokenizer.encode(windows), {"steps": 8, "channels": channels}
    for copy in (
        MotionTokenizer.from_pretrained(tmp_path / "new/folder"),
        pickle.loads(pickle.dumps(tokenizer)),
    ):
        assert (copy.budget, copy.vocab_size, copy.encode(windows)) == (tokenizer.budget, 128, ids)
        np.testing.assert_array_equal(copy.decode(ids, **shape), tokenizer.decode(ids, **shape))


def test_only_a_guessed_kind_needs_version_2(fitted, make_motion, tmp_path):
    fitted.save_pretrained(tmp_path)
    stored = json.loads((tmp_path / FILE).read_text())
    assert stored["version"] == 1
    assert stored["budget"] == {"kind": "wrist", "tolerance": 0.004, "rotation_tolerance": 0.02}
    MotionTokenizer.fit(make_motion(2, 4, 6), 0.002, vocab_size=90).save_pretrained(tmp_path)
    stored = json.loads((tmp_path / FILE).read_text())
    assert (stored["version"], stored["budget"]["value_tolerance"]) == (2, 0.002)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_again_by_an_editor_opens(fitted, tmp_path, encoding):
    fitted.save_pretrained(tmp_path)
    text = json.dumps(json.loads((tmp_path / FILE).read_text()), indent=2)
    (tmp_path / FILE).write_text(text, encoding=encoding, newline="\r\n")
    assert MotionTokenizer.from_pretrained(tmp_path)._codec.tokens == fitted._codec.tokens


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:200], "not a usable tokenizer"),
        (lambda text: "[" * 100_000, "not a usable tokenizer"),
        (lambda text: "[]", "no JSON object"),
        (lambda text: text.replace('"version":1', '"version":3'), "version 3 .* upgrade"),
        (lambda text: text.replace('"step"', '"stpe"'), "step"),
        (lambda text: text.replace('"tokens":[', '"tokens":[[1,200],'), "tokens.0.1"),
        (lambda text: text.replace('"tolerance":0.004', '"tolerance":-1'), "positive"),
        (lambda text: text.replace('"centres":{}', '"centres":{"6":[1]}'), "centre"),
    ],
)
def test_a_damaged_file_gets_one_line(fitted, tmp_path, damage, message):
    fitted.save_pretrained(tmp_path)
    (tmp_path / FILE).write_text(damage((tmp_path / FILE).read_text()))
    with pytest.raises(ValueError, match=message) as caught:
        MotionTokenizer.from_pretrained(tmp_path)
    assert FILE in str(caught.value) and "\n" not in str(caught.value)


def test_wrong_paths(fitted, tmp_path):
    (tmp_path / "file").touch()
    for name, message in [("", "holds neither"), ("missing", "not a folder"), ("file", "is a file")]:
        with pytest.raises(OSError, match=message):
            MotionTokenizer.from_pretrained(str(tmp_path / name))
    with pytest.raises(OSError, match="choose a writable folder"):
        fitted.save_pretrained(tmp_path / "file")


def test_a_hub_id_opens_through_the_hubs_cache(fitted, tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    repository = tmp_path / "models--lab--tokenizer"
    fitted.save_pretrained(repository / "snapshots" / ("a" * 40))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("a" * 40)
    assert MotionTokenizer.from_pretrained("lab/tokenizer").budget == fitted.budget
    with pytest.raises(OSError, match="the hub did not serve it"):
        MotionTokenizer.from_pretrained("lab/other")


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("method", sorted({"fork", "spawn"} & set(multiprocessing.get_all_start_methods())))
def test_workers_give_the_parents_ids(default, make_motion, method):
    windows = make_motion(4, 15, 6)
    expected = default.encode(windows)
    with multiprocessing.get_context(method).Pool(1) as pool:
        assert pool.apply_async(default.encode, [windows]).get(timeout=120) == expected


def test_loading_and_checking_ids_import_nothing_heavy():
    code = """
import sys, motion_tokenizer
tokenizer = motion_tokenizer.MotionTokenizer.default()
assert tokenizer.is_valid([1], steps=5, channels=6) and tokenizer.allowed_next([], steps=5, channels=6).any()
print(sorted({"numba", "scipy", "torch", "transformers", "huggingface_hub", "typer"} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


def test_loops_compile_where_no_cache_can_be_written(monkeypatch):
    def double(number):
        return 2 * number

    monkeypatch.setattr(numba.core.caching.CacheImpl, "_locator_classes", [])
    assert jit.compiled(double)(4) == 8
