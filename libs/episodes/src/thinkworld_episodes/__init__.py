"""Reads robot and human recordings in place, as training windows."""

from thinkworld_episodes.config import TARGETS, MixtureConfig, RetargetConfig, SourceConfig
from thinkworld_episodes.embodiments.profile import preset_names
from thinkworld_episodes.errors import InputError
from thinkworld_episodes.inspection import Inspection, inspect_source
from thinkworld_episodes.media.clips import Clip, ImageReader
from thinkworld_episodes.opening import open_source, open_sources
from thinkworld_episodes.readers.contract import Column, Contents, Episode, Problem, Reader
from thinkworld_episodes.retargeting import retarget_sources
from thinkworld_episodes.sampling.history import history_indices
from thinkworld_episodes.sampling.mixture import Mixture, wrist_paths
from thinkworld_episodes.sampling.scale import ActionChannel, Scale, Statistics
from thinkworld_episodes.sampling.statistics import training_statistics
from thinkworld_episodes.sheet import contact_sheet
from thinkworld_episodes.source import Source
from thinkworld_episodes.starter import write_embodiment
from thinkworld_episodes.types import Embodiment, Image, Observation, Sample, WristPath
from thinkworld_episodes.writer import LeRobotWriter

__all__ = [
    "TARGETS",
    "ActionChannel",
    "Clip",
    "Column",
    "Contents",
    "Embodiment",
    "Episode",
    "Image",
    "ImageReader",
    "InputError",
    "Inspection",
    "LeRobotWriter",
    "Mixture",
    "MixtureConfig",
    "Observation",
    "Problem",
    "Reader",
    "RetargetConfig",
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
    "retarget_sources",
    "training_statistics",
    "wrist_paths",
    "write_embodiment",
]
