"""A training loop that distils an expert's sampler, for hosts that have no loop of their own."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from action_expert.errors import InputError
from action_expert.expert import ActionExpert


def distill(
    expert: ActionExpert,
    batches: Iterable[Sequence[Any]],
    *,
    steps: int = 2,
    updates: int = 1000,
    learning_rate: float = 1e-4,
    seed: int = 0,
) -> list[float]:
    """Teach a trained expert, in place, to sample in `steps` steps. Its flow network is left as it is.

    This is `expert.add_student(steps)`, then Adam with a cosine decay on `expert.distillation_loss`.

    Example:
        >>> distill(expert, [(keys, values, actions, mask)], steps=2)
        >>> chunk = expert.sample(keys, values, mask=mask)  # two passes through the network

    Args:
        expert: An expert that has been trained with `loss`.
        batches: Tuples of `(keys, values, actions, mask)`, and `context_mask` if there is one, as `loss` takes
            them. A list or a data loader is gone through as often as needed.
        steps: The number of network passes in a sample, usually 1 or 2.
        updates: The number of optimiser steps.
        learning_rate: The peak. Start from the one that the expert was trained with.
        seed: Decides the noise.

    Returns:
        Each update's loss: about the RMS distance from the flow network's actions, in normalised units.
    """
    if updates < 1:
        raise InputError(f"updates is {updates}: distil for at least 1")
    parameters = list(expert.add_student(steps).requires_grad_().parameters())
    optimizer = torch.optim.Adam(parameters, lr=learning_rate, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, updates)
    generator = torch.Generator(parameters[0].device).manual_seed(seed)
    losses = []
    for _, batch in zip(range(updates), _epochs(batches), strict=False):
        with torch.enable_grad():
            loss = expert.distillation_loss(*batch, generator=generator)  # type: ignore[misc]
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        losses.append(loss.detach())
    return torch.stack(losses).tolist()


def _epochs(batches: Iterable[Sequence[Any]]) -> Iterator[Sequence[Any]]:
    """Unlike `itertools.cycle`, this keeps no batch: a KV cache is large."""
    while True:
        empty = True
        for batch in batches:
            empty = False
            yield batch
        if empty:
            raise InputError("the batches ran out before the last update: pass a list or a data loader")
