"""RLDS datasets. The shards are framed by TensorBoard's writer, which has checksums of its own making."""

import contextlib
import json
import pickle
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tensorboard.summary.writer.record_writer import RecordWriter

from thinkworld_episodes import InputError, SourceConfig, inspect_source, open_source, open_sources
from thinkworld_episodes.readers.rlds.example import Example

HALF = np.sqrt(0.5)


def varint(value):
    value %= 2**64
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + varint(value >> 7)


def field(number, data):
    return varint(number << 3 | 2) + varint(len(data)) + data


def example(features):
    entries = b""
    for key, values in features.items():
        if isinstance(values, list):
            stored = field(1, b"".join(field(1, value) for value in values))
        elif values.dtype.kind == "f":
            stored = field(2, field(1, values.astype("<f4").tobytes()))
        else:
            stored = field(3, field(1, b"".join(varint(int(value)) for value in values.flat)))
        entries += field(1, field(1, key.encode()) + field(2, stored))
    return field(1, entries)


def described(values):
    if not isinstance(values, list):
        return {
            "tensor": {"shape": {"dimensions": list(map(str, values.shape[1:]))}, "dtype": values.dtype.name}
        }
    if values[0].startswith(b"\x89PNG"):
        return {"image": {"shape": {"dimensions": ["16", "96", "3"]}, "dtype": "uint8"}}
    return {"text": {}}


def rlds(root, name, episodes, split="train", per_shard=2, container="tfrecord", options="group_size:1"):
    root.mkdir(parents=True, exist_ok=True)
    shards = [episodes[start : start + per_shard] for start in range(0, len(episodes), per_shard)]
    for number, shard in enumerate(shards):
        path = root / f"{name}-{split}.{container}-{number:05d}-of-{len(shards):05d}"
        if container == "tfrecord":
            writer = RecordWriter(path.open("wb"))
        else:
            module = pytest.importorskip("array_record.python.array_record_module")
            writer = module.ArrayRecordWriter(str(path), options)
        for steps in shard:
            writer.write(example({k if "metadata" in k else f"steps/{k}": v for k, v in steps.items()}))
        writer.close()
    step = {
        "featuresDict": {"features": {k: described(v) for k, v in episodes[0].items() if "metadata" not in k}}
    }
    features = {"featuresDict": {"features": {"steps": {"sequence": {"feature": step, "length": "-1"}}}}}
    (root / "features.json").write_text(json.dumps(features))
    splits = [{"name": split, "shardLengths": [str(len(shard)) for shard in shards]}]
    (root / "dataset_info.json").write_text(
        json.dumps({"name": name, "fileFormat": container, "splits": splits})
    )
    return root


def steps(make, first, length=12):
    """The image, the state and minus the action all count the steps from `first`."""
    count = first + np.arange(length)
    return {
        "observation/image": [make.encoded(number) for number in count],
        "observation/state": np.c_[count, count].astype("f4"),
        "action": -count[:, None],
        "language_instruction": [f"täsk {first}".encode()] * length,
    }


@pytest.fixture
def mine(make, tmp_path):
    return rlds(tmp_path / "mine/1.0.0", "mine", [steps(make, 100 * number) for number in range(6)])


def check(make, source, episode, first):
    sample = source.sample(episode, 6)
    seen = sample.observation
    assert (make.number(seen.images["image"]), make.number(sample.future)) == (first + 6, first + 10)
    assert [make.number(image) for image in seen.history] == [first, first + 2, first + 4]
    assert (seen.instruction, seen.state.tolist()) == (f"täsk {first}", [first + 6] * 2)
    assert sample.actions[:, 0].tolist() == [-(first + step) for step in range(6, 10)]


def test_every_way_to_name_a_dataset_gives_the_same_samples(make, mine):
    rlds(mine.parent / "0.9.0", "mine", [steps(make, 900)])
    for path in (mine, mine.parent):
        source = open_source(SourceConfig(path=path, fps=4, exclude=[0]))
        assert (source.name, source.format, source.episodes) == ("mine", "rlds", 5)
        check(make, pickle.loads(pickle.dumps(source)), 2, 300)
    shard = open_source(SourceConfig(path=mine / "mine-train.tfrecord-00001-of-00003", fps=4))
    assert (shard.episode_names, shard.problems) == (("episode 2", "episode 3"), [])


