"""`train`, the function behind `thinkworld train`."""

from pathlib import Path
from typing import Any

from thinkworld_episodes import InputError
from thinkworld_evaluation import RunFolder
from thinkworld_trainer.recipe import Recipe
from thinkworld_trainer.recipe_files import load_recipe
from thinkworld_trainer.run import open_run
from thinkworld_trainer.sweep import train_comparison


def train(recipe: Recipe | str | Path, out: str | Path) -> dict[str, Any] | None:
    """Trains a recipe's stages, evaluates the result and writes the report. Calling it again resumes the run.

    Args:
        recipe: From `load_recipe`, or the name of a shipped recipe, or a TOML file.
        out: The run folder. The trained model is its `checkpoint/`.

    Returns:
        What the run's `results.json` holds. Under `torchrun`, ranks other than the first get None.

    Raises:
        ValueError: The recipe or the data is wrong, or differs from what the run began with.
        thinkworld_trainer.engine.Stopped: Ctrl-C or SIGTERM ended the run, and it has saved.
    """
    if not isinstance(recipe, Recipe):
        recipe = load_recipe(recipe)
    if not recipe.data.sources and recipe.simulation is None:
        raise InputError("The recipe names no data: pass --data PATH, or list [[data.sources]] in it.")
    folder = RunFolder(Path(out).expanduser())
    if recipe.comparison:
        return train_comparison(recipe, recipe.comparison, folder)
    with open_run(recipe, folder) as run:
        return run.complete()
