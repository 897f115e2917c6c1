"""The best model, those kept on request, and a finished run that goes on."""

import json
import shutil
import signal
from itertools import count
from pathlib import Path
from unittest import mock

import pytest
import torch

from thinkworld_episodes import InputError, MixtureConfig, open_sources
from thinkworld_evaluation import RunFolder, held_out_action_error, keeping
from thinkworld_policy import Policy, load_model
from thinkworld_trainer import run
from thinkworld_trainer.engine import Stopped, loop

POST_TRAIN = ["vlm_sft.steps=0", "action_sft.steps=0", "rl.steps=0"]
DISTIL = ["distil.steps=2", "distil.batch=2", "distil.validation_batches=0"]


def stop_at(step, train):
    take_step, steps = loop.take_step, count(1)

    def signalled(*arguments):
        if next(steps) == step:
            signal.raise_signal(signal.SIGTERM)
        return take_step(*arguments)

    with mock.patch.object(loop, "take_step", signalled), pytest.raises(Stopped):
        train()


def assert_same(bench, checkpoint, expected):
    torch.testing.assert_close(bench.weights(checkpoint), bench.weights(expected), rtol=0, atol=0)


def steps(bench, out):
    return [f"{line['stage']} {line['step']}" for line in bench.metrics(out)]


def test_keeping_models_under_lora_and_bf16_changes_no_bit_of_the_training(bench, tmp_path):
    # At a constant rate, a shorter run is the start of a longer one.
    settings = [*POST_TRAIN, "post_train={lora_rank=2, lora_tokens=true, warmup=0, final_rate=1}"]
    settings.append("machine.precision=bf16")
    kept = bench.train("onward", tmp_path / "kept", *settings, "keep_best=true", "post_train.keep_every=2")
    assert_same(bench, kept / "checkpoint", bench.train("onward", tmp_path / "4", *settings) / "checkpoint")
    shorter = bench.train("onward", tmp_path / "2", *settings, "post_train.steps=2") / "checkpoint"
    (earlier,) = (kept / "checkpoints").iterdir()
    assert earlier.name == "post_train-2"
    assert_same(bench, earlier, shorter)
    for name in "thinkworld.json", "backbone/config.json":
        assert (earlier / name).read_text() == (shorter / name).read_text()

    errors = {line["step"]: line.get("validation_action_error") for line in bench.metrics(kept)}
    best = keeping.best_validation(RunFolder(kept))
    assert best.action_error == errors[best.step] == min(errors[2], errors[4])
    assert_same(bench, kept / "best", {2: earlier, 4: kept / "checkpoint"}[best.step])
    sources, mixture = open_sources([bench.folder / "robot"]), MixtureConfig(validation_fraction=0.2)
    measured = held_out_action_error(load_model(kept / "best"), sources, mixture)
    assert measured == pytest.approx(best.action_error, rel=0.02)


def test_the_best_model_outlives_a_resume_and_a_worse_student(bench, tmp_path):
    def train():
        settings = ["keep_best=true", "post_train.validate_every=1", "post_train.keep_every=2"]
        bench.train("onward", tmp_path, *POST_TRAIN, *DISTIL, *settings)

    with mock.patch.object(run, "held_out_action_error", side_effect=[0.9, 0.5, 0.7, 0.6, 0.8]):
        stop_at(3, train)
        train()
    assert_same(bench, tmp_path / "best", tmp_path / "checkpoints/post_train-2")
    last = load_model(tmp_path / "best", weights=False).manifest.history[-1]
    assert (last.stage, last.steps) == ("post_train", 2)


def test_held_out_episodes_that_cannot_be_replayed_do_not_end_the_training(bench, tmp_path, capsys):
    with mock.patch.object(Policy, "infer_batch", side_effect=InputError("Too long.")):
        bench.train("onward", tmp_path, *POST_TRAIN, "post_train.steps=1", "keep_best=true")
    assert (tmp_path / "checkpoint").exists() and not (tmp_path / "best").exists()
    assert "No held-out action error for metaworld" in capsys.readouterr().err


