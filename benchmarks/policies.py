"""`tiny` against LeRobot's ACT and Diffusion Policy, on the same recordings for the same CPU seconds.

    python -m venv PEER && PEER/bin/pip install "lerobot[diffusion]"    # Python 3.12+
    python benchmarks/policies.py --peer PEER/bin/python --out RESULTS --data DATASET --tune
    python benchmarks/policies.py --peer PEER/bin/python --out RESULTS --data DATASET

Suites
  demo   The demo's eight tasks and 285 demonstrations: mean success unshifted and under two shifts.
  few    The same with 10 demonstrations of each task.
  grasp  Six tasks that need a grasp, with 50 demonstrations of each, unshifted.
  curve  `demo` with shorter trainings, each on a whole schedule: the time to reach the best peer's final score.
  real   The action error on the held-out episodes of --data, beside ACT's and that of holding still.
A seed decides the recordings, the training and the evaluation's scenes, which all policies share.

Time is the CPU time of a process with one thread (with --device cuda, the wall clock). The clock starts after
the imports and stops after the last step. Decoding the videos, building the model and computing frozen features
count for both sides. Indexing, validating and saving count for ours alone. Recording and evaluating count for
neither. A peer gets what ours took on that suite and seed, rounded up, and its learning rate follows the clock.

The peers are LeRobot's classes and processors, with an ImageNet ResNet-18, the task as a one-hot in the state,
and one observation at a time. In simulation they also learn from the episodes that ours holds out.
policies_candidates.py lists the settings that --tune tries, on a development seed. Later runs use its choice.

Everything takes hours, so each result is stored in --out and never computed again. Ours are stored by recipe:
after a change to the code, delete RESULTS/*/ours-*. The table shows all that is stored for the given seeds,
and `--policies` with no name prints it without computing anything.
"""

import argparse
import json
import math
import multiprocessing
import os
import sys
import tempfile
from collections.abc import Iterable
from dataclasses import replace
from multiprocessing.connection import wait
from pathlib import Path

import policies_report as report
from policies_candidates import CANDIDATES, INFERENCE, REAL_CANDIDATES, UNTUNED, Settings
from policies_cells import (
    DEVELOPMENT_SEED,
    OURS,
    SUITES,
    TOY,
    Cell,
    OurTraining,
    PeerTraining,
    Real,
    Simulated,
    digest,
    read,
    write,
)
from policies_work import compute

from thinkworld_episodes import open_source
from thinkworld_policy.command import as_command
from thinkworld_trainer import load_recipe

POLICIES = (OURS, *CANDIDATES)
ROUNDING = 10
"""Seconds. A small change in our time then leaves the peers' stored results valid."""

Suite = Simulated | Real


