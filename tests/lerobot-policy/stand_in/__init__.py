"""A LeRobot robot without hardware: its joints reach each command at once, and its cameras show seeded noise.

With this folder's parent on PYTHONPATH, pass `--robot.discover_packages_path=stand_in --robot.type=stand_in`.
"""

import json
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from lerobot.robots import Robot, RobotConfig


@RobotConfig.register_subclass("stand_in")
@dataclass
class StandInConfig(RobotConfig):
    # Where each motor starts, by its key, such as `elbow.pos`.
    motors: dict[str, float] = field(default_factory=dict)
    # Further values that are observed and never change.
    sensors: dict[str, float] = field(default_factory=dict)
    # Each camera's height and width.
    images: dict[str, list[int]] = field(default_factory=dict)
    # None is a robot with no such setting.
    use_degrees: bool | None = True
    # After this many actions, the next observation acts as Ctrl-C.
    steps: int | None = None
    # Gets the actions as JSON on disconnecting.
    log: Path | None = None


class StandIn(Robot):
    config_class, name = StandInConfig, "stand_in"
    is_connected, is_calibrated = False, True
    supports_position_hold = True

    def __init__(self, config):
        super().__init__(config)
        self.config, self.actions, self.positions = config, [], dict(config.motors)

    @property
    def action_features(self):
        return dict.fromkeys(self.config.motors, float)

    @property
    def observation_features(self):
        cameras = {name: (*size, 3) for name, size in self.config.images.items()}
        return dict.fromkeys(self.config.sensors, float) | self.action_features | cameras

    def get_observation(self):
        if self.config.steps is not None and len(self.actions) >= self.config.steps:
            raise KeyboardInterrupt
        rng = np.random.default_rng(len(self.actions))
        images = {
            name: rng.integers(0, 256, (*size, 3), np.uint8) for name, size in self.config.images.items()
        }
        return self.config.sensors | self.positions | images

    def send_action(self, action):
        self.actions.append(dict(action))
        self.positions |= action
        return action

    def connect(self, calibrate=True):
        self.is_connected = True

    def disconnect(self):
        self.is_connected = False
        if self.config.log:
            self.config.log.write_text(json.dumps(self.actions))

    def calibrate(self):
        pass

    def configure(self):
        pass
