"""Computes one cell of `policies.py`, in a process of its own so that no cache outlives it."""

import base64
import json
import math
import os
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict, replace
from functools import cached_property
from importlib import import_module
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from filelock import FileLock
from numpy.typing import NDArray
from policies_cells import Cell, OurTraining, Real, write
from safetensors.numpy import save_file

from thinkworld_episodes import MixtureConfig, Observation, SourceConfig, open_source, training_statistics
from thinkworld_episodes.sampling.windows import in_split
from thinkworld_evaluation import RunFolder, console, evaluate_open_loop
from thinkworld_evaluation.open_loop.replay import plan_stretches
from thinkworld_policy import Policy
from thinkworld_policy.command import as_command
from thinkworld_policy.model.precision import has_bf16
from thinkworld_simulation import record_sources, run_benchmark
from thinkworld_trainer import load_recipe
from thinkworld_trainer.engine import muon
from thinkworld_trainer.run import open_run

MAX_CHUNKS = 4096
LATE_IMPORTS = (
    "av",
    "pyarrow.parquet",
    "torch._dynamo",
    "transformers.models.auto.modeling_auto",
    "transformers.models.dinov2.modeling_dinov2",
    "transformers.models.qwen3.modeling_qwen3",
    "transformers.models.qwen3_vl.modeling_qwen3_vl",
)
"""What training would import on the clock."""
PEER_ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": str(32 * 2**20), "MALLOC_TRIM_THRESHOLD_": str(256 * 2**20)}
"""Our trainer sets the same for itself."""


def compute(cell: Cell, peer_python: str) -> None:
    """Records, trains and evaluates, as far as each is not stored yet."""
    torch.set_num_threads(1)
    console.quiet = True
    cell.folder.parent.mkdir(parents=True, exist_ok=True)
    with as_command(), tempfile.TemporaryDirectory() as scratch:
        os.environ["THINKWORLD_CACHE"] = scratch
        data = _dataset(cell)
        side = Ours(cell, data) if isinstance(cell.training, OurTraining) else Peer(cell, data, peer_python)
        with FileLock(f"{cell.folder}.lock"):
            if not cell.training_file.exists():
                shutil.rmtree(cell.folder, ignore_errors=True)  # A resumed run's time would be unknown.
                cell.folder.mkdir()
                write(cell.training_file, side.train())
        if not cell.score_file.exists():
            write(cell.score_file, side.replay() if isinstance(cell.suite, Real) else _simulate(cell, side))


def _dataset(cell: Cell) -> str:
    if isinstance(cell.suite, Real):
        return cell.suite.path
    cell.recordings.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{cell.recordings}.lock"):
        return record_sources(cell.suite.simulation, cell.recordings, cell.seed, workers=1)[0].path


def _clock(device: str) -> float:
    """CPU seconds, with those of any loader processes. Beside a GPU, the wall clock."""
    return sum(os.times()[:4]) if device == "cpu" else time.perf_counter()


def _simulate(cell: Cell, side: "Ours | Peer") -> dict[str, Any]:
    policy, start = side.policy(), time.process_time()
    result = run_benchmark(
        lambda: policy,
        cell.suite.simulation.world.model_copy(update={"max_steps": cell.max_steps}),
        tasks=list(cell.suite.counts),
        shifts=cell.suite.shifts,
        episodes=cell.episodes,
        seed=cell.seed,
        execute_steps=side.execute_steps,
    )
    return {
        "success": fmean(score.success for score in result.shifts.values()),
        "shifts": {shift: score.success for shift, score in result.shifts.items()},
        "tasks": {
            shift: {task: own.success for task, own in score.tasks.items()}
            for shift, score in result.shifts.items()
        },
        "episodes": sum(score.episodes for score in result.shifts.values()),
        "evaluation_seconds": time.process_time() - start + side.seconds_elsewhere,
    }


