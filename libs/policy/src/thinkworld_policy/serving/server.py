"""openpi's protocol: the server sends its metadata, then answers each request. A text frame is an error."""

import asyncio
import itertools
import logging
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TYPE_CHECKING

from websockets.asyncio.server import ServerConnection
from websockets.exceptions import ConnectionClosed

from thinkworld_policy.serving.config import ServerConfig
from thinkworld_policy.serving.layout import Layout
from thinkworld_policy.serving.listener import Listener
from thinkworld_policy.serving.session import Session
from thinkworld_policy.serving.wire import VERSION, pack, unpack

if TYPE_CHECKING:
    from thinkworld_policy.inference.runtime import Policy

_MAX_ERROR = 2000
_log = logging.getLogger(__name__)


def serve(policy: "Policy", config: ServerConfig | None = None) -> Listener:
    """Serves in the background, until the result is closed. Each connection gets a fork of the policy."""
    config = config or ServerConfig()
    layout = Layout(policy.embodiment, config)
    metadata = pack(
        {
            "thinkworld": VERSION,
            "embodiment": layout.embodiment.model_dump(mode="json"),
            "action_horizon": policy.embodiment.steps,
            "environments": policy.model.manifest.environments,
            "path": policy.path,
        }
    )
    # One thread answers in order of arrival, and the event loop stays free for pings and health checks.
    worker = ThreadPoolExecutor(1, "thinkworld-policy")
    numbers = itertools.count(1)

    async def converse(connection: ServerConnection) -> None:
        name = f"Client {next(numbers)}"
        session = Session(policy, layout, config, name)
        _log.info("%s connected.", name)
        with suppress(ConnectionClosed):
            await connection.send(metadata)
            while True:
                replied = time.monotonic()
                data = await connection.recv()
                answer = worker.submit(_answer, session, name, data, time.monotonic() - replied)
                await connection.send(await asyncio.wrap_future(answer))
        _log.info("%s left.", name)

    return Listener(converse, config, keepalive=True)


def _answer(session: Session, name: str, data: bytes | str, idle: float) -> bytes | str:
    began = time.perf_counter()
    try:
        reply = session.answer(unpack(data), idle)
        return pack(reply | {"server_timing": {"infer_ms": 1000 * (time.perf_counter() - began)}})
    except ValueError as error:
        line = " ".join(str(error)[:_MAX_ERROR].split())
        _log.warning("%s was refused: %s", name, line)
        return line
    except Exception as error:
        _log.exception("%s could not be answered.", name)
        return f"The server failed with {type(error).__name__}: its log has the details."
