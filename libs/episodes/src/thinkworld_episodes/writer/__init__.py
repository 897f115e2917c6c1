"""Records episodes as a LeRobot v3.0 dataset."""

from thinkworld_episodes.writer.dataset import LeRobotWriter

__all__ = ["LeRobotWriter"]
