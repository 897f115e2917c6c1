"""A run's folder, and the comparison of several."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from thinkworld_episodes import InputError
from thinkworld_evaluation import RunFolder, compare_runs, mean_interval, print_results

RECIPE = {"seed": 0} | {key: {} for key in ("data", "vlm_sft", "action_sft", "rl", "post_train")}


@pytest.mark.parametrize(
    "files",
    [
        {"recipe.json": '{"mine": 1}', "data.json": '{"mine": 2}', "report.html": "<h1>mine</h1>"},
        {"recipe.json": '{"version": 1, "seed": "sesame"}'},
        {"recipe.json": "flour, water"},
        {"recipe.json": "[]"},
        {"results.json": '{"version": 2}'},
        {"report.html": "<h1>mine</h1>"},
        {"recipe.json": json.dumps({"version": 1, **RECIPE}), "data.json": "[1, 2]"},
        {"recipe.json": json.dumps({"version": 2, **RECIPE}), "report.html": "<h1>mine</h1>"},
    ],
)
def test_a_folder_with_the_users_own_files_is_refused_and_left_as_it_was(tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match="another --out"), RunFolder(tmp_path).claim():
        pass
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == files


def test_a_run_is_claimed_by_one_process_at_a_time_beside_unrelated_files(tmp_path):
    (tmp_path / "todo.txt").write_text("mine")
    run = RunFolder(tmp_path)
    with run.claim():
        run.write("recipe", RECIPE)
        with pytest.raises(OSError, match="Another process"), RunFolder(tmp_path).claim():
            pass
    (tmp_path / ".results.json.0123abcd.partial").write_text("{")
    with run.claim():
        assert sorted(path.name for path in tmp_path.iterdir()) == [".lock", "recipe.json", "todo.txt"]


def test_version_1_is_read_and_version_2_is_written(tmp_path):
    run = RunFolder(tmp_path)
    run.file("results").write_text('{"version": 1, "a": 1}')
    run.write("results", run.read("results"))
    assert run.read("results") == {"version": 2, "a": 1}
    run.file("results").write_text('{"version": 3}')
    with pytest.raises(InputError, match="upgrade"):
        run.read("results")


def test_the_interval_is_near_students_for_independent_values():
    values = np.random.default_rng(0).normal(3, 2, 400)
    expected = stats.t.interval(0.95, 399, values.mean(), stats.sem(values))
    np.testing.assert_allclose(mean_interval(values, range(400)), expected, atol=0.02)
    assert mean_interval([1, 3], ["one", "one"]) == (2, 2)


@settings(derandomize=True, max_examples=8, deadline=None)
@given(st.lists(st.floats(-1, 1), min_size=2, max_size=9), st.integers(2, 5))
def test_repeating_an_episodes_windows_does_not_narrow_the_interval(values, times):
    groups = range(len(values))
    repeated = mean_interval(np.repeat(values, times), np.repeat(groups, times))
    np.testing.assert_allclose(repeated, mean_interval(values, groups), atol=1e-9)


def test_differences_are_paired_and_only_between_the_same_episodes(tmp_path, capsys):
    hard_and_easy = np.random.default_rng(0).random(50)

    def runs(name, gain, episodes=50):
        made = [RunFolder(tmp_path / name / str(seed)) for seed in (0, 1)]
        for seed, run in enumerate(made):
            figure = (hard_and_easy[:episodes] + gain).tolist(), list(map(str, range(episodes)))
            run.write("measures", {"figures": {"success": figure}})
            run.write("recipe", {"seed": seed})
        return made

    result = compare_runs({"a": runs("a", 0), "[b]": runs("b", 0.01), "c": runs("c", 0, 40)}, "a")
    a, b, c = (figures["success"] for figures in result["variants"].values())
    assert b["difference"]["interval"] == pytest.approx((0.01, 0.01))
    assert b["by_seed"] == pytest.approx([hard_and_easy.mean() + 0.01] * 2)
    assert b["interval"][0] < a["mean"]
    assert "difference" not in a | c
    print_results({"comparison": result})
    title, head, row = capsys.readouterr().out.splitlines()[-4:-1]
    assert title.startswith("Differences from a.")
    assert (head.strip(), row) == ("[b]", "success  1.0 (1.0 to 1.0)")
