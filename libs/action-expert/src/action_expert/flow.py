"""Flow matching on straight paths from noise (t = 0) to actions (t = 1), apart from any network."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from action_expert.checks import check_shape
from action_expert.chunking import Continuation
from action_expert.config import ExpertConfig

Seed = int | Sequence[int]

# Errors above this, in normalised units, count by their size rather than their square. Where a network cannot
# tell which mode is meant, it then takes the likelier one, not their mean.
_HUBER = 0.03


class FlowDraws(NamedTuple):
    """The random inputs of the loss."""

    noise: Tensor
    """[B, draws, steps, action_width]"""
    time: Tensor
    """[B, draws]"""


def training_time(uniform: Tensor, config: ExpertConfig) -> Tensor:
    """Uniform numbers -> min_time + (1 - min_time) * Beta(1, time_beta), by the inverse distribution."""
    return 1 - (1 - config.min_time) * (1 - uniform) ** (1 / config.time_beta)


def uniform_of(time: Tensor, config: ExpertConfig) -> Tensor:
    """The inverse of `training_time`."""
    return 1 - ((1 - time) / (1 - config.min_time)).clamp(0, 1) ** config.time_beta


def seeded_draws(seeds: Sequence[Seed], steps: int, config: ExpertConfig) -> FlowDraws:
    uniform = np.empty((len(seeds), config.draws), np.float32)
    # Steps come first, so that an example's noise does not depend on how far its batch is padded.
    noise = np.empty((len(seeds), steps, config.draws, config.action_width), np.float32)
    for row, seed in enumerate(seeds):
        stream = np.random.default_rng(seed)
        stream.random(out=uniform[row], dtype=np.float32)
        stream.standard_normal(out=noise[row], dtype=np.float32)
    return FlowDraws(
        torch.from_numpy(noise).transpose(1, 2), training_time(torch.from_numpy(uniform), config)
    )


def complete_draws(
    actions: Tensor,
    noise: Tensor | None,
    time: Tensor | None,
    generator: torch.Generator | None,
    config: ExpertConfig,
) -> FlowDraws:
    """Draw whichever of `noise` and `time` is missing, and bring both to the actions' device in FP32."""
    batch, steps, width = actions.shape
    given = noise if time is None else time
    draws = given.shape[1] if given is not None and given.ndim > 1 else config.draws
    device = actions.device if generator is None else generator.device
    if time is None:
        time = training_time(torch.rand(batch, draws, generator=generator, device=device), config)
    if noise is None:
        noise = torch.randn(batch, draws, steps, width, generator=generator, device=device)
    noise = noise[:, :, :steps] if noise.ndim == 4 else noise
    check_shape("time", time, (batch, draws))
    check_shape("noise", noise, (batch, draws, steps, width))
    return FlowDraws(_upload(noise, actions.device), _upload(time, actions.device))


def _upload(tensor: Tensor, device: torch.device) -> Tensor:
    # A blocking copy to a GPU waits for all the work before it. Only a copy to the host has to.
    return tensor.to(device, torch.float32, non_blocking=tensor.is_cpu)


def flow_loss(
    network: Callable[[Tensor], Tensor], actions: Tensor, mask: Tensor, draws: FlowDraws, config: ExpertConfig
) -> Tensor:
    """The error of network(x_t), with x_t = (1 - t) noise + t a, as a mean over valid entries and draws.

    That is (output - (a - noise))^2 for a velocity, and the `chunk_distance` from a for actions.
    """
    valid = mask[:, None]
    noise, target = torch.where(valid, draws.noise, 0.0), torch.where(valid, actions[:, None], 0.0)
    velocity = target - noise
    output = torch.where(valid, network(torch.addcmul(noise, draws.time[..., None, None], velocity)), 0.0)
    if config.prediction == "actions":
        return chunk_distance(output, target, mask)
    return (output - velocity).square().sum() / (mask.sum() * noise.shape[1]).clamp(min=1)


def chunk_distance(found: Tensor, wanted: Tensor, mask: Tensor) -> Tensor:
    """Average sqrt(MSE + c^2) - c over chunks [B, draws, steps, action_width] that are 0 outside `mask`.

    Each chunk weighs as much as it has valid entries, as with a squared error.
    """
    entries = mask.sum(dim=(1, 2))[:, None]
    mean_square = (found - wanted).square().sum(dim=(2, 3)) / entries.clamp(min=1)
    distance = (mean_square + _HUBER**2).sqrt() - _HUBER
    return (entries * distance).sum() / (entries.sum() * found.shape[1]).clamp(min=1)


def euler(
    network: Callable[[Tensor, Tensor], Tensor],
    tables: Tensor,
    noise: Tensor,
    mask: Tensor | None,
    previous: Continuation | None,
    config: ExpertConfig,
) -> Tensor:
    """x += velocity / steps for each step's modulation table, in FP32, with masked entries held at 0."""

    def masked(x: Tensor) -> Tensor:
        return x if mask is None else torch.where(mask, x, 0.0)

    x, steps = masked(noise.float()), len(tables)
    if previous is not None and config.prediction == "actions":
        # Such a network settles on a mode in its first step, before any steering. Its last step forgets x.
        x = x + previous.actions
    for step, table in enumerate(tables.unbind()):
        v = network(x, table)
        if config.prediction == "actions":
            v = (v - x) / (1 - step / steps)
        if previous is not None:
            v = previous.steer(x, v, step / steps, limit=steps)
        x = masked(torch.add(x, v, alpha=1 / steps))
    return x if previous is None else masked(previous.pin(x))
