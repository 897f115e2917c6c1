"""A real policy behind real sockets on loopback, mostly driven by openpi's own client."""

import http.client
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace

import msgpack
import numpy as np
import pytest
from openpi_client import msgpack_numpy
from openpi_client.action_chunk_broker import ActionChunkBroker
from openpi_client.websocket_client_policy import WebsocketClientPolicy
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync import server as sync_server
from websockets.sync.client import connect

from thinkworld_episodes import ActionChannel, InputError
from thinkworld_policy import Policy, save_model
from thinkworld_policy.checkpoint.manifest import StageRecord
from thinkworld_policy.serving import RemotePolicy, ServerConfig, cli, serve

TOKEN = "0123456789abcdef"
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:openpi_client")


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch):
    monkeypatch.delenv("THINKWORLD_TOKEN", raising=False)
    monkeypatch.setenv("no_proxy", "*")


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def policy(model):
    return Policy(model)


@pytest.fixture
def start(policy, stack):
    def start(**settings):
        config = ServerConfig(**{"port": 0} | settings)
        return stack.enter_context(serve(policy, config))

    return start


@pytest.fixture
def openpi(stack):
    def open_client(server, marks_episodes=True, **options):
        client = WebsocketClientPolicy("127.0.0.1", server.port, **options)
        stack.callback(client._ws.close)
        if marks_episodes:
            client.infer({"reset": True})
        return client

    return open_client


@pytest.fixture
def episode(make_sample):
    """Observations of a robot that moves steadily away from where it began."""

    def make(seed=0, calls=3):
        return [
            replace(make_sample(100 * seed + i, history=0).observation, state=np.float32([0.2 * i, i, 0.5]))
            for i in range(calls)
        ]

    return make


def flat(observation, **more):
    return {
        "observation/image": observation.images["front"],
        "observation/wrist_image": observation.images["wrist"],
        "observation/state": observation.state,
        "prompt": observation.instruction,
    } | more


def in_process(policy, observations):
    policy = policy.fork()
    return [policy.infer(observation) for observation in observations]


def same(a, b):
    np.testing.assert_array_equal(a, b)


def test_openpis_client_gets_the_actions_of_the_policy_in_process(policy, start, openpi, episode):
    client, observations = openpi(start()), episode()
    assert client.get_server_metadata()["embodiment"]["action_names"] == ["shoulder", "grip"]
    same([client.infer(flat(o))["actions"] for o in observations], in_process(policy, observations))


def test_openpis_chunk_broker_works(policy, start, openpi, episode):
    broker, (a, b) = ActionChunkBroker(openpi(start()), action_horizon=2), episode(calls=2)
    first, second = in_process(policy, [a, b])
    same([broker.infer(flat(o))["actions"] for o in (a, a, b, b)], [*first[:2], *second[:2]])


@pytest.mark.parametrize("alone", [False, True])
def test_a_reset_begins_an_episode(policy, start, openpi, episode, alone):
    client, (a, b, c) = openpi(start()), episode()
    client.infer(flat(a)), client.infer(flat(b))
    if alone:
        assert client.infer({"reset": True})["reset"]
    reply = client.infer(flat(c) if alone else flat(c, reset=np.True_))
    same(reply["actions"], in_process(policy, [c])[0])


def wiping(episode):
    """A robot that keeps returning to its first state, and gets another instruction on the way."""
    observations = episode(calls=5)
    observations[2::2] = [replace(o, state=observations[0].state) for o in observations[2::2]]
    return [*observations[:4], replace(observations[4], instruction="Shut it.")]


@pytest.mark.parametrize("first", [True, False])
def test_only_a_reset_ends_a_marked_episode(policy, start, openpi, episode, first):
    client, observations = openpi(start(), marks_episodes=False), wiping(episode)
    client.infer(flat(observations[3]))
    replies = [client.infer(flat(observations[0], reset=first))]
    replies += [client.infer(flat(o)) for o in observations[1:]]
    same([reply["actions"] for reply in replies], in_process(policy, observations))
    assert all(reply["keeps_history"] for reply in replies)
    with pytest.raises(RuntimeError, match="time went back"):
        client.infer(flat(observations[0], time=0.0))


