"""A run goes on with what it began with, says what it found, and refuses what has changed."""

import json
import shutil
import signal
from unittest import mock

import pytest
import torch

from thinkworld_policy import load_model
from thinkworld_trainer import load_recipe, recipe_files, train
from thinkworld_trainer.engine import Stopped, loop


def stop_after_a_step(recipe, out):
    take_step = loop.take_step
    patch = mock.patch.object(
        loop, "take_step", lambda *a: (signal.raise_signal(signal.SIGTERM), take_step(*a))[1]
    )
    with patch, pytest.raises(Stopped):
        train(recipe, out)


@pytest.fixture
def shipped(bench, tmp_path, monkeypatch):
    """Makes the workbench's recipes the shipped ones, with VLM SFT alone."""
    folder = tmp_path / "shipped"
    folder.mkdir()
    (folder / "base.toml").write_text((bench.folder / "base.toml").read_text())
    short = "".join(f"{setting}\n" for setting in bench.only("vlm_sft"))
    text = (bench.folder / "scratch.toml").read_text().replace('"base.toml"\n', f'"base"\n{short}')
    for name in ("small", "other"):
        (folder / f"{name}.toml").write_text(text)
    monkeypatch.setattr(recipe_files, "SHIPPED", folder)
    monkeypatch.setattr("thinkworld_trainer.run.conclude_run", lambda *_, **__: None)
    return folder


def test_a_run_keeps_its_settings_when_the_shipped_recipe_changes(bench, shipped, tmp_path):
    settings = {"seed": 3, "vlm_sft.losses.zero.function": lambda model, batch, output: torch.zeros(())}
    train(load_recipe("small", overrides=settings), tmp_path / "unbroken")
    stop_after_a_step(load_recipe("small", overrides=settings), tmp_path / "run")
    for name, change in {"base": ("batch = 4", "batch = 6"), "small": ("queries = 2", "queries = 3")}.items():
        (shipped / f"{name}.toml").write_text((shipped / f"{name}.toml").read_text().replace(*change))
    train(load_recipe("small", overrides=settings), tmp_path / "run")
    bench.assert_same_run(tmp_path / "run", tmp_path / "unbroken")


def test_what_the_user_changes_is_refused_however_it_is_changed(shipped, tmp_path):
    recipe = load_recipe("small", overrides=["seed=3"])
    stop_after_a_step(recipe, tmp_path / "run")
    copied = recipe.model_copy(update={"vlm_sft": recipe.vlm_sft.model_copy(update={"batch": 9})})
    for changed, said in [
        (load_recipe("small"), "seed was 3, now 42"),
        (load_recipe("other", overrides=["seed=3"]), 'shipped recipe was "small", now "other"'),
        (copied, "vlm_sft.batch was 4, now 9"),
    ]:
        with pytest.raises(ValueError, match=said):
            train(changed, tmp_path / "run")


def test_other_images_are_refused_and_a_copy_of_the_same_data_is_not(bench, tmp_path):
    data = shutil.copytree(bench.folder / "robot", tmp_path / "data")
    settings = [*bench.only("action_sft"), f"data.sources.0.path={data}"]
    stop_after_a_step(bench.recipe("onward", *settings), tmp_path / "run")
    shutil.copytree(bench.folder / "video/videos", data / "videos", dirs_exist_ok=True)
    with pytest.raises(ValueError, match=r"different data \(data.images was"):
        bench.train("onward", tmp_path / "run", *settings)
    shutil.copytree(bench.folder / "robot", data, dirs_exist_ok=True, copy_function=shutil.copy)
    assert (bench.train("onward", tmp_path / "run", *settings) / "checkpoint").exists()


def test_redoing_rl_alone_keeps_the_contract_and_records_the_history(bench, tmp_path):
    before = load_model(bench.trained, weights=False).manifest
    after = load_model(bench.train("onward", tmp_path, *bench.only("rl")), weights=False).manifest
    assert (after.acts_for, after.embodiments) == (before.acts_for, before.embodiments)
    assert [(stage.stage, stage.losses, stage.trained) for stage in after.history] == [
        ("vlm_sft", ("token", "future"), ("vlm", "future_head")),
        ("action_sft", ("flow",), ("expert",)),
        ("rl", ("grpo",), ("vlm",)),
    ]
    assert after.expert_is_stale and not before.expert_is_stale


def test_problems_and_a_source_that_is_too_long_reach_the_terminal_the_results_and_the_report(
    bench, tmp_path, capsys
):
    questions = shutil.copytree(bench.folder / "questions", tmp_path / "essays")
    lines = [json.loads(line) | {"answer": "word " * 200} for line in (questions / "questions.jsonl").open()]
    (questions / "questions.jsonl").write_text("\n".join(map(json.dumps, lines)))
    (questions / "0.png").unlink()
    settings = [f"data.sources.2.path={questions}", "model.prompt.max_tokens=100", "report.samples=0"]
    results = train(bench.recipe("scratch", *bench.only("vlm_sft"), *settings), tmp_path / "run")
    (problem,), (note,) = results["problems"]["essays"], results["notes"]
    assert "0.png" in problem and note.startswith("vlm_sft learns nothing from essays")
    for shown in capsys.readouterr().err, (tmp_path / "run/report.html").read_text():
        assert "0.png" in shown and "learns nothing from essays" in shown
