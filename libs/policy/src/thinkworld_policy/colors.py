"""Measures what recolouring does to DINO's features, for `augmentation.color_noise`.

Distorting an image means encoding it again. Adding the change that another frame underwent costs almost nothing, and
gives a cached frame new colours each time that it is drawn.
"""

import numpy as np
import torch
from torch import Tensor

from thinkworld_episodes import Mixture
from thinkworld_policy.backbones.dino_vlm import DinoVLM
from thinkworld_policy.model.vla import ThinkWorld
from thinkworld_policy.processing.augmentation import COLOR_CHANGES, turn_hue
from thinkworld_policy.processing.prompt import VisionInput

_SATURATION = 0.3, 2.0


def measure_color_changes(model: ThinkWorld, mixture: Mixture) -> None:
    """Recolours the first views of a training mixture, and gives the backbone the changes in their features.

    A backbone without a frozen DINO is left as it is, and takes no such noise.
    """
    backbone, prompt = model.backbone, model.manifest.prompt
    if not isinstance(backbone, DinoVLM):
        return
    views: list[Tensor] = []
    for position in range(COLOR_CHANGES):
        for image in mixture[position].observation.images.values():
            size = model.processor.chat.size(image, prompt.min_pixels, prompt.image_pixels)
            views.append(VisionInput((image,), size).pixels()[0])
        if len(views) >= COLOR_CHANGES:
            break
    if not views:
        return
    rng, changes = np.random.default_rng(0), []
    for shape in dict.fromkeys(view.shape for view in views):
        originals = [view for view in views if view.shape == shape]
        before, after = (
            backbone.patch_features(torch.stack(frames).to(model.device), pooled=False)
            for frames in (originals, [_recolored(view, rng) for view in originals])
        )
        changes.append(after - before)
    backbone.color_changes = torch.cat(changes)[torch.arange(COLOR_CHANGES) % len(views)]


def _recolored(view: Tensor, rng: np.random.Generator) -> Tensor:
    from torchvision.transforms.v2 import functional as tf  # Slow to import.

    return tf.adjust_saturation(turn_hue(view, rng.uniform(-0.5, 0.5)), rng.uniform(*_SATURATION))
