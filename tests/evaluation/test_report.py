"""The results and the report of a run, of a checkpoint, and of a run that has lost its parts."""

import json
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from html.parser import HTMLParser

import numpy as np
import pytest

from thinkworld_episodes import InputError
from thinkworld_evaluation import report
from thinkworld_evaluation.analyses import examine, table
from thinkworld_evaluation.analyses.figures import agreement
from thinkworld_evaluation.analyses.stored import Analyses, PathExample
from thinkworld_evaluation.analyses.subject import subject_of_checkpoint, subject_of_run
from thinkworld_evaluation.open_loop.stored import Replays, Trace
from thinkworld_evaluation.reports import charts
from thinkworld_evaluation.reports.page import render
from thinkworld_policy.probes import CONDITIONS, Similarities

TEXT = '<script>alert("$x^$")</script> {{ 7*7 }} 抽屉 открой'


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture
def quick(monkeypatch):
    """For the tests that look at no figure."""
    for name in "states", "examples":
        monkeypatch.setattr(examine.Figures, name, lambda _: {})


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_every_held_out_window_is_used_once_with_withheld_poses_as_the_truth(bench, concluded):
    found, expected = Analyses.stored(concluded), []
    for source in bench.sources:
        for episode in bench.model.manifest.held_out_episodes(source):
            frames = range(len(bench.episodes[episode].actions) - 4)
            expected += [(source.name, f"episode {episode}", frame) for frame in frames]
    assert sorted((window.source, window.episode, window.frame) for window in found.windows) == expected
    assert {name: row.samples for name, row in found.table.items()} == dict.fromkeys(
        CONDITIONS, len(expected)
    )
    assert (found.model, found.left_out) == ("the model as vlm_sft left it", {})
    assert len(found.states.points) == len(expected)
    assert found.notes == [
        "The source video was trained without its wrist poses. They are used here as ground truth."
    ]


def test_a_robots_report_answers_first_and_has_nothing_of_meta_world(concluded):
    page = concluded.report.read_text()
    order = ["better than holding still?", "beat no motion?", "depend on the CoD?", "wrong with the data?"]
    order += ["Skipping rl: no video.", "predicted and recorded", "<h2>Training", "<h2>The paper's analyses"]
    assert sorted(order, key=page.index) == order
    assert not re.search(
        "meta-?world|drawer-open|closed.loop|Left out", re.sub('base64,[^"]*', "", page), re.I
    )


def test_the_results_have_the_readers_problems_the_notes_and_the_best_checkpoint(bench, run):
    shutil.copytree(run.checkpoint, run.best)
    edit(run.best / "thinkworld.json", max_side=16)
    sources = [replace(bench.sources[0], notes=("the clock is wrong",))]
    results = bench.conclude(run, sources, notes=["Every group was flat."], samples=0, chunks=2)
    assert (results["problems"], results["notes"]) == (
        {"robot": ["the clock is wrong"]},
        ["Every group was flat."],
    )
    assert results["open_loop"]["arm"]["chunks"] == 2
    for line in "robot: the clock is wrong", "Every group was flat.", "The error of best/ is":
        assert line in run.report.read_text()


@pytest.mark.parametrize("error", [InputError("bad data"), OSError("bad data"), ValueError("our bug")])
def test_only_bad_input_is_left_out(bench, run, monkeypatch, error):
    def fail(*_):
        raise error

    monkeypatch.setattr(examine, "_table", fail)
    if "bug" in str(error):
        with pytest.raises(ValueError, match="our bug"):
            bench.conclude(run, bench.sources, samples=1, chunks=0)
    else:
        bench.conclude(run, bench.sources, samples=1, chunks=0)
        assert Analyses.stored(run).left_out == {examine.ON_DATA: "bad data"}


def test_a_bug_in_drawing_is_not_called_damage(run, monkeypatch):
    monkeypatch.setattr(charts, "forest", lambda _: int("our bug"))
    with pytest.raises(ValueError, match="our bug") as raised:
        report(run.path)
    assert not isinstance(raised.value, InputError)


def test_a_difference_is_paired_over_the_windows_that_have_the_condition():
    values = {name: np.full(4, np.nan) for name in CONDITIONS}
    values |= {"generated": np.array([0.9, 0.8, 0.1, 0.2]), "true": np.array([1, 0.9, np.nan, np.nan])}
    values["shuffled"] = values["generated"] - [0, 0, 0.2, 0.2]
    same = {name: np.array([1, 1, 0, 0]) * (name == "shuffled") for name in CONDITIONS}
    rows = table.summarise(Similarities(values, values, same), ["a", "a", "b", "b"])
    true, shuffled = rows["true"], rows["shuffled"]
    assert list(rows) == ["generated", "true", "shuffled"]
    assert (true.samples, true.episodes, true.moving_difference_interval) == (2, 1, None)
    assert (true.moving, true.moving_difference) == pytest.approx((0.95, 0.1))
    assert (shuffled.unchanged, *shuffled.all_difference_interval) == pytest.approx((2, -0.2, 0))


