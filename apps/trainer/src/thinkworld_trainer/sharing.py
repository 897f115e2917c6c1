"""Work that one run takes over from another, because doing it again would give the same."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from thinkworld_simulation import RecordConfig
from thinkworld_trainer.recipe import STAGE_NAMES, Recipe
from thinkworld_trainer.run_folder import RunFolder

Donors = Mapping[RunFolder, Recipe]

_NOT_LEARNED_FROM: dict[str, Any] = {
    "simulation": {"tasks", "episodes", "shifts", "videos"},
    **dict.fromkeys(("report", "machine", "comparison"), True),
}


def histories(recipe: Recipe) -> dict[str, str]:
    """For each stage that has steps, all the settings on which the model after it depends."""
    return {
        name: recipe.model_dump_json(exclude=_NOT_LEARNED_FROM | dict.fromkeys(STAGE_NAMES[done:], True))
        + recipe.machine.precision
        for done, name in enumerate(STAGE_NAMES, start=1)
        if getattr(recipe, name).steps
    }


def borrow_recordings(recipe: Recipe, run: RunFolder, donors: Donors) -> None:
    for donor, its_recipe in donors.items():
        theirs = _recordings(its_recipe, donor)
        for key, folder in _recordings(recipe, run).items():
            if key in theirs and not folder.exists():
                _copy(theirs[key], folder)


def borrow_stages(recipe: Recipe, run: RunFolder, folders: dict[str, Path], donors: Donors) -> None:
    """`donors` have finished. `folders` says where this run keeps the model after each stage that it takes."""
    own = histories(recipe)
    for name, folder in folders.items():
        for donor, its_recipe in donors.items():
            if not folder.exists() and histories(its_recipe).get(name) == own[name]:
                lines = [line for line in run.read_metrics() if line["stage"] != name]
                lines += [line for line in donor.read_metrics() if line["stage"] == name]
                run.write_metrics(lines)
                _copy(donor.model_after(name), folder)


def _recordings(recipe: Recipe, run: RunFolder) -> dict[tuple[object, ...], Path]:
    """By all that decides their content."""
    if (simulation := recipe.simulation) is None or recipe.data.sources:
        return {}
    fields = set(RecordConfig.model_fields)
    return {
        (recipe.seed, simulation.world, folder.name, wanted.model_dump_json(include=fields)): folder
        for folder, wanted in simulation.planned(run).items()
    }


def _copy(source: Path, folder: Path) -> None:
    """The folder appears only once it is whole."""
    partial = folder.with_name(f".{folder.name}.copying")
    shutil.rmtree(partial, ignore_errors=True)
    shutil.copytree(source, partial).rename(folder)
