"""Names a user's own code: as `module:Name` in a settings file, or as the object itself from Python."""

import importlib
import re
import sys
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, PlainSerializer

from thinkworld_episodes.errors import InputError

# A lambda or a nested function is stored under a name such as `main.<locals>.<lambda>`, which must read back.
_NAME = r"(?:[^\W\d]\w*|<\w+>)"
DOTTED_NAME = rf"{_NAME}(?:\.{_NAME})*"
REFERENCE = re.compile(f"{DOTTED_NAME}:{DOTTED_NAME}")


def resolve(reference: Any) -> Any:
    """Imports the class or function that a reference names.

    Args:
        reference: `module:Name`, where the module is installed or lies in the working directory.
            A class or function is returned as it is.

    Returns:
        The class or function.

    Raises:
        InputError: The module or the name does not exist. An error inside the module keeps its traceback.
    """
    if not isinstance(_checked(reference), str):
        return reference
    module_name, name = reference.split(":")
    # Python leaves the working directory off an installed command's path. Last, it shadows no package.
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    importlib.invalidate_caches()
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise
        raise InputError(
            f"{reference}: there is no module {module_name}. Install it, or run from the folder that holds it."
        ) from None
    found: Any = module
    for part in name.split("."):
        if not hasattr(found, part):
            raise InputError(
                f"{reference}: {getattr(module, '__file__', None) or module_name} has no {name}."
            )
        found = getattr(found, part)
    if not callable(found):
        raise InputError(f"{reference} is a {type(found).__name__}: name a class or a function.")
    return found


def reference_name(reference: Any) -> str:
    """Gives the `module:Name` of a class or function. A callable instance is named by its class."""
    if isinstance(reference, str):
        return reference
    named = reference if hasattr(reference, "__qualname__") else type(reference)
    return f"{named.__module__}:{named.__qualname__}"


def _checked(reference: Any) -> Any:
    if callable(reference) or (isinstance(reference, str) and REFERENCE.fullmatch(reference)):
        return reference
    raise InputError(
        f"{reference!r} does not name code: write module:Name, as in my_package.my_module:MyClass."
    )


Reference = Annotated[Any, AfterValidator(_checked), PlainSerializer(reference_name, when_used="json")]
"""A setting that holds `module:Name` or the object, and is written to JSON as `module:Name`.

Validation imports nothing, so reading stored settings runs no code. Call `resolve` where it is used.
"""
