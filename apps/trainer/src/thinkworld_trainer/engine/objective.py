"""What the engine needs to know about the thing that it trains."""

from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from typing import Any, Literal, NamedTuple, Protocol

from torch import Tensor, nn

Split = Literal["train", "validation"]
Batches = Callable[[Split, int], Sized]
"""Gives this rank's micro-batches for a split and a step, in any container whose length is their number.

It is sent to the loader processes. Its result must depend on the arguments alone, so that any step can be resumed.
An empty result means that the split has no data.
"""


class ParameterGroup(NamedTuple):
    parameters: Sequence[nn.Parameter]
    learning_rate: float
    """The peak of the schedule."""


class MicroBatchLoss(NamedTuple):
    """One micro-batch's part of a step. Summed over micro-batches and ranks, the parts give the step's values."""

    loss: Tensor
    metrics: Mapping[str, Tensor | float] = {}
    """Summed likewise, except that a metric whose name ends in `_gap` takes the maximum."""


class Objective(Protocol):
    """A model with its data and its loss."""

    @property
    def name(self) -> str: ...

    @property
    def model(self) -> nn.Module: ...

    @property
    def batches(self) -> Batches: ...

    def parameter_groups(self) -> Sequence[ParameterGroup]:
        """Returns the parameters to train. The engine freezes all others."""

    def losses(self, batches: Any) -> Iterator[MicroBatchLoss]:
        """Yields each micro-batch's loss when it is asked for, so that one graph is alive at a time.

        Ranks may have different numbers of micro-batches, so any exchange between them comes before the first.
        """

    def evaluate(self, step: int) -> Mapping[str, float]:
        """Returns any metrics beyond the validation losses. Every rank calls it after each validation."""
