"""Tables and resuming, on the fake LIBERO, where episode `i` succeeds after `i + 1` steps unless it is shifted."""

import json
from functools import partial
from types import SimpleNamespace

import av
import pytest
from filelock import FileLock

from thinkworld_simulation import Benchmark, LiberoConfig, libero_tasks, run_benchmark

pytestmark = pytest.mark.usefixtures("fake_libero")


def rising(speed=1):
    return SimpleNamespace(reset=dict, infer=lambda _: [[0, 0, speed, 0, 0, 0, 0]])


def call(policy=rising, max_steps=3, **changes):
    settings = {"tasks": libero_tasks(["goal"]), "episodes": 4, "seed": 0} | changes
    return run_benchmark(policy, LiberoConfig(image_size=16, max_steps=max_steps), **settings)


def test_the_table_has_the_suites_then_the_shifts():
    # Three steps of 34 pass 100 and 101, the first two start states of the object shift.
    result = call(partial(rising, 34), tasks=libero_tasks(), shifts=["none", "object", "position"])
    assert [" ".join(line.split()) for line in result.table().splitlines()] == [
        "| Spatial Object Goal Long Avg. | Object Position Avg.",
        "success, % | 100.0 100.0 100.0 100.0 100.0 | 50.0 0.0 25.0",
        "95% interval | 51.0-100.0 51.0-100.0 67.6-100.0 51.0-100.0 | 29.9-70.1 0.0-16.1",
        "episodes | 4 4 8 4 | 20 20",
    ]
    assert (result.success, result.average, result.episodes) == (0.25, 0.25, 40)
    assert result.tasks["goal/open_the_drawer"].episodes == 8


def test_a_task_left_out_is_named_and_the_average_weighs_shifts_alike(fake_libero):
    (fake_libero / "bddl_files/libero_goal_swap/open_the_drawer.bddl").unlink()
    result = call(partial(rising, 34), shifts=["object", "position"])
    assert (result.success, result.average) == (4 / 12, 0.25)
    assert result.omissions()[0].startswith("The position shift leaves out goal/open_the_drawer: ")


@pytest.mark.parametrize("stop", [1, 5, 8])
def test_a_stopped_run_goes_on_to_the_same_result(tmp_path, stop):
    def interrupt(done, planned):
        if len(done) == stop:
            raise KeyboardInterrupt

    out, resets = tmp_path / "out", []
    with pytest.raises(KeyboardInterrupt):
        call(out=out, videos=1, on_progress=interrupt)
    with (out / "episodes.jsonl").open("a") as file:
        file.write('{"shift": "no')
    counting = SimpleNamespace(reset=lambda: resets.append(1), infer=rising().infer)
    result = call(lambda: counting, out=out, videos=1)
    assert len(resets) == 8 - stop
    assert result == call() == Benchmark.model_validate_json((out / "results.json").read_bytes())
    assert result.success == 0.75
    assert len([json.loads(line) for line in (out / "episodes.jsonl").read_text().splitlines()]) == 8
    assert len(list(out.rglob("*.mp4"))) == 2
    with av.open(str(out / "videos/none/goal/open_the_drawer.0.success.mp4")) as video:
        assert len(list(video.decode(video=0))) == 2


def test_another_policy_or_setting_is_refused_and_nothing_is_lost(tmp_path):
    out = tmp_path / "out"
    with pytest.raises(ValueError, match="NaN"):
        call(partial(rising, float("nan")), out=out, policy_id="diverged")
    call(out=out)
    before = {path: path.read_bytes() for path in out.iterdir()}
    for name, change in {
        "policy": {"policy_id": "other"},
        "seed": {"seed": 1},
        "episodes": {"episodes": 5},
        "execute_steps": {"execute_steps": 1},
        "max_steps": {"max_steps": 4},
        "shifts": {"shifts": ["task"]},
        "tasks": {"tasks": libero_tasks(["long"])},
    }.items():
        with pytest.raises(ValueError, match=rf"different evaluation \({name} was"):
            call(out=out, **change)
    with FileLock(out / ".lock"), pytest.raises(OSError, match="another process"):
        call(out=out)
    assert {path: path.read_bytes() for path in out.iterdir()} == before


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("evaluation.json", '{"version": 2}', "format version"),
        ("evaluation.json", "{", "damaged"),
        ("episodes.jsonl", '{"task": 1}\n', "damaged"),
    ],
)
def test_a_damaged_or_newer_folder_is_refused(tmp_path, name, content, message):
    call(out=tmp_path / "out")
    (tmp_path / "out" / name).write_text(content)
    with pytest.raises(ValueError, match=message):
        call(out=tmp_path / "out")


def test_a_folder_from_before_execute_steps_resumes(tmp_path):
    first = call(out=tmp_path / "out")
    path = tmp_path / "out/evaluation.json"
    path.write_text(
        json.dumps({k: v for k, v in json.loads(path.read_text()).items() if k != "execute_steps"})
    )
    assert call(partial(rising, 0), out=tmp_path / "out") == first


def test_other_folders_and_homeless_videos_are_refused(tmp_path):
    with pytest.raises(ValueError, match="not an evaluation"):
        call(out=tmp_path)
    with pytest.raises(ValueError, match="videos need a folder"):
        call(videos=1)