class Comparison:
    """Says which cell stands for a suite, a policy and a seed, and computes those that were asked for."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.failed = options, []
        name, overrides = "smoke" if options.toy else "tiny", tuple(options.set)
        recipe = load_recipe(name, overrides=overrides)
        self.ours = OurTraining(name, overrides, digest(recipe.settings()))
        self.suites: dict[str, Suite] = {"demo": TOY} if options.toy else dict(SUITES)
        if options.data:
            source, fraction = open_source(options.data), recipe.data.mixture.validation_fraction
            self.suites["real"] = Real(options.data, source.identity(), source.embodiment.steps, fraction)

    def policies(self, suite: str) -> tuple[str, ...]:
        return (OURS, "act") if suite == "real" else POLICIES

    def candidates(self, suite: str, policy: str) -> dict[str, Settings]:
        return REAL_CANDIDATES if suite == "real" else CANDIDATES[policy]

    def choice_file(self, suite: str, policy: str) -> Path:
        return self.options.out / "tuned" / f"{suite}-{policy}.json"

    def choice(self, suite: str, policy: str) -> tuple[str, str, str]:
        """A peer's candidate and inference, and how they were chosen. The first suite stands in for others."""
        for tuned_on in [suite] if suite == "real" else [suite, "demo"]:
            if stored := read(self.choice_file(tuned_on, policy)):
                return stored["candidate"], stored["inference"], stored["origin"]
        return *UNTUNED, report.NOT_TUNED

    def cell(
        self, suite: str, policy: str, seed: int, fraction: float = 1.0, choice: tuple[str, ...] = ()
    ) -> Cell | None:
        """Returns None for a cell whose length follows from a training of ours that has not been run."""
        options = self.options
        evaluation = options.device, options.episodes, options.max_steps
        whole = Cell(options.out, self.suites[suite], seed, self.ours, *evaluation)
        ours = read(whole.training_file)
        if policy == OURS and fraction == 1:
            return whole
        if policy == OURS:
            steps = {stage: math.ceil(fraction * steps) for stage, steps in ours.get("stages", {}).items()}
            return replace(whole, training=replace(self.ours, steps=steps)) if ours else None
        if not (options.seconds or ours):
            return None
        seconds = options.seconds or ROUNDING * math.ceil(ours["seconds"] / ROUNDING)
        candidate, inference, *_ = choice or self.choice(suite, policy)
        settings = self.candidates(suite, policy)[candidate]
        training = PeerTraining(candidate, settings, fraction * seconds, INFERENCE[policy][inference])
        return replace(whole, training=training)

    def compute(self, cells: Iterable[Cell | None]) -> None:
        """Computes the cells that are not stored, `--jobs` at a time. One that fails does not stop the others."""
        wanted = {cell.score_file: cell for cell in cells if cell and cell.policy in self.options.policies}
        waiting = [cell for cell in wanted.values() if not cell.result() and cell not in self.failed]
        context, running = multiprocessing.get_context("spawn"), {}
        try:
            while waiting or running:
                while waiting and len(running) < self.options.jobs:
                    cell = waiting.pop(0)
                    process = context.Process(target=compute, args=(cell, self.options.peer))
                    process.start()
                    running[process.sentinel] = process, cell
                for sentinel in wait(list(running)):
                    process, cell = running.pop(sentinel)
                    process.join()
                    if not cell.result():
                        self.failed.append(cell)
                    print(f"{report.describe(cell)} ({len(waiting) + len(running)} to go)", flush=True)
        finally:
            for process, _ in running.values():
                process.terminate()


def tune(comparison: Comparison, suite: str, policy: str) -> None:
    """Tries each candidate, and then each way of acting with the best one's weights."""

    def cells(choices: list[tuple[str, str]]) -> dict[tuple[str, str], Cell | None]:
        return {own: comparison.cell(suite, policy, DEVELOPMENT_SEED, choice=own) for own in choices}

    tried = cells([(candidate, UNTUNED[1]) for candidate in comparison.candidates(suite, policy)])
    only = comparison.options.candidates
    comparison.compute(cell for (candidate, _), cell in tried.items() if not only or candidate in only)
    if (best := report.best(tried)) and suite != "real":
        further = cells([(best[0], inference) for inference in INFERENCE[policy]])
        comparison.compute(further.values())
        tried |= further
        best = report.best(tried)
    report.print_tuning(f"{policy} on {suite}", tried, best)
    if best:
        count = sum(1 for cell in tried.values() if cell and cell.result())
        origin = f"best of {count} on {suite} at {tried[best].training.seconds:g} s"
        choice = {"candidate": best[0], "inference": best[1], "origin": origin}
        write(comparison.choice_file(suite, policy), choice)


