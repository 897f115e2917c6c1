"""A server for openpi's protocol: it sends its metadata, then answers each request. A text frame is an error."""

import asyncio
import itertools
import logging
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from websockets.asyncio.server import ServerConnection
from websockets.exceptions import ConnectionClosed

from thinkworld_episodes import InputError
from thinkworld_policy.serving.config import ServerConfig
from thinkworld_policy.serving.layout import Layout
from thinkworld_policy.serving.listener import Listener
from thinkworld_policy.serving.wire import VERSION, error_reply, pack, unpack

if TYPE_CHECKING:
    from thinkworld_policy.inference.runtime import Policy

NO_HISTORY = (
    "Until a client marks its episodes, each of its requests is answered from the current images alone, with no"
    ' history. To get history, add "reset": True to the first request of each episode.'
)
_log = logging.getLogger(__name__)


def serve(policy: "Policy", config: ServerConfig | None = None) -> Listener:
    """Serves a policy in a background thread. Each connection has its own history and noise.

    Args:
        policy: The policy to serve. Its own episode is not touched.
        config: The address, the limits and the clients' conventions. By default, `127.0.0.1:8000`.

    Returns:
        The running server, which is a context manager with `url`, `wait()` and `close()`.

    Raises:
        InputError: The configuration does not fit the checkpoint, or the checkpoint's expert is stale.
        OSError: The address cannot be used.
    """
    config = config or ServerConfig()
    config.check_checkpoint(policy.model.manifest, policy.embodiment)
    layout = Layout(policy.embodiment, config)
    metadata = pack(
        {
            "thinkworld": VERSION,
            "embodiment": layout.embodiment.model_dump(mode="json", exclude={"joint_unit"}),
            # Apart, because the first clients of this version refuse an embodiment with a field that they lack.
            "joint_unit": policy.embodiment.joint_unit,
            "action_channels": [kind.model_dump() for kind in layout.channels_out(policy.action_channels)],
            "action_horizon": policy.embodiment.steps,
            "environments": policy.model.manifest.environments,
            "path": policy.path,
            "episodes": NO_HISTORY,
        }
    )
    # One thread answers in order of arrival, and the event loop stays free for pings and health checks.
    worker = ThreadPoolExecutor(1, "thinkworld-policy")
    numbers = itertools.count(1)

    async def handle(connection: ServerConnection) -> None:
        session = Session(policy, layout, config, f"Client {next(numbers)}")
        _log.info("%s connected.", session.name)
        with suppress(ConnectionClosed):
            await connection.send(metadata)
            async for frame in connection:
                await connection.send(await asyncio.wrap_future(worker.submit(session.reply, frame)))
        _log.info("%s left.", session.name)

    return Listener(handle, config, keepalive=True)


class Session:
    """The state of one connection. Only the client's `reset` key begins or ends an episode.

    Before the client first sends that key, the server cannot know which frames belong together, so it keeps
    none. The model knows that input from the start of every training episode. The noise is still new in every
    call, as in training: with the same noise, a robot that has stopped would get the same chunk for ever.
    """

    def __init__(self, policy: "Policy", layout: Layout, config: ServerConfig, name: str) -> None:
        self.name = name
        self._shared, self._layout, self._config = policy, layout, config
        self._policy = policy.fork(history=False)
        self._marks_episodes = False
        self._first_request = True
        self._calls = 0
        """Calls answered in this episode."""

    def reply(self, frame: bytes | str) -> bytes | str:
        """Answers one frame with a msgpack map, or with one line of text if that fails."""
        began = time.perf_counter()
        try:
            answer = self._answer(unpack(frame))
            return pack(answer | {"server_timing": {"infer_ms": 1000 * (time.perf_counter() - began)}})
        except Exception as error:
            return error_reply(error, self.name)

    def _answer(self, request: Mapping[Any, Any]) -> dict[str, Any]:
        if "reset" in request:
            self._mark_episode(request["reset"])
            if len(request) == 1:
                return {"reset": bool(request["reset"])}

        observation = self._layout.observation(request)
        remaining, committed = request.get("remaining"), request.get("committed", 0)
        if remaining is not None:
            remaining = self._layout.actions_in(remaining)
        if not isinstance(committed, int) or not 0 <= committed < 2**31:
            raise InputError("`committed` must be a whole number of steps, 0 or more.")
        if self._first_request:
            self._first_request = False
            self._log_conventions(request)
        if not self._marks_episodes:
            observation = replace(observation, time=None)
        elif observation.time is None and self._config.steps_per_call:
            steps = self._calls * self._config.steps_per_call
            observation = replace(observation, time=steps / self._policy.embodiment.fps)

        actions = self._policy.infer(observation, remaining=remaining, committed=committed)
        self._calls += 1
        return {"actions": self._layout.actions_out(actions), "keeps_history": self._marks_episodes}

    def _mark_episode(self, reset: object) -> None:
        if not isinstance(reset, int) or reset not in (0, 1):
            raise InputError("`reset` must be true or false.")
        if reset or not self._marks_episodes:
            self._policy, self._calls = self._shared.fork(), 0
        self._marks_episodes = True

    def _log_conventions(self, request: Mapping[Any, Any]) -> None:
        if unused := self._layout.unused_keys(request):
            _log.warning("%s: the keys %.300r are not used.", self.name, unused)
        if not self._marks_episodes:
            _log.warning("%s sends no reset. %s", self.name, NO_HISTORY)
