"""Records demonstrations and evaluates any policy in closed loop."""

from thinkworld_simulation.benchmark import evaluate, run_benchmark
from thinkworld_simulation.environment import Environment, World, load_world
from thinkworld_simulation.libero.tasks import libero_tasks
from thinkworld_simulation.libero.world import LiberoConfig
from thinkworld_simulation.metaworld.config import View
from thinkworld_simulation.metaworld.demonstrations import Demonstration, RecordConfig
from thinkworld_simulation.metaworld.recording import record_demonstrations
from thinkworld_simulation.metaworld.tasks import (
    ALL_TASKS,
    BUTTON_TASKS,
    DEMO_TASKS,
    GRASP_TASKS,
    INSTRUCTIONS,
    SKILLS,
)
from thinkworld_simulation.metaworld.world import MetaWorldConfig
from thinkworld_simulation.results import Benchmark
from thinkworld_simulation.rollouts import Policy
from thinkworld_simulation.scores import Evaluation, Rollout, Score, wilson_interval
from thinkworld_simulation.shifts import SHIFTS, Shift
from thinkworld_simulation.sources import Recording, SimulationConfig, record_sources, recorded_sources
from thinkworld_simulation.video import encode_mp4
from thinkworld_simulation.workers import default_workers

__all__ = [
    "ALL_TASKS",
    "BUTTON_TASKS",
    "DEMO_TASKS",
    "GRASP_TASKS",
    "INSTRUCTIONS",
    "SHIFTS",
    "SKILLS",
    "Benchmark",
    "Demonstration",
    "Environment",
    "Evaluation",
    "LiberoConfig",
    "MetaWorldConfig",
    "Policy",
    "RecordConfig",
    "Recording",
    "Rollout",
    "Score",
    "Shift",
    "SimulationConfig",
    "View",
    "World",
    "default_workers",
    "encode_mp4",
    "evaluate",
    "libero_tasks",
    "load_world",
    "record_demonstrations",
    "record_sources",
    "recorded_sources",
    "run_benchmark",
    "wilson_interval",
]
