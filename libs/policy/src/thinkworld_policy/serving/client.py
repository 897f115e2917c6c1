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

from thinkworld_episodes import ActionChannel, Embodiment, InputError, Observation
from thinkworld_policy.inference.checks import checked, checked_actions
from thinkworld_policy.serving.config import ServerConfig, checked_token, read_token
from thinkworld_policy.serving.wire import SERVER_FAILED, VERSION, pack, unpack

_DEFAULTS = ServerConfig()


class RemotePolicy:
    """A client of `thinkworld-serve` with the `reset` and `infer` of `Policy`. It connects when it is made.

    Args:
        url: The server's address, as `ws://HOST:PORT`.
        token: The server's token. By default, `THINKWORLD_TOKEN`.
        timeout: Seconds to wait for a reply. The default allows for a first call that compiles.
    """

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
        self._new_episode = True
        metadata = self._connect()
        self.embodiment = _embodiment(metadata)
        self.action_channels = tuple(map(ActionChannel.model_validate, metadata.get("action_channels", ())))
        self.environments: dict[str, dict[str, Any]] = metadata["environments"]
        """How each simulator rendered the checkpoint's demonstrations."""
        self.path = f"{self.url}, {metadata['path']}"

    def reset(self) -> None:
        """Begins an episode. Only this reconnects, since a lost connection takes its history with it."""
        with self._lock:
            self._new_episode = True
            if self._connection is None or self._connection.protocol.state is not State.OPEN:
                self.close()
                if _embodiment(self._connect()) != self.embodiment:
                    self.close()
                    raise InputError(f"{self.url} now serves another embodiment: make a new RemotePolicy.")

    def infer(
        self, observation: Observation, *, remaining: ArrayLike | None = None, committed: int = 0
    ) -> NDArray[np.float32]:
        """Asks the server for the next action chunk.

        Args:
            observation: The current uint8 RGB images, the instruction, and the state in native units.
            remaining: For real-time chunking, the `[left, channels]` actions of the last chunk that had not been
                executed when the observation was taken.
            committed: How many of those will be executed before the reply arrives.

        Returns:
            `[steps, channels]` actions in native units, in the order of `embodiment.action_names`.

        Raises:
            InputError: The request was refused. The episode can go on.
            RuntimeError: The server failed, and its log has the traceback.
            ConnectionError: The server is lost or did not reply in time.
        """
        request = dict(vars(checked(observation, self.embodiment)))
        if remaining is not None:
            request |= {"remaining": checked_actions(remaining, self.embodiment), "committed": committed}
        with self._lock:
            data = pack(request | {"reset": self._new_episode})
            with self._exchange() as connection:
                connection.send(data)
                reply = connection.recv(self.timeout)
            if isinstance(reply, str):
                raise RuntimeError(reply) if reply.startswith(SERVER_FAILED) else InputError(reply)
            self._new_episode = False
        return unpack(reply)["actions"]

    def close(self) -> None:
        """Closes the connection. `reset` opens a new one."""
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
            # A proxy that the environment names for the web has no business with a robot's images or token.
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
        with self._exchange() as connection:
            metadata = unpack(connection.recv(self.timeout))
            if "thinkworld" not in metadata:
                raise InputError(f"{self.url} is not thinkworld-serve: check the address.")
            if metadata["thinkworld"] != VERSION:
                raise InputError(
                    f"{self.url} speaks version {metadata['thinkworld']}, not {VERSION}: upgrade ThinkWorld."
                )
            return metadata

    @contextmanager
    def _exchange(self) -> Iterator[ClientConnection]:
        """Lends the connection, and closes it on any interruption: a late reply would answer the next request."""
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


def _embodiment(metadata: dict[str, Any]) -> Embodiment:
    return Embodiment.model_validate(metadata["embodiment"] | {"joint_unit": metadata.get("joint_unit")})
