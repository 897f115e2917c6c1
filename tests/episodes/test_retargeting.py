"""A hand's motion as a robot's data. Each robot here has a known law from commands to motion."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from thinkworld_episodes import (
    InputError,
    Mixture,
    MixtureConfig,
    SourceConfig,
    open_source,
    open_sources,
    retarget_sources,
    training_statistics,
)
from thinkworld_episodes.embodiments.kinematics import ArmPose
from thinkworld_episodes.embodiments.profile import load_profiles
from thinkworld_episodes.readers.contract import Column
from thinkworld_episodes.retargeting.fitting import linear
from thinkworld_episodes.retargeting.tracks import integrated_track, pose_change

CONFIG = MixtureConfig(history_frames=2, validation_fraction=0)
ARM = """
control = "delta end-effector"
horizon = 0.5
state_names = ["x", "y", "z", "roll", "pitch", "yaw", "gripper"]
action_names = ["dx", "dy", "dz", "dyaw", "gripper"]
wrists = [{ pose = "observation.state[0:6]", rotation = "euler_xyz", length_unit = "mm", angle_unit = "deg" }]
openings = [{ value = "gripper", closed = 0, open = 80 }]
"""
# A camera that faces the robot from a metre away: its x is the robot's y, its y is down, its z points back.
CAMERA = np.array([[0, 0, -1, 1], [1, 0, 0, 0], [0, -1, 0, 0.3], [0, 0, 0, 1.0]])


@pytest.fixture
def arm(tmp_path, make):
    """At 10 Hz, a command of 1 moves it by 20 mm or 5 degrees, one frame late. Its gripper closes on +1."""
    rng, states, commands = np.random.default_rng(0), [], []
    for _ in range(3):
        command = np.c_[rng.uniform(-1, 1, (60, 4)), np.where(np.arange(60) % 20 < 10, -1, 1)]
        moved = np.r_[np.zeros((2, 4)), command[:-2, :4].cumsum(axis=0)] * (20, 20, 20, 5)
        opening = np.r_[80, 40 - 40 * command[:-1, 4]]
        states.append(np.c_[moved[:, :3] + (400, 0, 200), np.tile((180, 0), (60, 1)), moved[:, 3], opening])
        commands.append(command)
    columns = {"observation.state": np.concatenate(states), "action": np.concatenate(commands)}
    make.lerobot(tmp_path / "arm", lengths=(60, 60, 60), columns=columns)
    (tmp_path / "arm.toml").write_text(ARM)
    return SourceConfig(path=tmp_path / "arm", embodiment=tmp_path / "arm.toml")


def filmed(folder, make, positions, lost=slice(0), **settings):
    """Three seconds at 30 fps of a hand that turns by 20 degrees a second, and pinches from 1.45 s."""
    times = np.arange(90) / 30
    make.video(folder / "hand/a.mp4", range(90), fps=30)
    (folder / "hand/a.txt").write_text("wave")
    seen = (positions(times) - CAMERA[:3, 3]) @ CAMERA[:3, :3]
    turns = Rotation.from_matrix(CAMERA[:3, :3].T) * Rotation.from_euler(
        "z", 20 * times[:, None], degrees=True
    )
    rows = np.c_[
        times, seen, (turns * Rotation.from_euler("y", 1)).as_quat(), np.where(times < 1.45, 0.1, 0.01)
    ]
    rows[lost, 1:] = np.nan
    header = "time_s,x_m,y_m,z_m,qx,qy,qz,qw,pinch_m"
    np.savetxt(folder / "hand/a.wrists.csv", rows, delimiter=",", header=header, comments="")
    return SourceConfig(
        path=folder / "hand", **{"retarget": True, "to_robot_frame": CAMERA.tolist()} | settings
    )


def straight(times):
    return (0.3, 0.05, 0.2) + times[:, None] * (0.1, -0.05, 0)


def retargeted(*configs):
    return retarget_sources(open_sources(configs), CONFIG)


def test_a_hand_gets_the_commands_and_state_with_which_the_robot_moves_alike(arm, tmp_path, make):
    robot, hand = retargeted(arm, filmed(tmp_path, make, straight))
    sample = hand.sample(0, 12, CONFIG)
    assert sample.embodiment == robot.embodiment and hand.is_human and not hand.demonstrates
    assert {camera: make.number(image) for camera, image in sample.observation.images.items()} == {"top": 36}
    assert (make.number(sample.future), sample.observation.instruction) == (51, "wave")
    np.testing.assert_allclose(sample.observation.state[[0, 1, 2, 6]], (420, -10, 200, 80), atol=0.5)
    np.testing.assert_allclose(sample.actions[:, :4], np.tile((0.5, -0.25, 0, 0.4), (5, 1)), atol=0.02)
    assert sample.actions[:, 4].tolist() == [-1, -1, 1, 1, 1]
    # It keeps the robot's own orientation, pointing down, and takes only the turn from the hand.
    later = hand.sample(0, 22).observation.state
    np.testing.assert_allclose(
        [later[3], later[4], later[5] - sample.observation.state[5]], (180, 0, 20), atol=0.5
    )


def test_only_commands_that_fit_badly_are_a_problem(arm, tmp_path, make):
    hand = filmed(tmp_path, make, straight)
    robot, fitting = retargeted(arm, hand)
    assert fitting.problems == []
    rows = robot.index.rows(0, 180)
    actions = rows["actions"].copy()
    actions[:, 1] += np.random.default_rng(1).normal(0, 1, 180)
    columns = {"observation.state": rows["state"].copy(), "action": actions}
    make.lerobot(tmp_path / "erratic", lengths=(60, 60, 60), columns=columns)
    erratic = SourceConfig(path=tmp_path / "erratic", embodiment=arm.embodiment)
    (problem,) = retargeted(erratic, hand)[1].problems
    assert problem.endswith("less than half of the variance of these commands: dy")


def test_contact_in_the_demonstrations_does_not_bend_the_commands():
    rng = np.random.default_rng(0)
    steps = rng.normal(0, 0.01, (500, 2))
    commands = 50 * steps[:, 0]
    # In a tenth of the frames the robot pushes along x against a ramp, and slides up it instead.
    steps[:50], commands[:50] = (0, 0.01), 1
    fit = linear(lambda motion: motion, steps, commands, through_zero=True)
    np.testing.assert_allclose(fit.predict(0.01 * np.eye(2)), [0.5, 0], atol=0.005)


def test_slowdown_and_the_demonstrated_range_limit_the_commands(arm, tmp_path, make):
    _, slow = retargeted(arm, filmed(tmp_path, make, straight, retarget={"slowdown": 2}))
    assert make.number(slow.sample(0, 12).future) in (25, 26)
    np.testing.assert_allclose(slow.sample(0, 12).actions[0, :2], (0.25, -0.125), atol=0.02)
    robot, fast = retargeted(arm, filmed(tmp_path, make, straight, retarget={"slowdown": 0.25}))
    limits = training_statistics([robot], CONFIG)["arm"].actions.limits
    assert fast.sample(0, 1).actions[0, 0] == pytest.approx(limits[1][0])


def test_stated_gripper_commands_replace_the_demonstrated_ones(arm, tmp_path, make):
    (tmp_path / "arm.toml").write_text(ARM.replace("open = 80", "open = 80, commands = [3, -2]"))
    _, hand = retargeted(arm, filmed(tmp_path, make, straight))
    assert hand.sample(0, 12).actions[:, 4].tolist() == [-2, -2, 3, 3, 3]


def test_a_rotation_alone_shares_the_motion_and_no_state(arm, tmp_path, make):
    _, hand = retargeted(arm, filmed(tmp_path, make, straight, to_robot_frame=CAMERA[:3, :3].tolist()))
    sample = hand.sample(0, 12)
    assert sample.observation.state is None
    np.testing.assert_allclose(sample.actions[0, :3], (0.5, -0.25, 0), atol=0.02)


def test_a_gap_is_masked_and_stays_out_of_the_statistics(arm, tmp_path, make):
    sources = retargeted(arm, filmed(tmp_path, make, straight, lost=slice(42, 50)))
    inside = sources[1].sample(0, 15)
    assert inside.actions is inside.wrists is inside.observation.state is None and inside.future is not None
    mixture = Mixture(sources[1:], CONFIG, seed=0, needs={"actions"})
    assert 10 < mixture.windows < 25 and all(
        np.isfinite(mixture[i].actions).all() for i in range(mixture.windows)
    )
    assert training_statistics(sources, CONFIG)["arm"].state.high[0] == pytest.approx(590, abs=1)


def test_video_without_poses_waits_for_labels(arm, tmp_path, make):
    make.video(tmp_path / "clips/a.mp4", range(60), fps=20)
    _, video = retargeted(arm, SourceConfig(path=tmp_path / "clips", retarget=True))
    assert (
        video.awaits_labels and video.targets == {"future"} and video.sample(0, 0).observation.state is None
    )
    labelled = video.with_labels([np.tile([0, 0.01, -0.005, 0, 0, 0], (30, 1))])
    assert not labelled.awaits_labels and labelled.targets == {"future", "actions"}
    np.testing.assert_allclose(labelled.sample(0, 9).actions[0, :4], (0, 0.5, -0.25, 0), atol=0.02)


def test_a_joint_controlled_arm_follows_by_inverse_kinematics(tmp_path, make):
    times = np.arange(121)[:, None] / 10
    joints = (0, 10, 10, 40, 0, 50) + 25 * np.sin(times * (1.1, 0.7, 1.3, 0.9, 0.5, 2))
    columns = {"observation.state": joints[:-1], "action": joints[1:]}
    make.lerobot(tmp_path / "so", lengths=(120,), columns=columns, robot_type="so101")
    robot = SourceConfig(path=tmp_path / "so", joint_unit="deg")
    profile = load_profiles("so101")[0].model_copy(update={"joint_unit": "deg"})
    kinematics = ArmPose(profile, 0, {"observation.state": Column(6)})
    middle = kinematics.forward(joints[:, :5])[:, :3].mean(axis=0)

    def path(times):
        return middle + 0.03 * np.c_[np.cos(times), np.sin(times), times - 1.5]

    _, hand = retargeted(robot, filmed(tmp_path, make, path))
    sample = hand.sample(0, 5)
    reached = kinematics.forward(np.r_[[sample.observation.state], sample.actions][:, :5].astype(float))
    np.testing.assert_allclose(reached[:, :3], path(np.arange(5, 16) / 10), atol=0.004)
    assert np.abs(np.diff(sample.actions, axis=0)).max() < 6


def test_egodex_gives_the_g1_joint_targets_and_a_pinch(samples):
    urdf = samples / "urdf/g1/g1_body29_hand14.urdf"
    _, hand = retargeted(
        SourceConfig(path=samples / "lerobot_v21_g1_mini", urdf=urdf),
        SourceConfig(path=samples / "egodex", retarget={"hand": "right"}),
    )
    rows = hand.index.rows(0, int(hand.index.starts[-1]))
    assert np.isfinite(rows["actions"]).all(axis=1).mean() > 0.7
    assert np.nanmax(np.abs(np.diff(rows["actions"][: hand.index.starts[1], :7], axis=0))) < 1e-6
    assert np.nanmax(rows["opening"][:, 1]) - np.nanmin(rows["opening"][:, 1]) > 0.3


def test_what_cannot_be_retargeted_is_refused(arm, tmp_path, make):
    hand = filmed(tmp_path, make, straight)
    far = CAMERA + np.outer((0, 0, 1, 0), (0, 0, 0, 2))
    cases = {
        "needs the robot's demonstrations": [hand],
        "set `to_robot_frame`": [arm, hand.model_copy(update={"to_robot_frame": None})],
        "out of the robot's reach": [arm, hand.model_copy(update={"to_robot_frame": tuple(map(tuple, far))})],
        "which has no wrist poses": [SourceConfig(path=arm.path), hand],
        "Set `retarget.robot`": [arm, SourceConfig(path=arm.path), hand],
    }
    for message, configs in cases.items():
        with pytest.raises(InputError, match=message):
            retargeted(*configs)
    for matrix, message in (CAMERA.T, "last row"), (np.diag([1, 1, -1]), "mirrors"), (np.eye(2), "4 x 4"):
        with pytest.raises(ValueError, match=message):
            SourceConfig(path="x", to_robot_frame=matrix.tolist())
    assert SourceConfig.model_validate(json.loads(hand.model_dump_json())) == hand


def test_a_stated_transform_moves_the_wrist_targets_without_retargeting(tmp_path, make):
    poses = open_source(filmed(tmp_path, make, straight, retarget=False)).sample(0, 30).wrists.poses
    np.testing.assert_allclose(poses[:, 0, :3], straight(np.arange(30, 61) / 30), atol=1e-4)


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.integers(0, 2**32), st.integers(2, 12), st.integers(1, 2))
def test_a_path_has_the_deltas_that_it_was_added_up_from(seed, frames, hands):
    deltas = np.random.default_rng(seed).uniform(-1, 1, (frames, 6 * hands))
    poses = integrated_track(deltas).poses
    np.testing.assert_allclose(
        pose_change(poses[:-1], poses[1:]).reshape(frames - 1, -1), deltas[:-1], atol=1e-9
    )
