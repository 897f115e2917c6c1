"""Recording a recipe's sources before training."""

import json
import shutil
from contextlib import contextmanager
from zlib import crc32

import numpy as np
import pytest
from filelock import FileLock

from thinkworld_episodes import InputError, MixtureConfig, open_source
from thinkworld_simulation import SimulationConfig, default_workers, record_sources, sources

REACH = {"tasks": ["reach"], "episodes": 1}


def config(**hand):
    return SimulationConfig(
        world={"image_size": 16, "cameras": ["wrist", "main"], "antialias": False},
        demonstrations=REACH,
        recordings={"hand": REACH | {"body": "hand"} | hand, "dropped": None},
    )


def files(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    folder, shown = tmp_path_factory.mktemp("first"), []

    @contextmanager
    def progress(title, total):
        shown.append((title, total))
        yield shown.append

    return folder, record_sources(config(weight=2, withhold=["wrists"]), folder, 7, progress=progress), shown


@pytest.fixture
def recorded(monkeypatch):
    """The seed of each dataset that would be recorded."""
    seeds = {}
    monkeypatch.setattr(
        sources, "record_demonstrations", lambda path, *_, seed, **__: seeds.update({path.name: seed})
    )
    return seeds


def test_the_sources_are_described_and_recorded_once(first, recorded):
    folder, (robot, hand), shown = first
    assert (robot.path, robot.cameras) == (str(folder / "demonstrations"), ("wrist", "main"))
    assert (hand.path, hand.cameras) == (str(folder / "recordings/hand"), None)
    assert (hand.weight, hand.withhold) == (2, ("wrists",))
    assert shown == [("recording demonstrations", 1), "", ("recording hand", 1), ""]
    assert not list(folder.rglob(".*"))
    record_sources(config(), folder, 7)
    assert recorded == {}


def test_only_what_would_be_identical_is_copied(first, recorded, tmp_path):
    donors = [(config(), tmp_path / "never-recorded", 7), (config(weight=2), first[0], 7)]
    record_sources(config(), tmp_path / "same", 7, copy_from=donors)
    assert recorded == {} and files(tmp_path / "same") == files(first[0])
    record_sources(config(hand_frame="camera"), tmp_path / "frame", 7, copy_from=donors)
    assert list(recorded) == ["hand"]
    record_sources(config(), tmp_path / "seed", 8, copy_from=donors)
    assert recorded == {"demonstrations": 8, "hand": 8 + (crc32(b"hand") << 32)}


def test_a_killed_recordings_episodes_never_pass_for_a_whole_one(first, tmp_path):
    shutil.copytree(first[0], tmp_path, dirs_exist_ok=True)
    with pytest.raises(InputError, match="does not hold the 2 episodes"):
        record_sources(config(episodes=2), tmp_path, 7)
    (tmp_path / "recordings/hand").rename(tmp_path / "recordings/.hand.partial")
    with FileLock(tmp_path / "recordings/.hand.lock"), pytest.raises(OSError, match="another process"):
        record_sources(config(episodes=2), tmp_path, 7)
    record_sources(config(episodes=2), tmp_path, 7, copy_from=[(config(episodes=2), first[0], 7)])
    assert [path.name for path in (tmp_path / "recordings").iterdir()] == ["hand"]
    assert json.loads((tmp_path / "recordings/hand/meta/info.json").read_text())["total_episodes"] == 2


def test_the_dump_has_a_frame_only_if_one_was_chosen():
    assert "hand_frame" not in config().model_dump_json()
    tracked = config(hand_frame="camera", hand_view="robot")
    assert SimulationConfig.model_validate_json(tracked.model_dump_json()) == tracked
    with pytest.raises(ValueError, match="apply to the hand"):
        config(body="robot", hand_frame="camera")


def test_default_workers():
    assert [default_workers(episodes, 16) for episodes in (0, 79, 80, 10**6)] == [1, 1, 2, 8]
    assert default_workers(10**6, 2) == 2


def test_a_recording_may_have_cameras_of_its_own(tmp_path):
    settings = config(body="robot", cameras=["wrist"])
    both, wrist = map(open_source, record_sources(settings, tmp_path, 7))
    assert (both.embodiment.cameras, wrist.embodiment.cameras) == (("wrist", "main"), ("wrist",))
    assert len(list((tmp_path / "recordings/hand/videos").iterdir())) == 1
    assert "cameras" not in config().demonstrations.model_dump()
    with pytest.raises(ValueError, match="with hand_view"):
        config(cameras=["wrist"])


def test_the_hands_video_for_the_report_is_its_first_recorded_episode(tmp_path):
    settings = SimulationConfig(
        world={"image_size": 32, "video_size": 32, "antialias": False},
        demonstrations=REACH,
        recordings={"hand": {"body": "hand", "tasks": ["button-press"], "episodes": 1}},
    )
    source = open_source(record_sources(settings, tmp_path, 7)[1])
    recorded = source.sample(0, 0, MixtureConfig()).observation.images[source.embodiment.cameras[0]]
    same, other = (sources.hand_video(settings, "button-press", seed) for seed in (7, 8))
    assert len(same) == source.index.starts[1]
    assert (
        np.square(same[0] - recorded.astype(float)).mean()
        < np.square(other[0] - recorded.astype(float)).mean()
    )