class Ours:
    execute_steps = None
    seconds_elsewhere = 0.0

    def __init__(self, cell: Cell, data: str) -> None:
        self._cell, self._data, self._run = cell, data, RunFolder(cell.folder / "run")

    def train(self) -> dict[str, Any]:
        cell, training = self._cell, self._cell.training
        lengths = tuple(f"{stage}.{key}" for stage in training.steps for key in ("epochs", "min_steps"))
        overrides = [override for override in training.overrides if not override.startswith(lengths)]
        overrides += [f"seed={cell.seed}", f"machine.device={cell.device}"]
        overrides += [f"{stage}.steps={steps}" for stage, steps in training.steps.items()]
        recipe = load_recipe(training.recipe, self._data, overrides)
        if not isinstance(cell.suite, Real) and recipe.simulation:
            source = SourceConfig(path=self._data, cameras=recipe.simulation.world.cameras)
            recipe = recipe.model_copy(update={"data": recipe.data.model_copy(update={"sources": (source,)})})
        for module in LATE_IMPORTS:
            import_module(module)
        start = _clock(cell.device)
        with open_run(recipe, self._run) as run:
            run.train()
            seconds = _clock(cell.device) - start
        stages = {stage.name: stage.config.steps for stage in run.plan.stages}
        return {"seconds": seconds, "steps": sum(stages.values()), "stages": stages}

    def policy(self) -> Policy:
        return Policy.from_pretrained(self._run.checkpoint, device=self._cell.device)

    def replay(self) -> dict[str, Any]:
        result = evaluate_open_loop(
            self._run.checkpoint, self._data, max_chunks=MAX_CHUNKS, device=self._cell.device
        )
        return result.model_dump(include={"error", "hold_still_error", "chunks"})


