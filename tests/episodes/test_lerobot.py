"""The three versions, and every way in which real sets are known to depart from them."""

import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from thinkworld_episodes import SourceConfig, inspect_source, open_source

DATA, EPISODES = "data/chunk-000/file-000.parquet", "meta/episodes/chunk-000/file-000.parquet"
TOP, STATE = "observation.images.top", "observation.state"


@pytest.fixture
def v3(make, tmp_path):
    return make.lerobot(tmp_path / "set")


@pytest.fixture
def v2(make, tmp_path):
    return make.lerobot(tmp_path / "set", "v2.1")


@pytest.mark.parametrize("pictures", ["video", "image"])
@pytest.mark.parametrize("version", ["v2.0", "v2.1", "v3.0"])
def test_a_window_holds_the_right_frames_and_rows(make, tmp_path, version, pictures):
    source = open_source(make.lerobot(tmp_path / "set", version, pictures=pictures))
    assert (source.format, source.problems, source.targets) == (
        f"lerobot-{version}",
        [],
        {"future", "actions"},
    )
    assert source.embodiment.wrist_cameras == ("wrist",)
    assert source.hours == pytest.approx(7.5 / 3600)
    make.check_lerobot(source)


def test_windows_stop_at_the_end_of_their_episode(make, v3):
    source = open_source(v3)
    assert make.number(source.sample(0, 14).future) == 24
    late = source.sample(0, 15)
    assert (late.future, late.future_id, len(late.actions)) == (None, None, 10)
    assert source.sample(0, 24).actions.tolist() == [[-24]]
    assert source.sample(1, 0).observation.history == ()
    assert source.sample(0, 4).future_id == source.sample(0, 14).current_id


@pytest.mark.parametrize(("fps", "ahead"), [(29.97, 30), (3, 3), (2.5, None), (7.5, None), (12.5, 12)])
def test_the_future_frame_is_within_50_ms_or_missing(make, tmp_path, fps, ahead):
    future = open_source(make.lerobot(tmp_path, fps=fps, lengths=[40], cameras=["top"])).sample(0, 0).future
    assert (None if future is None else make.number(future)) == ahead


def test_a_short_horizon_shrinks_the_tolerance(make, tmp_path):
    (tmp_path / "body.toml").write_text("horizon = 0.13")
    root = make.lerobot(tmp_path / "set")
    assert "future" not in open_source(SourceConfig(path=root, embodiment=tmp_path / "body.toml")).targets


@pytest.mark.parametrize(
    "kind", [pa.list_(pa.float32(), 2), pa.list_(pa.float64()), pa.large_list(pa.int64())]
)
def test_any_list_type(make, v3, kind):
    make.edit_table(v3 / DATA, {STATE: lambda rows: pa.array(rows).cast(kind)})
    make.check_lerobot(open_source(v3))


@pytest.mark.parametrize("shape", [[1], []])
def test_a_single_channel_stored_as_a_scalar(make, v3, shape):
    make.edit_table(v3 / DATA, {"action": lambda rows: [row[0] for row in rows]})
    make.edit_info(v3, "action", shape=shape)
    make.check_lerobot(open_source(v3))


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["a", "b"], ("a", "b")),
        ([["a", "b"]], ("a", "b")),
        ({"motors": ["a", "b"]}, ("a", "b")),
        ({"axes": ["a", "b"]}, ("a", "b")),
        ({"b": 1, "a": 0}, ("a", "b")),
        (["gripper", "gripper"], ("gripper", "gripper_2")),
        (["state"], (f"{STATE}_0", f"{STATE}_1")),
        (None, (f"{STATE}_0", f"{STATE}_1")),
    ],
)
def test_spellings_of_names(make, v3, names, expected):
    make.edit_info(v3, STATE, names=names)
    assert open_source(v3).embodiment.state_names == expected


def test_keys_without_a_prefix(make, tmp_path):
    columns = {"state": [1, 2], "actions": [3]}
    root = make.lerobot(tmp_path, "v2.0", cameras=["wrist_image", "image"], prefix="", columns=columns)
    sample = open_source(root).sample(0, 0)
    assert sample.embodiment.cameras == ("image", "wrist_image")
    assert (sample.observation.state.tolist(), sample.actions[0].tolist()) == ([1, 2], [3])


def test_channels_first_depth_and_extra_keys(make, v3):
    make.edit_info(v3, TOP, shape=[3, 16, 96], names=["rgb", "height", "width"], video_info={"video.fps": 10})
    make.edit_info(
        v3, "observation.images.far", dtype="video", shape=[16, 96, 1], info={"video.is_depth_map": True}
    )
    make.edit_info(v3, "language", dtype="string", shape=[1])
    make.edit_info(v3, splits={"train": "0:900"}, fps=10.0, discarded_episode_indices=[])
    make.check_lerobot(open_source(v3))


def test_renamed_template_fields_in_v3(make, v3):
    make.edit_info(v3, video_path="videos/{video_key}/chunk-{episode_chunk:03d}/file-{episode_file:03d}.mp4")
    make.check_lerobot(open_source(v3))


def test_renamed_template_fields_in_v2(make, v2):
    make.edit_info(
        v2, video_path="videos/chunk-{chunk_index:03d}/{video_key}/episode_{episode_index:06d}.mp4"
    )
    make.check_lerobot(open_source(v2))


