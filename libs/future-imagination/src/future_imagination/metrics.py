"""How close an imagined future is to the observed one, overall and where the scene moved."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from future_imagination.features import check_maps, valid_patches


class FeatureMetrics(NamedTuple):
    cosine: Tensor
    """The mean over all patches."""
    motion_cosine: Tensor
    """The mean over the quarter of each sample's patches that changed most."""


@torch.no_grad()
def feature_metrics(
    predicted: Tensor, future: Tensor, current: Tensor, valid: Tensor | None = None
) -> FeatureMetrics:
    """Three [B, P, D] maps -> two FP32 scalars, which are NaN if nothing is valid.

    A patch's change is 1 - cos(current, future), and the quarter is rounded up. Pass `current` as the
    prediction to score the baseline that expects nothing to move.
    """
    check_maps(predicted=predicted, future=future, current=current)
    keep = valid_patches(valid, future)
    cosine = F.cosine_similarity(predicted.float(), future.float(), dim=-1)
    stillness = torch.where(keep, F.cosine_similarity(current.float(), future.float(), dim=-1), torch.inf)
    rank = stillness.argsort(dim=1, stable=True).argsort(dim=1)
    moving = 4 * rank < keep.sum(dim=1, keepdim=True)
    return FeatureMetrics(cosine[keep].mean(), cosine[moving].mean())
