"""A simulator from outside, which is not MuJoCo. Its workers start quickly, so Ctrl-C is tested on it too."""

import json
import os
import runpy
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from thinkworld_episodes import InputError
from thinkworld_simulation import load_world, run_benchmark

EXAMPLES = Path(__file__).parents[2] / "examples"

STALLING = """
import os, signal, sys, time
sys.modules["mujoco"] = sys.modules["OpenGL"] = None
from extend_simulator import Plane, Seeker
from thinkworld_simulation import run_benchmark

class Stalling(Seeker):
    def infer(self, observation):
        while "red" in observation.instruction:
            time.sleep(0.01)
        return super().infer(observation)

if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        run_benchmark(Stalling, Plane(), tasks=["red", "green"], episodes=1, seed=0, workers=2, out="out")
    except KeyboardInterrupt:
        print("stopped")
"""


@pytest.fixture(autouse=True)
def examples_on_path(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)


def test_the_example_runs(capsys):
    runpy.run_path(str(EXAMPLES / "extend_simulator.py"), run_name="__main__")
    assert capsys.readouterr().out == "100% of 20 episodes succeeded\n"


def test_a_named_world_has_defaults_and_its_settings_are_pinned(tmp_path):
    from extend_simulator import Seeker

    world = load_world("extend_simulator:Plane")
    assert (world.tasks, world.episodes, world.embodiment) == (("red", "green"), 15, None)
    options = {"tasks": world.tasks, "episodes": 2, "seed": 0, "videos": 1, "out": tmp_path}
    result = run_benchmark(Seeker, world, **options)
    assert (result.success, result.mujoco_version, len(list(tmp_path.rglob("*.mp4")))) == (1, None, 2)
    with pytest.raises(InputError, match="red was 40, now 5"):
        run_benchmark(Seeker, load_world("extend_simulator:Plane", max_steps=5), **options)
    with pytest.raises(InputError, match="Plane has no object shift"):
        run_benchmark(Seeker, world, shifts=["object"], **options)
    with pytest.raises(InputError, match="no task 'gren'; try green"):
        run_benchmark(Seeker, world, **options | {"tasks": ["gren"]})


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("extend_simulator:Plain", {}, "has no Plain"),
        ("extend_simulator:Seeker", {}, "subclass of"),
        ("thinkworld_simulation:World", {}, "lacks action_names, fps, make, step_cap, tasks"),
        ("extend_simulator:Plane", {"image_size": 8}, "image_size"),
    ],
)
def test_what_is_no_world_is_refused(name, settings, message):
    with pytest.raises(InputError, match=message):
        load_world(name, **settings)


@pytest.mark.skipif(os.name != "posix", reason="sends a signal to a process group")
def test_ctrl_c_keeps_an_episode_that_overtook_another_and_stops_the_workers(tmp_path):
    from extend_simulator import Plane, Seeker

    (tmp_path / "script.py").write_text(STALLING)
    path = os.pathsep.join([str(EXAMPLES), os.environ.get("PYTHONPATH", "")])
    saved = tmp_path / "out/episodes.jsonl"
    with subprocess.Popen(
        [sys.executable, "script.py"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": path},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    ) as run:
        try:
            deadline = time.monotonic() + 60
            while (
                run.poll() is None
                and time.monotonic() < deadline
                and not (saved.exists() and saved.read_text())
            ):
                time.sleep(0.05)
            os.killpg(run.pid, signal.SIGINT)
            # The workers hold this pipe too, so it ends only once they have.
            assert run.communicate(timeout=60)[0] == b"stopped\n"
        finally:
            run.kill()
    assert json.loads(saved.read_text())["task"] == "green"
    new = []
    options = {"tasks": ["red", "green"], "episodes": 1, "seed": 0, "out": saved.parent}
    assert run_benchmark(Seeker, Plane(), on_episode=new.append, **options).success == 1
    assert [rollout.task for rollout in new] == ["red"]
