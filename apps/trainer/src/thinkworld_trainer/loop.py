"""The one training loop. It knows nothing of any stage's objective."""

import math
import time
from collections.abc import Iterable
from contextlib import closing
from itertools import chain, islice, repeat
from threading import Event

import torch

from thinkworld_episodes import InputError
from thinkworld_policy import ThinkWorld
from thinkworld_trainer.engine import Engine, OptimizerConfig, Parts
from thinkworld_trainer.faults import Stopped
from thinkworld_trainer.features import Features
from thinkworld_trainer.loading import StepData, Steps
from thinkworld_trainer.monitor import Monitor
from thinkworld_trainer.snapshots import Snapshots
from thinkworld_trainer.stages.base import Share, Stage
from thinkworld_trainer.zero import ZeroEngine, uses_zero


def run_stage(
    stage: Stage,
    model: ThinkWorld,
    features: Features,
    optimizer: OptimizerConfig,
    snapshots: Snapshots,
    monitor: Monitor,
    stop: Event,
) -> None:
    """Once `stop` is set on any rank, it ends the step, saves and raises `Stopped`."""
    config, machine = stage.config, stage.machine
    engine = begin(stage, model, optimizer)
    start = snapshots.restore(engine)
    width = model.expert.config.action_width
    training = Steps(stage.streams("train"), model.processor, width, machine)
    held_out = Steps(stage.streams("validation"), model.processor, width, machine)

    saved = tick = time.monotonic()
    loader = closing(training.load(range(start, config.steps), machine.workers))
    with monitor.stage(stage.name, start, config.steps) as log, loader as batches:
        for step, data in enumerate(batches, start + 1):
            metrics = take_step(stage, model, features, data, engine, config.rate(step - 1))
            _require_finite(metrics, stage, step)
            if step % config.validate_every == 0 or step == config.steps:
                metrics |= _require_finite(_validate(stage, model, features, held_out), stage, step)
            now = time.monotonic()
            log(step, metrics | {"seconds": now - tick})
            tick = now

            due = now - saved > 60 * machine.config.save_minutes
            stopping, due = map(any, zip(*machine.gather((stop.is_set(), due)), strict=True))
            if stopping or due or step == config.steps:
                largest = torch.nn.utils.get_total_norm(engine.parameters, math.inf)
                _require_finite({"largest weight": largest.item()}, stage, step)
            if stopping or (due and step < config.steps):
                snapshots.save(engine, step)
                saved = time.monotonic()
            if stopping:
                raise Stopped(
                    f"Stopped and saved at {stage.name} step {step}. Run the same command to go on."
                )
    end(stage, model, engine)


def begin(stage: Stage, model: ThinkWorld, optimizer: OptimizerConfig) -> Engine:
    """Puts the model on the machine, with only the stage's own parts trainable."""
    machine = stage.machine
    torch.manual_seed(stage.seed)
    model.to(machine.device).eval()  # No part has dropout, and a step must depend on its data alone.
    for weight in model.parameters():
        # Weights mapped from a file lie at odd addresses, where kernels round otherwise than in an unbroken run.
        if weight.data_ptr() % 64:
            weight.data = weight.data.clone()
    model.bf16 = machine.bf16_for(model)
    # cuDNN's attention plans anew for every shape, which costs more than it saves when lengths keep changing.
    torch.backends.cuda.enable_cudnn_sdp(False)
    if machine.config.compile:
        model.backbone.compile(dynamic=True)
    model.backbone.checkpointing = model.expert.checkpointing = machine.config.activation_checkpointing
    kind = ZeroEngine if uses_zero(optimizer, machine) else Engine
    parts = unfreeze(stage, model)
    if model.bf16:
        model.backbone.round_frozen()
    return kind(model, parts, optimizer, machine)


def end(stage: Stage, model: ThinkWorld, engine: Engine) -> None:
    """Leaves the model ready to be saved."""
    engine.close()
    model.backbone.restore_frozen()
    stage.end(model)


def unfreeze(stage: Stage, model: ThinkWorld) -> Parts:
    parts = stage.begin(model)
    model.requires_grad_(False)
    for parameters, _ in parts:
        for parameter in parameters:
            parameter.requires_grad_(True)
    return parts


def take_step(
    stage: Stage, model: ThinkWorld, features: Features, data: StepData, engine: Engine, rate: float
) -> dict[str, float]:
    # ZeRO-2 exchanges every micro-batch's gradients, so a rank with fewer of them makes up with empty ones.
    count = max(stage.machine.gather(sum(map(len, data.batches.values()))))
    shares = chain(
        stage.shares(model, features, data), repeat(Share(torch.zeros((), device=model.device), {}))
    )
    parts: list[dict] = [{"loss": 0, "dropped": data.dropped}]
    for done, (loss, metrics) in enumerate(islice(shares, count), start=1):
        engine.backward(loss, last=done == count)
        parts.append({name: value.detach() for name, value in {"loss": loss, **metrics}.items()})
    norm = engine.step(rate)
    return _combine(stage.machine.gather(_combine(parts))) | {"gradient_norm": norm, "rate": rate}


@torch.no_grad()
def _validate(stage: Stage, model: ThinkWorld, features: Features, held_out: Steps) -> dict[str, float]:
    count = stage.config.validation_batches if held_out.streams else 0
    shares = (share for data in held_out.load(range(count)) for share in stage.shares(model, features, data))
    sums = _combine(stage.machine.gather(_combine({"loss": loss, **metrics} for loss, metrics in shares)))
    return {f"validation_{name}": value / count for name, value in sums.items() if not name.endswith("_gap")}


def _combine(parts: Iterable[dict]) -> dict[str, float]:
    columns: dict[str, list[float]] = {}
    for part in parts:
        for name, value in part.items():
            columns.setdefault(name, []).append(float(value))
    return {name: max(values) if name.endswith("_gap") else sum(values) for name, values in columns.items()}


def _require_finite(metrics: dict[str, float], stage: Stage, step: int) -> dict[str, float]:
    for name, value in metrics.items():
        if not math.isfinite(value):
            raise InputError(
                f"The {name.replace('_', ' ')} is not finite at {stage.name} step {step}; what was saved before is"
                " intact. Look for broken data with `thinkworld inspect`, or lower the learning rate in a new --out."
            )
    return metrics
