"""The plugin under LeRobot's own commands. `.ci/lerobot` builds the environment that these tests need."""

import json
import os
import re
import runpy
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("lerobot")
pytest.importorskip("lerobot_policy_thinkworld")

import torch
from lerobot.configs import PreTrainedConfig
from lerobot.policies import make_pre_post_processors
from lerobot.scripts import lerobot_eval, lerobot_rollout
from lerobot.utils.feature_spec import FeatureSpec

from lerobot_policy_thinkworld import ThinkWorldConfig
from lerobot_policy_thinkworld.modeling_thinkworld import ThinkWorldPolicy
from motion_tokenizer import MotionTokenizer
from thinkworld_episodes import Embodiment, InputError, Observation, Scale, Statistics
from thinkworld_policy import ModelConfig, Policy, build_model, save_model
from thinkworld_policy.checkpoint.manifest import StageRecord
from thinkworld_policy.serving import run_episode

HERE = Path(__file__).parent
JOINTS = ("shoulder_pan", "shoulder_lift", "elbow_flex", "wrist_flex", "wrist_roll", "gripper")
KEYS = tuple(f"{joint}.pos" for joint in JOINTS)
ARM = Embodiment(
    name="so101",
    setup="a single arm",
    control="absolute joint",
    cameras=("front", "wrist"),
    wrist_cameras=("wrist",),
    state_names=KEYS,
    action_names=KEYS,
    hands=1,
    fps=30,
    horizon=0.4,
    history_rate=10,
    joint_unit="deg",
)
TASK, STEPS = "Open the drawer.", 20
# The robot lists its joints in another order than the checkpoint.
ROBOT = {
    "motors": {key: 5.0 * i for i, key in enumerate(reversed(KEYS))},
    "images": {"wrist": [32, 32], "front": [48, 64]},
}


@pytest.fixture(scope="module")
def save(tmp_path_factory):
    """Saves a small random model in a run folder, for `ARM` with some changes."""
    motions = MotionTokenizer.fit(list(np.random.default_rng(0).normal(0, 0.02, (60, 12, 6))), vocab_size=256)
    config = ModelConfig.model_validate(runpy.run_path(str(HERE.parent / "policy/conftest.py"))["SMALL"])

    def scale(names):
        return Scale(low=(-60,) * len(names), high=(60,) * len(names)) if names else None

    def save(history=(), **changes):
        torch.manual_seed(0)
        arm = ARM.model_copy(update=changes)
        statistics = Statistics(state=scale(arm.state_names), actions=scale(arm.action_names))
        model = build_model(config, motions, {arm.name: arm}, {arm.name: statistics}, [TASK])
        with torch.no_grad():
            for weight in model.expert.parameters():
                weight.normal_(std=0.1)
        model.manifest = model.manifest.model_copy(update={"acts_for": (arm.name,), "history": history})
        folder = tmp_path_factory.mktemp("run") / "checkpoint"
        save_model(model, folder)
        return folder

    return save


@pytest.fixture(scope="module")
def checkpoint(save):
    return save()


@pytest.fixture
def make_robot(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(HERE)
    from stand_in import StandIn, StandInConfig

    return lambda **changes: StandIn(StandInConfig(calibration_dir=tmp_path, **ROBOT | changes))


def command(log, **changes):
    settings = ROBOT | {"steps": STEPS} | changes
    return [
        "--robot.discover_packages_path=stand_in",
        "--robot.type=stand_in",
        *(f"--robot.{name}={json.dumps(value)}" for name, value in settings.items()),
        f"--robot.log={log}",
        f"--task={TASK}",
        "--return_to_initial_position=false",
    ]


@pytest.fixture
def lerobot(monkeypatch, make_robot):
    """Runs `lerobot-rollout` in this process."""
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["lerobot-rollout", *arguments])
        lerobot_rollout.main()

    return run


@pytest.fixture
def rollout(lerobot, tmp_path):
    """Gives the actions that the stand-in robot got."""

    def run(*arguments, **robot):
        lerobot(*command(tmp_path / "log.json", **robot), *arguments)
        return json.loads((tmp_path / "log.json").read_text())

    return run


