"""ACT and ALOHA files, robomimic's, and LIBERO's as replay scripts rewrite them."""

import io
import json

import h5py
import numpy as np
import pytest
from PIL import Image

from thinkworld_episodes import InputError, SourceConfig, inspect_source, open_source, open_sources

HALF = np.sqrt(0.5)


def reddish(make, number):
    return make.picture(number) * np.uint8([1, 1, 0])


def jpeg(pixels):
    Image.fromarray(np.ascontiguousarray(pixels)).save(file := io.BytesIO(), "JPEG", quality=95)
    return file.getvalue()


def act(
    make, path, first=0, storage="raw", width=14, order=-1, cameras=("cam_high", "cam_left_wrist"), **more
):
    """OpenCV takes ALOHA's RGB frames for BGR, so by default the JPEG files have red and blue swapped."""
    count = first + np.arange(12)
    frames = [reddish(make, number) for number in count]
    encoded = [jpeg(frame[:, :, ::order]) for frame in frames]
    longest = max(map(len, encoded))
    with h5py.File(path, "w") as file:
        file["observations/qpos"], file["action"] = (
            np.tile(count[:, None], width),
            -np.tile(count[:, None], width),
        )
        for key, values in more.items():
            file[key] = values
        for camera in cameras:
            key = f"observations/images/{camera}"
            if storage == "raw":
                file.create_dataset(key, data=frames, compression="gzip")
            elif storage == "padded":
                file[key] = [np.frombuffer(data.ljust(longest, b"\0"), np.uint8) for data in encoded]
            elif storage == "strings":
                file[key] = np.array(encoded, f"S{longest}")
            else:
                dataset = file.create_dataset(key, (12,), h5py.vlen_dtype(np.uint8))
                for row, data in enumerate(encoded):
                    dataset[row] = np.frombuffer(data, np.uint8)
    return path


@pytest.mark.parametrize(
    ("storage", "channels"),
    [("raw", None), ("padded", None), ("strings", None), ("ragged", None), ("padded", "rgb")],
)
def test_every_storage_of_act_gives_the_same_sample(make, tmp_path, storage, channels):
    for number in (10, 2):
        act(make, tmp_path / f"episode_{number}.hdf5", 100 * number, storage, order=1 if channels else -1)
    source = open_source(SourceConfig(path=tmp_path, fps=5, instruction="fold", jpeg_channels=channels))
    sample = source.sample(1, 3)
    seen = sample.observation
    assert (source.match, source.problems, source.embodiment.wrist_cameras) == (
        "preset aloha",
        [],
        ("cam_left_wrist",),
    )
    assert (seen.instruction, seen.state[0], sample.actions[:2, 0].tolist()) == ("fold", 1003, [-1003, -1004])
    assert np.abs(seen.images["cam_high"] - reddish(make, 1003).astype(int)).mean() < 6
    assert np.abs(sample.future - reddish(make, 1008).astype(int)).mean() < 6


def test_act_states_no_rate_until_its_robot_is_named(make, tmp_path):
    path = act(make, tmp_path / "episode_0.hdf5", base_action=np.ones((12, 2)))
    with pytest.raises(InputError, match=r"set `fps`.* or name the embodiment `aloha` for its usual 50 Hz"):
        open_source(path)
    with h5py.File(path):  # As in a notebook that has looked at the file.
        source = open_source(SourceConfig(path=path, embodiment="aloha"))
        assert (source.embodiment.fps, source.sample(0, 3).actions[0, -3:].tolist()) == (50, [-3, 1, 1])


def test_another_robot_in_acts_layout_and_its_damaged_files(make, tmp_path):
    (tmp_path / "episode_0.hdf5").write_bytes(b"\x89HDF")
    act(make, tmp_path / "episode_1.hdf5", width=7, language_raw=[b"stack"])
    act(make, tmp_path / "episode_2.hdf5", width=7, cameras=["cam_high"])
    act(make, tmp_path / "episode_3.hdf5", width=8)
    report = inspect_source(SourceConfig(path=tmp_path, fps=5))
    assert [why.split(":")[0] for why in report.skipped.values()] == [
        "unreadable HDF5 file",
        "missing camera",
        "broken column",
    ]
    assert (report.embodiment.hands, report.embodiment.state_names[-1]) == (1, "qpos_6")
    assert open_source(SourceConfig(path=tmp_path, fps=5)).instructions(0) == ["stack"]


def robomimic(make, path, task="StackThree_D1", rate=10, controller=None, images=True, size=0.01):
    settings = {
        "control_freq": rate,
        "robots": ["Panda"],
        "controller_configs": controller or {"type": "OSC_POSE"},
    }
    with h5py.File(path, "w") as file:
        file.create_group("data").attrs["env_args"] = json.dumps({"env_name": task, "env_kwargs": settings})
        file["mask/valid"] = np.array([b"demo_1"])
        for number in range(2):
            count, demo = 20 * number + np.arange(14), file.create_group(f"data/demo_{number}")
            demo["actions"], demo["obs/robot0_eef_pos"] = (
                size * np.tile(count[:, None], 7),
                np.tile(count[:, None], 3),
            )
            demo["obs/robot0_eef_quat"] = np.tile([0, 0, HALF, HALF], (14, 1))
            demo["obs/robot0_gripper_qpos"] = np.zeros((14, 2))
            for camera in ["robot0_eye_in_hand_image", "agentview_image"] if images else []:
                demo[f"obs/{camera}"] = [make.picture(step) for step in count]
                demo[f"next_obs/{camera}"] = [make.picture(step + 1) for step in count]
    return path


