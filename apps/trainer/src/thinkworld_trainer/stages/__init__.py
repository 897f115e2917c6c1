"""What each stage trains, on which data, with which loss."""

from thinkworld_trainer.stages.base import Stage
from thinkworld_trainer.stages.distil import Distil
from thinkworld_trainer.stages.rl import Rl
from thinkworld_trainer.stages.supervised import ActionSft, PostTrain, VlmSft

STAGES: tuple[type[Stage], ...] = (VlmSft, ActionSft, Rl, PostTrain, Distil)
"""In the order in which they run."""
