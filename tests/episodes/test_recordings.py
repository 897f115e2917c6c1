"""Real recordings, from the folder that THINKWORLD_SAMPLES names."""

import json
import shutil

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from thinkworld_episodes import (
    TARGETS,
    Mixture,
    MixtureConfig,
    SourceConfig,
    inspect_source,
    open_source,
    wrist_paths,
)

WHOLE = MixtureConfig(validation_fraction=0)


@pytest.mark.parametrize(
    ("name", "preset", "episodes", "usable", "frames", "targets"),
    [
        ("lerobot_v30_droid_5hz", "droid", 4, 4, 274, ["future", "wrists", "actions"]),
        ("lerobot_v30_bridge_images", "bridge", 6, 6, 60, ["future", "wrists", "actions"]),
        ("lerobot_v21_g1_mini", "g1", 3, 3, 778, ["future", "actions"]),
        ("lerobot_v30_g1_mini", "g1", 3, 3, 778, ["future", "actions"]),
        ("robocoin_meta_only", "robocoin", 38, 0, 7219, []),
        ("egodex", "egodex", 8, 3, 1568, ["future", "wrists"]),
        ("human_videos", "video", 2, 2, 38, ["future"]),
    ],
)
def test_inspects_and_gives_samples(samples, name, preset, episodes, usable, frames, targets):
    report = inspect_source(samples / name)
    assert (report.embodiment.name, report.episodes, report.usable_episodes) == (preset, episodes, usable)
    assert (report.frames, report.targets) == (frames, targets)
    if not usable:
        with pytest.raises(ValueError, match="no rows"):
            open_source(samples / name)
        return
    sample = Mixture([open_source(samples / name)], WHOLE, seed=0, needs={"future"})[0]
    assert sample.future.shape == sample.observation.images[sample.embodiment.cameras[0]].shape


def test_both_versions_of_g1_give_identical_samples(samples):
    urdf = samples / "urdf/g1/g1_body29_hand14.urdf"
    old, new = (
        Mixture(
            [open_source(SourceConfig(path=samples / name, urdf=urdf))],
            MixtureConfig(),
            seed=0,
            needs=TARGETS,
        )
        for name in ("lerobot_v21_g1_mini", "lerobot_v30_g1_mini")
    )

    def parts(sample):
        seen, poses = sample.observation, sample.wrists and sample.wrists.poses
        return [
            seen.instruction,
            seen.state,
            *seen.history,
            *seen.images.values(),
            sample.future,
            sample.actions,
            poses,
        ]

    assert old.sources[0].problems == []
    for position in range(12):
        np.testing.assert_equal(parts(old[position]), parts(new[position]))


def test_the_panda_chain_gives_droids_recorded_poses(samples, tmp_path):
    root = shutil.copytree(
        samples / "lerobot_v30_droid_5hz", tmp_path / "joints", copy_function=shutil.copyfile
    )
    info = json.loads((root / "meta/info.json").read_text())
    del info["features"]["observation.state.cartesian_position"]
    (root / "meta/info.json").write_text(json.dumps(info))
    computed, recorded = (
        np.concatenate(
            [path.poses[:, 0] for path in wrist_paths([open_source(folder)], WHOLE, count=200, seed=0)]
        )
        for folder in (root, samples / "lerobot_v30_droid_5hz")
    )
    assert np.abs(computed[:, :3] - recorded[:, :3]).max() < 1e-5
    assert (
        Rotation.from_quat(computed[:, 3:]) * Rotation.from_quat(recorded[:, 3:]).inv()
    ).magnitude().max() < 1e-5


@pytest.mark.parametrize(
    ("preset", "urdf", "width", "link", "root"),
    [
        ("yam", "yam/yam.urdf", 14, "gripper", "base"),
        ("so101", "so101/so101_new_calib.urdf", 6, "gripper_link", "base_link"),
    ],
)
def test_presets_fit_their_makers_models(samples, make, tmp_path, preset, urdf, width, link, root):
    from pytransform3d.urdf import UrdfTransformManager

    from thinkworld_episodes.embodiments.profile import load_profiles

    state = np.linspace(0.1, 0.8, width)
    make.lerobot(tmp_path, lengths=[12], columns={"observation.state": state, "action": state})
    config = SourceConfig(path=tmp_path, embodiment=preset, urdf=samples / "urdf" / urdf, joint_unit="rad")
    pose = open_source(config).sample(0, 0).wrists.poses[0, 0]
    robot = UrdfTransformManager()
    robot.load_urdf((samples / "urdf" / urdf).read_text())
    for joint, angle in zip(load_profiles(preset)[0].arms[0].joints, state, strict=False):
        robot.set_joint(joint, angle)
    expected = robot.get_transform(link, root)
    np.testing.assert_allclose(pose[:3], expected[:3, 3], atol=1e-6)
    np.testing.assert_allclose(Rotation.from_quat(pose[3:]).as_matrix(), expected[:3, :3], atol=1e-6)


def test_egodex_left_hands_are_on_the_actors_left(samples):
    for path in wrist_paths([open_source(samples / "egodex")], WHOLE, count=30, seed=0):
        left, right = path.poses[0, :, :3]
        assert (left - right) @ np.cross(path.up, path.forward) > 0
