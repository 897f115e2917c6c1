"""Our model server under vla-eval's own client and orchestrator. Skipped unless that package is installed."""

import asyncio
import tomllib
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.spatial.transform import Rotation
from websockets.sync.client import connect

from thinkworld_episodes import Embodiment
from thinkworld_episodes.embodiments.profile import PRESETS
from thinkworld_episodes.sampling.history import even_history
from thinkworld_policy import Policy, save_model
from thinkworld_policy.serving import ServerConfig, cli, libero

POSE = ("x", "y", "z", "rx", "ry", "rz")
LIBERO = Embodiment(
    name="libero",
    setup="an arm",
    cameras=("image", "image2"),
    wrist_cameras=("image2",),
    state_names=(*POSE, "left_finger", "right_finger"),
    action_names=(*POSE, "gripper_open"),
    fps=20,
)


class Spy:
    """Row `i` of its `n`-th chunk is `[n, i, ...]`, with the gripper open."""

    def __init__(self, embodiment):
        self.embodiment, self.seen = embodiment, []
        self.model = SimpleNamespace(
            manifest=SimpleNamespace(prompt=SimpleNamespace(history_frames=3), expert_is_stale=False)
        )

    def fork(self):
        return self

    def infer(self, observation):
        self.seen.append(observation)
        return np.float32([[len(self.seen), i, 0, 0, 0, 0, 1] for i in range(self.embodiment.steps)])


@pytest.fixture
def make_server(monkeypatch):
    pytest.importorskip("vla_eval")
    from thinkworld_policy.serving.harness import ThinkWorldServer

    monkeypatch.delenv("THINKWORLD_TOKEN", raising=False)
    monkeypatch.setenv("no_proxy", "*")
    return lambda policy, **settings: ThinkWorldServer(policy, ServerConfig(port=0, **settings))


def frame(step):
    image = np.full((8, 8, 3), step, np.uint8)
    state = np.float32([0, 0, 1, -3, 0, 0, 0.04, -0.04])
    return {
        "images": {"agentview": image, "wrist": image + 100},
        "task_description": "go",
        "states": state,
    }


def play(url, *episodes, begin=True):
    """The episodes take turns, each on its own connection, but all under the same ids."""
    from vla_eval.connection import Connection

    async def run():
        connections, actions = [Connection(url, timeout=120, max_retries=1) for _ in episodes], []
        try:
            for connection in connections:
                await connection.connect()
                if begin:
                    await connection.start_episode({"recording": {"sid": "same", "eid": "same"}})
            for frames in zip(*episodes, strict=True):
                actions.append(
                    [(await c.act(f))["actions"] for c, f in zip(connections, frames, strict=True)]
                )
        finally:
            for connection in connections:
                await connection.close()
        return np.array(actions).swapaxes(0, 1)

    return asyncio.run(run())


@pytest.mark.parametrize("w", [0.2, 1e-3, -1e-3, -0.2])
def test_rotation_vectors_return_to_the_datasets_side_of_a_half_turn(w):
    axis = np.array([0.9, 0.4, -0.1]) / np.linalg.norm([0.9, 0.4, -0.1])
    recorded = 2 * np.arccos(w) * axis
    shortest = Rotation.from_rotvec(recorded).as_rotvec()
    np.testing.assert_allclose(
        libero.dataset_state(np.r_[1, 2, 3, shortest, 4, 5]), [1, 2, 3, *recorded, 4, 5]
    )


def test_each_gripper_of_the_preset_reaches_the_simulator_as_open_and_closed():
    preset = tomllib.loads((PRESETS / "libero.toml").read_text())
    assert len(preset["gripper"]["conventions"]) == 2
    for name, opened_and_closed in preset["gripper"]["conventions"].items():
        embodiment = LIBERO.model_copy(update={"action_names": (*POSE, name)})
        actions = np.float32([[0, 0, 0, 0, 0, 0, value] for value in opened_and_closed])
        assert libero.is_libero(embodiment)
        assert libero.simulator_actions(actions, embodiment)[:, -1].tolist() == [-1, 1]


@pytest.mark.parametrize("gripper", ["gripper_open", "gripper_unknown"])
def test_a_gripper_that_would_not_be_converted_is_refused(make_server, gripper):
    spy = Spy(LIBERO.model_copy(update={"action_names": (*POSE, gripper)}))
    with pytest.raises(ValueError, match="LIBERO closes at 1"):
        make_server(spy, state_order=LIBERO.state_names).observation(frame(0))


