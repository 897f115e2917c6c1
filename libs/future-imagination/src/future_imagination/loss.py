"""The distance between imagined and observed features."""

import torch
from pydantic import BaseModel, ConfigDict, NonNegativeFloat
from torch import Tensor
from torch.nn import functional as F

from future_imagination.features import check_maps, valid_patches


class LossConfig(BaseModel):
    """The constants of `future_loss`, with the paper's values as defaults."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    smooth_l1_weight: NonNegativeFloat = 0.25 * 21.792413
    smooth_l1_beta: NonNegativeFloat = 0.01


_PAPER = LossConfig()
_MIN_LENGTH = 1e-12


def future_loss(
    predicted: Tensor, target: Tensor, valid: Tensor | None = None, config: LossConfig = _PAPER
) -> Tensor:
    """Compute the mean over valid patches of 1 - cos(z, z*) + 0.25 * 21.792413 * SmoothL1(z, z*; beta = 0.01).

    z and z* are the two maps, L2-normalised per patch, and SmoothL1 is a mean over channels.

    Example:
        >>> future_loss(head(query_states), target(future_images)).backward()

    Args:
        predicted: [B, P, D] imagined patch features.
        target: [B, P, D] observed patch features. They get no gradient.
        valid: Bool [B] or [B, P], true where a future was observed. The rest of both maps is ignored, even NaN.
        config: SmoothL1's weight and beta.

    Returns:
        An FP32 scalar, which is a differentiable 0 if nothing is valid.
    """
    check_maps(predicted=predicted, target=target)
    keep = valid_patches(valid, predicted)
    z = predicted.float()
    if valid is not None:
        z = torch.where(keep[..., None], z, 0.0)
    z = z * (keep[..., None] * (z * z).sum(dim=-1, keepdim=True).clamp(min=_MIN_LENGTH**2).rsqrt())
    goal = F.normalize(target.detach().float(), dim=-1, eps=_MIN_LENGTH)
    goal.masked_fill_(~keep[..., None], 0.0)
    # Invalid patches are 0 in both maps, so they add nothing to either sum.
    count = keep.sum()
    cosine = (z * goal).sum()
    smooth_l1 = F.smooth_l1_loss(z, goal, reduction="sum", beta=config.smooth_l1_beta) / z.shape[-1]
    return (count - cosine + config.smooth_l1_weight * smooth_l1) / count.clamp(min=1)
