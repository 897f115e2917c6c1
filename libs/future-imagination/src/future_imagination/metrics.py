"""How close an imagined future is to the observed one, overall and where the scene moved."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from future_imagination.features import check_maps, valid_patches


class FeatureMetrics(NamedTuple):
    """Cosine similarities between imagined and observed patch features."""

    cosine: Tensor
    """The mean over all patches."""
    motion_cosine: Tensor
    """The mean over the quarter of each sample's patches that changed most."""


@torch.no_grad()
def feature_metrics(
    predicted: Tensor, future: Tensor, current: Tensor, valid: Tensor | None = None
) -> FeatureMetrics:
    """Measure cos(predicted, future) over all patches, and over the quarter that changed most.

    A patch's change is 1 - cos(current, future), and the quarter is rounded up.

    Example:
        >>> baseline = feature_metrics(current, future, current)  # the score for expecting nothing to move

    Args:
        predicted: [B, P, D] imagined patch features.
        future: [B, P, D] patch features of the later frames.
        current: [B, P, D] patch features of the earlier frames.
        valid: Bool [B] or [B, P], true where a future was observed. The rest is ignored, even NaN.

    Returns:
        Two FP32 scalars, which are NaN if nothing is valid.
    """
    check_maps(predicted=predicted, future=future, current=current)
    keep = valid_patches(valid, future)
    cosine = F.cosine_similarity(predicted.float(), future.float(), dim=-1)
    stillness = torch.where(keep, F.cosine_similarity(current.float(), future.float(), dim=-1), torch.inf)
    rank = stillness.argsort(dim=1, stable=True).argsort(dim=1)
    moving = 4 * rank < keep.sum(dim=1, keepdim=True)
    return FeatureMetrics(cosine[keep].mean(), cosine[moving].mean())
