"""Presets against the layouts of the public sets, and users' own files."""

import numpy as np
import pytest

from thinkworld_episodes import SourceConfig, open_source, preset_names
from thinkworld_episodes.embodiments.profile import load_profiles

STATE, XYZ = "observation.state", [0.1, 0.2, 0.3]
# One rotation, a third of a turn about (1, 1, 1), in each convention. It takes x to y, y to z and z to x.
EULER, VECTOR, QUATERNION = [np.pi / 2, 0, np.pi / 2], [2 * np.pi / 3 / np.sqrt(3)] * 3, [0.5] * 4
POSE = [*XYZ, *QUATERNION]
ACTION = {"action": [0] * 7}


def case(preset, robot, cameras, columns, used=None, names=None, **more):
    return pytest.param(
        preset, robot, cameras, columns, used or cameras, names, more, id=f"{preset}-{cameras[0]}"
    )


PUBLIC = [
    case(
        "droid",
        "Franka",
        ["wrist_left", "exterior_1_left", "exterior_2_left"],
        {STATE: [0] * 8, "action": [0] * 8, f"{STATE}.cartesian_position": XYZ + EULER},
        ["exterior_1_left", "wrist_left"],
    ),
    case(
        "droid",
        "franka",
        ["exterior_image_1_left", "wrist_image_left"],
        {STATE: [*XYZ, *EULER, 0, 1], **ACTION},
    ),
    case("bridge", "widowx", ["image_1", "image_0"], {STATE: [*XYZ, *EULER, 0, 1], **ACTION}, ["image_0"]),
    case("bridge", "widowx", ["image_0"], {STATE: [*XYZ, *EULER, 1], **ACTION}, names=[*"xyzabcg"]),
    case("rt1", "google_robot", ["image"], {STATE: [*POSE, 1], **ACTION}, size=(256, 320)),
    case(
        "bcz",
        "google_robot",
        ["image"],
        {STATE: [*XYZ, *VECTOR, 0, 1], **ACTION},
        size=(171, 213),
        names=[*"xyz", "roll", "pitch", "yaw", "pad", "gripper"],
    ),
    case("libero", "panda", ["image", "image2"], {STATE: [*XYZ, *VECTOR, 0, 0], **ACTION}, size=(256, 256)),
    case(
        "libero",
        "panda",
        ["image", "wrist_image"],
        {"state": [*XYZ, *VECTOR, 0, 0], "actions": [0] * 7},
        size=(256, 256),
        prefix="",
    ),
    case(
        "libero",
        "franka",
        ["wrist_image", "image"],
        {STATE: [*XYZ, *VECTOR, 0, 0], **ACTION},
        ["image", "wrist_image"],
        [*"xyzabc", "gripper", "gripper"],
        size=(256, 256),
    ),
    case(
        "robocoin",
        None,
        ["cam_left_wrist_rgb", "cam_head_rgb"],
        {STATE: [9] * 30, "eef_sim_pose_state": (XYZ + EULER) * 2, "eef_sim_pose_action": [0] * 12},
        ["cam_head_rgb", "cam_left_wrist_rgb"],
    ),
    case(
        "metaworld",
        "metaworld",
        ["main", "side", "wrist"],
        {STATE: [0] * 4, "observation.pose": POSE, "action": [0] * 4},
    ),
]


def assert_pose(poses, expected=POSE):
    signs = np.sign(poses[..., 3:] @ np.array(expected[3:]))[..., None]
    np.testing.assert_allclose(
        np.concatenate([poses[..., :3], signs * poses[..., 3:]], -1) - expected, 0, atol=1e-6
    )


@pytest.mark.parametrize(("preset", "robot", "cameras", "columns", "used", "names", "more"), PUBLIC)
def test_public_layouts_get_their_preset(make, tmp_path, preset, robot, cameras, columns, used, names, more):
    make.lerobot(tmp_path, lengths=[25], cameras=cameras, columns=columns, robot_type=robot, **more)
    if names:
        make.edit_info(tmp_path, STATE, names=names)
    source = open_source(tmp_path)
    assert f"preset {preset}," in source.summary()
    assert list(source.embodiment.cameras) == used
    assert_pose(source.sample(0, 0).wrists.poses)
    assert open_source(SourceConfig(path=tmp_path, embodiment=preset)).embodiment == source.embodiment
    if preset == "libero":
        assert (source.embodiment.steps, len(source.embodiment.wrist_cameras)) == (20, 1)
        assert "declares 10 fps" in source.problems[0]


def test_every_preset_is_valid():
    assert all(load_profiles(name) for name in preset_names())
    assert load_profiles("SO-100") == load_profiles("so101")


@pytest.mark.parametrize(
    ("robot", "width", "name", "hands", "why"),
    [
        ("so100_follower", 6, "so101", 1, "set `joint_unit`"),
        ("bi_so100_follower", 12, "so101", 2, "set `joint_unit`"),
        ("bi_yam_follower", 14, "yam", 2, "set `urdf`"),
        ("aloha", 14, "aloha", 2, "no embodiment file"),
        ("widowx", 7, "widowx", 1, "no embodiment file"),
        ("droid", 7, "droid_generic", 1, "no embodiment file"),
    ],
)
def test_no_convention_is_guessed(make, tmp_path, robot, width, name, hands, why):
    columns = {STATE: [1] * width, "action": [1] * width}
    make.lerobot(tmp_path, lengths=[12], cameras=["image_0"], columns=columns, robot_type=robot)
    make.edit_info(tmp_path, STATE, names=[f"joint_{i}" for i in range(width)])
    source = open_source(tmp_path)
    assert (source.embodiment.name, source.embodiment.hands, source.targets) == (
        name,
        hands,
        {"future", "actions"},
    )
    assert f"lacks wrists ({why}" in source.summary()


