"""The ThinkWorld model, its prompt, its checkpoint and its runtime.

Names load when they are first used, so that a robot's client imports no torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from thinkworld_episodes import Observation as Observation
    from thinkworld_policy.backbones.dino_tower import VisionConfig as VisionConfig
    from thinkworld_policy.backbones.scratch import ScratchConfig as ScratchConfig
    from thinkworld_policy.checkpoint.manifest import Manifest as Manifest
    from thinkworld_policy.checkpoint.manifest import StageRecord as StageRecord
    from thinkworld_policy.checkpoint.storage import load_model as load_model
    from thinkworld_policy.checkpoint.storage import save_model as save_model
    from thinkworld_policy.inference.planning import Plan as Plan
    from thinkworld_policy.inference.runtime import Policy as Policy
    from thinkworld_policy.model.build import ModelConfig as ModelConfig
    from thinkworld_policy.model.build import build_model as build_model
    from thinkworld_policy.model.generation import Thoughts as Thoughts
    from thinkworld_policy.model.generation import score as score
    from thinkworld_policy.model.generation import think as think
    from thinkworld_policy.model.outputs import ForwardPass as ForwardPass
    from thinkworld_policy.model.vla import ThinkWorld as ThinkWorld
    from thinkworld_policy.processing.augmentation import AugmentationConfig as AugmentationConfig
    from thinkworld_policy.processing.batch import Batch as Batch
    from thinkworld_policy.processing.batch import Counts as Counts
    from thinkworld_policy.processing.batch import Example as Example
    from thinkworld_policy.processing.batch import collate as collate
    from thinkworld_policy.processing.batch import to_device as to_device
    from thinkworld_policy.processing.processor import Processor as Processor
    from thinkworld_policy.processing.processor import PromptConfig as PromptConfig
    from thinkworld_policy.processing.processor import TooLongError as TooLongError
    from thinkworld_policy.processing.processor import motion_of as motion_of

_NAMES = {
    "processing.augmentation": ("AugmentationConfig",),
    "backbones.dino_tower": ("VisionConfig",),
    "backbones.scratch": ("ScratchConfig",),
    "processing.batch": ("Batch", "Counts", "Example", "collate", "to_device"),
    "model.build": ("ModelConfig", "build_model"),
    "checkpoint.manifest": ("Manifest", "StageRecord"),
    "checkpoint.storage": ("load_model", "save_model"),
    "model.outputs": ("ForwardPass",),
    "model.vla": ("ThinkWorld",),
    "processing.processor": ("Processor", "PromptConfig", "TooLongError", "motion_of"),
    "inference.planning": ("Plan",),
    "inference.runtime": ("Policy",),
    "model.generation": ("Thoughts", "score", "think"),
}
_MODULES = {name: f"{__name__}.{module}" for module, names in _NAMES.items() for name in names}
_MODULES["Observation"] = "thinkworld_episodes"


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return list(_MODULES)
