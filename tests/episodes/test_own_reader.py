"""A dataset format from outside the library, and formats that are only recognised."""

import pickle
import re
import runpy
import shutil
import sys
import tomllib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from thinkworld_episodes import (
    Clip,
    Contents,
    Episode,
    InputError,
    SourceConfig,
    inspect_source,
    open_source,
    open_sources,
)

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples/extend_dataset.py"


@pytest.fixture
def example(tmp_path, monkeypatch):
    """The example's names, run from a folder that holds it and its recordings."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delitem(sys.modules, "extend_dataset", raising=False)
    names = runpy.run_path(shutil.copy(EXAMPLE, tmp_path))
    names["record"](tmp_path / "my_recordings", episodes=2, frames=16)
    return names


def test_the_example_runs(capsys):
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    assert "wave: 10 actions, future frame 15" in capsys.readouterr().out


def test_the_manuals_setting_opens_it_with_the_usual_checks(example):
    blocks = re.findall(r"```toml\n(.*?)```", (ROOT / "docs/datasets.md").read_text(), re.DOTALL)
    _, config = (SourceConfig(**tomllib.loads(block)["data"]["sources"][0]) for block in blocks)
    Path("my_recordings/take_0/3.png").unlink()
    (source,) = pickle.loads(pickle.dumps(open_sources([config])))
    sample = source.sample(0, 5)
    assert source.problems == ["missing images: 1 episode skipped: take_0"]
    assert (sample.observation.images["front"].max(), sample.future.max()) == (50, 150)
    np.testing.assert_allclose(sample.actions[0], np.sin(6 / 8 + np.arange(3) + 1), atol=1e-6)

    file = Path("extend_dataset.py")
    file.write_text(file.read_text() + "# Edited.\n")
    assert open_source(config).index.version != source.index.version


def test_a_readers_mistakes_are_named_and_its_bugs_keep_their_traceback(example):
    def opened(**methods):
        reader = type("Mine", (example["FolderReader"],), methods)
        return inspect_source(SourceConfig(path="my_recordings", reader=reader))

    def narrow(self, columns, cameras):
        for episode in example["FolderReader"].scan(self, columns, cameras):
            yield replace(episode, columns={**episode.columns, "action": np.zeros((16, 2))})

    assert opened(scan=narrow).skipped["take_0"] == "broken column: action is [16, 2], not [16, 3] numbers"
    with pytest.raises(InputError, match=r"uint8 \[height, width, 3\], not 6 of float64 \[3, 8, 8\]"):
        opened(read_images=lambda self, clip, rows: np.ones((len(rows), 3, 8, 8)))
    with pytest.raises(InputError, match="lacks root, contents"):
        opened(__init__=lambda self, path, config: None)
    with pytest.raises(KeyError, match="a bug"):
        opened(read_images=lambda self, clip, rows: {}["a bug"])


def test_a_reader_may_leave_its_videos_to_the_library(make, tmp_path):
    class Halves:
        def __init__(self, path, config):
            self.root, self.contents = path.parent, Contents("halves", 10, {"main": None})

        def files(self):
            return [self.root / "long.mp4"]

        def scan(self, columns, cameras):
            for half in np.arange(2):
                yield Episode(
                    f"half {half}", 15, {"main": Clip("video", Path("long.mp4"), "", 1.5 * half, 0.1)}, ["go"]
                )

    source = open_source(SourceConfig(path=make.video(tmp_path / "long.mp4", range(30)), reader=Halves))
    assert (make.number(source.sample(1, 2).future), source.image_reader) == (27, None)


@pytest.mark.parametrize("name", ["run.bag", "run/run_0.mcap", "run/run_0.db3"])
def test_ros_recordings_are_recognised(tmp_path, name):
    (tmp_path / "run").mkdir()
    (tmp_path / name).write_bytes(b"recorded")
    for path in (tmp_path, tmp_path / name):
        with pytest.raises(InputError, match=r"ROS bag or MCAP file.*Convert it to LeRobot"):
            open_source(path)
