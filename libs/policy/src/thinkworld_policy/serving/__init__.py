"""Serving a policy over openpi's protocol, calling it from a robot, and the robot's loop.

Nothing here imports torch. Names load when they are first used, so that the loop needs no `server` extra.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from thinkworld_policy.serving.client import RemotePolicy as RemotePolicy
    from thinkworld_policy.serving.config import ServerConfig as ServerConfig
    from thinkworld_policy.serving.robot.loop import EpisodeReport as EpisodeReport
    from thinkworld_policy.serving.robot.loop import Robot as Robot
    from thinkworld_policy.serving.robot.loop import run_episode as run_episode
    from thinkworld_policy.serving.server import serve as serve

_MODULES = {
    "EpisodeReport": "robot.loop",
    "RemotePolicy": "client",
    "Robot": "robot.loop",
    "ServerConfig": "config",
    "run_episode": "robot.loop",
    "serve": "server",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return list(_MODULES)