def test_a_best_folder_is_never_lost_and_a_users_own_is_left_alone(tmp_path):
    def keep(error):
        found = keeping.Validation(stage="post_train", step=1, action_error=error)
        keeping.keep_if_best(RunFolder(tmp_path), found, lambda folder: (folder / f"{error}").touch())

    keep(0.9)
    rename = Path.rename

    def crash_halfway(path, target):
        if target.name == "best":
            raise KeyboardInterrupt
        rename(path, target)

    with mock.patch.object(Path, "rename", crash_halfway), pytest.raises(KeyboardInterrupt):
        keep(0.5)
    keep(0.7)
    assert [path.relative_to(tmp_path).as_posix() for path in tmp_path.glob("*/0.*")] == ["best/0.5"]
    (tmp_path / "best/validation.json").unlink()
    with pytest.raises(InputError, match=r"did not write .*best: move it"):
        keep(0.1)


def test_lerobots_file_never_replaces_a_users(tmp_path):
    keeping.name_policy_for_lerobot(RunFolder(tmp_path))
    assert json.loads((tmp_path / "config.json").read_text()) == {"type": "thinkworld"}
    (tmp_path / "config.json").write_text("mine")
    keeping.name_policy_for_lerobot(RunFolder(tmp_path))
    assert (tmp_path / "config.json").read_text() == "mine"


@pytest.fixture(scope="module")
def finished(bench):
    """Its post-training took its 2 steps from the data, and distillation followed."""
    recipe = bench.folder / "finished.toml"
    settings = [*POST_TRAIN, *DISTIL, "post_train = { epochs = 0.01, min_steps = 2, lora_rank = 2 }"]
    recipe.write_text("\n".join(['extends = "onward.toml"', *settings]))
    return bench.train("finished", bench.folder / "finished")


def test_more_steps_continue_a_finished_run_which_keeps_its_models_and_resumes(bench, finished, tmp_path):
    whole, broken = (shutil.copytree(finished, tmp_path / name) for name in ("whole", "broken"))
    RunFolder(whole).write("results", {})
    bench.train("finished", whole, "post_train.steps=4")
    assert steps(bench, whole) == [*(f"post_train {step}" for step in range(1, 5)), "distil 1", "distil 2"]
    assert bench.metrics(whole)[:2] == bench.metrics(finished)[:2]
    assert_same(bench, whole / "checkpoints/post_train-2", finished / "stages/post_train")
    assert_same(bench, whole / "checkpoints/post_train-2-distil", finished / "checkpoint")
    history = load_model(whole, weights=False).manifest.history[-3:]
    assert [(own.stage, own.steps) for own in history] == [("post_train", 2)] * 2 + [("distil", 2)]
    assert not (whole / "results.json").exists()

    with mock.patch.object(RunFolder, "write_metrics", side_effect=KeyError), pytest.raises(KeyError):
        bench.train("finished", broken, "post_train.steps=4")
    stop_at(1, lambda: bench.train("finished", broken, "post_train.steps=4"))
    bench.assert_same_run(bench.train("finished", broken, "post_train.steps=4"), whole)

    shutil.rmtree(broken / "checkpoints")  # To free the disk.
    bench.assert_same_run(bench.train("finished", broken, "post_train.steps=4"), whole)
    with pytest.raises(InputError, match=r"only post_train more than its 4 steps"):
        bench.train("finished", broken)


def test_distillation_alone_can_be_continued(bench, finished, tmp_path):
    out = bench.train("finished", shutil.copytree(finished, tmp_path / "run"), "distil.steps=3")
    assert steps(bench, out) == [*steps(bench, finished), "distil 3"]
    assert_same(bench, out / "checkpoints/distil-2", finished / "checkpoint")


@pytest.mark.parametrize(
    "settings",
    [["post_train.steps=1"], ["action_sft.steps=9"], ["distil.steps=0"], ["post_train.steps=9", "seed=1"]],
)
def test_any_other_change_to_a_finished_run_is_refused_and_moves_nothing(bench, finished, settings):
    before = {path: path.stat().st_mtime_ns for path in finished.glob("[!.]*")}
    with pytest.raises(InputError, match="different recipe"):
        bench.train("finished", finished, *settings)
    assert {path: path.stat().st_mtime_ns for path in finished.glob("[!.]*")} == before
