"""Each known way to get a LIBERO score wrong, on a fake of it."""

import os
import sys
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from thinkworld_episodes import Embodiment, LeRobotWriter, SourceConfig, open_source
from thinkworld_simulation import SHIFTS, LiberoConfig, evaluate, libero_tasks, run_benchmark
from thinkworld_simulation.libero.start_states import read_start_states

pytestmark = pytest.mark.usefixtures("fake_libero")
POSE = ("x", "y", "z", "rx", "ry", "rz")
STOVE = "goal/turn_on_the_stove"
BODY = Embodiment(
    name="libero",
    setup="a single Franka arm",
    control="delta end-effector",
    cameras=("front", "hand"),
    wrist_cameras=("hand",),
    state_names=(*POSE, "left_finger", "right_finger"),
    action_names=(*POSE, "gripper"),
    fps=20,
)


def run(changes=(), *, shift="none", task=STOVE, episodes=1, grip=(1, 1), seed=0, **options):
    """What a motionless policy saw, and the simulator that it drove."""
    world = LiberoConfig.for_embodiment(BODY.model_copy(update=dict(changes)), **{"max_steps": 2} | options)
    seen, chunk = [], [[0] * 6 + [effort] for effort in (*grip, *grip)]
    policy = SimpleNamespace(reset=lambda: None, infer=lambda observation: seen.append(observation) or chunk)
    evaluate(lambda: policy, world.shifted(shift), tasks=[task], episodes=episodes, seed=seed)
    return seen, sys.modules["libero.libero.envs"].BUILT[-1]


@pytest.mark.parametrize(
    ("shift", "folder", "start", "instruction"),
    [
        ("none", "libero_goal", 0, "turn on the stove"),
        ("object", "libero_goal_object", 100, "turn on the stove"),
        ("position", "libero_goal_swap", 200, "turn on the stove"),
        ("semantic", "libero_goal_lan", 300, "kindly do the cook\u2019s job"),
        ("task", "libero_goal_task", 400, "do the opposite"),
    ],
)
def test_scene_start_and_instruction_are_the_shifts_own(shift, folder, start, instruction):
    (seen,), simulator = run(shift=shift)
    assert simulator.file.endswith(f"{folder}{os.sep}turn_on_the_stove.bddl")
    assert (seen.state[0], seen.instruction) == (start, instruction)


def test_an_instruction_has_no_scene_name():
    assert run(task="long/KITCHEN_SCENE10_close_the_oven")[0][0].instruction == "close the oven"


def test_pictures_are_turned_and_named_as_in_training_and_drawn_only_to_replan(capsys):
    seen, simulator = run(max_steps=6)
    for name, brightness in ("front", 100), ("hand", 200):
        assert np.argwhere(seen[0].images[name][..., 0] == brightness).tolist() == [[255, 254]]
    assert simulator.drawn == 2 * 3 and not simulator.options["use_camera_obs"]
    assert capsys.readouterr().out == ""
    (original,), _ = run({"cameras": ("agentview_rgb",), "wrist_cameras": ()})
    assert {name: image.shape for name, image in original.images.items()} == {"agentview_rgb": (128, 128, 3)}


def test_the_rotation_passes_half_a_turn_without_a_jump():
    np.testing.assert_allclose(run()[0][0].state, [0, 0, 0, 3.2, 0, 0, 0.04, -0.03], atol=1e-6)


@pytest.mark.parametrize(("name", "open_close"), [("gripper", (-1, 1)), ("gripper_open", (1, 0))])
def test_ten_settling_steps_with_an_open_hand_then_the_declared_gripper(name, open_close):
    _, simulator = run({"action_names": (*POSE, name)}, grip=open_close)
    assert simulator.commands == [[0] * 6 + [-1]] * 11 + [[0] * 6 + [1]]
    assert not simulator.robots[0].gripper.current_action.any()


