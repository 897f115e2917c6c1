"""Compares finished runs of several variants on paired seeds."""

from collections.abc import Mapping, Sequence
from typing import Any

from thinkworld_episodes import InputError
from thinkworld_evaluation.intervals import Measure
from thinkworld_evaluation.runs import RunFolder


def compare_runs(variants: Mapping[str, Sequence[RunFolder]], against: str) -> dict[str, Any]:
    """Pools each variant's figures over its seeds, and gives their paired differences from one variant.

    Args:
        variants: For each variant's name, its finished runs: one for each seed, in the same order.
        against: The variant that differences are measured from.

    Returns:
        What `results.json` holds under `comparison`: `seeds`, `against`, and for each of `variants` and each
        figure its `mean`, `interval` and `by_seed`. It has a `difference` too if both ran the same episodes.
    """
    if against not in variants:
        raise InputError(
            f"There is no variant {against} to compare against: name one of {', '.join(variants)}."
        )
    seeds = {run: run.read("recipe")["seed"] for runs in variants.values() for run in runs}
    measures = {name: _by_figure(runs, seeds) for name, runs in variants.items()}
    summaries: dict[str, dict[str, Any]] = {name: {} for name in variants}
    for name, figures in measures.items():
        for figure, by_seed in figures.items():
            own, other = Measure.pooled(by_seed), Measure.pooled(measures[against].get(figure, []))
            summaries[name][figure] = own.summary() | {"by_seed": [measure.mean for measure in by_seed]}
            if name != against and own.groups == other.groups:
                summaries[name][figure]["difference"] = own.minus(other).summary()
    return {"seeds": sorted(set(seeds.values())), "against": against, "variants": summaries}


def _by_figure(runs: Sequence[RunFolder], seeds: Mapping[RunFolder, int]) -> dict[str, list[Measure]]:
    figures: dict[str, list[Measure]] = {}
    for run in runs:
        for figure, (values, groups) in run.read("measures")["figures"].items():
            figures.setdefault(figure, []).append(
                Measure(values, [f"{seeds[run]}/{group}" for group in groups])
            )
    return figures