class Peer:
    """A LeRobot policy in its own environment. It ends when this process does, and its pipe closes."""

    def __init__(self, cell: Cell, data: str, python: str) -> None:
        self._cell, self._python, self._source = cell, python, open_source(data)
        self._settings, self._inference = cell.training.settings, cell.training.inference
        fraction = 0.0
        if isinstance(cell.suite, Real):
            self._settings = replace(self._settings, chunk=cell.suite.steps)
            fraction = cell.suite.validation_fraction
        self._mixture = MixtureConfig(
            history_frames=0, max_side=self._settings.side, validation_fraction=fraction
        )
        self._statistics = training_statistics([self._source], self._mixture)[self._source.embodiment.name]
        self._tasks = sorted({text for i in self._episodes("train") for text in self._source.instructions(i)})
        self.execute_steps = max(1, round(self._inference.executed * self._settings.chunk))
        self.seconds_elsewhere = 0.0
        """The CPU time of its answers."""

    @cached_property
    def _process(self) -> subprocess.Popen:
        cell = self._cell
        arguments = {
            "settings": asdict(self._settings),
            "folder": str(cell.folder),
            "device": cell.device,
            "bf16": has_bf16(torch.device(cell.device)),
        }
        command = [self._python, str(Path(__file__).with_name("policies_peer.py")), json.dumps(arguments)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        return subprocess.Popen(command, env=os.environ | PEER_ALLOCATOR, **pipes)

    def _call(self, method: str, **arguments: Any) -> Any:
        print(json.dumps([method, arguments]), file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline() or sys.exit("LeRobot failed; its error is above."))

    def _episodes(self, split: Any) -> list[int]:
        return np.flatnonzero(in_split(self._source, self._mixture.validation_fraction, split)).tolist()

    def _images(self, observation: Observation) -> NDArray[np.uint8]:
        """`[cameras, height, width, 3]`. LeRobot wants one size, so each is given the first camera's."""
        images = [observation.images[camera] for camera in self._source.embodiment.cameras]
        return np.stack([_resized(image, images[0].shape[:2]) for image in images])

    def _state(self, observation: Observation) -> NDArray[np.float32]:
        state = () if observation.state is None else observation.state
        return np.array([*state, *(task == observation.instruction for task in self._tasks)], np.float32)

    def _origin(self, observation: Observation) -> NDArray[np.float32]:
        """What the policy's actions are measured from."""
        origin = np.zeros(len(self._source.embodiment.action_names), np.float32)
        for index, channel in enumerate(self._statistics.channels):
            if self._settings.relative and channel.relative:
                origin[index] = observation.state[channel.state]
        return origin

    def _decode(self) -> dict[str, NDArray[Any]]:
        """Reads every training frame, with the chunk that follows it. The last action pads a chunk."""
        source, rows, offsets = self._source, [], np.arange(self._settings.chunk)
        for episode in self._episodes("train"):
            start, stop = source.index.starts[episode : episode + 2].tolist()
            actions = source.index.rows(start, stop)["actions"]
            samples = source.samples(episode, range(stop - start), self._mixture, load_future=False)
            for frame, sample in enumerate(samples):
                if sample.actions is not None:
                    seen, steps = sample.observation, frame + offsets
                    chunk = actions[steps.clip(max=len(actions) - 1)] - self._origin(seen)
                    rows.append((self._images(seen), self._state(seen), chunk, steps >= len(actions)))
        columns = map(np.stack, zip(*rows, strict=True))
        return dict(zip(("images", "state", "actions", "is_pad"), columns, strict=True))

    def train(self) -> dict[str, Any]:
        cell = self._cell
        start = _clock(cell.device)
        arrays = self._decode()
        decoding = _clock(cell.device) - start
        shape = arrays["images"].shape[2:4]
        with tempfile.TemporaryDirectory() as scratch:
            path = str(Path(scratch) / "frames.safetensors")
            save_file(arrays, path)
            result = self._call(
                "train",
                arrays=path,
                size=[math.ceil(side * self._settings.side / max(shape)) for side in shape],
                seconds=cell.training.seconds - decoding,
                seed=cell.seed,
                muon_file=muon.__file__,
            )
        return result | {"seconds": result["seconds"] + decoding, "decoding_seconds": decoding}

    def policy(self) -> "Peer":
        self._call("load", denoising_steps=self._inference.denoising_steps)
        return self

    def reset(self) -> None:
        self._call("reset")

    def infer(self, observation: Observation) -> NDArray[np.float32]:
        images, state = self._images(observation), self._state(observation).tolist()
        reply = self._call("infer", images=base64.b64encode(images).decode(), shape=images.shape, state=state)
        self.seconds_elsewhere += reply["seconds"]
        actions = np.array(reply["actions"], np.float32) + self._origin(observation)
        return actions.clip(*self._statistics.actions.limits)

    def replay(self) -> dict[str, Any]:
        """Scores the chunks that `evaluate_open_loop` scores. The report checks that they were the same."""
        source, robot, errors, still = self._source, self._source.embodiment, [], []
        self.policy()
        held_out = [(source, episode) for episode in self._episodes("validation")]
        for _, episode, frames in plan_stretches(held_out, robot.execute_steps, MAX_CHUNKS):
            samples = source.samples(episode, frames, self._mixture, load_future=False)
            for frame, sample in zip(frames, samples, strict=True):
                if sample.actions is None or (len(sample.actions) < robot.steps and frame > 0):
                    continue
                row = int(source.index.starts[episode]) + max(0, frame - 1)
                last_command = source.index.rows(row, row + 1)["actions"][0]
                predicted = self.infer(sample.observation)[: len(sample.actions)]
                held = self._statistics.hold_still(sample.observation.state, last_command)
                errors.append(np.abs(predicted - sample.actions).mean(dtype=np.float64))
                still.append(np.abs(held - sample.actions).mean(dtype=np.float64))
        return {"error": fmean(errors), "hold_still_error": fmean(still), "chunks": len(errors)}


def _resized(image: NDArray[np.uint8], size: tuple[int, ...]) -> NDArray[np.uint8]:
    if image.shape[:2] == size:
        return image
    pixels = torch.tensor(image).permute(2, 0, 1)[None]
    resized = torch.nn.functional.interpolate(pixels, size, mode="bilinear", antialias=True)
    return resized[0].permute(1, 2, 0).numpy()
