"""Recordings that open without an error, and would teach the wrong thing."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from thinkworld_episodes import Mixture, MixtureConfig, SourceConfig, inspect_source, open_source
from thinkworld_episodes.indexing.cameras import outages
from thinkworld_episodes.indexing.clock import read_clock

DATA, EPISODES = "data/chunk-000/file-000.parquet", "meta/episodes/chunk-000/file-000.parquet"
TOP = "observation.images.top"
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 1000\n"


def drawn(source, needs):
    mixture = Mixture([source], MixtureConfig(validation_fraction=0), seed=0, needs=needs)
    return sorted(mixture.locate(position)[1:] for position in range(mixture.windows))


@pytest.mark.parametrize("ends", [[2.4, 5.4, 7.4], [2.5, 5.4, 7.4], [2.3, 5.3, 7.3]])
def test_an_episode_one_frame_short_never_shows_the_next(make, tmp_path, ends):
    root = make.lerobot(tmp_path)
    make.video(root / f"videos/{TOP}/chunk-000/file-000.mp4", [*range(24), *range(25, 75)])
    times = {"from_timestamp": lambda _: [0, 2.4, 5.4], "to_timestamp": lambda _: ends}
    make.edit_table(root / EPISODES, {f"videos/{TOP}/{key}": change for key, change in times.items()})
    source = open_source(root)
    last = source.sample(0, 24)
    assert (make.number(last.observation.images["top"]), last.actions.tolist()) == (23, [[-24]])
    assert (make.number(source.sample(0, 13).future), source.sample(0, 14).future) == (23, None)
    assert source.problems[0].startswith("a video is one frame short")
    assert source.problems[0].endswith("1 episode: episode 0")
    make.check_lerobot(source)


@pytest.mark.parametrize("jump", [2.0, 0.3, -1.5])
def test_windows_across_a_stall_are_masked_and_history_starts_anew(make, tmp_path, jump):
    poses = np.c_[np.arange(50) / 100, np.tile([0, 0, 0, 0, 0, 1], (50, 1))]
    columns = {"observation.state": [0] * 4, "action": [0] * 4, "observation.pose": poses}
    root = make.lerobot(tmp_path / "set", lengths=[50], cameras=["main"], columns=columns)
    (tmp_path / "arm.toml").write_text('extends = "metaworld"\nhorizon = 1.0\nhistory_rate = 2.0')
    make.edit_table(root / DATA, {"timestamp": lambda stamps: np.add(stamps, jump * (np.arange(50) >= 22))})
    source = open_source(SourceConfig(path=root, embodiment=tmp_path / "arm.toml"))
    for target, last in {"future": 40, "wrists": 40, "actions": 50}.items():
        assert [frame for _, frame in drawn(source, {target})] == [*range(12), *range(22, last)]
    assert [make.number(image) for image in source.sample(0, 33).observation.history] == [25, 30]
    assert len(source.problems) == 1
    assert source.problems[0].endswith("episode 0 (before frame 22)")


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.sampled_from([5, 10, 30, 50]), st.integers(0, 2**16), st.lists(st.integers(1, 199), max_size=3))
def test_jitter_is_no_stall_and_no_steady_window_spans_one(fps, seed, stalls):
    intervals = np.random.default_rng(seed).uniform(0.9, 1.1, 200) / fps
    intervals[stalls] += 0.5
    stamps = 1.7e9 + np.cumsum(intervals)
    clock = read_clock(stamps, 200, fps)
    assert clock.breaks == sorted(set(stalls))
    assert clock.steady.tolist() == [not any(i < at <= i + fps for at in stalls) for i in range(200)]


def test_a_slow_stretch_is_masked_although_no_single_step_is_long():
    intervals = np.r_[np.full(150, 1 / 30), np.full(60, 2 / 30), np.full(150, 1 / 30)]
    steady = read_clock(np.cumsum(intervals), 360, 30).steady
    assert (steady[:120].all(), steady[130:200].any(), steady[210:].all()) == (True, False, True)


@pytest.fixture
def cameras(make, tmp_path, monkeypatch):
    """Writes a dataset whose cameras show given numbers, where -1 is a black image."""
    bar_code = make.picture
    monkeypatch.setattr(make, "picture", lambda n, height=16: bar_code(abs(n), height) * np.uint8(n >= 0))

    def written(**shown):
        root = make.lerobot(tmp_path / "set")
        for camera, numbers in shown.items():
            make.video(root / f"videos/observation.images.{camera}/chunk-000/file-000.mp4", numbers)
        return root

    return written


@pytest.mark.parametrize(("number", "fault"), [(-1, "black"), (7, "frozen")])
def test_a_camera_that_is_dead_throughout_is_left_out_unless_it_is_named(cameras, number, fault):
    root = cameras(top=[number] * 75)
    source = open_source(root)
    assert (source.embodiment.cameras, source.episodes) == (("wrist",), 3)
    assert source.problems == [f"the camera top is {fault} throughout, and is left out"]
    named = open_source(SourceConfig(path=root, cameras=["top"]))
    assert (named.episodes, "future" in named.targets) == (3, fault == "frozen")
    assert "sees nothing" in named.problems[0]


@pytest.mark.parametrize(("number", "fault"), [(-1, "black"), (1040, "frozen")])
def test_an_outage_is_masked_to_the_frame(make, cameras, number, fault):
    wrist = [*[number] * 25, *range(1025, 1040), *[number] * 15, *range(1055, 1075)]
    source = open_source(cameras(wrist=wrist))
    assert source.episode_names == ("episode 1", "episode 2")
    assert [frame for episode, frame in drawn(source, {"actions"}) if episode == 0] == [*range(15)]
    assert [frame for episode, frame in drawn(source, {"future"}) if episode == 0] == [*range(5)]
    assert source.problems[0] == f"the camera wrist is {fault}: 1 episode skipped: episode 0"
    assert source.problems[1].endswith("episode 1 (frames 15 to 29)")
    make.check_lerobot(source, episode=1)


def test_sensor_noise_is_black_but_a_fade_or_a_resting_robot_is_no_fault():
    def found(images, state):
        return [outage[1:] for outage in outages("c", lambda frames: images[frames], state[:, None], 10)]

    rng, moving = np.random.default_rng(0), np.arange(40.0)
    assert found(rng.integers(0, 9, (40, 32, 32, 3), np.uint8), moving) == [("black", 0, 40)]
    assert found(np.broadcast_to(np.uint8(moving)[:, None, None, None], (40, 8, 8, 3)), moving) == []
    scene = rng.integers(0, 256, (40, 8, 8, 3), np.uint8)[np.minimum(np.arange(40), 15)]
    assert found(scene, np.minimum(moving, 15)) == []
    assert found(scene[[39] * 40], rng.integers(0, 2, 40) * 0.088) == []
    assert found(scene[np.arange(36) % 7], moving[:36]) == [], "a motion that repeats at every probe"
    assert found(scene, moving) == [("frozen", 15, 40)]


@pytest.mark.parametrize("pattern", ["data/*/*", "videos/**/*.mp4", "meta/info.json", "meta/**/*.parquet"])
def test_git_lfs_pointers_in_a_lerobot_dataset_are_named_first(make, tmp_path, pattern):
    root = make.lerobot(tmp_path)
    for path in root.glob(pattern):
        path.write_text(POINTER)
    try:
        said = inspect_source(root).problems
    except ValueError as error:
        said = [str(error)]
    assert "run `git lfs pull`" in said[0]
    assert "unreadable" not in str(said)


@pytest.mark.parametrize("name", ["clip.mp4", "task_demo.hdf5", "questions.jsonl", "cup.jpg"])
def test_git_lfs_pointers_in_other_formats_are_named(tmp_path, name):
    (tmp_path / "questions.jsonl").write_text(json.dumps({"image": name, "question": "?", "answer": "!"}))
    (tmp_path / name).write_text(POINTER)
    with pytest.raises(ValueError, match=rf"{name} is a Git LFS pointer.*git lfs pull"):
        open_source(tmp_path / ("questions.jsonl" if name == "cup.jpg" else name))