def test_v2_files_that_were_renumbered_without_their_rows(make, v2):
    make.edit_table(
        v2 / "data/chunk-000/episode_000002.parquet", {"episode_index": lambda rows: [0] * len(rows)}
    )
    make.check_lerobot(open_source(v2))


def test_v2_chunks(make, v2):
    make.edit_info(v2, chunks_size=2)
    for path in list(v2.rglob("episode_000002.*")):
        moved = v2 / path.relative_to(v2).as_posix().replace("chunk-000", "chunk-001")
        moved.parent.mkdir(parents=True, exist_ok=True)
        path.rename(moved)
    make.check_lerobot(open_source(v2))


def test_an_episode_table_without_data_and_video_columns(make, v3):
    make.edit_table(
        v3 / EPISODES, dict.fromkeys(key for key in pq.read_schema(v3 / EPISODES).names if "/" in key)
    )
    make.check_lerobot(open_source(v3))


def test_stale_data_file_numbers_and_several_episode_tables(make, v3):
    rows, episodes = pq.read_table(v3 / DATA), pq.read_table(v3 / EPISODES)
    for table, path, cut in ((rows, DATA, 55), (episodes, EPISODES, 1)):
        pq.write_table(table.slice(0, cut), v3 / path)
        pq.write_table(table.slice(cut), v3 / path.replace("file-000", "file-001"))
    make.check_lerobot(open_source(v3))


def test_each_camera_numbers_its_own_files(make, v3):
    make.video(v3 / f"videos/{TOP}/chunk-000/file-001.mp4", range(55, 75))
    moved = {"file_index": [0, 0, 1], "from_timestamp": [0, 2.5, 0], "to_timestamp": [2.5, 5.5, 2]}
    make.edit_table(
        v3 / EPISODES, {f"videos/{TOP}/{key}": lambda _, v=values: v for key, values in moved.items()}
    )
    make.check_lerobot(open_source(v3))


def test_to_timestamp_at_the_last_frame(make, v3):
    make.edit_table(v3 / EPISODES, {f"videos/{TOP}/to_timestamp": lambda ends: [end - 0.1 for end in ends]})
    make.check_lerobot(open_source(v3))


def test_the_last_episode_of_a_long_video(make, tmp_path):
    """It starts after 1,333 s, where float32 is coarser than LeRobot's tolerance."""
    source = open_source(make.lerobot(tmp_path, lengths=[4000, 40], fps=3, cameras=["top"]))
    assert [make.number(source.sample(1, i).observation.images["top"]) for i in range(40)] == list(
        range(4000, 4040)
    )


def test_no_index_or_task_index_and_wall_clock_timestamps(make, v2):
    for path in v2.glob("data/*/*"):
        jittered = lambda stamps: (1.7e9 + np.cumsum(np.linspace(0.1, 0.126, len(stamps)))).tolist()  # noqa: E731
        make.edit_table(path, {"index": None, "task_index": None, "timestamp": jittered})
    source = open_source(v2)
    make.check_lerobot(source)
    assert "timestamps are not at 10 fps" in source.problems[0]


def test_a_video_that_claims_another_rate_but_has_a_frame_per_row(make, v2):
    make.video(v2 / f"videos/chunk-000/{TOP}/episode_000002.mp4", range(55, 75), fps=30)
    make.check_lerobot(open_source(v2))


def test_tasks_under_a_named_index_and_annotated_tasks(make, v3):
    pq.write_table(pa.table({"task_index": [0, 1, 2], "task": list("abc")}), v3 / "meta/tasks.parquet")
    make.check_lerobot(open_source(v3), task="c")
    pq.write_table(pa.table({"episode_index": [2], "task": ["better"]}), v3 / "meta/tasks_annotated.parquet")
    make.check_lerobot(open_source(v3), task="better")


def test_the_task_may_change_within_an_episode(make, v3):
    make.edit_table(v3 / DATA, {"task_index": lambda tasks: [1] * 5 + tasks[5:]})
    assert [open_source(v3).sample(0, i).observation.instruction for i in (4, 5)] == ["task 1", "task 0"]


def test_blank_instructions_train_and_are_named(make, tmp_path):
    root = make.lerobot(tmp_path, tasks=["", " |  | ", " | second wording | "])
    source = open_source(root)
    assert [source.sample(e, 0).observation.instruction for e in range(3)] == ["", "", "second wording"]
    assert source.problems == ["blank instruction: 2 episodes: episode 0, episode 1"]
    assert open_source(SourceConfig(path=root, require_instruction=True)).episodes == 1


def test_a_true_rate_changes_the_window_but_not_the_frames(make, v3):
    sample = open_source(SourceConfig(path=v3, fps=20)).sample(1, 3)
    assert (make.number(sample.observation.images["top"]), make.number(sample.future)) == (28, 48)


def test_v2_without_any_table(make, v2):
    for name in ("episodes.jsonl", "tasks.jsonl"):
        (v2 / "meta" / name).unlink()
    make.check_lerobot(open_source(v2), task="")


def test_a_newer_version_and_missing_metadata_are_refused(make, v3):
    make.edit_info(v3, codebase_version="v4.0")
    with pytest.raises(ValueError, match=r"v4\.0"):
        inspect_source(v3)
    shutil.rmtree(v3 / "meta")
    with pytest.raises(ValueError, match=r"without meta/info\.json"):
        open_source(v3)
