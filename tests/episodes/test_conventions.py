"""Presets are checked against the recorded values, and not only against names and widths."""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from thinkworld_episodes import InputError, SourceConfig, open_source
from thinkworld_episodes.embodiments.conventions import measure_up

STATE = "observation.state"


def libero_port(make, root, *commands, robot="panda", fingers=(0.04, -0.04)):
    """The fingers are open for the first half of each episode, for which `commands` gives open and closed."""
    is_open = np.tile(np.arange(22) < 11, len(commands))[:, None]
    gripper = np.concatenate([np.repeat(pair, 11) for pair in commands])
    columns = {
        STATE: np.c_[np.tile([0, 0, 1, np.pi, 0, 0], (len(is_open), 1)), np.where(is_open, 1, 0.2) * fingers],
        "action": np.c_[np.zeros((len(is_open), 6)), gripper],
    }
    options = {"cameras": ["image", "wrist_image"], "size": (256, 256), "robot_type": robot}
    return make.lerobot(root, lengths=[22] * len(commands), columns=columns, **options)


@pytest.mark.parametrize(
    ("robot", "commands", "name"),
    [
        ("panda", (-1, 1), "gripper"),
        ("panda", (1, 0), "gripper_open"),
        ("franka", (-1, 1), "gripper"),
        (None, (-1, 1), "gripper"),
    ],
)
def test_liberos_gripper_is_named_by_its_values(make, tmp_path, robot, commands, name):
    libero_port(make, tmp_path, commands, robot=robot)
    for embodiment in (None, "libero"):
        source = open_source(SourceConfig(path=tmp_path, embodiment=embodiment))
        assert (source.embodiment.name, source.embodiment.fps, source.embodiment.action_names[-1]) == (
            "libero",
            20,
            name,
        )
        assert source.sample(0, 0).actions[[0, -1], -1].tolist() == list(commands)


def test_the_values_overrule_a_layouts_own_convention(make, tmp_path):
    make.edit_info(
        libero_port(make, tmp_path, (-1, 1), robot="franka"), STATE, names=[*"xyzabc", "gripper", "gripper"]
    )
    assert open_source(tmp_path).embodiment.action_names[-1] == "gripper"


@pytest.mark.parametrize("commands", [(1, -1), (0, 1), (0, 255)])
def test_a_gripper_in_no_known_convention_never_passes_for_one(make, tmp_path, commands):
    source = open_source(libero_port(make, tmp_path, commands))
    assert source.embodiment.action_names[-1] == "gripper_unknown"
    assert "neither -1 open and 1 closed nor 1 open and 0 closed" in source.problems[0]
    with pytest.raises(InputError, match="does not fit libero: its gripper commands"):
        open_source(SourceConfig(path=tmp_path, embodiment="libero"))


def test_an_episode_in_the_other_convention_is_skipped(make, tmp_path):
    source = open_source(libero_port(make, tmp_path, (1, 0), (-1, 1), (-1, 1)))
    assert (source.embodiment.action_names[-1], source.episode_names) == (
        "gripper",
        ("episode 1", "episode 2"),
    )


def test_another_franka_with_liberos_keys_is_not_libero(make, tmp_path):
    assert (
        open_source(libero_port(make, tmp_path, (1, 0), robot="franka", fingers=(0, 1))).embodiment.fps == 10
    )


def test_a_users_ranges_are_enforced(make, tmp_path):
    (tmp_path / "arm.toml").write_text("match.ranges = { action = [0, 1] }")
    with pytest.raises(InputError, match="action spans -24 to 0, not 0 to 1"):
        open_source(SourceConfig(path=make.lerobot(tmp_path / "set"), embodiment=tmp_path / "arm.toml"))


def test_channel_names_in_another_order_decide(make, tmp_path):
    columns = {STATE: [7, 1, 2, 3, 0, 0, 0, 9], "action": [0] * 7}
    make.lerobot(tmp_path, lengths=[12], cameras=["image_0"], columns=columns, robot_type="widowx")
    make.edit_info(tmp_path, STATE, names=["gripper", "x", "y", "z", "roll", "pitch", "yaw", "pad"])
    sample = open_source(tmp_path).sample(0, 0)
    assert sample.observation.state.tolist() == [1, 2, 3, 0, 0, 0, 9, 7]
    assert sample.wrists.poses[0, 0].tolist() == [1, 2, 3, 0, 0, 0, 1]


def test_a_metaworld_recording_with_only_its_wrist_camera(make, tmp_path):
    columns = {STATE: [0] * 4, "observation.pose": [1, 2, 3, 0, 0, 0, 1], "action": [0] * 4}
    source = open_source(
        make.lerobot(tmp_path, lengths=[12], cameras=["wrist"], columns=columns, robot_type="metaworld")
    )
    assert (source.match, source.embodiment.cameras, source.embodiment.horizon) == (
        "preset metaworld",
        ("wrist",),
        0.2,
    )


def looking_around(world, yaw=30, pitch=45):
    """A head that looks down and turns, in a z-up world that is then turned by `world`."""
    level = Rotation.from_matrix([[0, 0, 1], [-1, 0, 0], [0, -1, 0]])
    angles = np.c_[np.linspace(-yaw, yaw, 40), np.full(40, pitch), 3 * np.sin(np.arange(40))]
    return np.c_[
        np.ones((40, 3)), (world * Rotation.from_euler("ZYX", angles, degrees=True) * level).as_quat()
    ]


@pytest.mark.parametrize("pitch", [0, 45, 65])
def test_up_is_measured_in_every_frame_that_has_a_vertical_axis(pitch):
    for world in Rotation.create_group("O"):
        up = world.apply([0, 0, 1]).round()
        expected = "+-"[int(up.sum() < 0)] + "xyz"[np.abs(up).argmax()]
        assert measure_up(looking_around(world, pitch=pitch)) == expected


def test_up_is_left_open_for_a_still_head_or_a_tilted_frame():
    assert measure_up(looking_around(Rotation.identity(), yaw=2)) is None
    assert measure_up(looking_around(Rotation.from_euler("y", 40, degrees=True))) is None
    assert measure_up(np.full((5, 7), np.nan)) is None