@pytest.fixture
def described(make, tmp_path):
    def opened(text, state=(0,) * 6, **settings):
        root = tmp_path / "set"
        if not root.exists():
            make.lerobot(root, lengths=[12], columns={STATE: state, "grip": [7], "action": [1, 2, 3]})
        (tmp_path / "arm.toml").write_bytes(text.encode())
        return open_source(SourceConfig(path=root, embodiment=tmp_path / "arm.toml", **settings))

    return opened


@pytest.mark.parametrize(
    ("convention", "values", "expected"),
    [
        ('"euler_xyz"\nangle_unit = "deg"', [100, 200, 300, 90, 0, 90], POSE),
        ('"rotation_vector"\nangle_unit = "rad"', [100, 200, 300, *VECTOR], POSE),
        ('"quaternion_wxyz"', [100, 200, 300, 0.8, 0.6, 0, 0], [*XYZ, 0.6, 0, 0, 0.8]),
        ('"quaternion_xyzw"', [100, 200, 300, 0.8, 0.6, 0, 0], [*XYZ, 0.8, 0.6, 0, 0]),
        ('"matrix"', [0, 0, 1, 100, 1, 0, 0, 200, 0, 1, 0, 300, 0, 0, 0, 1], POSE),
        ('"none"', [100, 200, 300], [*XYZ, 0, 0, 0, 1]),
    ],
)
def test_rotation_conventions(described, convention, values, expected):
    source = described(f'[[wrists]]\npose = "{STATE}"\nlength_unit = "mm"\nrotation = {convention}', values)
    assert_pose(source.sample(0, 1).wrists.poses, expected)


def test_a_file_as_a_user_types_it(described):
    text = '\ufeffsetup = "my arm"\r\ncameras = "observation.images.wrist"\r\nactions = "action[-1]"\r\n'
    text += f'state = ["{STATE} [ :2 ]", "grip"]\r\nstate_names = ["a", "b", "c"]\r\nhorizon = 0.5\r\n'
    sample = described(text, range(6)).sample(0, 0)
    assert (sample.embodiment.name, sample.embodiment.cameras) == ("arm", ("wrist",))
    assert (sample.observation.state.tolist(), sample.actions.tolist()) == ([0, 1, 7], [[3]] * 5)


WRIST = f'[[wrists]]\npose = "{STATE}"\nlength_unit = "m"\n'


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("camera = 'top'", "camera: is not a known key"),
        ("cameras = ['front']", "no camera 'front', only top, wrist"),
        ("state = 'joints'", "no column 'joints', only observation.state"),
        ("actions = 'action[0:4]'", "that column's 3 channels"),
        ("action_names = ['a']", "3 different names"),
        (WRIST, "wrists.0.rotation: Field required"),
        (WRIST + "rotation = 'euler_xyz'", "needs angle_unit"),
        (WRIST + "rotation = 'quaternion_xyzw'", "has 7 channels"),
        (WRIST.replace("[[wrists]]", "[wrists]"), r"write \[\[wrists\]\]"),
        ("setup = my arm", "not valid TOML"),
        ("", "is empty"),
        ("version = 2", "update thinkworld-episodes"),
        ("extends = 'arm.toml'", "must be a preset"),
        ("extends = 'yam'", "observation.state of 14"),
    ],
)
def test_mistakes_are_named(described, text, message):
    with pytest.raises(ValueError, match=message):
        described(text)


URDF = """<robot name="planar"><link name="base"/><link name="upper"/><link name="lower"/><link name="tip"/>
<joint name="shoulder" type="revolute"><parent link="base"/><child link="upper"/><axis xyz="0 0 1"/>
  <limit lower="-2" upper="2"/></joint>
<joint name="slide" type="prismatic"><parent link="upper"/><child link="lower"/><origin xyz="1 0 0"/>
  <axis xyz="0 0 2"/></joint>
<joint name="tool" type="fixed"><parent link="lower"/><child link="tip"/><origin xyz="0.5 0 0"/></joint></robot>"""
ARM = f'urdf = "planar.urdf"\n[[arms]]\npositions = "{STATE}"\njoints = ["slide", "shoulder"]\nlink = "tip"'


def test_poses_from_a_urdf(described, tmp_path):
    (tmp_path / "planar.urdf").write_text(URDF)
    poses = described(ARM, [0.25, 90], joint_unit="deg").sample(0, 0).wrists.poses
    assert_pose(poses, [0, 1.5, 0.25, 0, 0, np.sqrt(0.5), np.sqrt(0.5)])
    wrong_unit = described(ARM, joint_unit="rad")
    assert "wrists" not in wrong_unit.targets
    assert "check `joint_unit`" in wrong_unit.problems[0]
    with pytest.raises(ValueError, match="no movable joint 'elbow'"):
        described(ARM.replace("slide", "elbow"), joint_unit="deg")
    with pytest.raises(ValueError, match="does not move the link"):
        described(ARM.replace("tip", "upper"), joint_unit="deg")


@pytest.mark.parametrize(
    "setting", [{"urdf": "a.urdf"}, {"up": "+z"}, {"media": "."}, {"recorded_by": "aria"}]
)
def test_a_setting_that_would_do_nothing_is_refused(described, setting):
    with pytest.raises(ValueError, match=f"`{next(iter(setting))}`"):
        described("hands = 1", **setting)
