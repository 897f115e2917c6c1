"""A recipe and its variants, on paired seeds. Each is an ordinary run in a folder of its own."""

import multiprocessing
import os
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import torch

from thinkworld_episodes import InputError
from thinkworld_policy.backbones import without_progress_bars
from thinkworld_simulation.workers import follow_parent
from thinkworld_trainer.faults import Stopped
from thinkworld_trainer.intervals import Measure
from thinkworld_trainer.machine import open_machine
from thinkworld_trainer.progress import console
from thinkworld_trainer.recipe import Recipe
from thinkworld_trainer.report.page import write_report
from thinkworld_trainer.run_folder import RunFolder
from thinkworld_trainer.sharing import Donors, histories
from thinkworld_trainer.train import prepare, train


class Member(NamedTuple):
    name: str
    recipe: Recipe
    run: RunFolder


def train_all(recipe: Recipe, out: Path) -> dict[str, Any] | None:
    """`train`, and then the recipe's comparison if it has one."""
    config, out = recipe.comparison, out.expanduser()
    if config is None:
        return train(recipe, out)
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise InputError("Each variant trains in one process: leave out torchrun, or --set comparison=none.")
    members = [
        Member(
            name,
            variant.model_copy(update={"seed": seed}),
            RunFolder(
                out if (name, seed) == (config.name, recipe.seed) else out / "variants" / name / str(seed)
            ),
        )
        for seed in range(recipe.seed, recipe.seed + config.seeds)
        for name, variant in recipe.variants().items()
    ]
    # Runs that begin alike go one after another, so that the later ones take over the stages that they share.
    queues: dict[str, list[Member]] = {}
    for place, member in enumerate(members):
        prepare(member.recipe, member.run, _donors(members[:place]))
        queues.setdefault(next(iter(histories(member.recipe).values()), ""), []).append(member)
    with open_machine(recipe.machine) as machine:
        jobs = min(len(queues), config.jobs or (machine.cores if machine.device.type == "cpu" else 1))
    if jobs == 1:
        for queue in queues.values():
            _train_queue(queue)
    else:
        console.print(f"Training {len(members)} runs, {jobs} at a time. Each logs to its own metrics.jsonl.")
        _in_processes(sorted(queues.values(), key=len, reverse=True), jobs, max(1, machine.cores // jobs))

    run = members[0].run
    with run.claim():
        run.write(
            "results", run.read("results") | {"comparison": compare(members, config.against or config.name)}
        )
        write_report(run)
    return run.read("results")


def compare(members: Sequence[Member], against: str) -> dict[str, Any]:
    """Each variant's figures over all seeds, and their paired differences from those of the variant `against`."""
    measures: dict[str, dict[str, list[Measure]]] = {member.name: {} for member in members}
    for name, recipe, run in members:
        for figure, (values, groups) in run.read("measures")["figures"].items():
            measure = Measure(values, [f"{recipe.seed}/{group}" for group in groups])
            measures[name].setdefault(figure, []).append(measure)
    variants: dict[str, dict[str, Any]] = {name: {} for name in measures}
    for name, figures in measures.items():
        for figure, by_seed in figures.items():
            own, other = Measure.pooled(by_seed), Measure.pooled(measures[against].get(figure, []))
            variants[name][figure] = own.summary() | {"by_seed": [measure.mean for measure in by_seed]}
            if name != against and own.groups == other.groups:
                variants[name][figure]["difference"] = own.minus(other).summary()
    return {
        "seeds": sorted({member.recipe.seed for member in members}),
        "against": against,
        "variants": variants,
    }


def _donors(members: Sequence[Member]) -> Donors:
    return {member.run: member.recipe for member in members}


def _train_queue(queue: Sequence[Member], beside_others: bool = False) -> list[str]:
    for place, (name, recipe, run) in enumerate(queue):
        if beside_others:  # They have the cores that loader processes would use.
            recipe = recipe.model_copy(update={"machine": recipe.machine.model_copy(update={"workers": 0})})
        else:
            console.print(f"Variant {name}, seed {recipe.seed}: {run.path}")
        with without_progress_bars() if beside_others else nullcontext():
            train(recipe, run.path, _donors(queue[:place]), quiet=beside_others)
    return [f"{member.name}, seed {member.recipe.seed}" for member in queue]


def _in_processes(queues: list[list[Member]], jobs: int, threads: int) -> None:
    """A small model makes far better use of the cores as one run on each than as one run on all."""
    others = set(multiprocessing.active_children())
    pool = ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"), _start_worker, (threads,))
    try:
        for finished in as_completed([pool.submit(_train_queue, queue, True) for queue in queues]):
            console.print(f"Finished {'; '.join(finished.result())}.")
        pool.shutdown()
    except KeyboardInterrupt:
        raise Stopped("Stopped. Run the same command to go on from each run's last snapshot.") from None
    except BrokenProcessPool as error:
        raise OSError(
            "A run's process died: free some memory, or lower comparison.jobs, and run again."
        ) from error
    finally:
        for worker in set(multiprocessing.active_children()) - others:
            worker.kill()  # All that a run saves appears whole or not at all.
        pool.shutdown(cancel_futures=True)


def _start_worker(threads: int) -> None:
    torch.set_num_threads(threads)
    follow_parent()
