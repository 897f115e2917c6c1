"""Variants of a recipe: what they share, and how they are compared."""

import json
import re
from pathlib import Path

import pytest

from thinkworld_trainer import engine, load_recipe, train
from thinkworld_trainer.recipe_files import SHIPPED
from thinkworld_trainer.sweep import dependencies

QUICK = ["report.samples=0", "action_sft.steps=0", "post_train.steps=0", "comparison.jobs=1"]


def test_variants_share_stages_yet_end_as_they_would_alone(bench, tmp_path, monkeypatch):
    taken, fit = [], engine.fit
    monkeypatch.setattr(engine, "fit", lambda *args: (taken.append(args[0].name), fit(*args)))
    variants = ["comparison.variants.control.rl.shuffle_futures=true", "comparison.variants.sft.rl.steps=0"]
    recipe = bench.recipe("onward", *QUICK, *variants)
    results = train(recipe, tmp_path / "all")
    assert taken == ["vlm_sft", "rl", "rl"]
    for name, change in ("control", "rl.shuffle_futures=true"), ("sft", "rl.steps=0"):
        alone = bench.train("onward", tmp_path / name, *QUICK, change, "comparison=none")
        bench.assert_same_run(tmp_path / "all/variants" / name / "42", alone)

    control = results["comparison"]["variants"]["control"]
    assert control["path_error.before"]["difference"]["mean"] == 0
    assert "Differences from main" in (tmp_path / "all/report.html").read_text()
    taken.clear()
    assert train(recipe, tmp_path / "all") == results and not taken
    with pytest.raises(ValueError, match="different recipe"):
        train(bench.recipe("onward", *QUICK, "comparison.variants.sft.vlm_sft.steps=1"), tmp_path / "all")
    assert json.loads((tmp_path / "all/results.json").read_text()) == results


@pytest.mark.parametrize(
    ("change", "shared"),
    [
        ("simulation.episodes=3", 4),
        ("machine.micro_batch=3", 4),
        ("post_train.steps=7", 3),
        ("rl.grpo.kl=0", 2),
        ("seed=1", 0),
        ("machine.precision=fp32", 0),
        ("simulation.demonstrations.episodes=3", 0),
        ("augmentation.state_dropout=0", 0),
    ],
)
def test_a_stage_is_shared_only_if_nothing_before_it_differs(change, shared):
    ours, theirs = dependencies(load_recipe("tiny")), dependencies(load_recipe("tiny", overrides=[change]))
    assert [ours[name] == theirs[name] for name in ours] == [True] * shared + [False] * (4 - shared)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("comparison.variants.a.rl.stepz=1", "Variant a: rl.stepz is not a setting"),
        ("comparison.variants.a.seed=1", "which all variants share"),
        ("comparison.variants.main.rl.steps=1", "rename one"),
        ("comparison.against=b", "is no variant"),
        ('comparison.variants={ "../a" = {} }', "should match pattern"),
    ],
)
def test_a_bad_comparison_is_refused_before_anything_runs(setting, message):
    with pytest.raises(ValueError, match=message):
        load_recipe("tiny", overrides=[setting])


@pytest.mark.parametrize("name", sorted(path.stem for path in SHIPPED.glob("*.toml")))
def test_shipped_variants_name_only_sources_that_they_record(name):
    for recipe in load_recipe(name, needs_init=False).variants().values():
        parts = [recipe.vlm_sft, recipe.action_sft, recipe.rl, recipe.post_train]
        lists = [part.sources for part in parts if part.steps] + [recipe.report.sources]
        lists += [recipe.rl.replay_sources] * bool(recipe.rl.steps)
        recorded = recipe.simulation.planned(SHIPPED) if recipe.simulation else ()
        assert {source for names in lists for source in names or ()} <= {folder.name for folder in recorded}


def test_runs_in_processes_give_each_seed_its_own_result(bench, tmp_path):
    recipe = bench.recipe("onward", *QUICK, "comparison.jobs=2", "comparison.seeds=2", "vlm_sft.steps=0")
    comparison = train(recipe, tmp_path)["comparison"]
    second = json.loads((tmp_path / "variants/main/43/results.json").read_text())
    assert comparison["seeds"] == [42, 43]
    assert comparison["variants"]["main"]["path_error.after"]["by_seed"][1] == second["path_error"]["after"]
    assert bench.metrics(tmp_path) != bench.metrics(tmp_path / "variants/main/43")


def test_the_manuals_experiments_load(tmp_path):
    page = (Path(__file__).parents[2] / "docs/experiments.md").read_text()
    for name, text in zip(
        ("variants", "withheld"), re.findall(r"```toml\n(.*?)```", page, re.DOTALL), strict=True
    ):
        (tmp_path / name).write_text(text)
    assert list(load_recipe(str(tmp_path / "variants")).variants()) == ["muon", "adamw", "no-rl"]
    assert load_recipe(str(tmp_path / "withheld")).rl.sources == ("egodex",)
