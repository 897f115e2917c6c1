"""What the model's passes return."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from thinkworld_policy.backbones.attention import KVCache


@dataclass(frozen=True)
class SuffixOutput:
    """The result of teacher-forcing `G` assistant turns after each of `B` prompts."""

    hidden: Tensor
    """`[B, G, T, width]`: the language model's final hidden states."""
    log_probs: Tensor
    """`[B, G, T]`: the log-probability of each supervised token, and 0 elsewhere."""
    imagined: Tensor | None
    """`[turns with future queries, patches, features]`, or None if no turn has queries."""


@dataclass(frozen=True)
class ForwardPass:
    """What `model(batch)` computes. The last three are None if the batch has no CoD, answer or future."""

    _cache: Callable[[], KVCache]
    hidden: Tensor | None = None
    """`[B, 1, T, width]`: the final hidden states of the assistant's turns."""
    log_probs: Tensor | None = None
    """`[B, 1, T]`: the log-probability of each supervised token, and 0 elsewhere."""
    imagined: Tensor | None = None
    """`[len(batch.futures), patches, features]`."""

    @cached_property
    def cache(self) -> KVCache:
        """The prompts' keys and values. Padding them takes time and memory, so it waits until they are wanted.

        For a batch with actions alone, it ends at the last layer that the expert reads.
        """
        return self._cache()