@pytest.mark.parametrize(
    "options", ["group_size:1", "group_size:2,brotli", "group_size:1,snappy", "group_size:1,uncompressed"]
)
def test_array_record_shards_as_their_own_library_writes_them(make, tmp_path, options):
    """The noise makes each record span several of the file's blocks."""
    noise = np.random.default_rng(0).random((4, 12, 3000), "f4")
    episodes = [steps(make, 100 * number) | {"noise": noise[number]} for number in range(4)]
    rlds(tmp_path, "mine", episodes, per_shard=4, container="array_record", options=options)
    source = open_source(SourceConfig(path=tmp_path, fps=4))
    assert (source.episodes, source.problems) == (4, [])
    check(make, source, 3, 300)
    (shard,) = tmp_path.glob("*.array_record-*")
    shard.write_bytes(shard.read_bytes()[:330_000])
    assert list(inspect_source(SourceConfig(path=tmp_path, fps=4)).skipped) == ["episode 2", "episode 3"]


def test_the_rate_and_another_split_are_asked_for_by_name(make, mine, tmp_path):
    with pytest.raises(InputError, match="does not state its rate: set `fps`"):
        open_source(mine)
    other = rlds(tmp_path / "other", "other", [steps(make, 700)], split="val")
    with pytest.raises(InputError, match="no split 'train': set `split` to one of val"):
        open_source(SourceConfig(path=other, fps=4))
    check(make, open_source(SourceConfig(path=other, fps=4, split="val")), 0, 700)
    (other / "features.json").unlink()
    with pytest.raises(InputError, match=r"no features\.json: download"):
        open_source(other)


def test_damage_costs_only_the_episodes_that_it_touches(make, mine):
    first, second, third = sorted(mine.glob("*.tfrecord-*"))
    flipped = bytearray(first.read_bytes())
    flipped[200] ^= 1
    first.write_bytes(flipped)
    second.unlink()
    third.write_bytes(third.read_bytes()[:-50])
    config = SourceConfig(path=mine, fps=4)
    assert {name: why.split(":")[0] for name, why in inspect_source(config).skipped.items()} == {
        "episode 0": "damaged record",
        "episode 2": "missing shard",
        "episode 3": "missing shard",
        "episode 5": "unreadable shard",
    }
    check(make, open_source(config), 1, 400)


XYZ, TURN = [0.1, 0.2, 0.3], [0, 0, np.pi / 2]
PUBLIC = {
    "bridge_dataset": (
        "bridge",
        5,
        ["image_0", "image_1"],
        {"observation/state": [*XYZ, *TURN, 1], "action": range(7)},
    ),
    "bridge": (
        "bridge",
        5,
        ["image"],
        {
            "observation/state": [*XYZ, *TURN, 1],
            "action/open_gripper": [6],
            "action/rotation_delta": [3, 4, 5],
            "action/world_vector": [0, 1, 2],
        },
    ),
    "fractal20220817_data": (
        "rt1",
        3,
        ["image"],
        {
            "observation/base_pose_tool_reached": [*XYZ, 0, 0, HALF, HALF],
            "observation/gripper_closed": [0],
            "action/gripper_closedness_action": [6],
            "action/rotation_delta": [3, 4, 5],
            "action/world_vector": [0, 1, 2],
        },
    ),
    "bc_z": (
        "bcz",
        10,
        ["image"],
        {
            "observation/present/xyz": XYZ,
            "observation/present/axis_angle": TURN,
            "observation/present/sensed_close": [1],
            "action/future/xyz_residual": range(30),
            "action/future/axis_angle_residual": range(3, 33),
            "action/future/target_close": range(6, 16),
        },
    ),
    "r2d2_faceblur": (
        "droid",
        15,
        ["exterior_image_1_left", "wrist_image_left"],
        {
            "observation/cartesian_position": [*XYZ, *TURN],
            "observation/joint_position": range(7),
            "observation/gripper_position": [0],
            "action": [9] * 7,
            "action_dict/joint_position": range(7),
            "action_dict/gripper_position": [7],
        },
    ),
}


