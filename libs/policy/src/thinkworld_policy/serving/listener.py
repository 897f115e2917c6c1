"""A WebSocket server in a thread of its own, with the guards that both protocols share."""

import asyncio
import base64
import hmac
import logging
import os
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from http import HTTPStatus
from typing import Self

from websockets.asyncio.server import ServerConnection, serve
from websockets.http11 import Request, Response
from websockets.protocol import State

from thinkworld_policy.serving.config import ServerConfig

Handler = Callable[[ServerConnection], Awaitable[None]]

# websockets logs a traceback for every port scan and dropped connection.
_QUIET = logging.Logger(f"{__name__}.websockets", logging.CRITICAL)


class Listener:
    """Listens from construction until `close`. With `keepalive`, drops peers that stop answering pings."""

    def __init__(self, handler: Handler, config: ServerConfig, *, keepalive: bool) -> None:
        self._config, self._token = config, config.token()
        # `localhost` is two addresses, which port 0 would give different ports.
        self.host = "127.0.0.1" if config.host == "localhost" else config.host or "0.0.0.0"
        self._admitted: set[ServerConnection] = set()
        self._stop: Future[None] = Future()
        bound: Future[int] = Future()
        self._thread = threading.Thread(
            target=lambda: asyncio.run(self._listen(handler, keepalive, bound)), daemon=True
        )
        self._thread.start()
        try:
            self.port = bound.result()
        except (OSError, UnicodeError) as error:
            number = getattr(error, "errno", None) or 0
            raise OSError(
                f"Cannot listen on {self.host}:{config.port} ({os.strerror(number) if number > 0 else error}):"
                " choose another --host or --port."
            ) from error

    @property
    def url(self) -> str:
        """The address for clients, with the port that was really bound."""
        return f"ws://[{self.host}]:{self.port}" if ":" in self.host else f"ws://{self.host}:{self.port}"

    def wait(self) -> None:
        """Blocks until the server is closed."""
        # Windows does not deliver Ctrl-C during a join without a timeout.
        while self._thread.is_alive():
            self._thread.join(1)

    def close(self) -> None:
        """Closes every connection and stops listening."""
        if not self._stop.done():
            self._stop.set_result(None)
        self.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def _listen(self, handler: Handler, keepalive: bool, bound: Future[int]) -> None:
        try:
            server = await serve(
                handler,
                self.host,
                self._config.port,
                process_request=self._admit,
                compression=None,
                max_size=self._config.max_message_mib * 2**20,
                max_queue=1,
                ping_interval=20 if keepalive else None,
                ping_timeout=60,
                close_timeout=2,
                server_header=None,
                logger=_QUIET,
            )
        except Exception as error:
            bound.set_exception(error)
            return
        bound.set_result(next(iter(server.sockets)).getsockname()[1])
        await asyncio.wrap_future(self._stop)
        server.close()
        await server.wait_closed()

    def _admit(self, connection: ServerConnection, request: Request) -> Response | None:
        if request.path in ("/healthz", "/health"):
            return connection.respond(HTTPStatus.OK, "OK\n")
        # Any web page can open a WebSocket to loopback. Browsers always send an Origin, and robots do not.
        if "Origin" in request.headers:
            return connection.respond(HTTPStatus.FORBIDDEN, "Browsers are refused: send no Origin header.\n")
        if self._token and not any(map(self._is_authorised, request.headers.get_all("Authorization"))):
            return connection.respond(HTTPStatus.UNAUTHORIZED, "The token is missing or wrong.\n")
        self._admitted = {other for other in self._admitted if other.state < State.CLOSING}
        if len(self._admitted) >= self._config.max_connections:
            return connection.respond(
                HTTPStatus.SERVICE_UNAVAILABLE,
                f"The server has {len(self._admitted)} connections: close one, or raise --max-connections.\n",
            )
        self._admitted.add(connection)
        return None

    def _is_authorised(self, header: str) -> bool:
        # vla-eval can send a token only in its URL, which becomes Basic authentication.
        basic = base64.b64encode(f"token:{self._token}".encode()).decode()
        accepted = (f"Api-Key {self._token}", f"Bearer {self._token}", f"Basic {basic}")
        given = header.encode(errors="surrogateescape")
        return any(hmac.compare_digest(given, form.encode()) for form in accepted)