def run(options: argparse.Namespace) -> None:
    comparison = Comparison(options)
    asked = {"demo" if suite == "curve" else suite for suite in options.suites}
    chosen = [suite for suite in comparison.suites if suite in asked]
    # Ours goes first, because it sets the peers' time.
    if not (options.tune and options.seconds):
        comparison.compute(comparison.cell(suite, OURS, seed) for suite in chosen for seed in options.seeds)
    if options.tune:
        for suite in chosen:
            for policy in comparison.policies(suite)[1:]:
                tune(comparison, suite, policy)

    def rows(suite: str, fraction: float = 1.0) -> report.Rows:
        return {
            policy: {seed: comparison.cell(suite, policy, seed, fraction) for seed in options.seeds}
            for policy in comparison.policies(suite)
        }

    tables = {suite: rows(suite) for suite in comparison.suites}
    curve = {fraction: rows("demo", fraction) for fraction in sorted({*options.fractions, 1.0})}
    if not options.tune:
        wanted = [tables[suite] for suite in chosen]
        if "curve" in options.suites:
            wanted += curve.values()
        comparison.compute(cell for table in wanted for row in table.values() for cell in row.values())
    choices = {
        suite: {policy: ", ".join(comparison.choice(suite, policy)) for policy in list(table)[1:]}
        for suite, table in tables.items()
    }
    summary = report.print_report(tables, curve, choices, options.out / "success_by_time.png")
    print(
        json.dumps(summary | {"recipe": comparison.ours.recipe, "set": options.set, "device": options.device})
    )
    if comparison.failed:
        sys.exit(
            f"Failed, with the errors above: {', '.join(cell.folder.name for cell in comparison.failed)}"
        )


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add, suites = parser.add_argument, [*SUITES, "curve", "real"]
    candidates = sorted({name for table in (*CANDIDATES.values(), REAL_CANDIDATES) for name in table})
    add("--peer", default=sys.executable, help="a Python that has LeRobot")
    add("--out", type=Path, help="the folder in which recordings and results are kept")
    add("--data", help="a real robot's dataset, for the suite `real`")
    add("--suites", nargs="+", choices=suites, default=suites)
    add("--policies", nargs="*", choices=POLICIES, default=POLICIES)
    add("--seeds", nargs="+", type=int, default=[0, 1, 2])
    add("--seconds", type=float, help="the peers' training time; by default what ours took")
    add("--fractions", nargs="*", type=float, default=[0.1, 0.2, 0.4], help="of the training, for `curve`")
    add("--episodes", type=int, default=15, help="of each task under each shift")
    add("--max-steps", type=int, default=60, help="of an episode")
    add("--jobs", type=int, default=1, help="cells at a time, each on one core")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="changes our recipe")
    add("--device", choices=["cpu", "cuda"], default="cpu")
    add("--tune", action="store_true", help=f"chooses the peers' settings, on seed {DEVELOPMENT_SEED}")
    add("--candidates", nargs="+", choices=candidates, metavar="NAME", help="those that --tune computes")
    add("--toy", action="store_true", help="a check of this script: `smoke` alone, offline, on two tasks")
    if parser.parse_args().toy:
        parser.set_defaults(policies=[OURS], seeds=[DEVELOPMENT_SEED], fractions=[], episodes=1, max_steps=8)
    options = parser.parse_args()
    if options.tune:
        options.seeds = [DEVELOPMENT_SEED]
    if not (options.out or options.toy):
        parser.error("give --out, so that hours of results are kept")
    if options.suites != suites and "real" in options.suites and not options.data:
        parser.error("the suite `real` needs --data")
    if options.candidates and not options.tune:
        parser.error("--candidates needs --tune")
    seconds = 1 if options.seconds is None else options.seconds
    if min(options.jobs, options.episodes, options.max_steps, seconds) < 1 or min(options.seeds) < 0:
        parser.error("--jobs, --episodes, --max-steps and --seconds begin at 1, and --seeds at 0")
    if not all(0 < fraction <= 1 for fraction in options.fractions):
        parser.error("--fractions are above 0 and at most 1")
    return options


def main() -> None:
    options = parse()
    os.environ["OMP_NUM_THREADS"] = "1"
    with as_command(), tempfile.TemporaryDirectory() as scratch:
        options.out = (options.out or Path(scratch)).expanduser().resolve()
        run(options)


if __name__ == "__main__":
    main()
