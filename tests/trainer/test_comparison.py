"""Variants of a recipe: what they share, and how they are compared."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from thinkworld_trainer import train as training
from thinkworld_trainer.comparison import Member, compare, train_all
from thinkworld_trainer.intervals import mean_interval
from thinkworld_trainer.recipe import SHIPPED, Recipe, load_recipe
from thinkworld_trainer.run_folder import RunFolder
from thinkworld_trainer.sharing import histories
from thinkworld_trainer.tables import experiment_tables

QUICK = ["report.samples=0", "action_sft.steps=0", "post_train.steps=0", "comparison.jobs=1"]


def test_the_interval_is_near_students_for_independent_values():
    values = np.random.default_rng(0).normal(3, 2, 400)
    expected = stats.t.interval(0.95, 399, values.mean(), stats.sem(values))
    np.testing.assert_allclose(mean_interval(values, range(400)), expected, atol=0.02)


@settings(derandomize=True, max_examples=8, deadline=None)
@given(st.lists(st.floats(-1, 1), min_size=2, max_size=9), st.integers(2, 5))
def test_repeating_an_episodes_windows_does_not_narrow_the_interval(values, times):
    groups = range(len(values))
    repeated = mean_interval(np.repeat(values, times), np.repeat(groups, times))
    np.testing.assert_allclose(repeated, mean_interval(values, groups), atol=1e-9)


def test_differences_are_paired_and_only_between_the_same_episodes(tmp_path):
    hard_and_easy = np.random.default_rng(0).random(50)

    def member(name, seed, gain, episodes=50):
        run = RunFolder(tmp_path / name / str(seed))
        figure = (hard_and_easy[:episodes] + gain).tolist(), list(map(str, range(episodes)))
        run.write("measures", {"figures": {"success": figure}})
        return Member(name, Recipe(seed=seed), run)

    members = [member("a", 0, 0), member("b", 0, 0.01), member("c", 0, 0, 40)]
    members += [member("a", 1, 0), member("b", 1, 0.01), member("c", 1, 0, 40)]
    result = compare(members, "a")
    a, b, c = (result["variants"][name]["success"] for name in "abc")
    assert b["difference"]["interval"] == pytest.approx((0.01, 0.01))
    assert b["interval"][0] < a["mean"] and b["by_seed"] == pytest.approx([hard_and_easy.mean() + 0.01] * 2)
    assert "difference" not in a and "difference" not in c
    _, differences = experiment_tables({"comparison": result})
    assert differences.rows == [["", "b"], ["success", "1.0 (1.0 to 1.0)"]]


def test_variants_share_stages_yet_end_as_they_would_alone(bench, tmp_path, monkeypatch):
    taken, run_stage = [], training.run_stage
    monkeypatch.setattr(training, "run_stage", lambda *args: (taken.append(args[0].name), run_stage(*args)))
    variants = ["comparison.variants.control.rl.shuffle_futures=true", "comparison.variants.sft.rl.steps=0"]
    recipe = bench.recipe("onward", *QUICK, *variants)
    results = train_all(recipe, tmp_path / "all")
    assert taken == ["vlm_sft", "rl", "rl"]
    for name, change in ("control", "rl.shuffle_futures=true"), ("sft", "rl.steps=0"):
        alone = bench.train("onward", tmp_path / name, *QUICK, change)
        bench.assert_same_run(tmp_path / "all/variants" / name / "42", alone)

    control = results["comparison"]["variants"]["control"]
    assert control["path_error.before"]["difference"]["mean"] == 0
    assert "Differences from main" in (tmp_path / "all/report.html").read_text()
    taken.clear()
    assert train_all(recipe, tmp_path / "all") == results and not taken
    with pytest.raises(ValueError, match="different recipe"):
        train_all(bench.recipe("onward", *QUICK, "comparison.variants.sft.vlm_sft.steps=1"), tmp_path / "all")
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
    ours, theirs = histories(load_recipe("tiny")), histories(load_recipe("tiny", overrides=[change]))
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
        recorded = recipe.simulation.planned(RunFolder(SHIPPED)) if recipe.simulation else ()
        assert {source for names in lists for source in names or ()} <= {folder.name for folder in recorded}


def test_runs_in_processes_give_each_seed_its_own_result(bench, tmp_path):
    recipe = bench.recipe("onward", *QUICK, "comparison.jobs=2", "comparison.seeds=2", "vlm_sft.steps=0")
    comparison = train_all(recipe, tmp_path)["comparison"]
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
