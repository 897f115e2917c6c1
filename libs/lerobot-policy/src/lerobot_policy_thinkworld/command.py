"""Reads the robot and the rate from the running LeRobot command.

LeRobot gives a policy neither, and its tensors carry no names or units. Its own configuration classes read the
command line in the same way.
"""

import sys
from dataclasses import dataclass, field, fields
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeGuard

import draccus
import yaml
from lerobot.configs import parser
from lerobot.robots import RobotConfig


@dataclass
class RolloutOptions:
    """The options of `lerobot-rollout` that must fit a checkpoint. None marks one that was not given."""

    robot: RobotConfig | None = None
    fps: float | None = None
    task: str = ""
    rename_map: dict[str, str] = field(default_factory=dict)


def read_rollout_options() -> RolloutOptions:
    """Parses those options from the process's arguments and from the file that `--config_path` names."""
    names = [option.name for option in fields(RolloutOptions)]
    arguments, wanted = [], False
    for argument in sys.argv[1:]:
        if argument.startswith("--"):
            path = argument[2:].partition("=")[0].split(".")
            wanted = path[0] in names and path[-1] != parser.PLUGIN_DISCOVERY_SUFFIX
        if wanted:
            arguments.append(argument)
    file = parser.parse_arg("config_path")
    stored = yaml.safe_load(Path(file).read_bytes()) if _is_file(file) else {}
    # A user's own script may have options of these names, with other meanings.
    if not (parser.get_type_arg("robot") or _names_a_robot(stored) or _is_file(parser.parse_arg("robot"))):
        return RolloutOptions()
    # draccus merges arguments only with a file, and refuses the keys of a file that it does not know.
    with TemporaryDirectory() as folder:
        subset = Path(folder) / "options.yaml"
        subset.write_text(yaml.safe_dump({name: stored[name] for name in names if name in stored}))
        return draccus.parse(RolloutOptions, subset, args=arguments)


def _is_file(path: str | None) -> TypeGuard[str]:
    return path is not None and Path(path).is_file()


def _names_a_robot(settings: Any) -> bool:
    return (
        isinstance(settings, dict) and isinstance(settings.get("robot"), dict) and "type" in settings["robot"]
    )
