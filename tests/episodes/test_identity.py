"""What a resumed run compares, and a source seen through another embodiment."""

import hashlib
import pickle
import shutil
import struct

import numpy as np
import pytest

from thinkworld_episodes import MixtureConfig, SourceConfig, open_source, training_statistics

DATA = "data/chunk-000/file-000.parquet"
TOP = "observation.images.top"


def other_images(make, root):
    if (root / "videos").exists():
        make.video(root / f"videos/{TOP}/chunk-000/file-000.mp4", range(100, 175))
    else:
        make.edit_table(root / DATA, {TOP: lambda cells: [*cells[:-1], cells[0]]})


CHANGES = {
    "images": other_images,
    "instructions": lambda make, root: make.edit_table(
        root / "meta/tasks.parquet", {"__index_level_0__": lambda texts: [*texts[:2], "corrected"]}
    ),
    "state and actions": lambda make, root: make.edit_table(
        root / DATA, {"action": lambda rows: [*rows[:-1], [rows[-1][0] + 1e-4]]}
    ),
    "state channels": lambda make, root: make.edit_info(root, "observation.state", names=["a", "b"]),
}


@pytest.mark.parametrize("images", ["video", "image"])
def test_each_change_is_named_and_a_copy_is_the_same(make, tmp_path, images):
    root = make.lerobot(tmp_path / "set", pictures=images)
    make.edit_table(root / DATA, {})  # The row groups are now those that an edit leaves.
    before = open_source(root).identity()
    assert (
        open_source(shutil.copytree(root, tmp_path / "copy", copy_function=shutil.copy)).identity() == before
    )
    for name, change in CHANGES.items():
        change(make, changed := shutil.copytree(root, tmp_path / name))
        after = open_source(changed).identity()
        assert [key for key in before if before[key] != after[key]] == [name]


def test_the_digests_keep_their_stated_definition(make, tmp_path):
    def digest(*parts):
        return hashlib.sha256(b"".join(struct.pack("<Q", len(part)) + part for part in parts)).hexdigest()[
            :12
        ]

    identity = open_source(make.lerobot(tmp_path, lengths=[2], cameras=["top"])).identity()
    assert identity["instructions"] == digest(b'[[[0, "task 0"]], []]')
    assert identity["state and actions"] == digest(struct.pack("<4f", 0, 0, 1, 0), struct.pack("<2f", 0, -1))
    video = (tmp_path / f"videos/{TOP}/chunk-000/file-000.mp4").read_bytes()
    stored = hashlib.sha256(f"[{len(video)}]".encode() + video).hexdigest()
    assert identity["images"] == digest(b"2", f"0.000 {stored}".encode())


def test_episodes_are_known_by_name_and_content(make, tmp_path):
    root = make.lerobot(tmp_path)
    whole, part = open_source(root), open_source(SourceConfig(path=root, exclude=[0], cameras=["wrist"]))
    assert part.episode_names == whole.episode_names[1:] == ("episode 1", "episode 2")
    assert part.episode_digests.tolist() == whole.episode_digests[1:].tolist()
    assert len(set(whole.episode_digests)) == 3


def test_a_source_follows_another_embodiments_order(make, tmp_path):
    source = open_source(make.lerobot(tmp_path))
    own = source.embodiment
    other = own.model_copy(update={"cameras": ("wrist", "top"), "state_names": own.state_names[::-1]})
    turned = pickle.loads(pickle.dumps(source.as_embodiment(other)))
    sample = turned.sample(1, 3)
    assert (sample.observation.state.tolist(), make.number(sample.future)) == ([1, 28], 1038)
    assert sample.current_id != source.sample(1, 3).current_id
    assert turned.as_embodiment(own).sample(1, 3).observation.state.tolist() == [28, 1]
    first, second = (training_statistics([s], MixtureConfig())[own.name].state for s in (source, turned))
    np.testing.assert_array_equal(first.high, second.high[::-1])
    with pytest.raises(ValueError, match="lacks side"):
        source.as_embodiment(own.model_copy(update={"cameras": ("side",)}))