def test_a_client_that_marks_no_episodes_gets_no_history_and_is_told(
    policy, start, openpi, episode, monkeypatch, caplog
):
    histories, prompt = [], policy.model.processor.prompt
    server, observations = start(steps_per_call=1), wiping(episode)
    client, other = (openpi(server, marks_episodes=False) for _ in range(2))
    assert '"reset": True' in client.get_server_metadata()["episodes"]

    def spy(_, observation, *arguments, **options):
        histories.append(len(observation.history))
        return prompt(observation, *arguments, **options)

    monkeypatch.setattr(type(policy.model.processor), "prompt", spy)
    replies = [client.infer(flat(o, time=float(i % 3))) for i, o in enumerate(observations)]
    assert histories == [0] * 5 and not any(reply["keeps_history"] for reply in replies)
    assert caplog.text.count("sends no reset") == 1
    same(replies[0]["actions"], in_process(policy, observations[:1])[0])
    # What came before makes no difference, but the noise is new in each call.
    repeated = [other.infer(flat(observations[-1]))["actions"] for _ in observations]
    same(repeated[-1], replies[-1]["actions"])
    assert len({chunk.tobytes() for chunk in repeated}) == 5


def test_steps_per_call_gives_the_time_of_a_client_that_sends_none(policy, start, openpi, episode):
    client, observations = openpi(start(steps_per_call=1)), episode(calls=4)
    served = [client.infer(flat(o))["actions"] for o in observations]
    same(served, in_process(policy, [replace(o, time=i / 4) for i, o in enumerate(observations)]))
    assert not np.array_equal(served, in_process(policy, observations))


def test_eight_clients_at_once_keep_their_own_histories(policy, start, openpi, episode):
    server, together = start(), threading.Barrier(8)
    clients, episodes = [openpi(server) for _ in range(8)], [episode(seed) for seed in range(8)]

    def drive(client, observations):
        chunks = []
        for observation in observations:
            together.wait(120)
            chunks.append(client.infer(flat(observation))["actions"])
        return chunks

    with ThreadPoolExecutor(8) as threads:
        served = list(threads.map(drive, clients, episodes))
    same(served, [in_process(policy, observations) for observations in episodes])


def test_a_refused_request_costs_neither_the_connection_nor_its_history(policy, start, stack, episode):
    connection, (a, b) = stack.enter_context(connect(start().url)), episode(calls=2)
    connection.recv()

    def ask(frame):
        connection.send(msgpack_numpy.packb(frame) if isinstance(frame, dict) else frame)
        return connection.recv()

    ask(flat(a, reset=True))
    pointers = {b"__ndarray__": True, b"data": bytes(8), b"dtype": "|O", b"shape": [1]}
    for frame, cause in [
        ("hello", "text frame"),
        (b"", "Cannot read"),
        (msgpack_numpy.packb(flat(b))[:-9], "Cannot read"),
        (msgpack.packb([1]), "msgpack map"),
        (b"\x91" * 5000, "Cannot read"),
        ({"state": pointers}, "dtype"),
        ({}, "no instruction"),
        (flat(b, **{"observation/state": [0, np.nan, 0]}), "not finite in ['elbow']"),
        (flat(b, **{"observation/image": b.images["front"] / 255}), "uint8"),
        (flat(b, **{"observation/state": [0, [1, 2], 0]}), "state"),
        (flat(b, prompt=b"\xff"), "not UTF-8"),
        (flat(b, remaining=[[1, 2], [3]]), "remaining"),
        (flat(b, prompt=7), "instruction must be text"),
        (flat(b, time="now"), "The time is"),
        (flat(b, history=3), "`history`"),
        (flat(b, remaining=np.zeros((2, 5))), "[steps, 2]"),
        (flat(b, remaining=np.zeros((2, 2)), committed=-1), "`committed`"),
        (flat(b, reset="no"), "`reset`"),
    ]:
        reply = ask(frame)
        assert isinstance(reply, str) and cause in reply and "\n" not in reply
    same(msgpack_numpy.unpackb(ask(flat(b)))["actions"], in_process(policy, [a, b])[1])


def test_dropped_and_oversized_connections_do_not_stop_the_server(policy, start, openpi, episode):
    server, (a,) = start(max_message_mib=1), episode(calls=1)
    with socket.create_connection((server.host, server.port)) as raw:
        raw.sendall(b"\x16\x03\x01 not http\r\n\r\n")
    with connect(server.url) as dropped:
        dropped.send(msgpack_numpy.packb(flat(a)))
        dropped.socket.shutdown(socket.SHUT_RDWR)
    with connect(server.url) as large, pytest.raises(ConnectionClosed):
        large.recv(), large.send(bytes(2**20 + 1)), large.recv()
    same(openpi(server).infer(flat(a))["actions"], in_process(policy, [a])[0])


