"""EgoDex, EgoVerse and LIBERO's own files."""

import json
import shutil

import h5py
import numpy as np
import pytest
import zarr
from scipy.spatial.transform import Rotation
from zarr.dtype import VariableLengthBytes

from thinkworld_episodes import SourceConfig, inspect_source, open_source, open_sources

pytestmark = pytest.mark.filterwarnings("ignore:.*Zarr V3 specification")
HALF = np.sqrt(0.5)


def egodex(make, path, confidence=None, frames=70, **attributes):
    """The hands move along x, the right one a metre further on. The camera looks along the world's +x."""
    make.video(path.with_suffix(".mp4"), range(frames), 30, "mpeg4", {})
    with h5py.File(path, "w") as file:
        for name, offset in (("leftHand", 0), ("rightHand", 1), ("camera", 0)):
            poses = np.tile(np.eye(4, dtype=np.float32), (70, 1, 1))
            poses[:, :3, :3] = [[0, 0, 1], [0, 1, 0], [-1, 0, 0]]
            poses[:, 0, 3] = offset + np.arange(70) / 100
            file[f"transforms/{name}"] = poses
            if confidence is not None and name != "camera":
                file[f"confidences/{name}"] = confidence
        file.attrs.update({"llm_description": "open", "llm_description2": "close", **attributes})
    return path


def test_egodex_wrists_and_actor_frame(make, tmp_path):
    egodex(make, tmp_path / "part1/lid/0.hdf5")
    sample = open_source(tmp_path).sample(0, 20)
    assert (sample.embodiment.human, sample.actions, make.number(sample.future)) == (True, None, 50)
    np.testing.assert_allclose(
        sample.wrists.poses[:, :, 0], np.arange(20, 51)[:, None] / 100 + [0, 1], atol=1e-6
    )
    np.testing.assert_allclose(sample.wrists.poses[0, 0, 3:], [0, HALF, 0, HALF], atol=1e-6)
    np.testing.assert_allclose([sample.wrists.forward, sample.wrists.up], [[1, 0, 0], [0, 1, 0]], atol=1e-6)


@pytest.mark.parametrize(
    ("attributes", "text"),
    [
        ({}, "open"),
        ({"which_llm_description": "1"}, "open"),
        ({"which_llm_description": "2"}, "close"),
        ({"which_llm_description": np.bytes_(b"2"), "llm_description2": "None"}, ""),
        ({"llm_description": "Description unavailable.", "description": "lift"}, "lift"),
    ],
)
def test_egodex_descriptions(make, tmp_path, attributes, text):
    path = egodex(make, tmp_path / "0.hdf5", **attributes)
    assert open_source(path).sample(0, 0).observation.instruction == text


def test_lost_tracking_masks_exactly_the_windows_that_touch_it(make, tmp_path):
    source = open_source(egodex(make, tmp_path / "0.hdf5", confidence=np.float32(np.arange(70) != 35)))
    measured = [i for i, sample in enumerate(source.samples(0, range(70))) if sample.wrists]
    assert measured == [0, 1, 2, 3, 4, 36, 37, 38, 39]
    assert "1 of 70 frames" in source.problems[0]


def test_egodex_damage(make, tmp_path):
    for number, frames in enumerate((70, 69, 70, 70, 70)):
        egodex(make, tmp_path / f"lid/{number}.hdf5", frames=frames)
    (tmp_path / "lid/0.hdf5").write_bytes(b"\x89HDF")
    (tmp_path / "lid/2.mp4").unlink()
    (tmp_path / "lid/3.hdf5").unlink()
    reasons = [reason.split(":")[0] for reason in inspect_source(tmp_path).skipped.values()]
    assert reasons == ["unreadable HDF5 file", "short video", "missing video", "missing HDF5 file"]