def test_neighbours_come_from_other_episodes():
    states = np.array([(1, 0), (1, 0.01), (1, 0.2), (0, 1)])
    assert agreement(states, np.array(list("xyxy")), np.array(list("aabb"))) == (0.5, 0.5)
    assert agreement(states, np.array(list("xxyy")), np.array(list("aabb"))) is None


def test_users_text_stays_text(concluded):
    stored = [Analyses.stored(concluded).model_dump_json(), Replays.stored(concluded).model_dump_json()]
    for text in ('"video"', '"robot"', '"front"', '"reach"', '"elbow"', '"arm"'):
        stored = [own.replace(text, json.dumps(TEXT)) for own in stored]
    figures = Analyses.model_validate_json(stored[0]), Replays.model_validate_json(stored[1])
    tags, texts, parser = set(), [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), texts.append
    parser.feed(render(TEXT, None, *figures, {TEXT: [TEXT]}).decode())
    assert "script" not in tags
    assert texts.count(TEXT) > 20


def test_actions_are_drawn_at_their_times_and_a_gap_is_not_bridged():
    chunks = {"recorded": [[[0], [1]], [[2], [3]], [[4]]], "predicted": [[[0], [0]], [[0], [0]], [[10]]]}
    trace = Trace(source="", episode="", instruction="", fps=10, frames=[0, 2, 6], **chunks)
    (plot,) = charts.action_plots(trace, ["elbow"])
    assert plot.recorded == ["0.0,100.0 50.0,90.0 100.0,80.0 150.0,70.0", "300.0,60.0 300.0,60.0"]
    assert plot.predicted[1:] == ["100.0,100.0 150.0,100.0", "300.0,0.0 300.0,0.0"]
    assert (plot.low, plot.high, plot.start, plot.end) == (0, 10, 0, 0.6)


def test_a_huge_cod_leaves_the_true_path_legible(concluded):
    example = Analyses.stored(concluded).paths.examples[0].model_dump()
    example |= {"true": [[(0, 0, 0), (0.1, 0, 0)]], "decoded": [[(0, 0, 0), (0, 1e30, 0)]]}
    (above, _), width = charts.path_views(PathExample(**example))
    assert width == pytest.approx(2 * 1.15 * 0.4)
    assert (above.true, above.decoded) == ("50.0,50.0 60.9,50.0", "50.0,50.0 50.0,-99950.0")


def test_a_stored_report_needs_neither_the_model_nor_torch_and_is_not_lost(run, tmp_path):
    shutil.rmtree(run.checkpoint)
    before = files(run.path)
    code = "import sys, thinkworld_evaluation as e; e.report(sys.argv[1], out='new'); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, run.path], cwd=tmp_path, check=True)
    assert (tmp_path / "new/report.html").read_bytes() == before[run.report]
    with pytest.raises(InputError, match=r"has gone. The stored analyses are kept"):
        report(run.path, again=True)
    assert files(run.path) == before


def test_a_run_whose_data_has_gone_says_so_and_takes_it_from_elsewhere(bench, run, tmp_path, quick):
    data, earlier = run.read("data"), Analyses.stored(run).windows
    data["sources"] = [data["sources"][0] | {"config": {"path": str(tmp_path / "gone")}}]
    run.write("data", data)
    run.file("analyses").unlink()
    page = report(run.path).read_text()
    assert re.search(r"Left out: Table 2.*data has gone", page)
    assert "gone does not exist" in page
    assert "predicted and recorded" in page
    assert Analyses.stored(run) is None

    page = report(run.path, bench.folder / "robot", tmp_path / "moved.html").read_text()
    assert f"<td>{sum(window.source == 'robot' for window in earlier)}<small>" in page
    assert "may have seen" not in page


def test_a_version_1_run_finds_its_data_and_its_history_in_its_recipe(bench, run, quick):
    earlier = Analyses.stored(run), Replays.stored(run)
    sources = [source.config.model_dump(mode="json") for source in bench.sources]
    data = {"sources": sources, "mixture": bench.mixture.model_dump()}
    edit(run.file("recipe"), version=1, data=data, vlm_sft={"steps": 2, "cod": True, "future_weight": 3})
    run.file("data").write_text(
        json.dumps({"version": 1, "hours": [source.hours for source in bench.sources]})
    )
    for folder in run.checkpoint, run.after("vlm_sft"):
        edit(folder / "thinkworld.json", history=[], held_out={})
    report(run.path, again=True)
    found = Analyses.stored(run)
    assert (found.model, found.notes, Replays.stored(run)) == (earlier[0].model, earlier[0].notes, earlier[1])
    assert [(own.episode, own.frame) for own in found.windows] == [
        (own.episode, own.frame) for own in earlier[0].windows
    ]


