"""LeRobot datasets, versions 2.0, 2.1 and 3.0, with videos or with images in parquet."""

from thinkworld_episodes.readers.lerobot.reader import LeRobotReader

__all__ = ["LeRobotReader"]
