import json
import os
import subprocess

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
def test_lerobot_opens_it(written, tmp_path):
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
        monkeypatch.setattr(recording, "_write_video", interrupt)
        recording.add_episode(**episode(1, length=7))
    assert open_source(tmp_path).episodes == 1


def test_an_existing_dataset_is_not_overwritten(written):
    with pytest.raises(FileExistsError, match="new folder"):
        writer(written)
