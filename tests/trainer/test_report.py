"""The report of a run, of a checkpoint, and of a run that has lost its parts."""

import json
import re
import shutil
from html.parser import HTMLParser

import numpy as np
import pytest
import torch

from thinkworld_episodes import open_sources
from thinkworld_episodes.sampling.windows import in_split
from thinkworld_policy.probes import CONDITIONS, Similarities
from thinkworld_trainer.data import Data
from thinkworld_trainer.features import Features
from thinkworld_trainer.machine import Machine
from thinkworld_trainer.report import analyses, charts, table
from thinkworld_trainer.report.command import report
from thinkworld_trainer.report.figures import agreement
from thinkworld_trainer.report.page import render
from thinkworld_trainer.report.stored import Analyses, PathExample
from thinkworld_trainer.report.subject import introduce, subject_of
from thinkworld_trainer.run_folder import RunFolder

TEXT = '<script>alert("$x^$")</script> {{ 7*7 }} 抽屉 открой'


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture(scope="module")
def reported(bench, tmp_path_factory):
    """A run as version 0.1 left it, with no analyses and no `report` in its recipe, and then reported."""
    run = RunFolder(shutil.copytree(bench.trained.parent, tmp_path_factory.mktemp("report") / "run"))
    run.write("results", {"sources": [], "stages": {}})
    run.write("recipe", {key: value for key, value in run.read("recipe").items() if key != "report"})
    edit(run.checkpoint / "thinkworld.json", acts_for=[])  # The commands' tests have the rollouts.
    assert report(str(run.path), [], None, again=False) == run.path / "report.html"
    return run


@pytest.fixture
def run(reported, tmp_path):
    return RunFolder(shutil.copytree(reported.path, tmp_path / "run"))


@pytest.fixture
def quick(monkeypatch):
    """For the tests that look at neither intervals nor the t-SNE."""
    monkeypatch.setattr(table, "mean_interval", lambda *_: (0, 0))
    monkeypatch.setattr(analyses.Figures, "states", lambda _: {})


def analyse(bench, run, *overrides, **settings):
    recipe = bench.recipe("scratch", *overrides)
    machine = Machine(recipe.machine, torch.device("cpu"))
    data = Data(open_sources(recipe.data.sources), recipe.data.mixture)
    return analyses.analyse(
        run, data, Features(recipe.model.target, machine), machine, analyses.ReportConfig(**settings)
    )


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_every_held_out_window_is_used_once_with_withheld_poses_as_the_truth(bench, reported):
    found, expected = Analyses.stored(reported), []
    for source in open_sources([bench.folder / "robot", bench.folder / "video"]):
        for episode in np.flatnonzero(in_split(source, 0.2, "validation")):
            expected += [(source.name, f"episode {episode}", frame) for frame in range(12 - 4)]
    assert sorted((window.source, window.episode, window.frame) for window in found.windows) == expected
    assert {name: row.samples for name, row in found.table.items()} == dict.fromkeys(
        CONDITIONS, len(expected)
    )
    assert (found.model, list(found.left_out)) == ("the model as vlm_sft left it", ["Closed loop"])
    assert len(found.states.points) == len(expected)
    assert found.notes == ["Training was denied the wrist poses of video. Here they serve as the truth."]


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


def test_users_text_stays_text(reported):
    stored = Analyses.stored(reported).model_dump_json()
    for text in ('"video"', '"main"', '"reach"'):
        stored = stored.replace(text, json.dumps(TEXT))
    tags, texts, parser = set(), [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), texts.append
    parser.feed(render(TEXT, Analyses.model_validate_json(stored)).decode())
    assert "script" not in tags
    assert texts.count(TEXT) > 20


def test_a_huge_cod_leaves_the_true_path_legible(reported):
    example = Analyses.stored(reported).paths.examples[0].model_dump()
    example |= {"true": [[(0, 0, 0), (0.1, 0, 0)]], "decoded": [[(0, 0, 0), (0, 1e30, 0)]]}
    (above, _), width = charts.path_views(PathExample(**example))
    assert width == pytest.approx(2 * 1.15 * 0.4)
    assert (above.true, above.decoded) == ("50.0,50.0 60.9,50.0", "50.0,50.0 50.0,-99950.0")


def test_stored_analyses_need_no_model_and_are_not_lost(run, tmp_path):
    shutil.rmtree(run.checkpoint)
    before = files(run.path)
    assert report(str(run.path), [], tmp_path / "new", False).read_bytes() == before[run.path / "report.html"]
    with pytest.raises(ValueError, match=r"has gone. The stored analyses are kept"):
        report(str(run.path), [], None, again=True)
    assert files(run.path) == before


def test_a_run_whose_data_has_gone_says_so_and_takes_it_from_elsewhere(bench, run, tmp_path, quick):
    recipe, earlier = run.read("recipe"), Analyses.stored(run).windows
    recipe["data"]["sources"] = [{"path": str(tmp_path / "gone")}]
    run.write("recipe", recipe)
    (run.path / "analyses.json").unlink()
    page = report(str(run.path), [], None, False).read_text()
    assert re.search(r"Left out: Table 2.*data has gone", page)
    assert "gone does not exist" in page
    assert Analyses.stored(run) is None

    page = report(str(run.path), [str(bench.folder / "robot")], tmp_path / "moved.html", False).read_text()
    assert f"<td>{sum(window.source == 'robot' for window in earlier)}<small>" in page
    assert "may have seen" not in page


