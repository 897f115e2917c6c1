"""Paths, hub ids, collections, the index's cache, and what importing costs."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from thinkworld_episodes import (
    MixtureConfig,
    SourceConfig,
    contact_sheet,
    inspect_source,
    open_source,
    open_sources,
    training_statistics,
)


def test_a_robot_needs_only_numpy_and_pydantic():
    heavy = {"av", "pyarrow", "h5py", "zarr", "scipy", "PIL", "torch", "huggingface_hub", "filelock", "tqdm"}
    code = f"import sys, thinkworld_episodes; print(*{heavy} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""


def test_the_index_is_kept_outside_and_rebuilt_only_after_a_change(make, tmp_path, cache, monkeypatch):
    root = make.lerobot(tmp_path / "set", "v2.1")
    files = sorted(root.rglob("*"))
    before = open_source(root)
    assert (sorted(root.rglob("*")), cache in before.index.folder.parents) == (files, True)
    with monkeypatch.context() as patch:
        patch.delattr("thinkworld_episodes.readers.lerobot.LeRobotReader.scan")
        make.check_lerobot(open_source(root))
    make.video(root / "videos/chunk-000/observation.images.top/episode_000002.mp4", range(500, 520))
    after = open_source(root).sample(2, 0)
    assert make.number(after.observation.images["top"]) == 500
    assert after.current_id != before.sample(2, 0).current_id


def test_a_collection_gives_its_usable_members_and_shares_its_weight(make, tmp_path):
    for name, lengths in {"a": [20], "deep/b": [80], "c": [20]}.items():
        make.lerobot(tmp_path / name, lengths=lengths, cameras=["top"])
    shutil.rmtree(tmp_path / "c/data")
    make.video(tmp_path / "phone.mp4", range(20))
    sources = open_sources([SourceConfig(path=tmp_path, weight=3)])
    assert {source.name: source.config.weight for source in sources} == pytest.approx({"a": 1, "b": 2})
    assert "other recordings" in sources[0].problems[0]
    assert "skipped from its collection" in sources[0].problems[1]
    report = inspect_source(tmp_path)
    assert (report.episodes, report.frames, report.usable_episodes, len(report.members)) == (3, 120, 2, 3)
    with pytest.raises(ValueError, match="3 LeRobot datasets"):
        open_source(tmp_path)


def test_paths_that_hold_nothing(tmp_path):
    with pytest.raises(FileNotFoundError, match="does not exist"):
        open_source(tmp_path / "typo")
    with pytest.raises(FileNotFoundError, match="not a local path, and the hub did not give it"):
        open_source("data/typo")
    (tmp_path / "loop").symlink_to(tmp_path)
    with pytest.raises(ValueError, match="holds nothing to train on"):
        open_source(tmp_path)


def test_the_contact_sheet_shows_the_sample(make, tmp_path):
    columns = {"observation.state": [0] * 4, "action": [0] * 4}
    columns["observation.pose"] = np.c_[np.arange(75) / 100, np.tile([0, 0, 0, 0, 0, 1], (75, 1))]
    root = make.lerobot(tmp_path / "set", cameras=["main"], columns=columns, robot_type="metaworld")
    with Image.open(contact_sheet(open_source(root), tmp_path / "new/sheet.png")) as sheet:
        areas = {colour: area for area, colour in sheet.getcolors(10**6)}
    assert areas[0x1F, 0x6F, 0xD0] > 300, "the wrist's path"
    assert sum(area for colour, area in areas.items() if 36 <= min(colour) <= max(colour) <= 44) > 20_000, (
        "the bars"
    )


@pytest.mark.parametrize("name", ["summary.json", "episodes.npz", "rows.bin", "records.jsonl", "*.json"])
def test_a_cache_that_is_cut_short_is_rebuilt(make, tmp_path, cache, name):
    root = make.lerobot(tmp_path / "set")
    statistics = training_statistics([open_source(root)], MixtureConfig())
    for path in cache.rglob(name):
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    make.check_lerobot(source := open_source(root))
    assert training_statistics([source], MixtureConfig()) == statistics


def test_a_cache_that_cannot_be_written_names_its_variable(make, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("THINKWORLD_CACHE", str(tmp_path / "file"))
    with pytest.raises(OSError, match=r"Cannot write to the cache .* set THINKWORLD_CACHE"):
        open_source(make.lerobot(tmp_path / "set"))


def test_a_hub_id_gets_one_line_offline_in_a_process_that_has_imported_nothing(tmp_path):
    code = "import thinkworld_episodes as e\ntry: e.inspect_source('lab/set')\nexcept OSError as error: print(error)"
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path)}
    (line,) = subprocess.check_output([sys.executable, "-c", code], text=True, env=offline).splitlines()
    assert line.startswith("lab/set is not a local path") and "network" in line
