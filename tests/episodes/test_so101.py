"""Wrist poses of the SO-100 and SO-101, in every unit that their datasets come in."""

import json
from pathlib import Path

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from thinkworld_episodes import SourceConfig, inspect_source, open_source, write_embodiment

STATE = "observation.state"
JOINTS = ["shoulder_pan", "shoulder_lift", "elbow_flex", "wrist_flex", "wrist_roll", "gripper"]
NAMES = [f"{joint}.pos" for joint in JOINTS]
LOW, HIGH = np.array([740, 800, 890, 850, 0, 2030]), np.array([3451, 3190, 3100, 3210, 4095, 3500])
INVERTED = np.array([0, 0, 1, 0, 0, 0])
TICKS = np.random.default_rng(0).integers(LOW, HIGH, (24, 6))
# As LeRobot's motor bus normalises them.
DEGREES = (TICKS - (LOW + HIGH) / 2) * 360 / 4095
NORMALIZED = ((TICKS - LOW) / (HIGH - LOW) * 200 - 100) * (1 - 2 * INVERTED)
LEGACY = DEGREES * [1, -1, 1, 1, 1, 1] + [0, 90, 90, 0, 0, 0]
VALUES = {"deg": DEGREES, "normalized": NORMALIZED, "ticks": TICKS, "rad": np.radians(DEGREES)}


def calibration(path, low=LOW):
    motors = zip(JOINTS, INVERTED.tolist(), low.tolist(), HIGH.tolist(), strict=True)
    entries = {
        joint: {"id": 1, "drive_mode": mode, "homing_offset": -1470, "range_min": a, "range_max": b}
        for joint, mode, a, b in motors
    }
    path.write_text(json.dumps(entries))
    return path


@pytest.fixture
def record(make, tmp_path):
    def recorded(values, names=NAMES, robot="so101_follower"):
        root = tmp_path / f"set{len(list(tmp_path.iterdir()))}"
        columns = {STATE: values, "action": values}
        make.lerobot(root, lengths=[len(values)], cameras=["top"], columns=columns, robot_type=robot)
        make.edit_info(root, STATE, names=names)
        return root

    return recorded


def poses(root, **settings):
    source = open_source(SourceConfig(path=root, **settings))
    return source.index.rows(0, int(source.index.starts[-1]))["poses"]


def assert_same(ours, theirs, metres=1e-5):
    np.testing.assert_allclose(ours[..., :3], theirs[..., :3], atol=metres)
    turns = [Rotation.from_quat(each[..., 3:].reshape(-1, 4)) for each in (ours, theirs)]
    assert (turns[0] * turns[1].inv()).magnitude().max() < 1e-4


def test_known_poses(record):
    raised = np.array([[0, 0, 0, 0, 0, 0], [90, 0, 0, 0, 0, 0], [0, 0, -90, 0, 0, 0]])
    expected = [[0.2932, 0, 0.2344], [0.0388, -0.2544, 0.2344], [0.0920, 0, 0.4252]]
    np.testing.assert_allclose(poses(record(raised), joint_unit="deg")[:, 0, :3], expected, atol=3e-4)


def test_the_chain_equals_the_makers_model(record, samples):
    root = record(DEGREES)
    theirs = poses(root, joint_unit="deg", urdf=samples / "urdf/so101/so101_new_calib.urdf")
    assert_same(poses(root, joint_unit="deg"), theirs, metres=5e-5)


def test_every_unit_gives_the_same_poses_and_reaches_the_embodiment(record, tmp_path):
    expected, file = poses(record(DEGREES), joint_unit="deg"), calibration(tmp_path / "arm.json")
    assert np.isfinite(expected).all()
    for unit, values in (VALUES | {"legacy_deg": LEGACY}).items():
        config = SourceConfig(path=record(values), joint_unit=unit, calibration=file)
        assert_same(poses(config.path, joint_unit=unit, calibration=file), expected)
        sample = open_source(config).sample(0, 0)
        assert (sample.embodiment.joint_unit, sample.wrists.poses.shape) == (unit, (11, 1, 7))
        np.testing.assert_allclose(sample.observation.state, values[0], rtol=1e-6)


def test_the_manuals_file(record, tmp_path):
    page = (Path(__file__).parents[2] / "docs/data.md").read_text()
    (tmp_path / "arm.toml").write_text(page.split("```toml")[1].split("```")[0])
    calibration(tmp_path / "my_follower.json")
    assert np.isfinite(poses(record(NORMALIZED), embodiment=tmp_path / "arm.toml")).all()