def test_a_bare_checkpoint_uses_all_episodes_and_says_so(bench, run, tmp_path, monkeypatch, quick):
    checkpoint = run.checkpoint.rename(tmp_path / "checkpoint")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="--data PATH"):
        report(str(checkpoint), [], None, False)
    with pytest.raises(ValueError, match="Nothing could be analysed"):
        report(str(checkpoint), [str(bench.folder / "questions")], None, False)
    page = report(str(checkpoint), [str(bench.folder / "robot")], None, False).read_text()
    assert "<td>40<small>5 episodes" in page
    assert "may have seen" in page


def test_data_meets_the_model_by_its_body_and_not_by_its_name(bench, reported):
    recipe = bench.recipe("scratch")
    model = subject_of(reported).load(Machine(recipe.machine, torch.device("cpu")))
    known, robot = model.manifest.statistics["metaworld"], recipe.data.sources[0]
    sources = open_sources([robot.model_copy(update={"cameras": ("main",)}), robot])
    assert [source.embodiment.name for source in sources] == ["metaworld", "metaworld-2"]
    data, notes = introduce(model, Data(sources, recipe.data.mixture))
    assert [source.embodiment.name for source in data.sources] == ["metaworld (new)", "metaworld"]
    assert (len(notes), data.config.history_frames, model.processor.statistics["metaworld"]) == (1, 2, known)


def test_table_2_alone_in_bf16_on_one_source(bench, run, quick):
    results = analyse(bench, run, "machine.precision=bf16", samples=3, sources=("video",), pictures=False)
    found = Analyses.stored(run)
    assert ([window.source for window in found.windows], found.examples) == (["video"] * 3, [])
    moving = np.mean([window.moving["empty"] - window.moving["generated"] for window in found.windows])
    assert results["imagination"]["empty"]["moving_difference"] == pytest.approx(moving, abs=2e-5)


def test_a_large_model_without_cods_on_a_cpu(bench, run, monkeypatch, quick):
    monkeypatch.setattr(analyses, "_CPU_WORK", 1)
    edit(run.after("vlm_sft") / "thinkworld.json", thinks=False)
    rows = analyse(bench, run)["imagination"]
    assert {name: row["samples"] for name, row in rows.items()} == {"empty": 4, "absent": 4, "copy": 4}
    page = report(str(run.path), [], None, False).read_text()
    assert "gets 4 windows on a CPU" in page
    assert re.findall(r"Left out: (.*?)\.", page) == ["Wrist paths", "Closed loop"]


def test_the_last_stage_that_thinks_is_analysed(bench, run):
    def after(*stages):
        lines = [
            {"stage": stage, "step": 1} | dict.fromkeys(terms, 1) for stage, *terms in map(str.split, stages)
        ]
        run.metrics.write_text("".join(json.dumps(line) + "\n" for line in lines))
        return subject_of(run)

    assert after("vlm_sft", "post_train future_loss").thinker == run.after("vlm_sft")
    assert after("vlm_sft", "rl").thinker == run.checkpoint
    assert "as post_train left" in after("vlm_sft", "post_train token_loss future_loss").description
    assert "final model" in after("rl", "post_train").description  # Its folder has been deleted.
    edit(run.checkpoint / "thinkworld.json", thinks=False)
    assert after("post_train flow_loss") is None
    assert analyse(bench, run) == {}
    assert "No stage of this run" in report(str(run.path), [], None, False).read_text()


@pytest.mark.parametrize(
    ("name", "content", "again", "message"),
    [
        ("results.json", "{", False, "results.json is damaged"),
        ("results.json", '{"version": 1, "success": 1}', False, "are damaged"),
        ("metrics.jsonl", "3\n", False, "are damaged"),
        ("analyses.json", "{", False, "is damaged.*--again"),
        ("analyses.json", '{"version": 1, "table": 3}', False, "is damaged.*--again"),
        ("analyses.json", '{"version": 2}', False, "another version"),
        ("recipe.json", '{"version": 1, "data": {"sources": 3}}', True, "recipe.json is damaged at sources"),
        ("data.json", '{"version": 1}', True, "data.json is damaged"),
        ("stages/vlm_sft/future_head/model.safetensors", "", True, "is damaged"),
    ],
)
def test_damage_is_refused_in_one_line(run, name, content, again, message):
    (run.path / name).write_text(content)
    before = files(run.path)
    with pytest.raises(ValueError, match=message) as refusal:
        report(str(run.path), [], None, again)
    assert "\n" not in str(refusal.value)
    assert files(run.path) == before


def test_wrong_places_are_refused(run, tmp_path):
    for path in tmp_path / "nowhere", run.metrics, run.path / "stages":
        with pytest.raises(FileNotFoundError, match=r"no results\.json"):
            report(str(path), [], None, False)
    (tmp_path / "report.html").write_text("mine")
    with pytest.raises(ValueError, match="not a ThinkWorld report"):
        report(str(run.path), [], tmp_path, False)
    with pytest.raises(OSError, match="Cannot write"):
        report(str(run.path), [], run.metrics / "page.html", False)
