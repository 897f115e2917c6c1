"""The one training loop. It knows nothing of any stage's objective."""

import math
import signal
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch

from thinkworld_policy import ThinkWorld
from thinkworld_trainer.engine import Engine, OptimizerConfig
from thinkworld_trainer.features import Features
from thinkworld_trainer.loading import StepData, Steps
from thinkworld_trainer.monitor import Monitor
from thinkworld_trainer.snapshots import Snapshots
from thinkworld_trainer.stages.base import Stage


class Stopped(Exception):
    """A signal asked the run to stop, and it has saved."""


def run_stage(
    stage: Stage,
    model: ThinkWorld,
    features: Features,
    optimizer: OptimizerConfig,
    snapshots: Snapshots,
    monitor: Monitor,
) -> None:
    config, machine = stage.config, stage.machine
    engine = begin(stage, model, optimizer)
    start = snapshots.restore(engine)
    width = model.expert.config.action_width
    training = Steps(stage.streams("train"), model.processor, width, machine)
    held_out = Steps(stage.streams("validation"), model.processor, width, machine)

    saved = tick = time.monotonic()
    with _stop_requests() as stop, monitor.stage(stage.name, start, config.steps) as log:
        for step, data in enumerate(training.load(range(start, config.steps), machine.workers), start + 1):
            metrics = take_step(stage, model, features, data, engine, config.rate(step - 1))
            if not (math.isfinite(metrics["loss"]) and math.isfinite(metrics["gradient_norm"])):
                raise ValueError(
                    f"The loss or its gradient is not finite at {stage.name} step {step}; what was saved before"
                    " is intact. Lower the learning rate, or look for broken data with `thinkworld inspect`."
                )
            if step % config.validate_every == 0 or step == config.steps:
                metrics |= _validate(stage, model, features, held_out)
            now = time.monotonic()
            log(step, metrics | {"seconds": now - tick})
            tick = now

            due = now - saved > 60 * machine.config.save_minutes
            stopping, due = map(any, zip(*machine.gather((stop.is_set(), due)), strict=True))
            if stopping or (due and step < config.steps):
                snapshots.save(engine, step)
                saved = time.monotonic()
            if stopping:
                raise Stopped(
                    f"Stopped and saved at {stage.name} step {step}. Run the same command to go on."
                )
    stage.end(model)


def begin(stage: Stage, model: ThinkWorld, optimizer: OptimizerConfig) -> Engine:
    """Puts the model on the machine, with only the stage's own parts trainable."""
    machine = stage.machine
    torch.manual_seed(stage.seed)
    model.to(machine.device).eval()  # No part has dropout, and a step must depend on its data alone.
    model.bf16 = machine.bf16_for(model)
    if machine.config.compile:
        model.backbone.compile(dynamic=True)
    model.backbone.checkpointing = model.expert.checkpointing = machine.config.activation_checkpointing
    parts = stage.begin(model)
    model.requires_grad_(False)
    for parameters, _ in parts:
        for parameter in parameters:
            parameter.requires_grad_(True)
    return Engine(model, parts, optimizer, machine.bf16)


def take_step(
    stage: Stage, model: ThinkWorld, features: Features, data: StepData, engine: Engine, rate: float
) -> dict[str, float]:
    count = sum(map(len, data.batches.values()))
    parts: list[dict] = [{"dropped": data.dropped}]
    for done, (loss, metrics) in enumerate(stage.shares(model, features, data), start=1):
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


@contextmanager
def _stop_requests() -> Iterator[threading.Event]:
    """Turns Ctrl-C and SIGTERM into a flag, so that the step ends and is saved."""
    stop = threading.Event()
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, lambda *_: stop.set()) for number in numbers}
    try:
        yield stop
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