@pytest.mark.parametrize("preset", [None, "libero"])
@pytest.mark.parametrize(
    ("wrist", "fps", "opens", "closes"),
    [("image2", 10, -1, 1), ("wrist_image", 10, -1, 1), ("wrist_image", 20, 1, 0)],
    ids=["lerobot/libero", "lerobot/libero_goal_image", "IPEC-COMMUNITY/libero_goal"],
)
def test_a_datasets_own_actions_open_and_close_the_simulators_gripper(
    tmp_path, preset, wrist, fps, opens, closes
):
    closed = np.arange(24) >= 12
    state, actions = np.tile([0, 0, 1, 3.1, 0, 0, 0.04, -0.04], (24, 1)), np.zeros((24, 7))
    state[:, 0], state[closed, 6:] = np.linspace(0, 0.1, 24), (0.005, -0.005)
    actions[:, 0], actions[:, 6] = 0.1, np.where(closed, closes, opens)
    images = np.broadcast_to(np.arange(50, 242, 8, np.uint8)[:, None, None, None], (24, 256, 256, 3))
    names = ["x", "y", "z", "roll", "pitch", "yaw", "gripper"]
    with LeRobotWriter(
        tmp_path / "data",
        fps=fps,
        robot_type="franka" if closes == 0 else "panda",
        cameras=["image", wrist],
        state_names=[*names, "gripper"],
        action_names=names,
    ) as writer:
        writer.add_episode(images={"image": images, wrist: images}, state=state, actions=actions, task="turn")
    source = open_source(SourceConfig(path=tmp_path / "data", embodiment=preset))
    chunk = source.sample(0, 0).actions
    policy = SimpleNamespace(reset=dict, infer=lambda _: chunk)
    world = LiberoConfig.for_embodiment(source.embodiment, max_steps=20, image_size=16)
    evaluate(lambda: policy, world, tasks=[STOVE], episodes=1, seed=0, execute_steps=20)
    commands = sys.modules["libero.libero.envs"].BUILT[-1].commands[world.settling_steps :]
    assert [command[-1] for command in commands] == [-1] * 12 + [1] * 8
    assert (world.fps, world.wrist_camera) == (20, wrist)


def test_a_policy_trained_under_the_wrong_gripper_convention_gets_no_score():
    with pytest.raises(ValueError, match="would be inverted"):
        run({"action_names": (*POSE, "gripper_open")}, grip=(-1, 1))


@pytest.mark.parametrize(("fps", "times"), [(20, [0, 0.1, 0.2]), (10, [0, 0.2, 0.4])])
def test_the_clock_runs_as_in_training_and_the_simulator_at_20_hz(fps, times):
    seen, simulator = run({"fps": fps}, max_steps=6)
    assert [observation.time for observation in seen] == times
    assert (simulator.options["control_freq"], len(simulator.commands)) == (20, 16)


@pytest.mark.parametrize(("listed", "shown"), [("", None), ("-1", None), ("GPU-8f", None), ("2,3", "2,3")])
def test_robosuite_sees_only_gpu_lists_that_it_can_parse(monkeypatch, listed, shown):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", listed)
    assert run()[1].gpus == shown
    assert os.environ["CUDA_VISIBLE_DEVICES"] == listed


def test_step_caps():
    for suite, cap in {"spatial": 220, "object": 280, "goal": 300, "long": 520}.items():
        _, simulator = run(task=libero_tasks([suite])[0], max_steps=None, image_size=16)
        assert len(simulator.commands) == 10 + cap


def test_furniture_follows_the_seed_and_leaves_numpys_generator_alone():
    np.random.seed(3)
    first, again, other = (run(episodes=2, seed=seed)[1].furniture for seed in (0, 0, 1))
    assert first == again and len({*first, *other}) == 4
    assert np.random.random() == np.random.RandomState(3).random_sample()