@pytest.mark.parametrize("fps", [20, 15, 5])
def test_history_is_the_one_that_training_picks(make_server, fps):
    spy, half = Spy(LIBERO.model_copy(update={"fps": fps})), fps // 2
    with make_server(spy).listen() as server:
        assert server.host == "127.0.0.1"
        (actions,) = play(server.url, [frame(step) for step in range(45)])
    assert actions[:, :2].tolist() == [[1 + step // half, step % half] for step in range(45)]
    for step, seen in zip(range(0, 45, half), spy.seen, strict=True):
        assert tuple(image[0, 0, 0] for image in seen.history) == even_history(step, fps, 2.0, 3)
        assert (seen.time, seen.images["image2"][0, 0, 0]) == (step / fps, step + 100)
    assert spy.seen[0].state[3] == pytest.approx(2 * np.pi - 3)
    assert set(actions[:, -1]) == {-1}


def test_two_shards_get_the_actions_of_the_policy_in_process(make_server, model, make_sample):
    policy = Policy(model)
    episodes = [[make_sample(10 * e + i, history=0).observation for i in range(6)] for e in range(2)]
    frames = [
        [{"images": o.images, "states": o.state, "task_description": o.instruction} for o in episode]
        for episode in episodes
    ]
    with make_server(policy, state_order=policy.embodiment.state_names).listen() as server:
        served = play(server.url, *frames)
    for actions, episode in zip(served, episodes, strict=True):
        policy.reset()
        chunks = [policy.infer(replace(episode[step], time=step / 4))[:2] for step in (0, 2, 4)]
        np.testing.assert_array_equal(actions, np.concatenate(chunks))


def test_an_unknown_state_and_a_missing_episode_are_refused(make_server):
    simpler = frame(0) | {"images": {"primary": frame(0)["images"]["wrist"]}}
    with make_server(Spy(LIBERO)).listen() as server:
        with pytest.raises(RuntimeError, match="--state-order"):
            play(server.url, [simpler])
        with pytest.raises(RuntimeError, match="begun no episode"):
            play(server.url, [frame(0)], begin=False)


def test_a_bug_stays_in_the_log_and_a_bad_frame_is_explained(make_server, caplog):
    from vla_eval.protocol.messages import unpack_message

    spy = Spy(LIBERO)
    spy.infer = lambda _: int("/secret/path")
    with make_server(spy).listen() as server:
        with pytest.raises(RuntimeError, match="failed with ValueError: its log"):
            play(server.url, [frame(0)])
        with connect(server.url) as connection:
            connection.send(b"\xc1")
            assert "Cannot read" in unpack_message(connection.recv()).payload["error"]
    assert "Traceback" in caplog.text and "/secret/path" in caplog.text


def test_the_harness_sends_a_token_in_its_url(make_server, monkeypatch):
    monkeypatch.setenv("THINKWORLD_TOKEN", "0123456789abcdef")
    with make_server(Spy(LIBERO)).listen() as server:
        assert play(server.url.replace("//", "//token:0123456789abcdef@"), [frame(0)]).shape == (1, 1, 7)
        with pytest.raises(ConnectionError):
            play(server.url, [frame(0)])


def test_the_orchestrator_configures_libero_and_runs_its_episodes(make_server, monkeypatch, tmp_path, caplog):
    import vla_eval

    # Importing this benchmark sets them.
    for name in ("EGL_PLATFORM", "PYOPENGL_PLATFORM"):
        monkeypatch.setenv(name, "")
    from vla_eval.benchmarks.base import StepResult
    from vla_eval.benchmarks.libero.benchmark import LIBEROBenchmark

    def make_obs(self, *_):
        assert self.send_state and self.send_wrist_image
        return frame(0)

    for name, method in {
        "get_tasks": lambda self: [{"name": "go"}],
        "reset": lambda self, task: {},
        "step": lambda self, action: StepResult({}, 0.0, bool(action["actions"][1] == 2), {}),
        "make_obs": make_obs,
    }.items():
        monkeypatch.setattr(LIBEROBenchmark, name, method)
    entry = {"benchmark": f"{LIBEROBenchmark.__module__}:LIBEROBenchmark", "episodes_per_task": 2}
    spy = Spy(LIBERO)
    with make_server(spy).listen() as server:
        (result,) = vla_eval.run(
            {"benchmarks": [entry]}, server_url=server.url, output_dir=tmp_path, no_save=True, docker=False
        )
    assert [episode["steps"] for episode in result["tasks"][0]["episodes"]] == [3, 3]
    assert [(seen.time, seen.history) for seen in spy.seen] == [(0, ()), (0, ())]
    assert "Spec mismatch" not in caplog.text and "cannot be forwarded" not in caplog.text


def test_the_command_speaks_this_protocol(make_server, model, make_sample, tmp_path):
    save_model(model, tmp_path / "checkpoint")
    o = make_sample(history=0).observation
    options = ["--protocol", "vla-eval", "--port", "0", "--state-order", "shoulder,elbow,grip"]
    with cli.start([str(tmp_path), "--device", "cpu", *options]) as server:
        (actions,) = play(
            server.url, [{"images": o.images, "states": o.state, "task_description": o.instruction}]
        )
    np.testing.assert_allclose(actions[0], Policy(model).infer(o)[0], rtol=1e-4, atol=1e-4)
