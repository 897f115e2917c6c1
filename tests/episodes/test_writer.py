import json
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from thinkworld_episodes import LeRobotWriter, open_source

NAMES = {"state_names": [*"xyzg"], "action_names": [*"abcd"], "pose_names": [*"xyzijkw"]}


def writer(folder, **settings):
    return LeRobotWriter(
        folder, fps=20, robot_type="metaworld", cameras=["main", "wrist"], **NAMES, **settings
    )


def episode(seed, length=12):
    random = np.random.default_rng(seed)
    pictures = random.integers(0, 256, (2, length, 33, 47, 3), np.uint8)
    state, actions = random.random((2, length, 4), np.float32)
    pose = np.c_[state[:, :3], np.tile([0, 0, 0, 1], (length, 1))]
    images = {"main": pictures[0], "wrist": pictures[1, :, ::-1]}
    return {"images": images, "state": state, "actions": actions, "pose": pose, "task": f"task {seed % 2}"}


@pytest.fixture
def written(tmp_path):
    with writer(tmp_path / "set", file_mb=0.15) as recording:
        for seed in range(5):
            recording.add_episode(**episode(seed))
    return tmp_path / "set"


def test_every_pixel_and_number_comes_back(written):
    source = open_source(written)
    assert (source.embodiment.name, source.problems) == ("metaworld", [])
    assert len(list(written.rglob("*.mp4"))) == 6
    for seed in range(5):
        given = episode(seed)
        for frame, sample in enumerate(source.samples(seed, range(12))):
            seen = sample.observation
            assert all(
                np.array_equal(seen.images[name], frames[frame]) for name, frames in given["images"].items()
            )
            assert (seen.instruction, seen.state.tolist()) == (given["task"], given["state"][frame].tolist())
            assert np.array_equal(sample.actions, given["actions"][frame : frame + source.embodiment.steps])


@pytest.mark.skipif("THINKWORLD_LEROBOT_PYTHON" not in os.environ, reason="needs a Python that has LeRobot")
@pytest.mark.parametrize("closed", [True, False])
def test_lerobot_opens_it(tmp_path, closed):
    recording = writer(written := tmp_path / "set", file_mb=0.15)
    for seed in range(5):
        recording.add_episode(**episode(seed))
    if closed:
        recording.close()
    code = f"""
import json
from lerobot.datasets.lerobot_dataset import LeRobotDataset
for backend in ("torchcodec", "pyav"):
    item = LeRobotDataset("local/set", {str(written)!r}, video_backend=backend)[3 * 12 + 7]
    picture = (255 * item["observation.images.wrist"]).round().permute(1, 2, 0)
    print(json.dumps([item["task"], item["action"].tolist(), picture.tolist()]))
"""
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "hub")}
    output = subprocess.check_output([os.environ["THINKWORLD_LEROBOT_PYTHON"], "-c", code], env=offline)
    given = episode(3)
    expected = [given["task"], given["actions"][7].tolist(), given["images"]["wrist"][7].tolist()]
    assert [json.loads(line) for line in output.splitlines()] == [expected] * 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"state": np.zeros((11, 4))}, "observation.state has shape"),
        ({"actions": np.full((12, 4), np.nan)}, "NaN"),
        ({"pose": None}, "pose"),
        ({"images": {"main": np.zeros((12, 33, 47, 3), np.uint8)}}, "cameras"),
        ({"images": dict.fromkeys(["main", "wrist"], np.zeros((12, 33, 47, 3)))}, "uint8"),
    ],
)
def test_a_bad_episode_is_refused_and_the_earlier_ones_are_kept(tmp_path, change, message):
    with pytest.raises(ValueError, match=message), writer(tmp_path) as recording:
        recording.add_episode(**episode(0))
        recording.add_episode(**episode(1) | change)
    source = open_source(tmp_path)
    assert (source.episodes, source.problems) == (1, [])


def test_an_interrupt_inside_an_episode_keeps_the_earlier_ones(tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), writer(tmp_path) as recording:
        recording.add_episode(**episode(0))
        monkeypatch.setattr("thinkworld_episodes.writer.dataset.encode", interrupt)
        recording.add_episode(**episode(1, length=7))
    assert open_source(tmp_path).episodes == 1


def test_a_kill_between_any_two_writes_keeps_every_accepted_episode(tmp_path, monkeypatch):
    """A copy taken after a file is replaced holds what a kill at that moment would leave."""
    replace, accepted, copies = Path.replace, [], []

    def copying(self, target):
        replace(self, target)
        if len(accepted) in (1, 2):
            copies.append((len(accepted), shutil.copytree(tmp_path / "set", tmp_path / str(len(copies)))))

    with monkeypatch.context() as patch, writer(tmp_path / "set", file_mb=0.03) as recording:
        patch.setattr(Path, "replace", copying)
        for seed in range(3):
            recording.add_episode(**episode(seed, length=3))
            accepted.append(seed)
    assert len(copies) > 12
    for count, folder in copies:
        source = open_source(folder)
        assert source.episodes in (count, count + 1)
        for seed in range(source.episodes):
            seen, given = source.sample(seed, 2).observation, episode(seed, length=3)
            assert np.array_equal(seen.images["wrist"], given["images"]["wrist"][2])
            assert (seen.instruction, seen.state.tolist()) == (given["task"], given["state"][2].tolist())


@pytest.mark.parametrize("fps", [29.97, 12.5, 80])
def test_joined_videos_keep_time_at_any_rate(make, tmp_path, fps):
    names = {"state_names": ["a"], "action_names": ["a"]}
    with LeRobotWriter(tmp_path, fps=fps, robot_type="arm", cameras=["main"], **names) as recording:
        for rows in np.split(np.arange(12)[:, None], [1, 8]):
            images = [make.picture(row) for (row,) in rows]
            recording.add_episode(images={"main": images}, state=rows, actions=rows, task="count")
    source = open_source(tmp_path)
    assert [make.number(s.observation.images["main"]) for s in source.samples(2, range(4))] == [8, 9, 10, 11]
    assert (source.problems, len(list(tmp_path.rglob("*.mp4")))) == ([], 1)
    assert json.loads((tmp_path / "meta/stats.json").read_text())["action"]["mean"] == [5.5]


def test_an_existing_dataset_is_not_overwritten(written):
    with pytest.raises(FileExistsError, match="new folder"):
        writer(written)
