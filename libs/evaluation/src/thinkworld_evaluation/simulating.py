"""A finished run's evaluation in Meta-World, as its recipe's `[simulation]` table asks."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from thinkworld_episodes.atomic import write_atomically
from thinkworld_evaluation.closed_loop import evaluate_closed_loop
from thinkworld_evaluation.hardware import Hardware
from thinkworld_evaluation.intervals import Measure
from thinkworld_evaluation.metaworld import METAWORLD
from thinkworld_evaluation.runs import RunFolder
from thinkworld_simulation import Benchmark, SimulationConfig, World, default_workers, encode_mp4
from thinkworld_simulation.sources import hand_video


def simulate(
    run: RunFolder, simulation: SimulationConfig, seed: int, hardware: Hardware, backbone: Any
) -> dict[str, Any]:
    """Evaluates the final policy, keeps the report's videos, and gives the results' fields."""

    def evaluate(env: str | World, tasks: Sequence[str], shifts: set[str], out: Path) -> Benchmark:
        planned = len(shifts) * len(tasks) * simulation.episodes
        benchmark = evaluate_closed_loop(
            run.checkpoint,
            env,
            tasks=tasks,
            shifts=list(shifts),
            episodes=simulation.episodes,
            seed=seed,
            workers=min(torch.get_num_threads(), default_workers(planned)),
            videos=simulation.videos,
            out=out,
            device=hardware.device,
            backbone=backbone,
        )
        for video in (out / "videos" / "none").glob("*.mp4"):
            write_atomically(run.videos / video.name, video.read_bytes())
        return benchmark

    tasks = simulation.scored_tasks
    benchmark = evaluate(METAWORLD, tasks, {"none", *simulation.shifts}, run.evaluation)
    unshifted = benchmark.shifts["none"].model_dump(mode="json", exclude={"suites"})
    fields = unshifted | {
        "tasks": list(tasks),
        "per_task": unshifted["tasks"],
        "seed": seed,
        "max_steps": simulation.world.max_steps,
        "mujoco_version": benchmark.mujoco_version,
    }
    shifted = {
        name: score.model_dump(include={"success", "interval", "episodes"})
        for name, score in benchmark.shifts.items()
        if name != "none"
    }
    if shifted:
        fields["shifts"] = shifted

    # With data of the user's own in their place, the recordings were never made.
    hand_tasks = simulation.hand_tasks if run.demonstrations.exists() else {}
    if apart := [task for task in hand_tasks if task not in tasks]:
        # The hand is filmed by one camera, so no other has ever seen these scenes.
        world = simulation.world.model_copy(update={"cameras": simulation.world.cameras[:1]})
        scores = evaluate(world, apart, {"none"}, run.evaluation / "from_video").shifts["none"]
        fields["from_video"] = scores.model_dump(mode="json", include={"tasks"})["tasks"]
    for task in hand_tasks if simulation.videos else ():
        write_atomically(run.hand_video(task), encode_mp4(hand_video(simulation, task, seed)))
    return fields


def successes(run: RunFolder, by_task: bool) -> dict[str, Measure]:
    """Gives each episode's success. A scene's episodes under the several shifts are one group."""
    measures: dict[str, Measure] = {}
    for line in map(json.loads, (run.evaluation / "episodes.jsonl").read_bytes().splitlines()):
        if line["shift"] != "none":
            figures = [f"shifted.{line['shift']}", "shifted"]
        elif by_task:
            figures = ["success", f"success.{line['task']}"]
        else:
            figures = ["success"]
        for figure in figures:
            values, groups = measures.setdefault(figure, Measure([], []))
            values.append(float(line["success"]))
            groups.append(f"{line['task']}/{line['episode']}")
    return measures
