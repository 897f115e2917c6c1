"""Reads robot and human recordings in place, as training windows."""

from .config import TARGETS, MixtureConfig, SourceConfig
from .history import history_indices
from .inspection import Inspection, inspect_source
from .mixture import Mixture, wrist_paths
from .opening import open_source, open_sources
from .profile import preset_names
from .scale import Scale, Statistics
from .sheet import contact_sheet
from .source import Source
from .statistics import training_statistics
from .types import Embodiment, Image, Observation, Sample, WristPath
from .writer import LeRobotWriter

__all__ = [
    "TARGETS",
    "Embodiment",
    "Image",
    "Inspection",
    "LeRobotWriter",
    "Mixture",
    "MixtureConfig",
    "Observation",
    "Sample",
    "Scale",
    "Source",
    "SourceConfig",
    "Statistics",
    "WristPath",
    "contact_sheet",
    "history_indices",
    "inspect_source",
    "open_source",
    "open_sources",
    "preset_names",
    "training_statistics",
    "wrist_paths",
]
