"""Against LIBERO itself, where it is installed. These take about a minute."""

from contextlib import closing

import numpy as np
import pytest

from thinkworld_simulation import LiberoConfig, libero_tasks
from thinkworld_simulation.libero.tasks import TaskFiles, libero_folder

try:
    libero_folder()
except OSError:
    pytest.skip("LIBERO is not installed", allow_module_level=True)

STOVE = "goal/turn_on_the_stove"


def test_all_forty_tasks_have_their_files_and_the_datasets_wording():
    from libero.libero.benchmark import get_benchmark

    theirs = [t for s in ("spatial", "object", "goal", "10") for t in get_benchmark(f"libero_{s}")().tasks]
    assert [TaskFiles(task, "none").instruction for task in libero_tasks()] == [t.language for t in theirs]
    for task in libero_tasks():
        LiberoConfig().check_episodes(task, 50)


def test_an_episode_after_another_equals_the_usual_loop_on_a_new_simulator():
    actions = np.random.default_rng(0).uniform(-1, 1, (6, 7))
    actions[:, 6] = 1
    task = libero_tasks(["object/0"])[0]
    with closing(LiberoConfig(settling_steps=2).make(task)) as ours:
        for episode in 0, 49:
            ours.reset(np.random.default_rng(episode), episode)
            for action in actions:
                ours.step(action)
        state, pictures, physics = ours.state(), ours.images(), ours._simulator.get_sim_state()

    from libero.libero.benchmark import get_benchmark
    from libero.libero.envs import OffScreenRenderEnv
    from robosuite.utils.transform_utils import quat2axisangle

    suite = get_benchmark("libero_object")()
    file = str(TaskFiles(task, "none").problem)
    with closing(OffScreenRenderEnv(bddl_file_name=file, camera_heights=256, camera_widths=256)) as stock:
        stock.reset()
        stock.set_init_state(suite.get_task_init_states(0)[49])
        for action in [[0] * 6 + [-1]] * 2 + actions.tolist():
            seen = stock.step(action)[0]
        np.testing.assert_allclose(physics, stock.get_sim_state(), atol=1e-9)
        # robosuite draws one 2 ms substep before a step ends, and we draw at its end.
        drawn = stock.env._get_observations(force_update=True)
    rotation = quat2axisangle(seen["robot0_eef_quat"])
    np.testing.assert_allclose(
        state, [*seen["robot0_eef_pos"], *rotation, *seen["robot0_gripper_qpos"]], atol=1e-5
    )
    for name, key in ("image", "agentview_image"), ("image2", "robot0_eye_in_hand_image"):
        np.testing.assert_array_equal(pictures[name], drawn[key][::-1, ::-1])


@pytest.mark.parametrize(("shift", "words", "lit"), [("none", "on", True), ("task", "off", False)])
def test_success_follows_the_instruction(shift, words, lit):
    world = LiberoConfig(shift=shift)
    if why := world.why_not(STOVE):
        pytest.skip(why)
    with closing(world.make(STOVE)) as environment:
        assert environment.instruction == f"turn {words} the stove"
        environment.reset(np.random.default_rng(0), 0)
        first = environment.images()
        assert not environment.step(np.zeros(7))
        environment._simulator.sim.data.set_joint_qpos("flat_stove_1_button", 1.5 if lit else -0.004)
        assert environment.step(np.zeros(7))
        environment.reset(np.random.default_rng(1), 1)
        environment.reset(np.random.default_rng(0), 0)
        np.testing.assert_equal(environment.images(), first)
