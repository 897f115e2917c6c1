"""What a release stored still opens, and still gives what it gave then.

`99bbcf8/` was written by that commit, and is never written again. Each run in it comes from
`thinkworld train recipe.toml --data dataset`; the one on two ranks also had `--set optimizer.muon=false`. Their
TensorBoard logs, the report and the finished run's earlier stages are left out. `expected.json` holds the results of
the calls below, and the losses of an unbroken run with AdamW.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

from motion_tokenizer import MotionTokenizer
from thinkworld_policy import Observation, Policy, load_model, save_model
from thinkworld_trainer import recipe_files
from thinkworld_trainer.cli import app

RELEASED = Path(__file__).with_name("99bbcf8")
EXPECTED = json.loads((RELEASED / "expected.json").read_text())


def actions(source):
    """Four calls, so that there is a history, with a main view that `max_side` shrinks."""

    def image(k, height, width):
        return (np.arange(height * width * 3).reshape(height, width, 3) * (7 + k) % 251).astype(np.uint8)

    policy, state = Policy.from_pretrained(source), np.array([0.0, 0.6, 0.2, 1.0])
    images = [{"main": image(k, 48, 64), "wrist": image(k + 9, 32, 32)} for k in range(4)]
    return [policy.infer(Observation(images[k], "Reach the marker.", state - k / 20)) for k in range(4)]


def losses(run):
    return [json.loads(line)["loss"] for line in (Path(run) / "metrics.jsonl").read_text().splitlines()]


@pytest.fixture
def train(tmp_path, monkeypatch):
    """Runs the released command again, after the shipped recipe that it extends has changed."""
    shutil.copytree(RELEASED, tmp_path, dirs_exist_ok=True)
    shipped = shutil.copytree(recipe_files.SHIPPED, tmp_path / "shipped")
    smoke = (shipped / "smoke.toml").read_text()
    (shipped / "smoke.toml").write_text("seed = 5\n" + smoke.replace("batch = 8", "batch = 7"))
    monkeypatch.setattr(recipe_files, "SHIPPED", shipped)
    monkeypatch.chdir(tmp_path)
    command = ["train", "recipe.toml", "--data", "dataset", "--out"]
    return lambda *rest: CliRunner().invoke(app, [*command, *rest], catch_exceptions=False)


def test_a_checkpoint_gives_the_same_actions(tmp_path):
    np.testing.assert_allclose(actions(RELEASED / "finished"), EXPECTED["actions"], atol=1e-4)
    save_model(load_model(RELEASED / "finished"), tmp_path / "again")
    np.testing.assert_allclose(actions(tmp_path / "again"), EXPECTED["actions"], atol=1e-4)


def test_a_motion_tokenizer_gives_the_same_tokens():
    tokenizer = MotionTokenizer.from_pretrained(RELEASED / "finished/checkpoint/motion_tokenizer")
    assert tokenizer.encode(EXPECTED["windows"]) == EXPECTED["ids"]
    decoded = tokenizer.decode(EXPECTED["ids"], steps=4, channels=6)
    np.testing.assert_allclose(decoded, EXPECTED["decoded"], atol=1e-5)


def test_a_finished_run_stays_as_it_is_and_gets_a_report(train):
    assert train("finished").exit_code == 0
    for path in (RELEASED / "finished").rglob("*.*"):
        assert path.relative_to(RELEASED).read_bytes() == path.read_bytes(), path
    assert "action_sft" in Path("finished/report.html").read_text()


@pytest.mark.parametrize("run", ["stopped-in-vlm_sft", "stopped-in-post_train"])
def test_a_stopped_run_ends_as_the_unbroken_one_did(train, run):
    assert train(run).exit_code == 0
    # The tolerances are for processors that round differently.
    assert losses(run) == pytest.approx(losses("finished"), rel=1e-3, abs=1e-4)
    np.testing.assert_allclose(actions(run), EXPECTED["actions"], atol=0.02)


def test_a_snapshot_sharded_over_two_ranks_goes_on_in_one_process(train):
    assert train("stopped-on-two-ranks", "--set", "optimizer.muon=false").exit_code == 0
    assert losses("stopped-on-two-ranks") == pytest.approx(EXPECTED["adamw_losses"], rel=1e-3, abs=1e-3)


def test_a_setting_that_the_user_changes_is_still_refused(train):
    with pytest.raises(ValueError, match=r"different recipe \(vlm_sft.batch was 8, now 7\)"):
        train("stopped-in-vlm_sft", "--set", "vlm_sft.batch=7")


def test_a_corrected_instruction_is_refused(train):
    path = "dataset/meta/tasks.parquet"
    table = pq.read_table(path)
    (column,) = [name for name in table.column_names if name != "task_index"]
    corrected = pa.array([f"{text} and then wait beside it" for text in table[column].to_pylist()])
    pq.write_table(table.set_column(table.column_names.index(column), column, corrected), path)
    with pytest.raises(ValueError, match="instructions"):
        train("stopped-in-vlm_sft")


def test_more_steps_continue_a_finished_run_and_keep_its_model(train):
    for _ in range(2):
        assert train("finished", "--set", "post_train.steps=5").exit_code == 0
        assert losses("finished")[:-1] == losses(RELEASED / "finished")
    np.testing.assert_allclose(actions("finished/checkpoints/post_train-4"), EXPECTED["actions"], atol=1e-4)
    assert json.loads(Path("finished/results.json").read_text())["stages"]["post_train"]["steps"] == 5
