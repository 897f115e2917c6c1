"""The ThinkWorld model, its prompt, its checkpoint and its runtime."""

from thinkworld_episodes import Observation
from thinkworld_policy.augmentation import AugmentationConfig
from thinkworld_policy.backbones.scratch import ScratchConfig
from thinkworld_policy.batch import Batch, Example, collate, to_device
from thinkworld_policy.build import ModelConfig, build_model
from thinkworld_policy.checkpoint import load_model, save_model
from thinkworld_policy.model import Manifest, ThinkWorld
from thinkworld_policy.processor import Processor, PromptConfig, TooLongError, motion_of
from thinkworld_policy.runtime import Policy
from thinkworld_policy.thinking import Thoughts, score, think

__all__ = [
    "AugmentationConfig",
    "Batch",
    "Example",
    "Manifest",
    "ModelConfig",
    "Observation",
    "Policy",
    "Processor",
    "PromptConfig",
    "ScratchConfig",
    "ThinkWorld",
    "Thoughts",
    "TooLongError",
    "build_model",
    "collate",
    "load_model",
    "motion_of",
    "save_model",
    "score",
    "think",
    "to_device",
]
