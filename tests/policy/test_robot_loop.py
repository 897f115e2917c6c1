"""The loop under a fake clock: no test here waits or measures."""

import math
import re
import runpy
import threading
from concurrent.futures import Future
from contextlib import nullcontext
from itertools import cycle
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from thinkworld_episodes import ActionChannel, Embodiment, InputError, Observation, Scale, Statistics
from thinkworld_policy import Policy, save_model
from thinkworld_policy.serving import EpisodeReport, ServerConfig, run_episode, serve

ROOT = Path(__file__).parents[2]


class Clock:
    now = 0.0

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds


class Counter:
    """A robot whose state counts its actions, in a buffer that it reuses."""

    action_names = ("step", "call")

    def __init__(self, clock, done_at=None):
        self.clock, self.done_at, self.state = clock, done_at, np.zeros(1)
        self.actions, self.times = [], []

    def observe(self):
        return Observation({}, "Count.", self.state)

    def act(self, action):
        self.actions.append(action.tolist()), self.times.append(self.clock.now)
        self.state += 1
        return len(self.actions) == self.done_at


class Oracle:
    """Each action names the step that it is meant for, and the call that planned it."""

    def __init__(self, clock, steps=8, seconds=0.0):
        self.clock, self.seconds, self.calls, self.resets = clock, seconds, [], 0
        self.embodiment = Embodiment(
            name="counter", setup="", cameras=("a",), action_names=Counter.action_names, fps=steps
        )

    def reset(self):
        self.resets += 1

    def infer(self, observation, *, remaining=None, committed=0):
        self.clock.now += self.seconds
        self.calls.append((observation.time, remaining, committed))
        return np.float32([[observation.state[0] + i, len(self.calls)] for i in range(self.embodiment.steps)])


class Slow:
    """An executor whose calls finish after the robot has taken the given numbers of actions."""

    def __init__(self, robot, delays):
        self.robot, self.delays = robot, cycle(delays)

    def submit(self, function, *arguments, **options):
        robot, ready = self.robot, len(self.robot.actions) + next(self.delays)

        class Call(Future):
            def done(self):
                return len(robot.actions) >= ready

            def result(self):
                robot.clock.now += max(0, ready - len(robot.actions)) / 8
                return function(*arguments, **options)

            def exception(self):
                return None

        return Call()


def drive(delays=None, steps=8, seconds=0.0, **options):
    clock = Clock()
    policy, robot = Oracle(clock, steps, seconds), Counter(clock)
    if delays:
        options |= {"asynchronous": True, "executor": Slow(robot, delays)}
    return policy, robot, run_episode(policy, robot, clock=clock, **options)