def test_health_is_answered_during_a_call_and_a_failure_stays_in_the_log(
    monkeypatch, start, episode, stack, caplog
):
    entered, release = threading.Event(), threading.Event()

    def fail(*_, **__):
        entered.set(), release.wait(120)
        raise ValueError("/secret/path")

    monkeypatch.setattr(Policy, "infer", fail)
    monkeypatch.setenv("THINKWORLD_TOKEN", TOKEN)
    server = start()
    with ThreadPoolExecutor(1) as thread:
        call = thread.submit(stack.enter_context(RemotePolicy(server.url)).infer, episode()[0])
        assert entered.wait(120)
        probe = http.client.HTTPConnection(server.host, server.port)
        probe.request("GET", "/healthz")
        assert probe.getresponse().status == 200
        probe.close(), release.set()
        with pytest.raises(
            RuntimeError, match=r"^The server failed with ValueError: its log has the details.$"
        ):
            call.result()
    assert "Traceback" in caplog.text and "/secret/path" in caplog.text


def test_the_token_is_required_once_it_is_set(start, openpi, tmp_path):
    (tmp_path / "token").write_bytes(f"\ufeff{TOKEN}\r\n".encode())
    server = start(token_file=tmp_path / "token")
    assert openpi(server, api_key=TOKEN).get_server_metadata()["action_horizon"] == 4
    for key in (None, TOKEN[:-1], TOKEN + "é"):
        with pytest.raises(InvalidStatus, match="401"):
            openpi(server, api_key=key)
    with pytest.raises(ConnectionError, match="token is missing or wrong"):
        RemotePolicy(server.url)
    with connect(server.url.replace("//", f"//token:{TOKEN}@")) as connection:
        assert connection.recv()


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "robot.example", "127.0.0.1.example"])
def test_only_loopback_may_go_without_a_token(host, monkeypatch):
    assert [ServerConfig(host=near).token() for near in ("127.0.0.1", "::1", "localhost")] == [None] * 3
    with pytest.raises(ValueError, match="needs a token"):
        ServerConfig(host=host).token()
    monkeypatch.setenv("THINKWORLD_TOKEN", "short")
    with pytest.raises(ValueError, match="16 to 512"):
        ServerConfig(host=host).token()
    monkeypatch.setenv("THINKWORLD_TOKEN", TOKEN)
    assert ServerConfig(host=host).token() == TOKEN


def test_browsers_and_connections_past_the_limit_are_refused(start):
    server = start(max_connections=2)
    for origin in ("https://page.example", "null"):
        with pytest.raises(InvalidStatus, match="403"), connect(server.url, origin=origin):
            pass
    with RemotePolicy(server.url), RemotePolicy(server.url), pytest.raises(ConnectionError, match="503"):
        RemotePolicy(server.url)
    RemotePolicy(server.url).close()


def test_remote_policy_matches_with_resets_history_and_real_time_chunking(policy, start, stack, episode):
    remote, (a, b, c) = stack.enter_context(RemotePolicy(start().url)), episode()
    named = replace(c, state=dict(zip(("grip", "elbow", "shoulder"), c.state[::-1], strict=True)))

    def drive(actor):
        first = actor.infer(a)
        second = actor.infer(b, remaining=first[2:], committed=1)
        actor.reset()
        return [first, second, actor.infer(replace(named, history=(a.images["front"],)))]

    assert remote.embodiment == policy.embodiment
    same(drive(remote), drive(policy.fork()))


def test_channel_orders_apply_to_the_state_the_actions_and_what_remains(policy, start, openpi, episode):
    client = openpi(start(state_order=("grip", "shoulder", "elbow"), action_order=("grip", "shoulder")))
    a, remaining = episode()[1], np.float32([[120, 0.2], [130, 0.9]])
    request = flat(a, remaining=remaining[:, ::-1], committed=1) | {"observation/state": a.state[[2, 0, 1]]}
    same(client.infer(request)["actions"][:, ::-1], policy.infer(a, remaining=remaining, committed=1))


def test_remote_policy_knows_the_joint_unit_and_the_channels_in_its_own_order(policy, start, monkeypatch):
    policy.embodiment = policy.embodiment.model_copy(update={"joint_unit": "deg"})
    channels = (ActionChannel(kind="position", state=0), ActionChannel(kind="delta"))
    monkeypatch.setattr(Policy, "action_channels", channels)
    server = start(state_order=("grip", "shoulder", "elbow"), action_order=("grip", "shoulder"))
    with RemotePolicy(server.url) as remote:
        assert remote.embodiment.joint_unit == "deg"
        assert remote.action_channels == (channels[1], ActionChannel(kind="position", state=1))


