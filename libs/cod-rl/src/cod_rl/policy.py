"""What a policy must offer to be trained."""

from dataclasses import dataclass
from typing import Protocol, TypeVar

from torch import Tensor

from cod_rl.shapes import check_axes, check_mask, check_shape

Prompts_contra = TypeVar("Prompts_contra", contravariant=True)


@dataclass(frozen=True)
class Candidates:
    """K sampled token sequences for each of B prompts, padded to T tokens."""

    tokens: Tensor
    """[B, K, T] long."""
    mask: Tensor
    """[B, K, T] bool, true on the tokens that were sampled, the closing one included."""
    log_probs: Tensor
    """[B, K, T], under the distribution that the tokens were drawn from."""
    well_formed: Tensor
    """[B, K] bool."""
    imagined: Tensor
    """[B, K, P, D], the future features that each candidate leads the model to expect."""

    def __post_init__(self) -> None:
        check_axes("tokens", self.tokens, "batch", "candidates", "tokens")
        check_axes("imagined", self.imagined, "batch", "candidates", "patches", "features")
        groups = self.tokens.shape[:2]
        check_mask("mask", self.mask, self.tokens.shape)
        check_shape("log_probs", self.log_probs, self.tokens.shape)
        check_mask("well_formed", self.well_formed, groups)
        check_shape("imagined", self.imagined, (*groups, *self.imagined.shape[2:]))


class TokenPolicy(Protocol[Prompts_contra]):
    """A batch of prompts is of any type: it is only ever handed back to the policy."""

    def sample(self, prompts: Prompts_contra, group_size: int, /) -> Candidates:
        """Draw `group_size` candidates per prompt at temperature 1, with no top-k or top-p."""
        ...

    def log_probs(self, prompts: Prompts_contra, candidates: Candidates, /) -> Tensor:
        """Differentiable [B, K, T] log-probabilities of the tokens, under the distribution `sample` uses."""
        ...
