"""Work that one run takes over from another, because doing it again would give the same."""

import json
import shutil
from collections.abc import Sequence
from pathlib import Path

from thinkworld_simulation import RecordConfig
from thinkworld_trainer.recipe import STAGE_NAMES, Recipe, stored_recipe
from thinkworld_trainer.run_folder import RunFolder, write_whole


def histories(recipe: Recipe) -> dict[str, str]:
    """For each stage that has steps, all the settings on which the model after it depends."""
    measuring = {
        "simulation": {"tasks", "episodes", "shifts", "videos"},
        "machine": True,
        "comparison": True,
        "report": True,
    }
    return {
        name: recipe.model_dump_json(exclude=measuring | dict.fromkeys(STAGE_NAMES[done:], True))  # type: ignore[arg-type]
        + f"{recipe.machine.precision} {recipe.vlm_sft.sources}"
        for done, name in enumerate(STAGE_NAMES, start=1)
        if getattr(recipe, name).steps
    }


def borrow_recordings(recipe: Recipe, run: RunFolder, donors: Sequence[RunFolder]) -> None:
    theirs = {
        key: folder for donor in donors for key, folder in _recordings(stored_recipe(donor), donor).items()
    }
    for key, folder in _recordings(recipe, run).items():
        if key in theirs and theirs[key].exists() and not folder.exists():
            _copy(theirs[key], folder)


def borrow_stages(
    recipe: Recipe, run: RunFolder, folders: dict[str, Path], donors: Sequence[RunFolder]
) -> None:
    """`folders` says where this run keeps the model after each stage that it takes."""
    own = histories(recipe)
    for name, folder in folders.items():
        for donor in donors:
            if folder.exists() or histories(stored_recipe(donor)).get(name) != own[name]:
                continue
            lines = [line for line in run.read_metrics() if line["stage"] != name]
            lines += [line for line in donor.read_metrics() if line["stage"] == name]
            write_whole(run.metrics, "".join(json.dumps(line) + "\n" for line in lines).encode())
            _copy(donor.model_after(name), folder)


def _recordings(recipe: Recipe, run: RunFolder) -> dict[tuple[object, ...], Path]:
    if (simulation := recipe.simulation) is None or recipe.data.sources:
        return {}
    return {
        (
            recipe.seed,
            simulation.world,
            folder.name,
            wanted.model_dump_json(include=set(RecordConfig.model_fields)),
        ): folder
        for folder, wanted in simulation.planned(run).items()
    }


def _copy(source: Path, folder: Path) -> None:
    """The folder appears only once it is whole."""
    partial = folder.with_name(f".{folder.name}.copying")
    shutil.rmtree(partial, ignore_errors=True)
    shutil.copytree(source, partial).rename(folder)