def test_remote_policy_reconnects_only_between_episodes(policy, start, stack, episode):
    server, (a, b, _) = start(), episode()
    remote = stack.enter_context(RemotePolicy(server.url))
    remote.infer(a)
    remote._connection.close()
    for _ in range(2):
        with pytest.raises(ConnectionError, match=r"reset\(\)"):
            remote.infer(b)
    remote.reset()
    same(remote.infer(b), in_process(policy, [b])[0])


def test_a_late_reply_never_answers_the_next_observation(monkeypatch, start, stack, episode):
    release = threading.Event()
    monkeypatch.setattr(Policy, "infer", lambda *_, **__: release.wait(120) * np.ones((4, 2)))
    remote = stack.enter_context(RemotePolicy(start().url))
    remote.timeout = 0
    with pytest.raises(ConnectionError, match="no reply"):
        remote.infer(episode()[0])
    release.set()
    remote.timeout = 120
    with pytest.raises(ConnectionError, match="closed"):
        remote.infer(episode()[1])


@pytest.mark.parametrize(
    ("metadata", "cause"), [({}, "not thinkworld-serve"), ({"thinkworld": 2}, "upgrade")]
)
def test_remote_policy_refuses_other_servers(metadata, cause):
    with sync_server.serve(lambda peer: peer.send(msgpack.packb(metadata)), "127.0.0.1", 0) as other:
        threading.Thread(target=other.serve_forever, daemon=True).start()
        with pytest.raises(ValueError, match=cause):
            RemotePolicy(f"127.0.0.1:{other.socket.getsockname()[1]}")


def test_the_command_serves_a_checkpoint(model, policy, tmp_path, capsys, openpi, episode):
    save_model(model, tmp_path / "checkpoint")
    a = episode()[0]
    options = ["--port", "0", "--camera", "head=front", "--prompt", a.instruction, "--device", "cpu"]
    options += ["--idle-reset", "0"]
    with cli.start([str(tmp_path), *options]) as server:
        assert f"ws://127.0.0.1:{server.port}" in capsys.readouterr().out
        reply = openpi(server).infer(
            {"head": a.images["front"], "wrist": a.images["wrist"], "state": a.state}
        )
        np.testing.assert_allclose(reply["actions"], policy.infer(a), rtol=1e-4, atol=1e-4)
        with pytest.raises(OSError, match="Cannot listen"):
            serve(policy, ServerConfig(port=server.port))


def test_a_stale_expert_is_served_only_on_request(make_model, tmp_path):
    model = make_model()
    model.manifest = model.manifest.with_stage(StageRecord(stage="rl", steps=1, losses=(), trained=("vlm",)))
    save_model(model, tmp_path / "checkpoint")
    with pytest.raises(InputError, match=r"post_train.*--allow-stale-expert"):
        cli.start([str(tmp_path), "--port", "0"])
    with pytest.raises(InputError, match="post_train"):
        serve(Policy(model), ServerConfig(port=0))
    with (
        cli.start([str(tmp_path), "--port", "0", "--allow-stale-expert"]) as server,
        RemotePolicy(server.url) as remote,
    ):
        assert remote.embodiment.name == "arm"


def test_the_command_loads_with_the_backbone_that_it_is_given(model, policy, tmp_path, monkeypatch):
    given = {}
    monkeypatch.setattr(Policy, "from_pretrained", lambda *_, **options: given.update(options) or policy)
    save_model(model, tmp_path / "checkpoint")
    backbone = type(model.backbone)
    cli.start(
        [str(tmp_path), "--port", "0", "--backbone", f"{backbone.__module__}:{backbone.__name__}"]
    ).close()
    assert given["backbone"] is backbone
    with pytest.raises(InputError, match="no module absent_vlm"):
        cli.start([str(tmp_path), "--backbone", "absent_vlm:Backbone"])


@pytest.mark.parametrize(
    ("options", "cause"),
    [([], "no thinkworld.json"), (["--port", "70000"], "--port"), (["--token-file", "absent"], "absent")],
)
def test_the_command_fails_with_one_line(options, cause, tmp_path, monkeypatch):
    monkeypatch.setattr(cli.signal, "signal", lambda *_: None)
    with pytest.raises(SystemExit, match=f"^Error: .*{cause}.*$"):
        cli.main([str(tmp_path), *options])


def test_a_robot_imports_no_torch():
    code = (
        "import sys; from thinkworld_policy.serving import RemotePolicy, cli, run_episode;"
        " assert not {'torch', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