def egoverse(make, path, body="aria_bimanual", hand="wrist", spans=(), head=None, more=(), **attributes):
    """25 frames at 10 fps, padded to 30. Hands are turned a quarter about z, and the left is lost in frame 24."""
    attributes = {"embodiment": body, "total_frames": 25, "fps": 10, "task_description": "fold", **attributes}
    group = zarr.create_group(path, attributes=attributes)
    pose = np.zeros((30, 7))
    pose[:25] = np.c_[np.arange(25), np.zeros((25, 2)), np.tile([HALF, 0, 0, HALF], (25, 1))]
    lost = np.where(np.arange(30)[:, None] == 24, 1e9, pose)
    arrays = {"obs_head_pose": pose, f"left.obs_{hand}_pose": lost, f"right.obs_{hand}_pose": pose}
    arrays |= dict.fromkeys(more, pose)
    if head is not None:
        arrays["obs_head_pose"] = np.c_[np.ones((30, 3)), head.as_quat(scalar_first=True)]
    if body.startswith("eva"):
        arrays |= {"right.cmd_ee_pose": -pose, "right.obs_gripper": np.zeros((30, 1))}
        arrays |= {"right.cmd_gripper": np.ones((30, 1))}
    for key, values in arrays.items():
        group.create_array(key, data=values, chunks=(10, values.shape[1]), shards=values.shape)
    cells = {"images.front_1": [make.encoded(min(i, 24), "JPEG") for i in range(30)]}
    if spans:
        cells["annotations"] = [
            json.dumps({"start_idx": a, "end_idx": b, "text": t}).encode() for a, b, t in spans
        ]
    for key, values in cells.items():
        shape = (len(values),)
        array = group.create_array(key, shape=shape, chunks=(1,), shards=shape, dtype=VariableLengthBytes())
        array[:] = np.array(values, object)
    return path


def test_egoverse(make, tmp_path):
    egoverse(make, tmp_path / "a.zarr", spans=[(2, 20, "fold the shirt"), (5, 8, "grab a sleeve")])
    make.video(tmp_path / "a.mp4", range(3))
    report, windows = inspect_source(tmp_path), open_source(tmp_path).samples(0, range(25))
    assert (report.format, report.frames, report.cameras) == ("egoverse", 25, ["front_1"])
    texts = [windows[i].observation.instruction for i in (1, 2, 7, 8, 20)]
    assert texts == ["fold", "fold the shirt", "grab a sleeve", "fold the shirt", "fold"]
    assert (make.number(windows[14].future), windows[14].wrists, windows[15].future) == (24, None, None)
    wrists = windows[13].wrists
    np.testing.assert_allclose(wrists.poses[-1], [[23, 0, 0, 0, 0, HALF, HALF]] * 2, atol=1e-6)
    assert wrists.up.tolist() == [0, 0, 1]


def test_egoverse_up_is_never_guessed(make, tmp_path):
    path = egoverse(make, tmp_path / "a.zarr", "mecka_right_arm", hand="ee")
    source = open_source(path)
    assert (source.lacks["wrists"], source.embodiment.hands, source.embodiment.human) == ("set `up`", 1, True)
    wrists = open_source(SourceConfig(path=path, up="-y")).sample(0, 14).wrists
    assert (wrists.poses.shape, wrists.up.tolist()) == ((11, 1, 7), [0, -1, 0])


def test_a_folder_of_people_and_robots_gives_a_source_for_each(make, tmp_path):
    shutil.copytree(egoverse(make, tmp_path / "a.zarr"), tmp_path / "b.zarr")
    shutil.rmtree(tmp_path / "b.zarr/right.obs_wrist_pose/c")
    egoverse(make, tmp_path / "c.zarr", "eva_right_arm", hand="ee")
    person, robot = open_sources([tmp_path])
    assert "missing array, so no wrist target: 1 episode: b.zarr (right.obs_wrist_pose)" in person.problems
    assert (person.sample(1, 0).wrists, make.number(person.sample(1, 0).future)) == (None, 10)
    assert (robot.embodiment.human, robot.targets) == (False, {"future", "wrists", "actions"})
    assert robot.sample(0, 3).actions[0, [0, 7]].tolist() == [-3, 1]
    assert "another embodiment" in "".join(open_source(tmp_path).problems)


def test_todays_human_episodes_lose_only_what_they_lack(make, tmp_path):
    more = ["left.obs_aria_keypoints"]
    egoverse(make, tmp_path / "a.zarr", "human_bimanual", more=more)
    shutil.copytree(
        egoverse(make, tmp_path / "b.zarr", "human_bimanual", "ee", more=more), tmp_path / "c.zarr"
    )
    shutil.rmtree(tmp_path / "c.zarr/obs_head_pose")
    (source,) = open_sources([tmp_path])
    whole, palms, headless = (source.sample(episode, 3) for episode in range(3))
    assert (source.match, whole.wrists.up.tolist()) == ("preset aria", [0, 0, 1])
    np.testing.assert_array_equal(palms.wrists.poses, whole.wrists.poses)
    assert (headless.wrists, make.number(headless.future)) == (None, 13)


