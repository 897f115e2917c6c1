"""Images of feature maps."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from future_imagination.errors import InputError

# The darkest and brightest percent of patches saturate, so that a few outliers cannot grey out the rest.
_CLIP = 0.01
# A few directions are refined in place of a full decomposition, whose cost is cubic in the feature width.
_DIRECTIONS, _ITERATIONS = 16, 6


@torch.no_grad()
def pca_colors(*feature_maps: Tensor) -> tuple[Tensor, ...]:
    """Colour feature maps by the first three principal components of all of them together.

    Equal features look the same in every image. Patches are L2-normalised first, as the loss sees them.

    Args:
        *feature_maps: Each [..., P, D], where P = side * side.

    Returns:
        For each map, uint8 RGB [..., side, side, 3] on the CPU.
    """
    shapes = [list(features.shape) for features in feature_maps]
    if not shapes or any(
        len(shape) < 2 or 0 in shape or shape[-1] != shapes[0][-1] or math.isqrt(shape[-2]) ** 2 != shape[-2]
        for shape in shapes
    ):
        raise ValueError(
            f"give maps of [..., patches, features] with square grids and one width, not {shapes}"
        )
    rows = [features.flatten(end_dim=-2).float().cpu() for features in feature_maps]
    patches = F.normalize(torch.cat(rows), dim=1)
    if not patches.isfinite().all():
        raise InputError("a feature map holds NaN or infinity: leave out the samples that have no future")
    patches = patches - patches.mean(dim=0)
    with torch.autocast("cpu", enabled=False), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        axes = torch.svd_lowrank(patches, min(_DIRECTIONS, *patches.shape), _ITERATIONS)[2][:, :3]
        # A component's sign is arbitrary; fixing it keeps the colours the same on every machine.
        axes = axes * axes.gather(0, axes.abs().argmax(dim=0, keepdim=True)).sign()
        scores = F.pad(patches @ axes, (0, 3 - axes.shape[1]))
    low, high = scores.quantile(torch.tensor([_CLIP, 1 - _CLIP]), dim=0)
    colors = (255 * (scores - low) / (high - low).clamp(min=1e-3)).round().clamp(0, 255).to(torch.uint8)
    return tuple(
        piece.reshape(*shape[:-2], math.isqrt(shape[-2]), -1, 3)
        for piece, shape in zip(colors.split([len(part) for part in rows]), shapes, strict=True)
    )
