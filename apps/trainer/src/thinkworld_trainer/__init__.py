"""Trains ThinkWorld from recipes.

Names load when they are first used, so that the command starts without torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from thinkworld_trainer.recipe import Recipe as Recipe
    from thinkworld_trainer.recipe_files import load_recipe as load_recipe
    from thinkworld_trainer.training import train as train

_MODULES = {"Recipe": "recipe", "load_recipe": "recipe_files", "train": "training"}
__all__ = ["Recipe", "load_recipe", "train"]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
