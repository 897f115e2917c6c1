"""Reads robot and human recordings in place, as training windows."""

from .history import history_indices
from .types import Embodiment, Image, Observation, Sample, WristPath
from .writer import LeRobotWriter

__all__ = ["Embodiment", "Image", "LeRobotWriter", "Observation", "Sample", "WristPath", "history_indices"]
