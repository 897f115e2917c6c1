"""The distance between imagined and observed features."""

from pydantic import BaseModel, ConfigDict, NonNegativeFloat
from torch import Tensor
from torch.nn import functional as F

from future_imagination.features import check_maps, valid_patches


class LossConfig(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    smooth_l1_weight: NonNegativeFloat = 0.25 * 21.792413
    smooth_l1_beta: NonNegativeFloat = 0.01


_PAPER = LossConfig()
_MIN_LENGTH = 1e-12


def future_loss(
    predicted: Tensor, target: Tensor, valid: Tensor | None = None, config: LossConfig = _PAPER
) -> Tensor:
    """Mean over valid patches of 1 - cos(z, z*) + 0.25 * 21.792413 * SmoothL1(z, z*; beta = 0.01), in FP32.

    z and z* are the [B, P, D] maps, L2-normalised per patch, and SmoothL1 is a mean over channels. `valid` is
    bool [B] or [B, P]. The target gets no gradient and may hold anything where it is invalid. With nothing
    valid the result is a differentiable 0.
    """
    check_maps(predicted=predicted, target=target)
    keep = valid_patches(valid, predicted)
    z = predicted.float()
    z = z * (keep[..., None] * (z * z).sum(dim=-1, keepdim=True).clamp(min=_MIN_LENGTH**2).rsqrt())
    goal = F.normalize(target.detach().float(), dim=-1, eps=_MIN_LENGTH)
    goal.masked_fill_(~keep[..., None], 0.0)
    # Invalid patches are 0 in both maps, so they add nothing to either sum.
    count = keep.sum()
    cosine = (z * goal).sum()
    smooth_l1 = F.smooth_l1_loss(z, goal, reduction="sum", beta=config.smooth_l1_beta) / z.shape[-1]
    return (count - cosine + config.smooth_l1_weight * smooth_l1) / count.clamp(min=1)
