"""Who may reach a server, and how it reads clients that name things differently from the checkpoint."""

import ipaddress
import os
import re
from pathlib import Path

from pydantic import BaseModel, ConfigDict, Field

from thinkworld_episodes import InputError

TOKEN_VARIABLE = "THINKWORLD_TOKEN"


class ServerConfig(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    host: str = "127.0.0.1"
    port: int = Field(default=8000, ge=0, le=65535)
    """0 takes a free one."""
    token_file: Path | None = None
    """Without it, the token is `THINKWORLD_TOKEN`, if that is set."""
    max_connections: int = Field(default=64, ge=1)
    max_message_mib: int = Field(default=128, ge=1)

    cameras: dict[str, str] = {}
    """A client's key for a picture, and the checkpoint's camera that it shows. An empty camera drops it."""
    state_keys: tuple[str, ...] = ()
    """The client's keys whose values, joined in this order, are the state."""
    state_order: tuple[str, ...] = ()
    """The checkpoint's state channels in the order that clients send them."""
    action_order: tuple[str, ...] = ()
    """The checkpoint's action channels in the order that clients want them."""
    prompt: str | None = None
    """The instruction for requests that bring none."""

    idle_reset: float = Field(default=5.0, ge=0)
    """Seconds of silence that end the episode of a client that sends no reset. 0 gives it no history."""
    steps_per_call: int | None = Field(default=None, ge=1)
    """Actions executed between the calls of a client that sends no time. By default half a chunk."""

    def token(self) -> str | None:
        """What clients must present. Only a loopback address may go without."""
        token = read_token(self.token_file)
        if token is None and not _is_loopback(self.host):
            raise InputError(
                f"Other machines could reach {self.host or 'every address'}, so it needs a token:"
                f" set {TOKEN_VARIABLE} or give --token-file."
            )
        return token


def read_token(file: Path | None = None) -> str | None:
    if file is None:
        token = os.environ.get(TOKEN_VARIABLE, "").strip()
        return checked_token(token, TOKEN_VARIABLE) if token else None
    return checked_token(file.expanduser().read_text("utf-8-sig", errors="replace").strip(), str(file))


def checked_token(token: str, origin: str) -> str:
    if not re.fullmatch(r"[!-~]{16,512}", token):
        raise InputError(
            f"The token in {origin} must be 16 to 512 ASCII characters with no spaces, and a file of it"
            " UTF-8: make one with `openssl rand -hex 16`."
        )
    return token


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        # Any other name may resolve elsewhere tomorrow.
        return host == "localhost"
