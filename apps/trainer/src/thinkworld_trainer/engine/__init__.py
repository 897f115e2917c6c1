"""Trains any `Objective`, on one process or many, and resumes it exactly. It imports nothing of ThinkWorld."""

from thinkworld_trainer.engine.config import LoopConfig, MachineConfig, OptimizerConfig, Settings
from thinkworld_trainer.engine.faults import Stopped, explained_shortages, stop_requests
from thinkworld_trainer.engine.logging import Logger
from thinkworld_trainer.engine.loop import fit
from thinkworld_trainer.engine.machine import Machine, open_machine
from thinkworld_trainer.engine.objective import MicroBatchLoss, Objective, ParameterGroup, Split
from thinkworld_trainer.engine.processes import run_in_processes
from thinkworld_trainer.engine.zero import uses_zero
