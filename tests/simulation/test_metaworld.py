import pickle
from contextlib import closing

import numpy as np
import pytest

from thinkworld_simulation import DEMO_TASKS, GRASP_TASKS, INSTRUCTIONS, MetaWorldConfig, RecordConfig

WORLD = MetaWorldConfig()


def demonstrate(environment, seed):
    environment.reset(np.random.default_rng(seed))
    states = [environment.state()]
    for _ in range(60):
        success = environment.step(environment.expert_action())
        states.append(environment.state())
        if success:
            break
    return success, np.stack(states)


@pytest.fixture(scope="module")
def push():
    with closing(WORLD.make("push")) as environment:
        yield environment


def test_every_task_has_its_own_instruction(push):
    from metaworld.env_dict import ALL_V3_ENVIRONMENTS

    assert {f"{task}-v3" for task in INSTRUCTIONS} == set(ALL_V3_ENVIRONMENTS)
    assert len(set(INSTRUCTIONS.values())) == 50


@pytest.mark.parametrize("task", [*DEMO_TASKS, *GRASP_TASKS])
def test_the_expert_succeeds_whatever_came_before(task):
    with closing(WORLD.make(task)) as environment:
        first, other, again = (demonstrate(environment, seed) for seed in (1000, 1002, 1000))
    assert first[0] and other[0]
    np.testing.assert_array_equal(first[1], again[1])
    assert not np.array_equal(first[1], other[1])


def test_physics_and_success_are_stock_meta_world(push):
    from metaworld.env_dict import ALL_V3_ENVIRONMENTS
    from metaworld.types import Task

    push.reset(np.random.default_rng(1000))
    stock = ALL_V3_ENVIRONMENTS["push-v3"]()
    scene = {
        "env_cls": type(stock),
        "rand_vec": push._simulator._last_rand_vec,
        "partially_observable": False,
    }
    stock.set_task(Task("push-v3", pickle.dumps(scene)))
    stock.reset()
    # As our reset does. It moves the solver's starting guess, and contacts amplify the last bit.
    stock.set_state(stock.data.qpos, stock.data.qvel)
    successes = []
    for _ in range(25):
        push.images()
        action = push.expert_action()
        steps = [stock.step(action) for _ in range(4)]
        successes.append(push.step(action))
        assert successes[-1] == any(step[-1]["success"] for step in steps)
        np.testing.assert_array_equal(push.state(), steps[-1][0][:4].astype(np.float32))
    assert any(successes) and not successes[0]


def test_scenes_are_new_and_their_markers_are_seen_where_they_are(push):
    goals, columns = [], []
    for seed in range(1000, 1060):
        push.reset(np.random.default_rng(seed))
        goals.append(push._simulator._target_pos.copy())
        markers = []
        for picture in push.images().values():
            red, green, _ = np.moveaxis(picture.astype(int), -1, 0)
            markers.append(np.nonzero((green > red + 40) & (green > picture[..., 2].astype(int) + 40))[1])
        assert all(len(marker) for marker in markers)
        columns.append([marker.mean() for marker in markers])
    goals, columns = np.array(goals), np.array(columns)
    assert len(np.unique(goals, axis=0)) == 60
    assert np.corrcoef(goals[:, 1], columns[:, 0])[0, 1] > 0.5
    assert np.corrcoef(goals[:, 0], columns[:, 1])[0, 1] > 0.95


def test_filming_and_other_environments_leave_the_pictures_alone(push):
    push.reset(np.random.default_rng(1000))
    before = push.images()
    assert push.video_frame().shape == (256, 256, 3)
    with closing(MetaWorldConfig(cameras=("main",), show_arm=True).make("push")) as other:
        other.reset(np.random.default_rng(1000))
        with_arm = other.images()
    assert list(with_arm) == ["main"]
    assert 0.01 < (with_arm["main"] != before["main"]).any(axis=-1).mean() < 0.5
    np.testing.assert_equal(push.images(), before)


def test_the_pose_is_xyzw_with_the_fingers_down(push):
    from scipy.spatial.transform import Rotation

    push.reset(np.random.default_rng(1000))
    np.testing.assert_allclose(push.pose()[:3], push.state()[:3], atol=1e-3)
    np.testing.assert_allclose(Rotation.from_quat(push.pose()[3:]).apply([1, 0, 0]), [0, 0, -1], atol=0.05)


def test_a_stored_config_comes_back_unless_it_is_newer():
    world = MetaWorldConfig(image_size=96, cameras=("main",))
    assert MetaWorldConfig.model_validate_json(world.model_dump_json()) == world
    with pytest.raises(ValueError, match="version"):
        MetaWorldConfig.model_validate(world.model_dump() | {"version": 2})


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"tasks": ["drawer_open"]}, "try drawer-open"),
        ({"tasks": ["reach", "reach"]}, "twice"),
        ({"tasks": []}, "list of names"),
        ({"tasks": ["reach"], "episodes_by_task": {"push": 3}}, "push"),
    ],
)
def test_bad_tasks_are_explained(fields, message):
    with pytest.raises(ValueError, match=message):
        RecordConfig(**fields)


@pytest.mark.parametrize(
    ("fields", "counts"),
    [
        ({}, [120, 20]),
        ({"episodes": 2}, [2, 2]),
        ({"episodes": 2, "episodes_by_task": {"hammer": 5}}, [2, 5]),
    ],
)
def test_episode_counts(fields, counts):
    assert list(RecordConfig(tasks=("reach", "hammer"), **fields).counts.values()) == counts
