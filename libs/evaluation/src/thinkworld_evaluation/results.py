"""The end of a run: its measurements, `results.json` and the report."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from statistics import fmean
from typing import Any

import torch

from future_imagination import CachedTarget
from thinkworld_episodes import MixtureConfig, Source
from thinkworld_episodes.sampling.corpus import Corpus
from thinkworld_evaluation.analyses.examine import NEVER_IMAGINED, examine
from thinkworld_evaluation.analyses.path_error import measure_path_error
from thinkworld_evaluation.analyses.subject import subject_of_run
from thinkworld_evaluation.config import ReportConfig
from thinkworld_evaluation.hardware import Hardware, choose_device
from thinkworld_evaluation.intervals import Measure
from thinkworld_evaluation.keeping import best_validation, name_policy_for_lerobot
from thinkworld_evaluation.metaworld import METAWORLD
from thinkworld_evaluation.open_loop.checkpoints import score_robots
from thinkworld_evaluation.reports.page import write_report
from thinkworld_evaluation.runs import RunFolder
from thinkworld_evaluation.simulating import simulate, successes
from thinkworld_policy.checkpoint.storage import load_manifest
from thinkworld_simulation import SimulationConfig


def conclude_run(
    run: RunFolder,
    sources: Sequence[Source],
    mixture: MixtureConfig,
    *,
    device: torch.device | str,
    bf16: bool | None,
    micro_batch: int,
    target: CachedTarget,
    notes: Sequence[str] = (),
    backbone: Any = None,
) -> dict[str, Any]:
    """Judges a run whose training has ended, and writes its `results.json` and its report.

    A run that already has results keeps them, and only its report is written again.

    Args:
        run: The folder, with its `recipe.json`, its metrics and its checkpoints.
        sources: The opened data that it was trained on.
        mixture: How they were read and split.
        device: Where the models run.
        bf16: Whether the backbone computes in BF16. None chooses the faster.
        micro_batch: The samples that fit the device at a time.
        target: The DINO encoder, with whatever features training has cached.
        notes: What training had to say, such as why a stage was skipped. The report shows each.
        backbone: The class, or its `module:Name`, of a backbone that is not ThinkWorld's own.

    Returns:
        What `results.json` holds.
    """
    if not run.file("results").exists():
        recipe, hardware = run.read("recipe"), Hardware(choose_device(device), bf16, micro_batch)
        steps = groupby(run.read_metrics(), lambda line: line["stage"])
        results: dict[str, Any] = {
            "sources": [source.summary() for source in sources],
            "problems": {source.name: source.problems for source in sources},
            "notes": list(notes),
            "stages": {name: _summarise(list(lines)) for name, lines in steps},
        }
        if best := best_validation(run):
            results["best"] = best.model_dump()
        measures: dict[str, Measure] = {}
        if "rl" in results["stages"]:
            before = run.model_after("vlm_sft") if "vlm_sft" in results["stages"] else recipe["init"]
            errors = measure_path_error(
                before, run.model_after("rl"), sources, mixture, recipe["rl"], hardware, backbone
            )
            results |= _path_error_fields(errors)
            measures |= {f"path_error.{name}": measure for name, measure in errors.items()}

        config = ReportConfig.model_validate(recipe["report"])
        if config.samples:
            subject, analyses = subject_of_run(run, backbone), NEVER_IMAGINED
            if subject:
                analysed = Corpus(sources, mixture).only(config.sources).sources
                analyses = examine(subject, analysed, lambda _: mixture, target, hardware, config)
            analyses.store(run)
            if analyses.table:
                results["imagination"] = analyses.model_dump(mode="json", include={"table"})["table"]

        simulation, replayed = recipe.get("simulation"), list(sources)
        if simulation and METAWORLD in load_manifest(run.checkpoint).acts_for:
            # A simulated robot is judged by its successes.
            replayed = [source for source in sources if source.embodiment.name != METAWORLD]
            if simulation["episodes"]:
                planned = SimulationConfig.model_validate(simulation)
                results |= simulate(run, planned, recipe["seed"], hardware, backbone)
                measures |= successes(run, by_task=not planned.shifts)
        if config.chunks != 0:
            replays = score_robots(
                run.checkpoint,
                replayed,
                lambda _: mixture,
                hardware.device,
                best=run.best,
                max_chunks=config.chunks,
                backbone=backbone,
            )
            replays.store(run)
            if replays.robots:
                results["open_loop"] = {robot.embodiment: robot.summary() for robot in replays.robots}
        run.write("measures", {"figures": measures})
        run.write("results", results)
    name_policy_for_lerobot(run)
    write_report(run)
    return run.read("results")


def _summarise(lines: list[dict[str, Any]]) -> dict[str, Any]:
    """Sums up a stage. Its first and last losses are means over a fiftieth of its steps."""
    span = max(1, len(lines) // 50)
    return {
        "steps": len(lines),
        "seconds": sum(line["seconds"] for line in lines),
        "first_loss": fmean(line["loss"] for line in lines[:span]),
        "last_loss": fmean(line["loss"] for line in lines[-span:]),
        "validation_loss": lines[-1].get("validation_loss"),
        "dropped": int(sum(line["dropped"] for line in lines)),
    }


def _path_error_fields(errors: Mapping[str, Measure]) -> dict[str, Any]:
    if not errors:
        return {}
    return {
        "path_error": {name: measure.mean for name, measure in errors.items()},
        "path_error_intervals": {name: measure.summary()["interval"] for name, measure in errors.items()},
    }