def test_half_a_chunk_runs_at_the_set_rate_and_time_stays_the_demonstrations():
    policy, robot, report = drive(max_steps=10, rate=4)
    assert robot.actions == [[step, 1 + step // 4] for step in range(10)]
    assert robot.times == [step / 4 for step in range(10)]
    assert [call[:2] for call in policy.calls] == [(0, None), (0.5, None), (1, None)]
    assert (report, policy.resets) == (EpisodeReport(steps=10, calls=3, late=0, done=False), 1)


def test_a_slow_call_is_not_followed_by_a_burst():
    _, robot, report = drive(seconds=1, max_steps=9)
    assert np.diff(robot.times).tolist() == [0.125, 0.125, 0.125, 1.125] * 2
    assert report.late == 2


def test_asynchronous_calls_leave_no_gap_and_commit_what_the_last_ones_took():
    policy, robot, report = drive([2, 3, 1], max_steps=18)
    assert [call for _, call in robot.actions] == [1] * 6 + [2] * 5 + [3] * 2 + [4] * 5
    assert set(np.diff(robot.times)) == {0.125} and report.late == 0
    assert [committed for *_, committed in policy.calls] == [0, 0, 2, 3]
    assert policy.calls[2][1].tolist() == [[8, 2], [9, 2], [10, 2], [11, 2]]


def test_the_first_call_sets_the_first_commitment():
    assert drive([3], seconds=0.3, max_steps=8)[0].calls[1][2] == 3
    assert drive([3], seconds=60, max_steps=8)[0].calls[1][2] == 4


def test_the_robot_waits_when_the_chunk_runs_out():
    _, robot, report = drive([6], max_steps=10)
    assert robot.actions == [[step, 1 + step // 8] for step in range(10)]
    assert report.late == 1


@settings(derandomize=True, max_examples=80, deadline=None, database=None)
@given(
    st.lists(st.integers(0, 12), min_size=1, max_size=5), st.integers(1, 9), st.sampled_from([8, math.inf])
)
def test_whatever_the_delays_no_action_is_skipped_or_repeated(delays, steps, rate):
    policy, robot, _ = drive(delays, steps, max_steps=30, rate=rate)
    assert [step for step, _ in robot.actions] == list(range(30))
    for time, remaining, committed in policy.calls[1:]:
        first = round(time * steps)
        assert remaining[:, 0].tolist() == list(range(first, first + len(remaining)))
        assert 0 <= committed <= len(remaining)


@pytest.mark.parametrize("fails", [False, True])
def test_the_robot_moves_during_a_real_call_which_ends_before_the_next_episode(fails):
    clock, moved, events = Clock(), threading.Event(), []
    policy, robot = Oracle(clock), Counter(clock, done_at=7)
    infer, act = policy.infer, robot.act

    def slow_infer(observation, **options):
        if options:
            events.append(moved.wait(120))
        return infer(observation, **options)

    def watched_act(action):
        if done := act(action):
            if fails:
                raise KeyboardInterrupt
            moved.set()
        return done

    policy.infer, policy.reset, robot.act = slow_infer, lambda: events.append("reset"), watched_act
    if fails:
        with pytest.raises(KeyboardInterrupt):
            run_episode(policy, robot, asynchronous=True, clock=clock)
        assert events == ["reset"]
        moved.set()
    else:
        assert run_episode(policy, robot, asynchronous=True, clock=clock).done
    run_episode(policy, Counter(clock), max_steps=1, clock=clock)
    assert events == ["reset", True, "reset"]


@pytest.mark.parametrize(
    ("result", "done"),
    [
        (True, True),
        (np.True_, True),
        (False, False),
        (None, False),
        (1, False),
        ("ok", False),
        ({"a": 1}, False),
        (np.ones(2), False),
    ],
)
def test_only_true_ends_the_episode(result, done):
    clock = Clock()
    robot = Counter(clock)
    robot.act = lambda _: result
    report = run_episode(Oracle(clock), robot, max_steps=3, clock=clock)
    assert (report.done, report.steps) == (done, 1 if done else 3)


@pytest.mark.parametrize("delays", [None, [1]])
@pytest.mark.parametrize("execute_steps", [1, 3, 8])
def test_the_number_of_executed_steps_can_be_set(execute_steps, delays):
    policy, robot, _ = drive(delays, max_steps=18, execute_steps=execute_steps)
    assert [step for step, _ in robot.actions] == list(range(18))
    asked = [8 * time for time, *_ in policy.calls]
    assert asked == list(range(0, 18, execute_steps))[: len(asked)] and len(asked) >= 17 // execute_steps


def test_channels_are_matched_by_name():
    clock = Clock()
    robot = Counter(clock)
    robot.action_names = ("call", "step")
    run_episode(Oracle(clock), robot, max_steps=3, clock=clock)
    assert robot.actions == [[1, 0], [1, 1], [1, 2]]
    robot.action_names = ("step", "grip")
    with pytest.raises(ValueError, match="takes the actions"):
        run_episode(Oracle(clock), robot, clock=clock)


@pytest.mark.parametrize("chunk", [np.full((8, 2), np.nan), np.zeros((8, 3)), np.zeros((1, 2))])
def test_a_bad_chunk_never_reaches_the_robot(chunk):
    clock = Clock()
    policy, robot = Oracle(clock), Counter(clock)
    policy.infer = lambda _: chunk
    with pytest.raises(ValueError, match="must be finite"):
        run_episode(policy, robot, clock=clock)
    assert not robot.actions


@pytest.mark.parametrize("options", [{"rate": 0}, {"rate": math.nan}, {"max_steps": 0}])
def test_bad_settings_are_refused(options):
    with pytest.raises(ValueError, match="must be positive"):
        drive(**options)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"execute_steps": 0}, "give 1 to 8"),
        ({"execute_steps": 9}, "give 1 to 8"),
        ({"max_move": 0}, "must be positive"),
        ({"max_move": math.nan}, "must be positive"),
        ({"max_move": {"wrist": 1}}, "the actions are"),
        ({"max_move": 1}, "positions or deltas"),
        ({"instruction": "Go."}, "its own instruction"),
    ],
)
def test_settings_that_cannot_be_followed_are_refused(options, cause):
    with pytest.raises(InputError, match=cause):
        drive(max_steps=1, **options)


