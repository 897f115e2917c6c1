"""The end of a run: its measurements, `results.json` and the report."""

import json
from itertools import groupby
from statistics import fmean
from typing import Any

import torch

from thinkworld_policy.checkpoint.storage import load_manifest
from thinkworld_trainer.benchmark import benchmark_checkpoint
from thinkworld_trainer.data import Data
from thinkworld_trainer.features import Features
from thinkworld_trainer.intervals import Measure
from thinkworld_trainer.machine import Machine
from thinkworld_trainer.path_error import measure_path_error
from thinkworld_trainer.recipe import Recipe
from thinkworld_trainer.report.analyses import analyse
from thinkworld_trainer.report.page import write_report
from thinkworld_trainer.run_folder import RunFolder, write_whole
from thinkworld_trainer.simulate import SimulationConfig, default_workers

Measures = dict[str, Measure]


def conclude(
    recipe: Recipe, data: Data, run: RunFolder, machine: Machine, features: Features
) -> dict[str, Any]:
    if not (run.path / "results.json").exists():
        steps = groupby(run.read_metrics(), lambda line: line["stage"])
        stages = {name: _summarise(list(lines)) for name, lines in steps}
        results: dict[str, Any] = {"sources": [source.summary() for source in data.sources], "stages": stages}
        measures: Measures = {}
        if "rl" in stages:
            before = run.model_after("vlm_sft") if "vlm_sft" in stages else str(recipe.init)
            if errors := measure_path_error(before, run.model_after("rl"), data, recipe.rl, machine):
                intervals = {name: measure.summary()["interval"] for name, measure in errors.items()}
                results["path_error"] = {name: measure.mean for name, measure in errors.items()}
                results["path_error_intervals"] = intervals
                measures |= {f"path_error.{name}": measure for name, measure in errors.items()}
        results |= analyse(run, data, features, machine, recipe.report)
        simulation = recipe.simulation
        if simulation and simulation.episodes and "metaworld" in load_manifest(run.checkpoint).acts_for:
            results |= _evaluate(simulation, recipe.seed, run, machine)
            measures |= _successes(run, by_task=not simulation.shifts)
        run.write("measures", {"figures": measures})
        run.write("results", results)
    write_report(run)
    return run.read("results")


def _evaluate(config: SimulationConfig, seed: int, run: RunFolder, machine: Machine) -> dict[str, Any]:
    tasks, shifts = config.tasks or config.demonstrations.tasks, {"none", *config.shifts}
    benchmark = benchmark_checkpoint(
        run.checkpoint,
        machine,
        "metaworld",
        tasks=tasks,
        shifts=list(shifts),
        episodes=config.episodes,
        seed=seed,
        workers=min(
            torch.get_num_threads(), default_workers(len(shifts) * len(tasks) * config.episodes, machine)
        ),
        videos=config.videos,
        out=run.evaluation,
    )
    for film in (run.evaluation / "videos" / "none").glob("*.mp4"):
        write_whole(run.path / "videos" / film.name, film.read_bytes())
    plain = benchmark.shifts["none"].model_dump(mode="json", exclude={"suites"})
    overall = {"success", "interval", "episodes"}
    shifted = {
        name: score.model_dump(include=overall) for name, score in benchmark.shifts.items() if name != "none"
    }
    return plain | {
        "tasks": list(tasks),
        "per_task": plain["tasks"],
        "seed": seed,
        "max_steps": config.world.max_steps,
        "mujoco_version": benchmark.mujoco_version,
        **({"shifts": shifted} if shifted else {}),
    }


def _successes(run: RunFolder, by_task: bool) -> Measures:
    """A scene's episodes under the several shifts are one group."""
    measures: Measures = {}
    for line in map(json.loads, (run.evaluation / "episodes.jsonl").read_bytes().splitlines()):
        plain = ["success", *[f"success.{line['task']}"] * by_task]
        for figure in plain if line["shift"] == "none" else [f"shifted.{line['shift']}", "shifted"]:
            values, groups = measures.setdefault(figure, Measure([], []))
            values.append(float(line["success"]))
            groups.append(f"{line['task']}/{line['episode']}")
    return measures


def _summarise(lines: list[dict[str, Any]]) -> dict[str, Any]:
    """The first and last losses are means over a fiftieth of the steps."""
    span = max(1, len(lines) // 50)
    return {
        "steps": len(lines),
        "seconds": sum(line["seconds"] for line in lines),
        "first_loss": fmean(line["loss"] for line in lines[:span]),
        "last_loss": fmean(line["loss"] for line in lines[-span:]),
        "validation_loss": lines[-1].get("validation_loss"),
        "dropped": int(sum(line["dropped"] for line in lines)),
    }
