"""A policy that runs on a server, with the methods of one that runs here."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from websockets.exceptions import ConnectionClosed, InvalidStatus, InvalidURI, WebSocketException
from websockets.protocol import State
from websockets.sync.client import ClientConnection, connect

from thinkworld_episodes import Embodiment, InputError, Observation
from thinkworld_policy.inference.checks import checked, checked_actions
from thinkworld_policy.serving.config import ServerConfig, checked_token, read_token
from thinkworld_policy.serving.wire import VERSION, pack, unpack

_DEFAULTS = ServerConfig()


class RemotePolicy:
    """`token` is by default `THINKWORLD_TOKEN`. `timeout` allows for a first call that compiles."""

    def __init__(
        self,
        url: str = f"ws://{_DEFAULTS.host}:{_DEFAULTS.port}",
        *,
        token: str | None = None,
        timeout: float = 600.0,
    ) -> None:
        self.url = url if "://" in url else f"ws://{url}"
        self.timeout = timeout
        self._token = read_token() if token is None else checked_token(token.strip(), "token=")
        self._stack, self._lock = ExitStack(), threading.Lock()
        self._connection: ClientConnection | None = None
        self._begins = True
        metadata = self._connect()
        self.embodiment = Embodiment.model_validate(metadata["embodiment"])
        self.environments: dict[str, dict[str, Any]] = metadata["environments"]
        """How each simulator rendered the checkpoint's demonstrations."""
        self.path = f"{self.url}, {metadata['path']}"

    def reset(self) -> None:
        """Begins an episode. Only this reconnects, since a lost connection takes its history with it."""
        with self._lock:
            self._begins = True
            if self._connection is None or self._connection.protocol.state is not State.OPEN:
                self.close()
                if Embodiment.model_validate(self._connect()["embodiment"]) != self.embodiment:
                    self.close()
                    raise InputError(f"{self.url} now serves another embodiment: make a new RemotePolicy.")

    def infer(
        self, observation: Observation, *, remaining: ArrayLike | None = None, committed: int = 0
    ) -> NDArray[np.float32]:
        """As `Policy.infer`. A refusal is a ValueError, and a lost server a ConnectionError."""
        request = dict(vars(checked(observation, self.embodiment)))
        if remaining is not None:
            request |= {"remaining": checked_actions(remaining, self.embodiment), "committed": committed}
        with self._lock:
            data = pack(request | {"reset": self._begins})
            with self._talking() as connection:
                connection.send(data)
                reply = connection.recv(self.timeout)
            if isinstance(reply, str):
                raise InputError(reply)
            self._begins = False
        return unpack(reply)["actions"]

    def close(self) -> None:
        self._connection = None
        self._stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _connect(self) -> dict[str, Any]:
        options: dict[str, Any] = {
            "additional_headers": {"Authorization": f"Api-Key {self._token}"} if self._token else None,
            "compression": None,
            # A proxy that the environment names for the web has no business with a robot's pictures or token.
            "proxy": None,
            "close_timeout": 1,
            # Compiling can keep a live server from answering pings. `timeout` finds a dead one.
            "ping_timeout": None,
        }
        try:
            self._connection = self._stack.enter_context(connect(self.url, **options))
        except InvalidURI as error:
            raise InputError(f"{self.url} is not a server's address: write it as ws://HOST:PORT.") from error
        except InvalidStatus as error:
            reason = " ".join(bytes(error.response.body or b"")[:200].decode(errors="replace").split())
            raise ConnectionError(f"{self.url} answered {error.response.status_code}: {reason}") from error
        except (OSError, WebSocketException) as error:
            raise ConnectionError(f"Cannot reach {self.url} ({error}): start thinkworld-serve.") from error
        with self._talking() as connection:
            metadata = unpack(connection.recv(self.timeout))
            if "thinkworld" not in metadata:
                raise InputError(f"{self.url} is not thinkworld-serve: check the address.")
            if metadata["thinkworld"] != VERSION:
                raise InputError(
                    f"{self.url} speaks version {metadata['thinkworld']}, not {VERSION}: upgrade ThinkWorld."
                )
            return metadata

    @contextmanager
    def _talking(self) -> Iterator[ClientConnection]:
        """Any interruption closes the connection, or its late reply would answer the next observation."""
        if self._connection is None:
            raise ConnectionError(f"The connection to {self.url} is closed: reset() opens a new one.")
        try:
            yield self._connection
        except BaseException as error:
            self.close()
            if isinstance(error, ConnectionClosed | OSError):
                cause = f"no reply in {self.timeout:g} s" if isinstance(error, TimeoutError) else error
                raise ConnectionError(f"Lost {self.url} ({cause}): reset() connects again.") from error
            raise
