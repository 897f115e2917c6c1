"""A stage's length from the data, and the stages that such a recipe leaves out."""

import math

import pytest
import torch

from thinkworld_episodes import open_sources
from thinkworld_trainer import load_recipe
from thinkworld_trainer.dry_run import dry_run
from thinkworld_trainer.engine import Machine
from thinkworld_trainer.plan import Plan

AUTOMATIC = [f"{stage}.epochs=1" for stage in ("vlm_sft", "action_sft", "rl", "post_train")]
NO_POSES = 'data.sources.0.withhold=["wrists"]'


def plan(recipe):
    return Plan(recipe, open_sources(recipe.data.sources), Machine(recipe.machine, torch.device("meta")))


@pytest.mark.parametrize(
    ("epochs", "min_steps", "limit"), [(2.5, 1, 1000), (2.5, 90, 1000), (2.5, 1, 7), (1e308, 90, 7)]
)
def test_the_length_is_the_passes_over_the_windows_within_its_limits(bench, epochs, min_steps, limit):
    settings = {"epochs": epochs, "min_steps": min_steps, "steps": limit}
    recipe = bench.recipe("onward", *(f"action_sft.{key}={value}" for key, value in settings.items()))
    stage = plan(recipe).stages[1]
    mixture = stage.streams("train")[0].mixture
    windows = len({mixture.locate(position) for position in range(500)})
    assert stage.config.steps == (7 if limit == 7 else max(min_steps, math.ceil(2.5 * windows / 5)))
    assert stage.streams("train")[1].steps.start == round(stage.config.steps / 2)


def test_later_steps_clear_the_epochs(tmp_path):
    (tmp_path / "a.toml").write_text(
        "rl = { steps = 9, epochs = 2 }\ncomparison.variants = { fixed.rl.steps = 3, other.rl.batch = 3 }"
    )
    (tmp_path / "b.toml").write_text('extends = "a.toml"\nrl.steps = 5')
    variants = load_recipe(tmp_path / "a.toml").variants()
    assert [variant.rl.epochs for variant in variants.values()] == [2, None, 2]
    assert load_recipe(tmp_path / "b.toml").rl.epochs is None
    assert load_recipe(tmp_path / "a.toml", overrides=["rl.steps=5"]).rl.epochs is None
    assert load_recipe(tmp_path / "a.toml", overrides=["rl.epochs=4", "rl.steps=5"]).rl.epochs == 4


@pytest.mark.parametrize(
    ("sources", "settings", "stages"),
    [
        (3, [], "vlm_sft action_sft rl post_train"),
        (1, [], "vlm_sft action_sft post_train"),
        (2, [NO_POSES], "vlm_sft action_sft post_train"),
        (1, [NO_POSES], "post_train"),
        (1, ["model.backbone.layers=1"], "post_train"),
        (3, ["model.backbone.layers=1"], "vlm_sft action_sft rl post_train"),
        (1, [NO_POSES, "post_train.epochs=none", "post_train.steps=0"], "action_sft"),
        (1, [NO_POSES, "vlm_sft.epochs=none"], "vlm_sft action_sft post_train"),
        (1, ["rl.epochs=none"], "vlm_sft action_sft rl post_train"),
    ],
)
def test_a_stage_that_cannot_help_is_left_out_unless_its_steps_are_set(bench, sources, settings, stages):
    recipe = bench.recipe("scratch", *AUTOMATIC, *settings)
    data = recipe.data.model_copy(update={"sources": recipe.data.sources[:sources]})
    made = plan(recipe.model_copy(update={"data": data}))
    assert [stage.name for stage in made.stages] == stages.split()
    for name in {"vlm_sft", "action_sft", "rl"} - set(stages.split()):
        assert any(note.startswith(f"Skipping {name}: ") for note in made.notes)


def test_the_run_and_the_dry_run_show_the_steps_that_were_chosen(bench, tmp_path, capsys):
    settings = [*bench.only("action_sft"), "action_sft.epochs=0.01", "action_sft.min_steps=2"]
    assert len(bench.metrics(bench.train("onward", tmp_path, *settings))) == 2
    assert "action_sft: 2 steps of 5 samples" in capsys.readouterr().err
    assert "2 steps of 5 samples" in "".join(dry_run(bench.recipe("onward", *settings)))
