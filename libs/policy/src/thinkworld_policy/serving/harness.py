"""A model server for the vla-eval harness."""

import asyncio
import uuid
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray
from vla_eval import specs
from vla_eval.model_servers.base import ModelServer, SessionContext
from vla_eval.protocol.messages import Message, MessageType, make_hello_payload, pack_message, unpack_message
from websockets.asyncio.server import ServerConnection
from websockets.exceptions import ConnectionClosed

from thinkworld_episodes import InputError, Observation
from thinkworld_policy.inference.history import History
from thinkworld_policy.serving import libero
from thinkworld_policy.serving.config import ServerConfig
from thinkworld_policy.serving.layout import Layout
from thinkworld_policy.serving.listener import Listener
from thinkworld_policy.serving.wire import error_reply

if TYPE_CHECKING:
    from thinkworld_policy.inference.runtime import Policy


@dataclass
class _Episode:
    policy: "Policy"
    history: History
    queue: deque[NDArray[np.float32]] = field(default_factory=deque)


class ThinkWorldServer(ModelServer):
    """Serves a policy to vla-eval. Override `observation` and `actions` for a benchmark's own conventions.

    The harness's `PredictModelServer` would show us only the frames at which it wants a chunk. This server
    sees every frame, so its history is the one that training picks.

    Args:
        policy: The policy to serve. Each episode gets a fork of it.
        config: As for `serve`. `steps_per_call` actions of each chunk are executed, by default half.
    """

    def __init__(self, policy: "Policy", config: ServerConfig | None = None) -> None:
        self.policy, self.config = policy, config or ServerConfig()
        self.config.check_checkpoint(policy.model.manifest, policy.embodiment)
        self.layout = Layout(policy.embodiment, self.config)
        ordered = bool(self.config.state_order or self.config.action_order)
        self._libero = libero.is_libero(policy.embodiment) and not ordered
        self._execute_steps = self.config.steps_per_call or policy.embodiment.execute_steps
        # By the context itself, because a client chooses its own session and episode ids.
        self._episodes: WeakKeyDictionary[SessionContext, _Episode] = WeakKeyDictionary()
        self._worker = ThreadPoolExecutor(1, "thinkworld-policy")

    def listen(self) -> Listener:
        """Serves in the background, with the token and the limits that the harness's own `serve` lacks."""
        # The harness answers no pings while its simulator builds a scene.
        return Listener(lambda connection: _Client(self, connection).run(), self.config, keepalive=False)

    def observation(self, obs: dict[str, Any]) -> Observation:
        """Converts the harness's observation to the checkpoint's names and conventions."""
        observation, embodiment = self.layout.observation(obs), self.policy.embodiment
        converts = self._libero or type(self).actions is not ThinkWorldServer.actions
        if "agentview" in obs.get("images", ()) and libero.has_other_gripper(embodiment) and not converts:
            raise InputError(
                f"This checkpoint commands {embodiment.action_names[-1]}, but LIBERO closes at 1 and opens at -1."
                " Only gripper_open is converted, and only without --state-order and --action-order: leave"
                " those out, or convert it in a subclass of ThinkWorldServer."
            )
        if observation.state is None or self.config.state_order:
            return observation
        if self._libero and "agentview" in obs.get("images", ()):
            return replace(observation, state=libero.dataset_state(observation.state))
        # Eight numbers are a quaternion pose in one benchmark and Euler angles in another.
        raise InputError(
            "The harness does not say what this benchmark's state holds. If it is"
            f" {list(embodiment.state_names)}, list them in its order with --state-order;"
            " if not, convert it in a subclass of ThinkWorldServer."
        )

    def actions(self, chunk: NDArray[np.float32]) -> NDArray[np.float32]:
        """Converts the policy's `[steps, channels]` chunk to the benchmark's order and conventions."""
        if self._libero:
            chunk = libero.simulator_actions(chunk, self.policy.embodiment)
        return self.layout.actions_out(chunk)

    async def on_episode_start(self, config: dict[str, Any], ctx: SessionContext) -> None:
        history = History(self.policy.embodiment, self.policy.model.manifest.prompt.history_frames)
        self._episodes[ctx] = _Episode(self.policy.fork(), history)

    async def on_episode_end(self, result: dict[str, Any], ctx: SessionContext) -> None:
        self._episodes.pop(ctx, None)

    async def on_observation(self, obs: dict[str, Any], ctx: SessionContext) -> None:
        episode = self._episodes.get(ctx)
        if episode is None:
            # The harness reconnects in mid-episode without a word.
            raise InputError("This connection has begun no episode, so it has no history: run it again.")
        observation = replace(self.observation(obs), time=ctx.step / self.policy.embodiment.fps)
        if not episode.queue:
            answer = self._worker.submit(episode.policy.infer, episode.history.recall(observation))
            episode.queue.extend(self.actions(await asyncio.wrap_future(answer))[: self._execute_steps])
        episode.history.remember(observation)
        await ctx.send_action({"actions": episode.queue.popleft()})

    def get_observation_params(self) -> dict[str, Any]:
        embodiment = self.policy.embodiment
        wanted = {
            "send_wrist_image": bool(embodiment.wrist_cameras),
            "send_state": bool(embodiment.state_names),
            "quat_no_antipodal": self._libero,
        }
        return {name: True for name, needed in wanted.items() if needed}

    def get_action_spec(self) -> dict[str, specs.DimSpec]:
        """Describes the actions only for LIBERO. Elsewhere it would be a guess that passes the harness's check."""
        if not self._libero:
            return {}
        parts = specs.POSITION_DELTA, specs.ROTATION_AA, specs.GRIPPER_CLOSE_POS
        return {part.name: part for part in parts}

    def get_observation_spec(self) -> dict[str, specs.DimSpec]:
        spec = {"language": specs.LANGUAGE}
        if self._libero:
            spec |= {"agentview": specs.IMAGE_RGB, "state": specs.STATE_EEF_POS_AA_GRIP}
        return spec


