"""Who may reach a server, and how it reads clients that name things differently from the checkpoint."""

import ipaddress
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import BaseModel, ConfigDict, Field

from thinkworld_episodes import Embodiment, InputError

if TYPE_CHECKING:
    from thinkworld_policy.checkpoint.manifest import Manifest

TOKEN_VARIABLE = "THINKWORLD_TOKEN"


class ServerConfig(BaseModel):
    """The settings of `serve` and `ThinkWorldServer`, which are also the options of `thinkworld-serve`."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    host: str = "127.0.0.1"
    port: int = Field(default=8000, ge=0, le=65535)
    """0 takes a free one."""
    token_file: Path | None = None
    """Without it, the token is `THINKWORLD_TOKEN`, if that is set."""
    max_connections: int = Field(default=64, ge=1)
    max_message_mib: int = Field(default=128, ge=1)

    cameras: dict[str, str] = {}
    """A client's key for an image, and the checkpoint's camera that it shows. An empty camera drops it."""
    state_keys: tuple[str, ...] = ()
    """The client's keys whose values, joined in this order, are the state."""
    state_order: tuple[str, ...] = ()
    """The checkpoint's state channels in the order that clients send them."""
    action_order: tuple[str, ...] = ()
    """The checkpoint's action channels in the order that clients want them."""
    prompt: str | None = None
    """The instruction for requests that bring none."""

    steps_per_call: int | None = Field(default=None, ge=1)
    """Actions executed between the calls of a client that sends no time. By default half a chunk."""
    allow_stale_expert: bool = False
    """Serve a checkpoint whose VLM was trained on after its action expert."""

    def check_checkpoint(self, manifest: "Manifest", embodiment: Embodiment) -> None:
        """Refuses a checkpoint that should not be served with these settings."""
        if not self.allow_stale_expert:
            refuse_stale_expert(manifest, "--allow-stale-expert")
        if self.steps_per_call and self.steps_per_call > embodiment.steps:
            raise InputError(f"A chunk has {embodiment.steps} steps: --steps-per-call cannot be more.")

    def token(self) -> str | None:
        """Gives the token that clients must present. Only a loopback address may go without one."""
        token = read_token(self.token_file)
        if token is None and not _is_loopback(self.host):
            raise InputError(
                f"Other machines could reach {self.host or 'every address'}, so it needs a token:"
                f" set {TOKEN_VARIABLE} or give --token-file."
            )
        return token


def refuse_stale_expert(manifest: "Manifest", flag: str) -> None:
    """Refuses a checkpoint whose expert reads a KV cache that it was not trained on. `flag` is the override."""
    if manifest.expert_is_stale:
        raise InputError(
            "This checkpoint's VLM has changed since its action expert was trained, so its actions may be far"
            f" off: train it with a post_train stage, or pass {flag} to run it as it is."
        )


def read_token(file: Path | None = None) -> str | None:
    """Reads the token from a file, or else from the environment. None if neither gives one."""
    if file is None:
        token = os.environ.get(TOKEN_VARIABLE, "").strip()
        return checked_token(token, TOKEN_VARIABLE) if token else None
    return checked_token(file.expanduser().read_text("utf-8-sig", errors="replace").strip(), str(file))


def checked_token(token: str, origin: str) -> str:
    """Returns the token if an HTTP header can carry it and it is long enough."""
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
