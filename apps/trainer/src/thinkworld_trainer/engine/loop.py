"""The one training loop."""

import math
import time
from collections import deque
from collections.abc import Mapping, Sized
from contextlib import closing
from itertools import chain, islice, repeat
from pathlib import Path
from threading import Event

import torch

from thinkworld_trainer.engine.config import LoopConfig, OptimizerConfig
from thinkworld_trainer.engine.faults import InputError, Stopped
from thinkworld_trainer.engine.loader import load_steps
from thinkworld_trainer.engine.logging import Logger
from thinkworld_trainer.engine.machine import Machine
from thinkworld_trainer.engine.metrics import PendingMetrics
from thinkworld_trainer.engine.objective import MicroBatchLoss, Objective
from thinkworld_trainer.engine.optimizer import Optimizer
from thinkworld_trainer.engine.snapshots import Snapshots
from thinkworld_trainer.engine.zero import ZeroOptimizer, uses_zero


def fit(
    objective: Objective,
    config: LoopConfig,
    optimizer_config: OptimizerConfig,
    machine: Machine,
    snapshot_folder: Path,
    logger: Logger,
    stop: Event | None = None,
    first_step: int = 0,
) -> None:
    """Trains the objective's model in place, from the newest snapshot if there is one.

    Args:
        objective: The model, which is already on `machine.device`, with its data and its loss.
        config: The number of steps, the schedule and the validation.
        optimizer_config: AdamW's or Muon's settings.
        machine: From `open_machine`.
        snapshot_folder: Where to save every `machine.config.save_minutes`.
        logger: Receives each step's metrics.
        stop: Once it is set on any rank, the loop ends its step, saves, and raises `Stopped`.
        first_step: The steps that the model has had before. The schedule spans the remaining ones.
    """
    optimizer = make_optimizer(objective, optimizer_config, machine)
    snapshots = Snapshots(snapshot_folder, machine)
    start = snapshots.restore(optimizer, first_step)
    optimizer.schedule(lambda taken: config.lr_scale(start + taken, first_step))
    on_gpu = machine.device.type == "cuda"
    loader = load_steps(objective.batches, "train", range(start, config.steps), machine.workers, on_gpu)
    pending: deque[tuple[int, PendingMetrics]] = deque()
    saved = logged = time.monotonic()

    with logger.open(objective.name, start, config.steps) as log, closing(loader):
        for step, batches in enumerate(loader, start + 1):
            pending.append((step, take_step(objective, batches, optimizer)))
            overdue = time.monotonic() - saved > 60 * machine.config.save_minutes
            requests = machine.gather((bool(stop and stop.is_set()), overdue))
            stopping, overdue = map(any, zip(*requests, strict=True))
            validating = step % config.validate_every == 0 or step == config.steps or config.keeps(step)

            # A GPU's metrics are read a step late, so that it always has work queued.
            lag = 1 if on_gpu and not (stopping or overdue or validating) else 0
            while len(pending) > lag:
                done, waiting = pending.popleft()
                metrics = _require_finite(waiting.read(), objective, done)
                if validating and done == step:
                    metrics |= _require_finite(_validate(objective, config, machine, step), objective, done)
                now = time.monotonic()
                log(done, metrics | {"rate": config.lr_scale(done - 1, first_step), "seconds": now - logged})
                logged = now

            if stopping or overdue or step == config.steps:
                largest = torch.nn.utils.get_total_norm(optimizer.parameters, math.inf)
                _require_finite({"largest weight": largest.item()}, objective, step)
            if stopping or (overdue and step < config.steps):
                snapshots.save(optimizer, step)
                saved = time.monotonic()
            if stopping:
                raise Stopped(f"at {objective.name} step {step}")
    optimizer.close()


def make_optimizer(objective: Objective, config: OptimizerConfig, machine: Machine) -> Optimizer:
    """Freezes all but the objective's parameter groups, and returns an optimiser over those."""
    groups = objective.parameter_groups()
    trained = {parameter for group in groups for parameter in group.parameters}
    for parameter in objective.model.parameters():
        parameter.requires_grad_(parameter in trained)
    kind = ZeroOptimizer if uses_zero(config, machine) else Optimizer
    return kind(objective.model, groups, config, machine)


def take_step(objective: Objective, batches: Sized, optimizer: Optimizer) -> PendingMetrics:
    """Accumulates the gradients of a step's micro-batches, and updates the parameters."""
    machine = optimizer.machine
    # ZeRO-2 exchanges every micro-batch's gradients, so a rank with fewer of them makes up with empty ones.
    count = max(machine.gather(len(batches)))
    losses = chain(objective.losses(batches), repeat(MicroBatchLoss(torch.zeros((), device=machine.device))))
    parts = []
    for done, (loss, metrics) in enumerate(islice(losses, count), start=1):
        optimizer.backward(loss, last=done == count)
        parts.append({"loss": loss.detach(), **metrics})
    norm = optimizer.step()
    if machine.is_main:  # Every rank has the same norm, and metrics are summed over ranks.
        parts.append({"gradient_norm": norm})
    return PendingMetrics(parts, machine)


@torch.no_grad()
def _validate(objective: Objective, config: LoopConfig, machine: Machine, step: int) -> dict[str, float]:
    count = config.validation_batches
    parts = [
        {"loss": loss, **metrics}
        for batches in load_steps(objective.batches, "validation", range(count))
        if len(batches)
        for loss, metrics in objective.losses(batches)
    ]
    sums = PendingMetrics(parts, machine).read()
    means = {name: value / count for name, value in sums.items() if not name.endswith("_gap")}
    return {f"validation_{name}": value for name, value in {**means, **objective.evaluate(step)}.items()}


def _require_finite(metrics: Mapping[str, float], objective: Objective, step: int) -> dict[str, float]:
    for name, value in metrics.items():
        if not math.isfinite(value):
            raise InputError(
                f"The {name.replace('_', ' ')} is not finite at {objective.name} step {step}; what was saved before"
                " is intact. Look for broken data with `thinkworld inspect`, or lower the learning rate in a new --out."
            )
    return dict(metrics)