def by_hand(checkpoint, robot, execute_steps=6, keys=None):
    """Drives the robot with `Policy` and nothing else of ours."""
    policy = Policy.from_pretrained(checkpoint)
    arm, keys = policy.embodiment, keys or {}
    for step in range(STEPS):
        if step % execute_steps == 0:
            values = robot.get_observation()
            images = {camera: values[keys.get(camera, camera)] for camera in arm.cameras}
            state = np.float32([values[keys.get(name, name)] for name in arm.state_names])
            chunk = policy.infer(Observation(images, TASK, state, time=step / arm.fps))
        action = zip(arm.action_names, chunk[step % execute_steps].tolist(), strict=True)
        robot.send_action({keys.get(name, name): value for name, value in action})
    assert len({action["gripper.pos"] for action in robot.actions}) > STEPS / 2
    return robot.actions


def test_the_installed_command_finds_the_plugin_and_sends_the_policys_actions(
    checkpoint, make_robot, tmp_path
):
    program, log = Path(sys.executable).with_name("lerobot-rollout"), tmp_path / "log.json"
    path = os.pathsep.join(filter(None, [str(HERE), os.environ.get("PYTHONPATH")]))
    arguments = [program, f"--policy.path={checkpoint}", *command(log)]
    subprocess.run(arguments, env=os.environ | {"PYTHONPATH": path}, check=True, timeout=600)
    assert json.loads(log.read_text()) == by_hand(checkpoint, make_robot())


def test_a_run_folder_without_lerobots_file_and_another_number_of_steps(checkpoint, rollout, make_robot):
    options = ["--policy.type=thinkworld", f"--policy.pretrained_path={checkpoint.parent}"]
    assert rollout(*options, "--policy.n_action_steps=4") == by_hand(checkpoint, make_robot(), 4)


def test_run_episode_takes_the_same_robot(checkpoint, make_robot):
    robot = make_robot()
    report = run_episode(
        Policy.from_pretrained(checkpoint), robot, instruction=TASK, max_steps=STEPS, rate=1e6
    )
    assert robot.actions == by_hand(checkpoint, make_robot()) and not report.done


@pytest.mark.parametrize("sensors", [{}, {"base.vel": 7.0, "spare.vel": 1.0}])
def test_channels_and_cameras_are_matched_by_name(save, rollout, make_robot, sensors):
    state = (*JOINTS[2:], *JOINTS[:2], *list(sensors)[:1])
    folder = save(state_names=state, action_names=JOINTS, cameras=("top", "wrist"))
    renaming = json.dumps({"observation.images.front": "observation.images.top"})
    keys = dict(zip(JOINTS, KEYS, strict=True)) | {"top": "front"}
    expected = by_hand(folder, make_robot(sensors=sensors), keys=keys)
    for option in (f"--rename_map={renaming}", '--policy.robot_keys={"top": "front"}'):
        assert rollout(f"--policy.path={folder}", option, sensors=sensors) == expected


def test_real_time_chunking_continues_the_queued_actions(checkpoint, rollout, monkeypatch):
    calls, infer = [], Policy.infer

    def spy(self, observation, **options):
        calls.append((round(30 * observation.time), options, infer(self, observation, **options)))
        return calls[-1][2]

    monkeypatch.setattr(Policy, "infer", spy)
    options = ["--inference.type=rtc", "--inference.queue_threshold=8", "--fps=10"]
    # A busy machine may let the queue run out.
    options.append("--inference.action_starvation_grace_s=60")
    sent = [
        [action[key] for key in KEYS] for action in rollout(f"--policy.path={checkpoint}", *options, steps=30)
    ]
    assert calls
    for _, options, chunk in calls:
        remaining, committed = options["remaining"], options["committed"]
        np.testing.assert_allclose(chunk[:committed], remaining[:committed], atol=1e-3)
        assert committed >= 1
    # While it waits for a chunk, LeRobot repeats the last command, or at first the measured position.
    sent = [
        row
        for row, before in zip(sent, [[ROBOT["motors"][key] for key in KEYS], *sent], strict=False)
        if row != before
    ]
    step, options, chunk = calls[0]
    assert options["remaining"][0].tolist() == sent[step]
    assert any(row in sent for row in chunk[options["committed"] :].tolist())


