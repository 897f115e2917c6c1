"""Registers ThinkWorld as the LeRobot policy type `thinkworld`.

Every LeRobot command imports this package, so the model's code loads only when a checkpoint is named.
"""

from lerobot_policy_thinkworld.configuration_thinkworld import ThinkWorldConfig

__all__ = ["ThinkWorldConfig"]
