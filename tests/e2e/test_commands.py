"""The commands that a newcomer types."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from thinkworld_episodes import open_source
from thinkworld_policy import Policy
from thinkworld_trainer.cli import main

ROOT = Path(__file__).parents[2]
STAGES = ["vlm_sft", "action_sft", "rl", "post_train"]


@pytest.fixture
def thinkworld(monkeypatch, capsys):
    """Runs the command in this process, and gives its exit status and its output."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["thinkworld", *map(str, arguments)])
        with pytest.raises(SystemExit) as stopped:
            main()
        return stopped.value.code, capsys.readouterr().out

    return run


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("empty")
    command = [sys.executable, "-m", "thinkworld_trainer", "demo", "--smoke"]
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(folder / "no-models")}
    done = subprocess.run(command, cwd=folder, env=offline, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return folder / "runs" / "demo-smoke"


def test_the_demo_records_trains_and_evaluates_without_a_download(demo):
    lines = [json.loads(line) for line in (demo / "metrics.jsonl").read_text().splitlines()]
    assert list(dict.fromkeys(line["stage"] for line in lines)) == STAGES
    assert all(np.isfinite(line["loss"]) for line in lines)
    results = json.loads((demo / "results.json").read_text())
    assert (results["tasks"], results["episodes"]) == (["reach", "drawer-open"], 2)
    assert results["interval"][0] <= results["success"] <= results["interval"][1]


def test_the_report_is_one_file(demo):
    page = (demo / "report.html").read_text()
    sources = re.findall(r'(?:src|href)="([^;"]*)', page)
    assert set(sources) == {"data:image/jpeg", "data:image/png", "data:video/mp4"}
    assert "Left out" not in page
    assert "Imagination in closed loop" in page
    table = json.loads((demo / "results.json").read_text())["imagination"]
    assert list(table) == ["generated", "true", "shuffled", "empty", "donor", "absent", "copy"]


def test_the_manual_of_the_analyses_runs(demo, monkeypatch, tmp_path):
    (tmp_path / "runs").mkdir()
    (tmp_path / "runs" / "demo").symlink_to(demo)
    monkeypatch.chdir(tmp_path)
    names = {}
    for code in re.findall(r"```python\n(.*?)```", (ROOT / "docs/analyses.md").read_text(), re.S):
        exec(code, names)
    assert np.isfinite(names["gain"]).all()
    assert names["points"].shape == (len(names["samples"]), 2)
    assert names["seen"].times[0] == 0
    assert len(names["seen"].imagined) == len(names["seen"].reached) > 1


def test_users_text_stays_text_in_the_report(demo, thinkworld):
    path = demo / "results.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"sources": ["<script>alert(1)</script>"]}))
    assert thinkworld("report", demo)[0] == 0
    page = (demo / "report.html").read_text()
    assert "&lt;script&gt;alert(1)" in page
    assert "<script" not in page


def test_eval_prints_json(demo, thinkworld):
    status, out = thinkworld(
        "eval", demo / "checkpoint", "--env", "metaworld", "--tasks", "reach", "--episodes", 2, "--json"
    )
    scores = json.loads(out)
    assert (status, scores["episodes"], list(scores["tasks"])) == (0, 2, ["reach"])


def test_inspect_prints_json_and_draws_a_sheet(demo, thinkworld, tmp_path):
    status, out = thinkworld("inspect", demo / "demonstrations", "--json", "--sheet", tmp_path / "sheet.png")
    found = json.loads(out)
    assert (status, found["format"], found["episodes"], found["fps"], found["problems"]) == (
        0,
        "lerobot-v3.0",
        8,
        20,
        [],
    )
    assert (tmp_path / "sheet.png").read_bytes().startswith(b"\x89PNG")


def test_the_policys_readme_runs(demo, monkeypatch, tmp_path):
    (tmp_path / "runs").mkdir()
    (tmp_path / "runs" / "demo").symlink_to(demo)
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(re.search(r"```python\n(.*?)```", (ROOT / "libs/policy/README.md").read_text(), re.S)[1], names)
    assert names["actions"].shape == (4, 4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("inspect", "/no/such/folder"), "/no/such/folder"),
        (("train", "tinny"), "no recipe tinny"),
        (("train", "tiny", "--set", "vlm_sft.step=1"), "did you mean steps"),
        (("train", "paper"), "--data"),
        (("eval", "/no/such/folder", "--env", "metaworld"), "thinkworld.json"),
        (("report", "."), "results.json"),
    ],
)
def test_bad_input_gets_one_line(thinkworld, monkeypatch, tmp_path, arguments, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("THINKWORLD_TRACEBACK", raising=False)
    status, _ = thinkworld(*arguments)
    assert status.startswith("Error: ")
    assert message in status
    assert "\n" not in status
    assert not any(tmp_path.iterdir())


def test_real_robot_and_human_recordings_train_together(samples, thinkworld, tmp_path):
    droid = samples / "lerobot_v30_droid_5hz"
    assert (
        thinkworld("train", "smoke", "--data", droid, "--data", samples / "egodex", "--out", tmp_path)[0] == 0
    )
    assert list(json.loads((tmp_path / "results.json").read_text())["stages"]) == STAGES

    policy = Policy.from_pretrained(tmp_path / "checkpoint")
    actions = policy.infer(open_source(droid).sample(0, 10).observation)
    assert actions.shape == (5, 8)
    # In radians, inside the range of a Franka's fourth joint, which lies wholly below zero.
    assert ((actions[:, 3] > -3.08) & (actions[:, 3] < -0.06)).all()
