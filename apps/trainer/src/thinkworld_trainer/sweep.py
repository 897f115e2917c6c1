"""A recipe and its variants, on paired seeds. Each is an ordinary run in a folder of its own."""

import os
import shutil
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from thinkworld_episodes import InputError
from thinkworld_episodes.atomic import atomic_folder
from thinkworld_evaluation import RunFolder, compare_runs, console, write_report
from thinkworld_simulation.workers import follow_parent
from thinkworld_trainer.engine import run_in_processes
from thinkworld_trainer.recipe import ComparisonConfig, Recipe
from thinkworld_trainer.resuming import recipe_to_run
from thinkworld_trainer.run import Run, open_run
from thinkworld_trainer.stages import STAGES

_NOT_LEARNED_FROM: dict[str, Any] = {
    "simulation": {"tasks", "episodes", "shifts", "videos"},
    **dict.fromkeys(("report", "machine", "comparison"), True),
}


class Member(NamedTuple):
    name: str
    recipe: Recipe
    folder: RunFolder


def train_comparison(recipe: Recipe, config: ComparisonConfig, folder: RunFolder) -> dict[str, Any]:
    """Trains every variant on every seed, and adds their comparison to the results of the first."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise InputError("Each variant trains in one process: leave out torchrun, or --set comparison=none.")
    recipe = recipe_to_run(recipe, folder)
    members: list[Member] = []
    # Runs that begin alike go one after another, so that the later ones take over the stages that they share.
    queues: dict[str, list[Member]] = {}
    for seed in range(recipe.seed, recipe.seed + config.seeds):
        for name, variant in recipe.variants().items():
            own = RunFolder(folder.path / "variants" / name / str(seed)) if members else folder
            donors = {member.folder: member.recipe for member in members}
            with open_run(variant.model_copy(update={"seed": seed}), own, donors) as run:
                members.append(Member(name, run.plan.recipe, own))
            queues.setdefault(next(iter(dependencies(run.plan.recipe).values())), []).append(members[-1])

    cores = run.machine.cores
    jobs = min(len(queues), config.jobs or (cores if run.machine.device.type == "cpu" else 1))
    if jobs == 1:
        for queue in queues.values():
            _train_queue(queue)
    else:
        # A small model makes far better use of the cores as one run on each than as one run on all.
        console.print(f"Training {len(members)} runs, {jobs} at a time. Each logs to its own metrics.jsonl.")
        longest_first = sorted(queues.values(), key=len, reverse=True)
        run_in_processes(
            [partial(_train_beside_others, queue) for queue in longest_first], jobs, max(1, cores // jobs)
        )

    variants = {
        name: [member.folder for member in members if member.name == name] for name in recipe.variants()
    }
    with folder.claim():
        comparison = compare_runs(variants, config.against or config.name)
        folder.write("results", folder.read("results") | {"comparison": comparison})
        write_report(folder)
    return folder.read("results")


def dependencies(recipe: Recipe) -> dict[str, str]:
    """Returns, for each stage that has steps, all the settings on which the model after it depends."""
    names = [stage.name for stage in STAGES]
    return {
        name: recipe.model_dump_json(exclude=_NOT_LEARNED_FROM | dict.fromkeys(names[index + 1 :], True))
        + recipe.machine.precision
        for index, name in enumerate(names)
        if getattr(recipe, name).steps
    }


def _train_queue(queue: Sequence[Member], beside_others: bool = False) -> None:
    for index, (name, recipe, folder) in enumerate(queue):
        if beside_others:  # They have the cores that loader processes would use.
            recipe = recipe.model_copy(update={"machine": recipe.machine.model_copy(update={"workers": 0})})
        console.print(f"Variant {name}, seed {recipe.seed}: {folder.path}")
        with open_run(recipe, folder) as run:
            for donor in queue[:index]:
                _copy_shared_stages(run, donor)
            run.complete()


def _train_beside_others(queue: Sequence[Member]) -> None:
    follow_parent()
    console.quiet = True
    _train_queue(queue, beside_others=True)
    console.quiet = False
    for name, recipe, folder in queue:
        results = folder.read("results")
        problems = [line for lines in results.get("problems", {}).values() for line in lines]
        console.print(
            f"Finished {name}, seed {recipe.seed}.", *problems, *results.get("notes", ()), sep="\n  "
        )


def _copy_shared_stages(run: Run, donor: Member) -> None:
    own, theirs = dependencies(run.plan.recipe), dependencies(donor.recipe)
    for name, checkpoint in run.checkpoints.items():
        # There are none if the donor left the stage out.
        steps = [line for line in donor.folder.read_metrics() if line["stage"] == name]
        if steps and not checkpoint.exists() and theirs.get(name) == own[name]:
            lines = [line for line in run.folder.read_metrics() if line["stage"] != name]
            run.folder.write_metrics(lines + steps)
            with atomic_folder(checkpoint) as copy:
                shutil.copytree(donor.folder.model_after(name), copy, dirs_exist_ok=True)
