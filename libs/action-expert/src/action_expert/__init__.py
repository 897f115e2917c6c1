"""MolmoAct2's flow-matching action expert, over any transformer's keys and values."""

from action_expert.chunking import Continuation, continuation
from action_expert.config import ExpertConfig
from action_expert.distillation import distill
from action_expert.errors import InputError
from action_expert.expert import ActionExpert
from action_expert.flow import FlowDraws
from action_expert.graphs import GraphedSampler
from action_expert.layout import ChunkLayout
from action_expert.replay import Graphed

__all__ = [
    "ActionExpert",
    "ChunkLayout",
    "Continuation",
    "ExpertConfig",
    "FlowDraws",
    "Graphed",
    "GraphedSampler",
    "InputError",
    "continuation",
    "distill",
]
