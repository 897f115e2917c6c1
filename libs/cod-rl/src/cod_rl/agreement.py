"""The check that a policy samples from the distribution that it scores with."""

import torch
from torch import Tensor

from cod_rl.shapes import check_mask, check_shape

# No token counts for more than this, so a rare one that rounding has moved far cannot stop a run.
_MAX_TOKEN_GAP = 1.0
_MAX_MEAN_GAP = 0.02
_MAX_MEDIAN_GAP = 0.25
# A run makes this check a million times, and a small batch says little about its own spread.
_STANDARD_ERRORS, _MIN_SPREAD = 5, 0.1


@torch.no_grad()
def check_sampler(log_probs: Tensor, sampler_log_probs: Tensor, mask: Tensor) -> None:
    """Refuse a sampler that disagrees with the scorer by more than rounding. Call it before any update.

    Over n tokens, the gaps d = sampler_log_probs - log_probs are clipped to [-1, 1], and refused if

        |mean(d)| > 0.02 + 5 max(std(d), 0.1) / sqrt(n)    or    median(|d|) > 0.25 + 1 / sqrt(n).

    The mean estimates the KL divergence between the two. Rounding errs both ways and cancels in it, whereas
    top-k, top-p and a temperature all favour the tokens that they draw. This waits for the device.

    Args:
        log_probs: [B, K, T], as the policy scores the sampled tokens.
        sampler_log_probs: [B, K, T], under the distribution that they were drawn from.
        mask: Bool [B, K, T], true on the sampled tokens.

    Raises:
        ValueError: If they disagree.
    """
    check_shape("sampler_log_probs", sampler_log_probs, log_probs.shape)
    check_mask("mask", mask, log_probs.shape)
    gaps = (sampler_log_probs.float() - log_probs.float())[mask].clamp(-_MAX_TOKEN_GAP, _MAX_TOKEN_GAP)
    if len(gaps) == 0:
        return
    mean, spread, median = torch.stack([gaps.mean(), gaps.std(correction=0), gaps.abs().median()]).tolist()
    root = len(gaps) ** 0.5
    biased = abs(mean) > _MAX_MEAN_GAP + _STANDARD_ERRORS * max(spread, _MIN_SPREAD) / root
    if biased or median > _MAX_MEDIAN_GAP + 1 / root:
        raise ValueError(
            f"the sampler and the scorer disagree by more than rounding (over {len(gaps)} tokens, log-probabilities "
            f"differ by {mean:+.3f} on average and by {median:.3f} typically): sample at temperature 1 with no "
            "top-k, top-p, penalty or dropout, or pass on_policy=False if the policy has been updated since"
        )