def batch_of(*observations):
    batch = {"observation.state": torch.tensor(np.array([o.state for o in observations])), "task": TASK}
    for camera in ARM.cameras:
        images = torch.tensor(np.array([o.images[camera] for o in observations]))
        batch[f"observation.images.{camera}"] = images.permute(0, 3, 1, 2) / 255
    return batch


def observation_at(step, seed=0):
    rng = np.random.default_rng([step, seed])
    images = {camera: rng.integers(0, 256, (48, 64, 3), np.uint8) for camera in ARM.cameras}
    return Observation(images, TASK, rng.uniform(-50, 50, 6).astype(np.float32), time=step / 30)


@pytest.mark.parametrize(("horizon", "delay", "kept"), [(4, 2, 4), (10, 2, 7), (2, 3, 3), (10, 9, 7)])
def test_real_time_chunks_equal_the_policys_however_lerobot_cuts_or_pads_its_queue(
    checkpoint, horizon, delay, kept
):
    plugin, policy = ThinkWorldPolicy.from_pretrained(checkpoint), Policy.from_pretrained(checkpoint)
    first = plugin.predict_action_chunk(batch_of(observation_at(0)), 0, None)[0]
    np.testing.assert_array_equal(first, policy.infer(observation_at(0)))
    queued = torch.cat([first[5:], first[-1:].expand(10, -1)])[:horizon]
    second = plugin.predict_action_chunk(batch_of(observation_at(5)), delay, queued)[0]
    expected = policy.infer(observation_at(5), remaining=first[5 : 5 + kept], committed=min(delay, kept))
    np.testing.assert_array_equal(second, expected)


