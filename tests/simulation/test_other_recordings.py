"""Play, the simulated hand, varied scenes and the drawer skills."""

from contextlib import closing

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from thinkworld_episodes import open_source
from thinkworld_simulation import SKILLS, MetaWorldConfig, RecordConfig, record_demonstrations
from thinkworld_simulation.metaworld.demonstrations import Demonstrator

WORLD = MetaWorldConfig(image_size=32, cameras=("main",), antialias=False)


def record(task, episodes=(0,), world=WORLD, **settings):
    config = RecordConfig(tasks=(task,), episodes=max(episodes) + 1, action_noise=0, **settings)
    with closing(Demonstrator(world, config, seed=1000)) as demonstrator:
        return [demonstrator.run(task, episode) for episode in episodes]


def test_play_roams_at_random_and_depends_on_no_other_episode():
    first, second, again = record("drawer-open", (0, 1, 0), play=True)
    np.testing.assert_array_equal(first.pose, again.pose)
    assert first.instruction == again.instruction != second.instruction
    assert np.linalg.norm(first.pose[:, :3] - second.pose[:, :3], axis=1).mean() > 0.05
    steps = np.diff(first.pose[:, :3], axis=0)
    assert (steps.max(0) > 0.01).all() and (steps.min(0) < -0.01).all()


def test_the_hand_moves_as_the_robot_does_and_shows_skin_in_its_place():
    (robot,), (hand,) = record("reach"), record("reach", body="hand", hand_view="robot")
    np.testing.assert_array_equal(robot.pose, hand.pose)

    def blue(demonstration):
        red, _, blue = demonstration.images["main"].astype(int).transpose(3, 0, 1, 2)
        return (blue > red + 60).sum()

    assert blue(robot) > 50 and blue(hand) == 0
    assert (robot.images["main"] != hand.images["main"]).any(-1).mean() < 0.25


def test_a_hand_recording_opens_as_video_with_wrist_poses_alone(tmp_path, monkeypatch):
    monkeypatch.setenv("THINKWORLD_CACHE", str(tmp_path / "cache"))
    config = RecordConfig(tasks=("reach",), episodes=1, body="hand")
    source = open_source(record_demonstrations(tmp_path / "hand", MetaWorldConfig(), config, seed=1000))
    assert source.embodiment.name == "simhand" and source.embodiment.cameras == ("main",)
    assert source.targets == {"future", "wrists"} and source.sample(0, 0).observation.state is None


def test_poses_in_the_cameras_frame_land_on_the_hand_and_the_stated_transform_undoes_them():
    world = WORLD.model_copy(update={"image_size": 64})
    (robot,) = record("pick-place", world=world, body="hand")
    (tracked,) = record("pick-place", world=world, body="hand", hand_frame="camera")
    config = RecordConfig(body="hand", hand_frame="camera")
    matrix = config.to_robot_frame(world)
    np.testing.assert_allclose(
        tracked.pose[:, :3] @ matrix[:3, :3].T + matrix[:3, 3], robot.pose[:, :3], atol=1e-9
    )
    turned, true = (Rotation.from_quat(each.pose[:, 3:]).as_matrix() for each in (tracked, robot))
    np.testing.assert_allclose(matrix[:3, :3] @ turned, true, atol=1e-9)
    assert tracked.state[0, 3] > 0.9 and tracked.state[-1, 3] < 0.6  # The pinch closes on the puck.

    focal = 32 / np.tan(np.radians(config.hand_view.field_of_view) / 2)
    palms = tracked.pose[:, :3] + matrix[:3, :3].T @ (0, -0.01, 0.04)
    for image, (x, y, z) in zip(tracked.images["main"], palms, strict=True):
        red, green, blue = image[int(32 + focal * y / z), int(32 + focal * x / z)].astype(int)
        skin, sleeve = red > 150 and red > blue + 30, green > red + 15
        assert skin or sleeve


def test_shifts_share_a_tasks_episodes_and_skip_where_they_do_not_apply():
    plain, worded = record("door-open", (0, 1), shifts=("none", "task", "semantic"))
    assert (plain.instruction, worded.instruction) == ("open the door", "swing the door wide")
    with pytest.raises(ValueError, match="none of the shifts applies to door-open"):
        RecordConfig(tasks=("door-open",), shifts=("task",))


def test_the_wrist_camera_alone_gives_the_same_pictures():
    (both,) = record("reach", world=WORLD.model_copy(update={"cameras": ("wrist", "main")}))
    (alone,) = record("reach", world=WORLD.model_copy(update={"cameras": ("wrist",)}))
    assert list(alone.images) == ["wrist"]
    np.testing.assert_array_equal(alone.images["wrist"], both.images["wrist"])


@pytest.mark.parametrize("asked", SKILLS)
def test_a_drawer_skill_succeeds_only_by_its_own_motions_in_order(asked):
    """Replays each skill's actions and then waits, so a drawer that rebounds or slides would show."""
    done = {}
    with closing(WORLD.make(asked)) as environment:
        for performed in [*SKILLS, "nothing"]:
            actions = []
            if performed != "nothing":
                with closing(WORLD.make(performed)) as teacher:
                    teacher.reset(np.random.default_rng(1000))
                    while not actions or not teacher.step(actions[-1]):
                        actions.append(teacher.expert_action())
            environment.reset(np.random.default_rng(1000))
            done[performed] = any(map(environment.step, [*actions, *[np.array([0, 0, 0, -1.0])] * 20]))
    # The sequence holds each single skill's motions, so only the reverse has to fail.
    others = set(done) - {asked, "skill-open-close"}
    assert done[asked] and not any(done[performed] for performed in others)