def test_robomimic_is_neither_shifted_nor_turned(make, tmp_path):
    robomimic(make, tmp_path / "image.hdf5")
    robomimic(make, tmp_path / "demo.hdf5", images=False)
    robomimic(make, tmp_path / "image_abs.hdf5", size=1)
    source = open_source(SourceConfig(path=tmp_path, split="valid"))
    sample, embodiment = source.sample(0, 2), source.embodiment
    assert (source.episode_names, embodiment.fps) == (("image.hdf5/demo_1",), 10)
    assert embodiment.control == "delta end-effector"
    assert embodiment.cameras == ("agentview_image", "robot0_eye_in_hand_image")
    assert (make.number(sample.observation.images["agentview_image"]), make.number(sample.future)) == (22, 32)
    assert (sample.observation.instruction, sample.actions[0, 0]) == ("stack three", np.float32(0.22))
    np.testing.assert_allclose(sample.wrists.poses[0, 0], [22, 22, 22, 0, 0, HALF, HALF], atol=1e-6)
    problems = "\n".join(source.problems)
    assert "demo.hdf5 is left out: it has no images" in problems
    assert "values in another convention: 1 episode skipped: image_abs.hdf5/demo_1" in problems


def test_robomimic_files_that_differ_are_sources_of_their_own(make, tmp_path):
    absolute = {"type": "BASIC", "body_parts": {"right": {"type": "OSC_POSE", "input_type": "absolute"}}}
    robomimic(make, tmp_path / "a.hdf5", controller=absolute)
    robomimic(make, tmp_path / "b.hdf5", rate=5, size=1)
    found = [(source.embodiment.fps, source.embodiment.control) for source in open_sources([tmp_path])]
    assert found == [(10, "absolute end-effector"), (5, None)]
    with pytest.raises(InputError, match="set `split` to one of valid"):
        open_source(SourceConfig(path=tmp_path / "a.hdf5", split="test"))
    with pytest.raises(InputError, match=r"dataset_states_to_obs\.py"):
        open_source(robomimic(make, tmp_path / "low_dim.hdf5", images=False))


def arm_scene(step):
    """An upright view of a robot that faces the camera. Its arm hangs from the top, and moves right with y."""
    image = np.full((32, 48, 3), 90, np.uint8)
    image[:14, 4 + step : 10 + step] = 240
    image[-4:, :6] = 200, 0, 0
    return image


def replayed(path, frames, suffix="", demos=1):
    with h5py.File(path, "w") as file:
        file.create_group("data")
        for number in range(demos):
            demo, steps = file.create_group(f"data/demo_{number + 3}"), np.arange(30.0)[:, None]
            demo["actions"] = np.c_[np.tile(steps / 100, 6), np.where(steps < 15, -1, 1)]
            demo["obs/ee_pos"], demo["obs/ee_ori"] = np.tile(steps / 100, 3), np.tile([np.pi, 0, 0], (30, 1))
            demo["obs/gripper_states"] = np.where(steps < 15, 0.04, 0.01) * [1, -1]
            for camera in ("agentview_rgb", "eye_in_hand_rgb"):
                demo[f"obs/{camera}{suffix}"] = (
                    np.array([jpeg(frame) for frame in frames]) if suffix else frames
                )
    return path


@pytest.mark.parametrize(
    ("down", "across", "suffix"), [(-1, 1, ""), (1, -1, ""), (1, 1, ""), (1, 1, "_jpeg")]
)
def test_a_libero_replay_is_not_shifted_and_is_turned_exactly_once(tmp_path, down, across, suffix):
    frames = [arm_scene(step)[::down, ::across] for step in range(30)]
    replayed(tmp_path / "KITCHEN_SCENE10_open_the_drawer_demo.hdf5", frames, suffix)
    replayed(tmp_path / "KITCHEN_SCENE1_close_it_demo.hdf5", frames, demos=0)
    source = open_source(tmp_path)
    sample = source.sample(0, 4)
    assert (sample.observation.instruction, source.embodiment.action_names[-1]) == (
        "open the drawer",
        "gripper",
    )
    assert sample.observation.state[0] == sample.actions[0, 0] == np.float32(0.04)
    for image in sample.observation.images.values():
        assert np.abs(image - arm_scene(4)[:, ::-1].astype(int)).mean() < 2
    assert source.problems == [
        "KITCHEN_SCENE1_close_it_demo.hdf5 holds no demonstrations, so its task is not trained"
    ]


def test_an_orientation_that_the_motion_does_not_show_is_asked_for(make, tmp_path):
    path = replayed(tmp_path / "lift_demo.hdf5", [make.picture(step)[::-1, ::-1] for step in range(30)])
    source = open_source(path)
    assert "set `orientation`" in source.problems[0]
    assert make.number(source.sample(0, 5).observation.images["agentview_rgb"]) == 5
    stated = open_source(SourceConfig(path=path, orientation="turned"))
    assert stated.problems == []
    assert make.number(stated.sample(0, 5).observation.images["agentview_rgb"][:, ::-1]) == 5
