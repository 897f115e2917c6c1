"""The VLMs that can serve as a backbone, and what is needed to write another.

Subclass `Backbone` and `ChatFormat`, and name the class in `ModelConfig.backbone_class`.
"""

from pathlib import Path

import torch

from thinkworld_episodes import InputError
from thinkworld_episodes.plugins import reference_name, resolve
from thinkworld_policy.backbones.base import Backbone
from thinkworld_policy.backbones.chat import ChatFormat
from thinkworld_policy.backbones.dino_vlm import MODEL_TYPE, DinoVLM
from thinkworld_policy.backbones.pretrained import load_config_fields, without_progress_bars
from thinkworld_policy.backbones.qwen3_vl import Qwen3VL
from thinkworld_policy.backbones.smolvlm import SmolVLM
from thinkworld_policy.checkpoint.folders import require_hub
from thinkworld_policy.processing.prompt import Grid, VisionInput

__all__ = [
    "BUILT_IN",
    "Backbone",
    "ChatFormat",
    "Grid",
    "VisionInput",
    "backbone_class",
    "open_backbone",
    "without_progress_bars",
]

BUILT_IN: dict[str, type[Backbone]] = {"qwen3_vl": Qwen3VL, "smolvlm": SmolVLM, MODEL_TYPE: DinoVLM}
"""The class for each `model_type` that needs no `backbone_class`."""


def backbone_class(reference: type[Backbone] | str) -> type[Backbone]:
    """Imports the class that `module:Name` names, or checks the class that is given."""
    kind = resolve(reference)
    if not (isinstance(kind, type) and issubclass(kind, Backbone)):
        raise InputError(
            f"{reference_name(reference)} is no backbone: name a subclass of thinkworld_policy.backbones.Backbone."
        )
    return kind


def open_backbone(
    name: str | Path,
    kind: type[Backbone] | None = None,
    *,
    weights: bool = True,
    dtype: torch.dtype = torch.float32,
    exact: bool = False,
) -> Backbone:
    """Opens a backbone from a hub id or a folder. See `Backbone.from_pretrained` for the options.

    Args:
        name: The hub id or folder.
        kind: Its class. By default the one of `BUILT_IN` for its `model_type`.
    """
    require_hub(name)
    if kind is None:
        model_type = load_config_fields(name).get("model_type")
        if model_type is None:
            raise OSError(f"Cannot open the backbone {name}: it has no config.json that names a model_type.")
        if model_type not in BUILT_IN:
            raise InputError(
                f"{name} is a {model_type} model: use one of type qwen3_vl or smolvlm, or name a Backbone class"
                " for it in model.backbone_class."
            )
        kind = BUILT_IN[model_type]
    return kind.from_pretrained(name, weights=weights, dtype=dtype, exact=exact)