def public(make, name, **more):
    _, _, cameras, columns = PUBLIC[name]
    images = [make.encoded(number) for number in range(17)]
    episode = {key: np.tile(np.float32(values), (17, 1)) for key, values in columns.items()}
    return episode | {f"observation/{camera}": images for camera in cameras} | more


@pytest.mark.parametrize("name", PUBLIC)
def test_public_datasets_get_their_preset(make, tmp_path, name):
    text = {"observation/natural_language_instruction": [b"pick"] * 17}
    source = open_source(rlds(tmp_path, name, [public(make, name, **text)]))
    sample, (preset, fps, cameras, _) = source.sample(0, 1), PUBLIC[name]
    assert (source.match, source.embodiment.fps, source.problems) == (f"preset {preset}", fps, [])
    assert (source.embodiment.cameras[0], sample.observation.instruction) == (cameras[0], "pick")
    assert sample.actions.tolist() == [list(range(7 + (preset == "droid")))] * fps
    np.testing.assert_allclose(sample.wrists.poses[0, 0], [*XYZ, 0, 0, HALF, HALF], atol=1e-6)


def test_a_dictionary_of_actions_is_joined_without_a_preset(make, tmp_path):
    episode = public(make, "bridge", **{"action/terminate_episode": np.zeros((17, 1), "f4")})
    source = open_source(SourceConfig(path=rlds(tmp_path, "toto", [episode]), fps=5))
    assert source.embodiment.action_names[:2] == ("open_gripper_0", "rotation_delta_0")
    assert (source.sample(0, 0).actions[0].tolist(), source.embodiment.hands) == ([6, 3, 4, 5, 0, 1, 2], 1)


def test_droid_uses_any_wording_and_skips_its_failures(make, tmp_path):
    texts = {"language_instruction": [b""] * 17, "language_instruction_2": [b"wipe"] * 17}
    episodes = [
        public(
            make, "r2d2_faceblur", **texts, **{"episode_metadata/file_path": [f"/lab/{kind}/1.h5".encode()]}
        )
        for kind in ("failure", "success")
    ]
    source = open_source(rlds(tmp_path, "droid_101", episodes))
    assert (source.episode_names, source.instructions(0)) == (("episode 1",), ["wipe"])


def test_a_folder_of_datasets_gives_a_source_for_each(make, tmp_path, mine):
    shutil.copytree(mine, tmp_path / "yours/1.0.0")
    assert [source.name for source in open_sources([SourceConfig(path=tmp_path, fps=4)])] == ["mine", "yours"]


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.lists(st.integers(-(2**63), 2**63 - 1)), st.lists(st.binary(max_size=300)), st.binary(max_size=40))
def test_an_example_gives_back_its_values_and_other_bytes_only_an_os_error(integers, strings, noise):
    parsed = Example(example({"integers": np.array(integers, np.int64), "strings": strings}))
    assert (parsed.numbers("integers").tolist(), parsed.strings("strings")) == (integers, strings)
    with contextlib.suppress(OSError):
        Example(noise)


def test_the_real_bridge_episodes_equal_their_lerobot_conversion(samples):
    source, converted = open_source(samples / "rlds_bridge"), samples / "lerobot_v30_bridge_images"
    assert (source.match, source.episodes, source.problems) == ("preset bridge", 25, [])
    rows = pq.read_table(next(converted.glob("data/*/*.parquet")), columns=["observation.state", "action"])
    ours = source.samples(0, range(10))
    np.testing.assert_array_equal(
        [s.observation.state for s in ours], rows["observation.state"].to_pylist()[:10]
    )
    np.testing.assert_array_equal([s.actions[0] for s in ours], rows["action"].to_pylist()[:10])