class Follower:
    """Has the methods of LeRobot's SO-101, with its joints in another order than the checkpoint's."""

    def __init__(self, **config):
        self.config, self.sent = SimpleNamespace(**config), []
        self.positions = {"gripper.pos": 10.0, "elbow.pos": -20.0}
        self.action_features = dict.fromkeys(self.positions, float)
        self.cameras = {"front": np.zeros((8, 8, 3), np.uint8)}

    def get_observation(self):
        return self.positions | self.cameras | {"front_depth": np.zeros((8, 8, 1)), "load": 0.5}

    def send_action(self, action):
        self.sent.append([action["elbow.pos"], action["gripper.pos"]])
        self.positions |= action
        return action


def follow(robot, target=(30, 11), steps=3, embodiment=None, channels=(), **options):
    """Runs a policy that always asks for `target`, and gives the observations that it got."""
    names, seen = ("elbow.pos", "gripper.pos"), []
    fields = {"cameras": ("front",), "state_names": names, "action_names": names, "control": "absolute joint"}
    policy = SimpleNamespace(
        embodiment=Embodiment(name="so101", setup="", fps=4, **fields | (embodiment or {})),
        action_channels=channels,
        reset=lambda: None,
        infer=lambda observation: seen.append(observation) or np.resize(np.float32(target), (4, 2)),
    )
    run_episode(policy, robot, max_steps=steps, clock=Clock(), **{"instruction": "Go."} | options)
    return seen


@pytest.mark.parametrize(
    ("names", "keys"),
    [
        (("elbow.pos", "gripper.pos"), {}),
        (("elbow", "gripper"), {}),
        (("motor_0", "motor_1"), {"motor_0": "elbow.pos", "motor_1": "gripper"}),
    ],
)
def test_a_lerobot_robot_is_taken_as_it_is(names, keys):
    robot = Follower()
    seen = follow(robot, embodiment={"state_names": names, "action_names": names}, robot_keys=keys)
    assert robot.sent == [[30, 11]] * 3
    assert [observation.state.tolist() for observation in seen] == [[-20, 10], [30, 11]]
    assert (list(seen[0].images), seen[0].instruction) == (["front"], "Go.")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"instruction": None}, "instruction="),
        ({"embodiment": {"state_names": ("main_elbow",)}}, "robot_keys"),
        ({"embodiment": {"action_names": ("elbow.pos",)}}, "takes the actions"),
        ({"embodiment": {"cameras": ("top",)}}, "cameras"),
        ({"robot_keys": {"knee": "elbow.pos"}}, "has only"),
        ({"robot_keys": {"gripper.pos": "elbow.pos"}}, "its own key"),
    ],
)
def test_a_lerobot_robot_that_does_not_fit_is_refused(options, cause):
    robot = Follower()
    with pytest.raises(InputError, match=cause):
        follow(robot, **options)
    assert not robot.sent


def test_a_wrist_camera_may_be_absent_but_not_misnamed():
    robot, embodiment = Follower(), {"cameras": ("front", "wrist"), "wrist_cameras": ("wrist",)}
    assert list(follow(robot, embodiment=embodiment)[0].images) == ["front"]
    robot.cameras["hand"] = robot.cameras["front"]
    with pytest.raises(InputError, match="cameras"):
        follow(robot, embodiment=embodiment)
    seen = follow(robot, embodiment=embodiment, robot_keys={"wrist": "hand"})
    assert list(seen[0].images) == ["front", "wrist"]


@pytest.mark.parametrize(
    ("config", "fits"),
    [
        ({"use_degrees": True}, {"deg"}),
        ({"use_degrees": False}, {"normalized"}),
        ({"use_degrees": False, "type": "yam_follower"}, {"rad"}),
        (
            {
                "left_arm_config": SimpleNamespace(use_degrees=True),
                "right_arm_config": SimpleNamespace(use_degrees=False),
            },
            set(),
        ),
        ({}, {"deg", "normalized", "rad", "ticks", "legacy_deg"}),
    ],
)
def test_a_robot_set_to_another_unit_is_refused(config, fits):
    for unit in (None, "deg", "normalized", "rad", "ticks", "legacy_deg"):
        robot, accepted = Follower(**config), unit is None or unit in fits
        with nullcontext() if accepted else pytest.raises(InputError, match="was trained in"):
            follow(robot, embodiment={"joint_unit": unit})
        assert bool(robot.sent) == accepted


@pytest.mark.parametrize(
    ("control", "max_move", "sent"),
    [
        ("absolute joint", 20, [[0, 30], [20, 50], [30, 60]]),
        ("absolute joint", {"elbow.pos": 2}, [[-18, 60], [-16, 60], [-14, 60]]),
        ("delta joint", 2, [[2, 60]] * 3),
        ("joint velocity", {"elbow.pos": 5}, [[5, 60]] * 3),
    ],
)
def test_moves_are_capped_from_the_measured_state_on(control, max_move, sent):
    robot = Follower()
    follow(robot, (30, 60), embodiment={"control": control}, max_move=max_move)
    assert robot.sent == sent


