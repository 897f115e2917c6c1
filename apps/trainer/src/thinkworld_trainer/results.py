"""The end of a run: its evaluation, `results.json` and the report."""

from itertools import groupby
from statistics import fmean
from typing import Any

from thinkworld_policy.checkpoint import load_manifest
from thinkworld_simulation import encode_mp4
from thinkworld_trainer.data import Data
from thinkworld_trainer.features import Features
from thinkworld_trainer.machine import Machine
from thinkworld_trainer.recipe import Recipe
from thinkworld_trainer.report.futures import draw_futures
from thinkworld_trainer.report.page import write_report
from thinkworld_trainer.run_folder import RunFolder, write_whole
from thinkworld_trainer.simulate import evaluate_checkpoint


def conclude(
    recipe: Recipe, data: Data, run: RunFolder, machine: Machine, features: Features
) -> dict[str, Any]:
    if not (run.path / "results.json").exists():
        lines = run.read_metrics()
        results: dict[str, Any] = {
            "sources": [source.summary() for source in data.sources],
            "stages": {
                name: _summarise(list(steps)) for name, steps in groupby(lines, lambda line: line["stage"])
            },
        }
        draw_futures(run, results["stages"], data, features, machine)
        simulation = recipe.simulation
        if simulation and simulation.episodes and "metaworld" in load_manifest(run.checkpoint).acts_for:
            evaluation = evaluate_checkpoint(
                run.checkpoint,
                machine,
                tasks=simulation.demonstrations.tasks,
                episodes=simulation.episodes,
                seed=recipe.seed,
                videos=simulation.videos,
            )
            for task, rollouts in evaluation.videos.items():
                for rollout in rollouts:
                    assert rollout.frames is not None
                    name = f"{task}.{rollout.episode}.{'success' if rollout.success else 'failure'}.mp4"
                    write_whole(run.path / "videos" / name, encode_mp4(rollout.frames, simulation.world.fps))
            scores = evaluation.model_dump(mode="json")
            results |= scores | {"tasks": list(evaluation.tasks), "per_task": scores["tasks"]}
        run.write("results", results)
    write_report(run)
    return run.read("results")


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