def test_a_bare_checkpoint_on_another_robot(bench, run, tmp_path, monkeypatch, quick):
    checkpoint = run.checkpoint.rename(tmp_path / "checkpoint")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="--data PATH"):
        report(checkpoint)
    bench.record(tmp_path / "other", seed=3, lengths=(12, 12), order=(0, 1))
    page = report(checkpoint, [tmp_path / "other"]).read_text()
    assert "<td>4<small>2 episodes" in page
    assert "not trained on the embodiment of other" in page
    assert "records no training on other" in page


def test_table_2_alone_in_bf16_on_one_source(bench, run):
    results = bench.conclude(run, bench.sources, True, samples=3, sources=["video"], pictures=False, chunks=0)
    found = Analyses.stored(run)
    assert ([window.source for window in found.windows], found.examples) == (["video"] * 3, [])
    moving = np.mean([window.moving["empty"] - window.moving["generated"] for window in found.windows])
    assert results["imagination"]["empty"]["moving_difference"] == pytest.approx(moving, abs=2e-5)


def test_a_large_model_without_cods_on_a_cpu(bench, run, monkeypatch, quick):
    monkeypatch.setattr(examine, "_CPU_WORK", 1)
    edit(run.after("vlm_sft") / "thinkworld.json", thinks=False)
    rows = bench.conclude(run, bench.sources, chunks=0)["imagination"]
    assert {name: row["samples"] for name, row in rows.items()} == {"empty": 4, "absent": 4, "copy": 4}
    assert "gets 4 windows on a CPU" in run.report.read_text()
    assert run.report.read_text().count("This model writes no CoD") >= 2


def test_the_last_stage_that_thinks_is_analysed(run):
    def after(*stages):
        history = [
            {"stage": stage, "steps": 1, "losses": losses, "trained": ["vlm"]}
            for stage, *losses in map(str.split, stages)
        ]
        edit(run.checkpoint / "thinkworld.json", history=history)
        run.write_metrics([{"stage": record["stage"], "step": 1} for record in history])
        return subject_of_run(run)

    assert after("vlm_sft", "post_train future flow").analysed == run.after("vlm_sft")
    assert "actions alone" in subject_of_checkpoint(run.checkpoint).caution
    assert after("vlm_sft", "rl").analysed == run.checkpoint
    assert subject_of_checkpoint(run.checkpoint).caution is None
    assert "as post_train left" in after("vlm_sft", "post_train token future").description
    assert "final model" in after("rl", "post_train").description  # Its folder has been deleted.
    edit(run.checkpoint / "thinkworld.json", thinks=False)
    assert after("post_train flow") is None


@pytest.mark.parametrize(
    ("name", "content", "again", "message"),
    [
        ("results.json", "{", False, "results.json is damaged"),
        (
            "results.json",
            '{"version": 1, "sources": [], "stages": {}, "success": 1}',
            False,
            "damaged at interval",
        ),
        ("metrics.jsonl", "3\n", False, "metrics.jsonl is damaged"),
        ("analyses.json", "{", False, "is damaged.*--again"),
        ("open_loop.json", '{"version": 2, "robots": 3}', False, "is damaged.*--again"),
        ("analyses.json", '{"version": 3}', False, "another version"),
        ("recipe.json", "{", False, "recipe.json is damaged"),
        ("data.json", '{"version": 1}', True, "damaged at sources"),
        ("report.html", "mine", False, "not a ThinkWorld report"),
        ("stages/vlm_sft/future_head/model.safetensors", "", True, "is damaged"),
    ],
)
def test_damage_is_refused_in_one_line(run, name, content, again, message):
    (run.path / name).write_text(content)
    before = files(run.path)
    with pytest.raises(InputError, match=message) as refusal:
        report(run.path, again=again)
    assert "\n" not in str(refusal.value)
    assert files(run.path) == before


def test_wrong_paths_are_refused(run, tmp_path):
    for path in tmp_path / "nowhere", run.metrics, run.path / "stages":
        with pytest.raises(FileNotFoundError, match=r"no results\.json"):
            report(path)
    for name in "report.html", "recipe.json":
        (tmp_path / name).write_text("mine")
    with pytest.raises(InputError, match="not a ThinkWorld report"):
        report(run.path, out=tmp_path)
    with pytest.raises(OSError, match="Cannot write"):
        report(run.path, out=run.metrics / "page.html")