class _Context(SessionContext):
    """One episode of one client. It counts the steps, and sends each action as the reply to its observation."""

    def __init__(self, client: "_Client", recording: dict[str, Any]) -> None:
        super().__init__(
            session_id=recording.get("sid") or client.session_id,
            episode_id=recording.get("eid") or str(uuid.uuid4()),
            eval_id=recording.get("eval_id") or "",
            recording_db_path=recording.get("db_path") or "",
        )
        self._client, self._actions_sent = client, 0

    @property
    def step(self) -> int:
        return self._actions_sent

    @property
    def is_first(self) -> bool:
        return self._actions_sent == 0

    async def send_action(self, action: dict[str, Any]) -> None:
        await self._client.reply(MessageType.ACTION, action)
        self._actions_sent += 1


class _Client:
    """Speaks the harness's protocol on one connection, by calling a model server's hooks."""

    def __init__(self, server: ModelServer, connection: ServerConnection) -> None:
        self.session_id = str(uuid.uuid4())
        self._server, self._connection = server, connection
        self._context: _Context | None = None
        self._sequence_number = 0

    async def run(self) -> None:
        with suppress(ConnectionClosed):
            async for frame in self._connection:
                try:
                    await self._handle(frame)
                except ConnectionClosed:
                    raise
                except Exception as error:
                    line = error_reply(error, f"Client {self.session_id[:8]}")
                    await self.reply(MessageType.ERROR, {"error": line})
        await self._end_episode({})

    async def reply(self, kind: MessageType, payload: dict[str, Any]) -> None:
        await self._connection.send(pack_message(Message(kind, payload, self._sequence_number)))

    async def _handle(self, frame: bytes | str) -> None:
        try:
            message = await asyncio.to_thread(unpack_message, frame)
        except ValueError as error:
            raise InputError(f"Cannot read the message ({error}): connect with vla-eval 0.8.") from error
        self._sequence_number = message.seq
        if not isinstance(message.payload, dict):
            raise InputError("The message's payload is not a map: connect with vla-eval 0.8.")
        match message.type:
            case MessageType.HELLO:
                await self.reply(MessageType.HELLO, self._hello())
            case MessageType.EPISODE_START:
                await self._end_episode({})
                self._context = _Context(self, message.payload.get("recording") or {})
                await self._server.on_episode_start(message.payload, self._context)
            case MessageType.OBSERVATION:
                await self._server.on_observation(message.payload, self._context or _Context(self, {}))
            case MessageType.EPISODE_END:
                await self._end_episode(message.payload)

    async def _end_episode(self, result: dict[str, Any]) -> None:
        if self._context is not None:
            context, self._context = self._context, None
            await self._server.on_episode_end(result, context)

    def _hello(self) -> dict[str, Any]:
        server = self._server
        described = {
            "observation_params": server.get_observation_params(),
            "action_spec": {name: spec.to_dict() for name, spec in server.get_action_spec().items()},
            "observation_spec": {
                name: spec.to_dict() for name, spec in server.get_observation_spec().items()
            },
        }
        given = {key: value for key, value in described.items() if value}
        return make_hello_payload(model_server=type(server).__name__, capabilities={}, **given)