def test_the_kinds_that_training_found_decide_how_a_channel_is_capped():
    robot, channels = Follower(), (ActionChannel(kind="delta"), ActionChannel(kind="position", state=1))
    follow(robot, (30, 60), embodiment={"control": None}, channels=channels, max_move=2)
    assert robot.sent == [[2, 12], [2, 14], [2, 16]]
    with pytest.raises(InputError, match="positions or deltas"):
        follow(robot, embodiment={"control": None}, max_move=2)


@settings(derandomize=True, max_examples=30, deadline=None, database=None)
@given(st.lists(st.integers(-100, 100), min_size=4, max_size=4), st.integers(1, 300))
def test_no_move_exceeds_the_cap_and_a_move_within_it_is_unchanged(targets, cap):
    robot = Follower()
    follow(robot, targets, steps=6, max_move=cap)
    path = np.array([[-20, 10], *robot.sent])
    wanted = np.resize(targets, (6, 2))
    assert np.abs(np.diff(path, axis=0)).max() <= cap
    near = np.abs(wanted - path[:-1]) <= cap
    assert (path[1:] == wanted)[near].all()


@pytest.fixture
def checkpoint_for(make_model, arm, tmp_path, monkeypatch):
    monkeypatch.delenv("THINKWORLD_TOKEN", raising=False)

    def save(environments=None, **fields):
        body, model = arm.model_copy(update=fields), make_model()
        scale = Scale(low=(-1,) * len(body.action_names), high=(1,) * len(body.action_names))
        statistics = {body.name: Statistics(state=scale, actions=scale)}
        changes = {"embodiments": {body.name: body}, "statistics": statistics}
        changes |= {"acts_for": (body.name,), "environments": environments or {}}
        model.manifest = model.manifest.model_copy(update=changes)
        save_model(model, tmp_path / "checkpoint")
        return str(tmp_path / "checkpoint")

    return save


def test_the_bimanual_example_moves_both_arms(checkpoint_for):
    example = runpy.run_path(str(ROOT / "examples/robot_bimanual.py"))
    names = example["CHANNELS"][::-1]
    folder = checkpoint_for(
        cameras=("top", "left", "right"),
        wrist_cameras=("left", "right"),
        state_names=names,
        action_names=names,
    )
    robot, report = example["main"]([folder, "--steps", "4", "--rate", "inf"])
    assert (report.steps, report.calls) == (4, 2)
    assert all(0 < np.abs(arm.read()).max() < 0.41 for arm in robot.arms)


def test_the_examples_run_in_the_simulator_and_score_the_same_through_the_server(checkpoint_for, capsys):
    pytest.importorskip("thinkworld_simulation")
    folder = checkpoint_for(
        {"metaworld": {"image_size": 32, "max_steps": 4, "video_size": 16}},
        name="metaworld",
        cameras=("main", "wrist"),
        state_names=("x", "y", "z", "gripper"),
        action_names=("dx", "dy", "dz", "gripper"),
    )
    scores = runpy.run_path(str(ROOT / "examples/robot_served_scores.py"))["main"]
    assert scores([folder, "--tasks", "reach", "--episodes", "2"])
    assert "4 of 4 chunks are identical" in capsys.readouterr().out
    loop = runpy.run_path(str(ROOT / "examples/robot_bimanual.py"))["main"]
    with serve(Policy.from_pretrained(folder), ServerConfig(port=0)) as server:
        _, report = loop(
            [server.url, "--metaworld", "reach", "--steps", "6", "--rate", "inf", "--asynchronous"]
        )
    assert report.steps == 6


@pytest.mark.filterwarnings("ignore::DeprecationWarning:openpi_client")
def test_the_manuals_clients_run(model, make_sample, monkeypatch):
    monkeypatch.delenv("THINKWORLD_TOKEN", raising=False)
    monkeypatch.setenv("no_proxy", "*")
    observation, clock = make_sample(history=0).observation, Clock()
    robot = Counter(clock, done_at=1)
    robot.action_names, robot.observe = ("shoulder", "grip"), lambda: observation
    names = observation.images | {"state": observation.state, "robot": robot}
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/deploying.md").read_text(), re.S)
    with serve(Policy(model), ServerConfig(port=0)) as server:
        for code in blocks:
            if "8000" in code:
                exec(code.replace("8000", str(server.port)), names)
    assert names["actions"].shape == (4, 2) and names["report"].done
