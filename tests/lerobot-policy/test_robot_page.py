"""All four commands of docs/robot.md in one environment, with a stand-in in the physical robot's place."""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("lerobot")
pytest.importorskip("lerobot_policy_thinkworld")

from thinkworld_episodes import open_source

HERE = Path(__file__).parent


def test_the_page_ends_with_lerobot_driving_the_robot(samples, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = runpy.run_path(str(HERE.parent / "e2e/robot_page.py"))
    page["follow"](samples)
    source = open_source("my_robot")
    names, start = source.embodiment.action_names, source.sample(0, 0).observation.state
    motors = {f"{name}.pos": value for name, value in zip(names, start.tolist(), strict=True)}

    def rollout(*changes, camera="cam_high"):
        robot = {"motors": motors, "images": {camera: [144, 192]}, "steps": 20, "use_degrees": None}
        command = [
            Path(sys.executable).with_name("lerobot-rollout"),
            *(word for word in page["ROLLOUT"] if not word.startswith("--robot.")),
            *("--robot.discover_packages_path=stand_in", "--robot.type=stand_in", "--robot.log=log.json"),
            *(f"--robot.{name}={json.dumps(value)}" for name, value in robot.items()),
            *("--return_to_initial_position=false", *changes),
        ]
        path = os.pathsep.join(filter(None, [str(HERE), os.environ.get("PYTHONPATH")]))
        return subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True)

    done = rollout()
    assert done.returncode == 0, done.stderr
    actions = json.loads(Path("log.json").read_text())
    assert len(actions) == 20 and all(action.keys() == motors.keys() for action in actions)
    assert np.ptp([list(action.values()) for action in actions], axis=0).max() > 0

    refused = rollout(camera="front")
    message = refused.stderr.strip().splitlines()[-1]
    assert refused.returncode and "was trained with the cameras ['cam_high']" in message and "give" in message