def test_up_is_measured_from_a_turning_head(make, tmp_path):
    """The world is y-up, as the camera's is y-down, but for the last episode."""
    turning = Rotation.from_euler("YX", np.c_[np.linspace(-40, 40, 30), np.full(30, 220)], degrees=True)
    egoverse(make, tmp_path / "0.zarr", "human_bimanual", head=turning)
    for number in range(1, 12):
        shutil.copytree(tmp_path / "0.zarr", tmp_path / f"0{number}.zarr")
    egoverse(
        make, tmp_path / "1.zarr", "human_bimanual", head=Rotation.from_euler("z", 90, degrees=True) * turning
    )
    source = open_source(tmp_path)
    assert (source.sample(0, 0).wrists.up.tolist(), source.sample(12, 0).wrists) == ([0, 1, 0], None)
    assert "the head is not upright along +y, so no wrist target: 1 episode: 1.zarr" in source.problems


def test_labs_are_sources_of_their_own_and_60_fps_joins_30(make, tmp_path):
    for name, lab, fps in (("a", "mecka", 30), ("b", "mecka", 60), ("c", "eth", 10)):
        egoverse(
            make, tmp_path / f"{name}.zarr", "human_right_arm", lab=lab, fps=fps, spans=[(8, 10, "grab")]
        )
    (tmp_path / "short.toml").write_text('extends = "egoverse"\nhorizon = 0.2\nup = "+z"')
    mecka, eth = open_sources([SourceConfig(path=tmp_path, embodiment=tmp_path / "short.toml")])
    assert (mecka.config.recorded_by, eth.embodiment.fps) == ("human_right_arm/mecka/30fps", 10)
    fast = mecka.sample(1, 4)
    assert (make.number(fast.observation.images["front_1"]), make.number(fast.future)) == (8, 20)
    assert (fast.observation.instruction, fast.wrists.poses[:, 0, 0].tolist()) == (
        "grab",
        list(range(8, 21, 2)),
    )


def test_libero_is_turned_and_each_observation_gets_the_next_action(make, tmp_path):
    with h5py.File(tmp_path / "open_the_drawer_demo.hdf5", "w") as file:
        file.create_group("data").attrs["problem_info"] = json.dumps(
            {"language_instruction": "open the drawer"}
        )
        for number in (10, 2, 3):
            steps = 100 * number + np.arange(30.0)[:, None]
            demo = file.create_group(f"data/demo_{number}")
            demo["actions"], demo["obs/ee_pos"] = np.tile(steps, 7), np.tile(steps, 3)
            demo["obs/ee_ori"], demo["obs/gripper_states"] = np.tile([np.pi, 0, 0], (30, 1)), np.ones((30, 2))
            for camera in ("agentview_rgb", "eye_in_hand_rgb")[: 1 if number == 3 else 2]:
                demo[f"obs/{camera}"] = [make.picture(step)[::-1, ::-1] for step in steps[:, 0]]
    report, sample = inspect_source(tmp_path), open_source(tmp_path).sample(1, 4)
    assert (report.episodes, report.frames, report.usable_episodes, report.fps) == (3, 90, 2, 20)
    assert (sample.observation.instruction, sample.embodiment.wrist_cameras) == (
        "open the drawer",
        ("eye_in_hand_rgb",),
    )
    assert make.number(sample.observation.images["agentview_rgb"]) == sample.observation.state[0] == 1004
    assert sample.actions[:, 0].tolist() == list(range(1005, 1025))
    np.testing.assert_allclose(np.abs(sample.wrists.poses[0, 0]), [1004, 1004, 1004, 1, 0, 0, 0], atol=1e-6)


def test_other_hdf5_layouts_are_refused(tmp_path):
    with h5py.File(tmp_path / "episode_0.hdf5", "w") as file:
        file["trajectory/joints"] = np.zeros((3, 14))
    with pytest.raises(ValueError, match="convert other HDF5 layouts"):
        open_source(tmp_path)