def test_lerobot_eval_gets_the_policys_actions_in_each_episode(checkpoint, monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(HERE)
    from stand_in.simulator import Arm

    options = [
        "--env.type=stand_in",
        "--eval.n_episodes=2",
        "--eval.batch_size=1",
        "--eval.use_async_envs=false",
    ]
    monkeypatch.setattr(
        sys, "argv", ["lerobot-eval", f"--policy.path={checkpoint}", f"--output_dir={tmp_path}", *options]
    )
    lerobot_eval.main()
    policy = Policy.from_pretrained(checkpoint)
    assert len(Arm.steps) == 16
    for episode in (Arm.steps[:8], Arm.steps[8:]):
        policy.reset()
        chunks = [
            policy.infer(Observation(seen["pixels"], TASK, seen["agent_pos"]))[:6] for seen, _ in episode[::6]
        ]
        np.testing.assert_array_equal([action for _, action in episode], np.concatenate(chunks)[:8])


def test_the_manuals_command_gets_as_far_as_the_serial_port(checkpoint, lerobot, tmp_path):
    manual = (HERE.parents[1] / "docs/deploying.md").read_text()
    line = re.search(r"^lerobot-rollout (.*?)\n```", manual, re.M | re.S)[1].replace("\\\n", "")
    line = line.replace("runs/mine", str(checkpoint)).replace("/dev/ttyACM0", str(tmp_path / "absent"))
    with pytest.raises(ConnectionError, match="absent"):
        lerobot(
            *shlex.split(line),
            f"--robot.calibration_dir={tmp_path}",
            '--policy.robot_keys={"front": "front"}',
        )


def test_a_batch_of_environments_as_lerobot_eval_gives_it(checkpoint):
    config = PreTrainedConfig.from_pretrained(checkpoint)
    assert config.action_feature.shape == (6,) and len(config.image_features) == 2
    plugin, policy = (
        ThinkWorldPolicy.from_pretrained(checkpoint, config=config),
        Policy.from_pretrained(checkpoint),
    )
    before, after = make_pre_post_processors(config, checkpoint)
    for _ in range(2):
        plugin.reset(), policy.reset()
        for step in range(8):
            observations = [observation_at(step, seed) for seed in range(2)]
            if step % 6 == 0:
                chunks = policy.infer_batch(observations)
            with torch.inference_mode():
                action = after(plugin.select_action(before(batch_of(*observations) | {"task": [TASK] * 2})))
            np.testing.assert_array_equal(action, chunks[:, step % 6])


def test_the_policy_servers_features_are_matched_by_name(checkpoint):
    plugin = ThinkWorldPolicy.from_pretrained(checkpoint)
    assert plugin.config.action_feature_names == list(KEYS)
    camera = FeatureSpec("observation.images.front", (90, 160, 3), "uint8", "rgb", semantics="a camera")

    def state(names):
        return FeatureSpec("observation.state", (len(names),), "float32", names=names, semantics="degrees")

    plugin.validate_chunk_input_features((camera, state(KEYS)))
    with pytest.raises(InputError, match="checkpoint needs"):
        plugin.validate_chunk_input_features((camera, state(KEYS[1:])))


def test_a_real_so101_in_the_other_unit_is_refused_before_it_is_connected(
    checkpoint, save, lerobot, tmp_path
):
    arm = {"type": "so101_follower", "port": str(tmp_path / "absent"), "calibration_dir": str(tmp_path)}
    options = [f"--robot.{name}={value}" for name, value in arm.items()]
    with pytest.raises(InputError, match=r"in -100 to 100, but so101 was trained in degrees.*to true"):
        lerobot(f"--policy.path={checkpoint}", *options, "--robot.use_degrees", "false")
    with pytest.raises(InputError, match=r"in degrees, but so101 was trained in -100 to 100.*to false"):
        lerobot(f"--policy.path={save(joint_unit='normalized')}", *options)
    settings = {"robot": arm | {"use_degrees": False}, "policy": {"path": str(checkpoint)}, "duration": 1}
    (tmp_path / "rollout.json").write_text(json.dumps(settings))
    with pytest.raises(InputError, match="trained in degrees"):
        lerobot(f"--config_path={tmp_path / 'rollout.json'}")


def test_a_stale_expert_needs_the_flag(save, rollout):
    folder = save(history=(StageRecord(stage="rl", steps=1, losses=("grpo",), trained=("vlm",)),))
    with pytest.raises(InputError, match=r"post_train.*--policy.allow_stale_expert=true"):
        rollout(f"--policy.path={folder}")
    assert len(rollout(f"--policy.path={folder}", "--policy.allow_stale_expert=true", steps=1)) == 1


@pytest.mark.parametrize(
    ("changes", "options", "cause"),
    [
        ({"fps": 15}, [], "--fps=15"),
        ({"action_names": (*KEYS[:5], "claw")}, [], r"needs \['claw'\].*robot_keys"),
        ({"action_names": KEYS[:5]}, [], "takes the actions"),
        ({"cameras": ("front", "hand"), "wrist_cameras": ("hand",)}, [], "trained with the cameras"),
        ({}, ["--policy.n_action_steps=13"], "give 1 to 12"),
        ({}, ["--policy.embodiment=aloha"], "acts for so101"),
        ({}, ["--task="], "pass --task"),
    ],
)
def test_what_does_not_fit_is_refused_and_moves_nothing(save, rollout, tmp_path, changes, options, cause):
    with pytest.raises(InputError, match=cause):
        rollout(f"--policy.path={save(**changes)}", *options)
    assert not (tmp_path / "log.json").exists() or (tmp_path / "log.json").read_text() == "[]"


def test_liberos_gripper_is_never_inverted(save, monkeypatch):
    pose = ("x", "y", "z", "rx", "ry", "rz")
    folder = save(state_names=(*pose, "left_finger", "right_finger"), action_names=(*pose, "gripper_open"))
    monkeypatch.setattr(sys, "argv", ["lerobot-eval", "--env.type=libero"])
    with pytest.raises(InputError, match="LIBERO closes at 1"):
        ThinkWorldPolicy.from_pretrained(folder)


def test_training_is_left_to_thinkworld():
    with pytest.raises(InputError, match="thinkworld train"):
        ThinkWorldConfig().get_optimizer_preset()
