"""State and actions that lie in several columns, or that GR00T's modality.json slices."""

import json

import numpy as np
import pytest

from thinkworld_episodes import SourceConfig, open_source, write_embodiment

STATE = "observation.state"


def dataset(make, root, columns, **more):
    return make.lerobot(root, "v2.1", lengths=[12], columns=columns, **more)


@pytest.mark.parametrize(
    ("actions", "hands"),
    [
        ({"action.joints": 6, "action.gripper": 1}, 1),
        ({"action.joint_position": 7, "action.cartesian_position": 6, "action.gripper": 1}, 1),
        ({"actions.left_arm": 7, "actions.right_arm": 7}, 2),
        ({"action_joints": 14}, 2),
    ],
)
def test_split_columns_are_joined(make, tmp_path, actions, hands):
    values = np.split(np.arange(sum(actions.values())), np.cumsum(list(actions.values()))[:-1])
    columns = {
        "state.joints": [1, 2],
        "state.gripper": [3],
        "action.is_pad": [0],
        "observation.last_action": [9],
    }
    source = open_source(dataset(make, tmp_path, columns | dict(zip(actions, values, strict=True))))
    sample = source.sample(0, 0)
    assert (sample.observation.state.tolist(), sample.actions[0].tolist()) == (
        [1, 2, 3],
        np.hstack(values).tolist(),
    )
    assert sample.embodiment.state_names == ("state.joints_0", "state.joints_1", "state.gripper")
    assert (sample.embodiment.hands, "two arms" in sample.embodiment.setup) == (hands, hands == 2)


@pytest.mark.parametrize(("width", "setup"), [(7, "a single robot arm"), (21, "a robot")])
def test_a_robot_without_actions_is_not_given_two_arms(make, tmp_path, width, setup):
    assert open_source(dataset(make, tmp_path, {STATE: [0] * width})).embodiment.setup == setup


def test_action_columns_beside_the_usual_one_are_named(make, tmp_path):
    source = open_source(dataset(make, tmp_path, {"action": [0] * 6, "action.gripper": [1]}))
    assert "to command action.gripper too" in source.problems[0]


MODALITY = {
    "state": {"gripper": {"start": 4, "end": 5}, "arm": {"start": 0, "end": 2, "dtype": "float32"}},
    "action": {
        "arm": {"start": 1, "end": 3, "absolute": False},
        "gripper": {"start": 0, "end": 1, "original_key": "grip"},
    },
    "video": {"ego_view": {"original_key": "observation.images.webcam"}, "wrist": {}},
    "annotation": {"human.validity": {}, "human.action.task_description": {}},
}


@pytest.fixture
def groot(make, tmp_path):
    columns = {STATE: range(5), "action": [5, 6, 7], "grip": [8]}
    columns |= {"annotation.human.validity": [0], "annotation.human.action.task_description": [1]}
    root = dataset(
        make, tmp_path / "set", columns, cameras=["spare", "webcam", "wrist"], tasks=["valid", "pour"]
    )
    make.edit_info(root, STATE, dtype="object", names=[f"motor_{i}" for i in range(5)])
    (root / "meta/modality.json").write_text(json.dumps(MODALITY))
    return root


def test_modality_names_cameras_slices_columns_and_chooses_the_instruction(make, groot, tmp_path):
    source = open_source(groot)
    sample = source.sample(0, 3)
    seen, embodiment = sample.observation, sample.embodiment
    assert {name: make.number(image) for name, image in seen.images.items()} == {
        "ego_view": 1003,
        "wrist": 2003,
    }
    assert (seen.state.tolist(), sample.actions[0].tolist(), seen.instruction) == (
        [0, 1, 4],
        [6, 7, 8],
        "pour",
    )
    assert embodiment.state_names == embodiment.action_names == ("arm_0", "arm_1", "gripper")
    assert (embodiment.hands, source.problems) == (1, [])
    started = open_source(SourceConfig(path=groot, embodiment=write_embodiment(groot, tmp_path / "arm.toml")))
    assert (started.embodiment, started.identity()) == (embodiment, source.identity())


def test_a_recipe_may_still_use_the_stored_camera_names(make, groot):
    images = (
        open_source(SourceConfig(path=groot, cameras=["webcam", "spare"])).sample(0, 3).observation.images
    )
    assert {name: make.number(image) for name, image in images.items()} == {"webcam": 1003, "spare": 3}


@pytest.mark.parametrize(
    ("state", "cause"),
    [
        ({"start": 0, "end": 9}, "that column has 5 channels"),
        ({"start": 0, "end": 1, "original_key": "joints"}, "does not declare"),
        ({"start": 0}, "state.arm.end"),
    ],
)
def test_a_modality_file_that_does_not_fit_is_named(groot, state, cause):
    (groot / "meta/modality.json").write_text(json.dumps(MODALITY | {"state": {"arm": state}}))
    source = open_source(groot)
    assert (cause in source.problems[0], len(source.embodiment.state_names)) == (True, 5)
