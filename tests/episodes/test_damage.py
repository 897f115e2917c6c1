"""A partly broken source trains on what is whole, and names the rest."""

import shutil

import pytest

from thinkworld_episodes import Mixture, MixtureConfig, SourceConfig, inspect_source, open_source

ROWS = "data/chunk-000/episode_000001.parquet"
VIDEO = "videos/chunk-000/observation.images.wrist/episode_000001.mp4"
LONG_VIDEO = "videos/observation.images.top/chunk-000/file-000.mp4"


def cut(path, share=0.5):
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])


def one_row(key, value):
    return lambda make, root: make.edit_table(root / ROWS, {key: lambda rows: [*rows[:-1], value]})


DAMAGE = {
    "missing video": lambda make, root: (root / VIDEO).unlink(),
    "unreadable video": lambda make, root: cut(root / VIDEO),
    "unreadable video (a pointer)": lambda make, root: (root / VIDEO).write_text("version https://git-lfs"),
    "short video": lambda make, root: make.video(root / VIDEO, range(29)),
    "too few frames a second": lambda make, root: make.video(root / VIDEO, range(15), fps=5),
    "no rows in data/": lambda make, root: (root / ROWS).unlink(),
    "no rows in data/ (cut short)": lambda make, root: cut(root / ROWS),
    "missing column": lambda make, root: make.edit_table(root / ROWS, {"action": None}),
    "broken column": one_row("observation.state", [1.0]),
    "broken column (null)": one_row("action", None),
    "broken column (text)": lambda make, root: make.edit_table(
        root / ROWS, {"action": lambda r: list(map(str, r))}
    ),
    "broken column (a gap)": one_row("frame_index", 31),
    "NaN or infinity in state": one_row("observation.state", [1.0, float("nan")]),
    "NaN or infinity in actions": one_row("action", [float("inf")]),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_one_bad_episode_is_skipped_by_name(make, tmp_path, kind):
    root = make.lerobot(tmp_path, "v2.1")
    assert inspect_source(root).problems == []
    DAMAGE[kind](make, root)
    report = inspect_source(root)
    assert (report.episodes, report.frames, report.usable_episodes, report.usable) == (3, 75, 2, True)
    assert report.problems[0].startswith(f"{kind.split(' (')[0]}: 1 episode skipped: episode 1")
    assert list(report.skipped) == ["episode 1"]
    assert "skips 1 of 3 episodes" in report.summary
    make.check_lerobot(open_source(root), episode=1)


def test_a_download_that_stopped_inside_a_long_video(make, tmp_path):
    root = make.lerobot(tmp_path)
    cut(make.video(root / LONG_VIDEO, range(75), movflags="faststart"), 0.93)
    report = inspect_source(root)
    assert list(report.skipped) == ["episode 2"]
    assert report.problems[0].startswith("short video")


def test_nothing_usable_is_reported_by_inspect_and_refused_by_open(make, tmp_path):
    root = make.lerobot(tmp_path)
    shutil.rmtree(root / "data")
    report = inspect_source(root)
    assert (report.usable, report.episodes, report.frames, report.targets) == (False, 3, 75, [])
    with pytest.raises(ValueError, match="nothing to train on: no rows in data/"):
        open_source(root)


@pytest.mark.parametrize(("version", "images"), [("v3.0", "video"), ("v2.1", "video"), ("v3.0", "image")])
def test_a_declared_camera_without_files_is_left_out(make, tmp_path, version, images):
    root = make.lerobot(tmp_path, version, pictures=images)
    make.edit_info(root, "observation.images.front", dtype=images, shape=[16, 96, 3])
    source = open_source(root)
    make.check_lerobot(source)
    assert source.problems == ["the camera front is declared but has no files, and is left out"]
    with pytest.raises(ValueError, match="declares the camera 'front' but has no files"):
        open_source(SourceConfig(path=root, cameras=["front"]))


def test_a_picture_that_fails_late_is_replaced_the_same_way_every_time(make, tmp_path, caplog):
    root = make.lerobot(tmp_path, pictures="image")
    spoil = lambda cells: [*cells[:30], {"bytes": b"junk", "path": None}, *cells[31:]]  # noqa: E731
    make.edit_table(root / "data/chunk-000/file-000.parquet", {"observation.images.top": spoil})
    mixture = Mixture([open_source(root)], MixtureConfig(validation_fraction=0), seed=0, needs={"actions"})
    rows = [mixture[i].observation.state[0] for i in range(75)]
    assert 30 not in rows
    assert rows == [mixture[i].observation.state[0] for i in reversed(range(75))][::-1]
    assert len(caplog.records) == 1
    assert "episode 1" in caplog.text


def test_files_that_vanish_during_a_run_end_it(make, tmp_path):
    mixture = Mixture([open_source(make.lerobot(tmp_path))], MixtureConfig(), seed=0, needs={"actions"})
    shutil.rmtree(tmp_path / "videos")
    with pytest.raises(OSError, match="in a row"):
        mixture[0]


def test_excluded_episodes(make, tmp_path):
    source = open_source(SourceConfig(path=make.lerobot(tmp_path), exclude=[0, "episode [1]", 7]))
    make.check_lerobot(source, episode=0)
    assert source.problems == [
        "excluded: 2 episodes skipped: episode 0, episode 1",
        "`exclude` names no episode with episode 7",
    ]
