import json
import re
import runpy
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import av
import numpy as np
import pyarrow.parquet as pq
import pytest

from thinkworld_simulation import MetaWorldConfig, RecordConfig, record_demonstrations
from thinkworld_simulation.environment import Stream, generator

WORLD = MetaWorldConfig(image_size=32)
CONFIG = RecordConfig(tasks=("reach",), episodes=1, episodes_by_task={"reach": 3})

SCRIPT = """
import importlib.util
import sys
import numpy as np
from thinkworld_simulation import *

class Forward:
    def reset(self):
        assert "torch" not in sys.modules
    def infer(self, observation):
        return np.tile([0, 1, 0, 0], (40, 1))

if __name__ == "__main__":
    world, config = {world!r}, {config!r}
    record_demonstrations("data", world, config, seed=1000, workers=2)
    result = evaluate(Forward, world, tasks=["reach"], episodes=1, seed=1000, workers=2)
    print(result.model_dump_json())

    # An environment left open must end quietly, and Triton must still load after Mesa.
    left_open = world.make("reach")
    left_open.reset(np.random.default_rng(1000))
    left_open.images()
    if importlib.util.find_spec("triton"):
        import triton
"""


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    episodes = []
    folder = tmp_path_factory.mktemp("recorded")
    return record_demonstrations(folder, WORLD, CONFIG, seed=1000, on_episode=episodes.append), episodes


def files(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_dataset_holds_the_episodes(recorded):
    folder, episodes = recorded
    info = json.loads((folder / "meta/info.json").read_text())
    assert (info["robot_type"], info["fps"], info["total_episodes"]) == ("metaworld", 20, 3)
    rows = pq.read_table(folder / "data/chunk-000/file-000.parquet").to_pydict()
    np.testing.assert_array_equal(rows["action"], np.concatenate([e.actions for e in episodes]))
    np.testing.assert_array_equal(rows["observation.state"], np.concatenate([e.state for e in episodes]))
    with av.open(folder / "videos/observation.images.wrist/chunk-000/file-000.mp4") as video:
        frames = [frame.to_ndarray(format="rgb24") for frame in video.decode()]
    np.testing.assert_allclose(frames, np.concatenate([e.images["wrist"] for e in episodes]), atol=16)


def test_noise_moves_the_hand_but_not_the_labels(recorded):
    with closing(WORLD.make("reach")) as environment:
        for index, episode in enumerate(recorded[1]):
            environment.reset(generator(Stream.RECORDING, 1000, "reach", index))
            # The fingertips, by which success is judged, are 45 mm below the hand.
            goal = environment._simulator._target_pos + np.array([0, 0, 0.045])
            # The expert for reach is a proportional controller with a gain of 5.
            expected = np.clip(5 * (goal - episode.state[:, :3]), -1, 1)
            np.testing.assert_allclose(episode.actions[:, :3], expected, atol=0.05)
            assert np.linalg.norm(goal - episode.state[-1, :3]) < 0.05
            environment.step(episode.actions[0])
            assert not np.array_equal(environment.state(), episode.state[1])


def test_workers_record_the_same_bytes_and_evaluate(recorded, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT.format(world=WORLD, config=CONFIG))
    run = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True)
    assert (run.returncode, run.stderr) == (0, "")
    assert files(tmp_path / "data") == files(recorded[0])
    assert json.loads(run.stdout)["episodes"] == 1


def test_an_interrupted_recording_leaves_nothing(tmp_path):
    def interrupt(_):
        assert not (tmp_path / "data").exists()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        record_demonstrations(tmp_path / "data", WORLD, CONFIG, seed=1000, on_episode=interrupt)
    assert list(tmp_path.iterdir()) == []


def test_failures_are_never_recorded(tmp_path):
    config = RecordConfig(tasks=("reach",), max_steps=1, action_noise=0)
    with pytest.raises(ValueError, match="raise max_steps"):
        record_demonstrations(tmp_path / "data", WORLD, config, seed=1000)
    assert list(tmp_path.iterdir()) == []


def test_existing_data_is_kept(recorded):
    before = files(recorded[0])
    with pytest.raises(FileExistsError, match="record into a new"):
        record_demonstrations(recorded[0], WORLD, CONFIG, seed=1001)
    assert files(recorded[0]) == before


def test_the_readme_runs(tmp_path, monkeypatch):
    readme = (Path(__file__).parents[2] / "libs/simulation/README.md").read_text()
    (tmp_path / "readme.py").write_text(re.findall(r"```python\n(.*?)```", readme, re.DOTALL)[0])
    monkeypatch.chdir(tmp_path)
    result = runpy.run_path("readme.py")["result"]
    assert (result.success, result.episodes) == (0, 2)
    assert (tmp_path / "demos/meta/info.json").exists()
    assert (tmp_path / "reach.mp4").stat().st_size > 0