def test_a_scale_and_offset_for_each_joint(record, tmp_path):
    text = f'extends = "so101"\njoint_unit = "ticks"\n[[arms]]\npositions = "{STATE}[0:5]"\njoints = {JOINTS[:5]}\n'
    text += f"scale = {[360 / 4095] * 5}\noffset = {(-(LOW + HIGH)[:5] * 180 / 4095).tolist()}"
    (tmp_path / "arm.toml").write_text(text)
    assert_same(
        poses(record(TICKS), embodiment=tmp_path / "arm.toml"), poses(record(DEGREES), joint_unit="deg")
    )


def test_two_arms_by_name_in_any_order_each_with_its_own_calibration(record, tmp_path):
    names = [f"{side}_{name}" for side in ("left", "right") for name in NAMES]
    root = record(np.c_[TICKS, TICKS[::-1] + 50][:, ::-1], names[::-1], "bi_so_follower")
    files = [calibration(tmp_path / "left.json"), calibration(tmp_path / "right.json", LOW + 100)]
    one = poses(record(DEGREES), joint_unit="deg")
    assert_same(poses(root, joint_unit="ticks", calibration=files), np.concatenate([one, one[::-1]], axis=1))
    with pytest.raises(ValueError, match="one file for each arm"):
        poses(root, joint_unit="ticks", calibration=files[0])


@pytest.mark.parametrize(
    ("values", "names", "unit", "missing"),
    [
        (NORMALIZED, NAMES, None, 'set `joint_unit` to "deg", "normalized"'),
        (NORMALIZED, NAMES, "normalized", "set `calibration` to the follower's file"),
        (DEGREES, NAMES, None, 'set `joint_unit` to "deg", on whose grid'),
        (
            TICKS,
            NAMES,
            None,
            'set `joint_unit` to "ticks", on whose grid the recorded joints lie, and `calib',
        ),
        (LEGACY + 0.01, [f"main_{joint}" for joint in JOINTS], "deg", 'set `joint_unit` to "legacy_deg"'),
    ],
)
def test_inspect_says_what_is_missing(record, values, names, unit, missing):
    assert (
        inspect_source(SourceConfig(path=record(values, names), joint_unit=unit))
        .lacks["wrists"]
        .startswith(missing)
    )


@pytest.mark.parametrize(
    ("values", "unit"), [(VALUES["rad"], "deg"), (NORMALIZED, "rad"), (LEGACY + 0.01, "deg")]
)
def test_a_wrong_unit_gives_no_poses(record, values, unit):
    source = open_source(SourceConfig(path=record(values), joint_unit=unit))
    assert ("wrists" in source.targets, "check `joint_unit`" in source.problems[0]) == (False, True)


def test_degrees_are_not_taken_for_the_normalized_range(record, tmp_path):
    with pytest.raises(ValueError, match='encoder steps in "deg"'):
        poses(record(DEGREES), joint_unit="normalized", calibration=calibration(tmp_path / "arm.json"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "is no file"),
        ('{"motor_names": [], "homing_offset": []}', "legacy_deg"),
        ('{"pan": {}}', "no motor 'shoulder_pan', only pan"),
        ('{"shoulder_pan": {"range_min": 9, "range_max": 9}}', "calibrate the arm again"),
    ],
)
def test_a_calibration_that_cannot_be_used_is_refused(record, tmp_path, content, message):
    if content:
        (tmp_path / "arm.json").write_text(content)
    with pytest.raises(ValueError, match=message):
        poses(record(NORMALIZED), joint_unit="normalized", calibration=tmp_path / "arm.json")


def test_the_starting_file_works_once_its_blanks_are_filled(record, tmp_path):
    expected = poses(root := record(DEGREES), embodiment=write_embodiment(root, tmp_path / "degrees.toml"))
    assert np.isfinite(expected).all()
    file = write_embodiment(root := record(NORMALIZED), tmp_path / "arm.toml")
    assert open_source(SourceConfig(path=root, embodiment=file)).embodiment == open_source(root).embodiment
    calibration(tmp_path / "arm.json")
    filled = 'joint_unit = "normalized"\ncalibration = "arm.json"'
    file.write_text(file.read_text().replace('# joint_unit = "deg"', filled))
    assert_same(poses(root, embodiment=file), expected)
    with pytest.raises(FileExistsError):
        write_embodiment(root, file)
