"""What version 0.1.0 stored still opens, and still gives what it gave then.

`0.1.0/` was written by that version, and is never written again: `run/` by `thinkworld train recipe.toml` (its
report is left out), `snapshots/` at step 4 of that run's last stage, and `expected.json` by the calls below.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

from motion_tokenizer import MotionTokenizer
from thinkworld_policy import Observation, Policy, load_model, save_model
from thinkworld_trainer.cli import app

RELEASED = Path(__file__).with_name("0.1.0")
EXPECTED = json.loads((RELEASED / "expected.json").read_text())


def actions(source):
    """Four calls, so that there is a history, with a main view that `max_side` shrinks."""

    def picture(k, height, width):
        return (np.arange(height * width * 3).reshape(height, width, 3) * (7 + k) % 251).astype(np.uint8)

    policy = Policy.from_pretrained(source)
    images = [{"main": picture(k, 48, 64), "wrist": picture(k + 9, 32, 32)} for k in range(4)]
    return [policy.infer(Observation(images[k], "Reach the marker.", np.full(4, k / 4))) for k in range(4)]


@pytest.fixture
def train(tmp_path, monkeypatch):
    shutil.copytree(RELEASED, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return lambda: CliRunner().invoke(app, ["train", "recipe.toml", "--out", "run"], catch_exceptions=False)


def test_a_checkpoint_gives_the_same_actions(tmp_path):
    np.testing.assert_allclose(actions(RELEASED / "run"), EXPECTED["actions"], atol=1e-3)
    save_model(load_model(RELEASED / "run"), tmp_path / "again")
    np.testing.assert_allclose(actions(tmp_path / "again"), EXPECTED["actions"], atol=1e-3)


def test_a_motion_tokenizer_gives_the_same_tokens():
    tokenizer = MotionTokenizer.from_pretrained(RELEASED / "run/checkpoint/motion_tokenizer")
    assert tokenizer.encode(EXPECTED["windows"]) == EXPECTED["ids"]
    decoded = tokenizer.decode(EXPECTED["ids"], steps=4, channels=6)
    np.testing.assert_allclose(decoded, EXPECTED["decoded"], atol=1e-5)


def test_a_finished_run_stays_as_it_is_and_gets_a_report(train):
    assert train().exit_code == 0
    for path in (RELEASED / "run").rglob("*.*"):
        assert path.relative_to(RELEASED).read_bytes() == path.read_bytes(), path
    assert "action_sft" in Path("run/report.html").read_text()


def test_a_stopped_run_goes_on_to_the_same_model(train, monkeypatch):
    monkeypatch.setattr("thinkworld_trainer.train.conclude", lambda *_, **__: None)
    shutil.rmtree("run/checkpoint")
    Path("run/results.json").unlink()
    Path("snapshots").rename("run/snapshots")
    assert train().exit_code == 0
    # Another processor rounds two steps of training differently.
    np.testing.assert_allclose(actions("run"), EXPECTED["actions"], atol=0.3)
    before, after = ((folder / "run/metrics.jsonl").read_text().splitlines() for folder in (RELEASED, Path()))
    assert after[:-2] == before[:-2]
    assert json.loads(after[-2])["loss"] == pytest.approx(json.loads(before[-2])["loss"], rel=1e-4)
