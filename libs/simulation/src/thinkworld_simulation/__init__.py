"""Records demonstrations and evaluates any policy in closed loop."""

from thinkworld_simulation.benchmark import run_benchmark
from thinkworld_simulation.environment import Environment, World
from thinkworld_simulation.evaluation import Policy, evaluate
from thinkworld_simulation.libero.config import LiberoConfig
from thinkworld_simulation.libero.tasks import libero_tasks
from thinkworld_simulation.metaworld.config import MetaWorldConfig, View
from thinkworld_simulation.metaworld.demonstrations import Demonstration, RecordConfig
from thinkworld_simulation.metaworld.recording import record_demonstrations
from thinkworld_simulation.metaworld.tasks import DEMO_TASKS, INSTRUCTIONS, SKILLS
from thinkworld_simulation.results import Benchmark
from thinkworld_simulation.scores import Evaluation, Rollout, Score, wilson_interval
from thinkworld_simulation.shifts import SHIFTS, Shift
from thinkworld_simulation.video import encode_mp4

__all__ = [
    "DEMO_TASKS",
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
    "Rollout",
    "Score",
    "Shift",
    "View",
    "World",
    "encode_mp4",
    "evaluate",
    "libero_tasks",
    "record_demonstrations",
    "run_benchmark",
    "wilson_interval",
]