@pytest.mark.parametrize("workers", [1, 2])
def test_every_start_state_is_used_once_whatever_the_workers(workers):
    # Built from built-ins, because a worker cannot import this file. `max` gives the first of equals.
    rising = partial(SimpleNamespace, reset=dict, infer=partial(max, [[0, 0, 1, 0, 0, 0, 0]], key=bool))
    rollouts, world = [], LiberoConfig(image_size=16)
    evaluate(rising, world, tasks=[STOVE], episodes=50, seed=0, workers=workers, on_episode=rollouts.append)
    assert [rollout.steps for rollout in rollouts] == list(range(1, 51))
    with pytest.raises(ValueError, match="50 start states"):
        evaluate(rising, world, tasks=[STOVE], episodes=51, seed=0)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"action_names": (*POSE, "grip")}, "its actions"),
        ({"state_names": ("x", "y", "z", "qx", "qy", "qz", "qw", "gripper")}, "its state"),
        ({"control": "absolute end-effector"}, "its control"),
        ({"wrist_cameras": ()}, "its cameras"),
        ({"cameras": ("front", "side", "hand")}, "its cameras"),
    ],
)
def test_another_body_is_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        run(changes)


@pytest.mark.parametrize("version", ["3.4.0", "3.30.0", "2.3.7"])
def test_another_mujoco_is_refused(monkeypatch, version):
    monkeypatch.setattr("importlib.metadata.version", lambda name: version)
    with pytest.raises(ValueError, match=rf"{version}.*mujoco==3\.3"):
        run()


def test_unusable_suites_are_refused_alone_and_left_out_of_all(fake_libero):
    still = partial(SimpleNamespace, reset=dict, infer=lambda _: np.zeros((2, 7)))
    call = partial(run_benchmark, still, LiberoConfig(max_steps=1), tasks=[STOVE], episodes=1, seed=0)
    with pytest.raises(ValueError, match="lacks start states for the _env suites"):
        call(shifts=["environment"])
    problems = fake_libero / "bddl_files"
    (problems / "libero_goal_lan/turn_on_the_stove.bddl").write_text("(:language use the AKITA thing)")
    result = call(shifts=SHIFTS[1:])
    assert list(result.shifts) == ["object", "position", "task"]
    assert "unshifted instruction" in result.left_out["semantic"][STOVE]
    assert result.table().splitlines()[1].split()[3:] == ["0.0", "0.0", "-", "0.0", "-", "0.0"]
    assert result.mujoco_version == "3.3.0"


def test_states_of_another_scene_are_refused(fake_libero, save_states):
    save_states(fake_libero / "init_files/libero_goal/turn_on_the_stove.pruned_init", np.zeros((50, 3)))
    with pytest.raises(ValueError, match="3 numbers, but its scene has 2"):
        run()


def test_task_names():
    assert libero_tasks(["Goal/1", "libero_goal/turn_on_the_stove"]) == ["goal/open_the_drawer", STOVE]
    assert libero_tasks(["libero_10"]) == libero_tasks(["long"]) == libero_tasks()[-1:]
    with pytest.raises(ValueError, match=STOVE):
        libero_tasks(["turn_on_the_stove"])
    with pytest.raises(ValueError, match="twice"):
        LiberoConfig().check_tasks(libero_tasks(["goal", "goal/0"]))


def test_start_states_come_back_as_saved(tmp_path, save_states):
    @settings(derandomize=True, max_examples=20, deadline=None)
    @given(
        st.integers(1, 5), st.sampled_from(["<f8", ">f8", "<f4"]), st.sampled_from("CF"), st.integers(2, 4)
    )
    def check(rows, kind, order, protocol):
        states = np.asarray(np.random.default_rng(rows).normal(size=(rows, 3)), kind, order=order)
        save_states(tmp_path / "a.pruned_init", states, protocol)
        np.savez_compressed(tmp_path / "a.npz", states=states)
        for name in "a.pruned_init", "a.npz":
            np.testing.assert_array_equal(read_start_states(tmp_path / name), states)

    check()


def test_a_file_that_holds_anything_else_is_refused_unexecuted(tmp_path, save_states):
    class Call:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    for content in Call(), np.array([[None]]), np.full((2, 2), np.nan), [1.0]:
        save_states(tmp_path / "a", content)
        with pytest.raises(ValueError, match="cannot read the start states"):
            read_start_states(tmp_path / "a")
    assert not (tmp_path / "made").exists()
