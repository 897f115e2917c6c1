"""The tasks in the installed LIBERO's files. Nothing here imports it, which takes seconds."""

import difflib
import importlib.util
import re
import runpy
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from thinkworld_episodes import InputError
from thinkworld_simulation.shifts import SUFFIXES, Shift

SUITES = {"spatial": "libero_spatial", "object": "libero_object", "goal": "libero_goal", "long": "libero_10"}
STEP_CAPS = {"spatial": 220, "object": 280, "goal": 300, "long": 520}
"""OpenVLA's and openpi's."""


def libero_folder() -> Path:
    """Finds the installed package. LIBERO's settings file names the first copy ever imported, so it is ignored."""
    spec = importlib.util.find_spec("libero")
    for location in (spec and spec.submodule_search_locations) or ():
        if Path(location, "libero", "bddl_files").is_dir():
            return Path(location, "libero")
    raise OSError(
        "LIBERO is not installed; install thinkworld-simulation with its libero extra, or LIBERO-PRO from its"
        " repository"
    )


def suite_tasks() -> dict[str, list[str]]:
    """Each suite's tasks as `suite/name`, in the order of LIBERO's task numbers."""
    listed = runpy.run_path(str(libero_folder() / "benchmark" / "libero_suite_task_map.py"))[
        "libero_task_map"
    ]
    return {suite: [f"{suite}/{name}" for name in listed[folder]] for suite, folder in SUITES.items()}


def libero_tasks(names: Sequence[str] = tuple(SUITES)) -> list[str]:
    """Expands short names of LIBERO's tasks.

    Args:
        names: Suites (`goal`, `libero_goal`) or tasks (`goal/7`, `goal/turn_on_the_stove`). By default, all.

    Returns:
        Full names, as `suite/task`.
    """
    suites, short = suite_tasks(), {folder: suite for suite, folder in SUITES.items()}
    found: list[str] = []
    for name in names:
        suite, slash, task = name.partition("/")
        suite = short.get(suite.lower(), suite.lower())
        tasks = suites.get(suite, [])
        if slash:
            tasks = [
                each for number, each in enumerate(tasks) if task in (str(number), each.partition("/")[2])
            ]
        if not tasks:
            nearest = difflib.get_close_matches(
                name, [each for tasks in suites.values() for each in tasks], 1
            )
            example = nearest[0] if nearest else "goal/0"
            raise InputError(
                f"LIBERO has no {name!r}; name a suite ({', '.join(SUITES)}) or a task, as {example}"
            )
        found += tasks
    return found


@dataclass(frozen=True)
class TaskFiles:
    """A task under a shift. Scene, goal and start states all come from the shift's own files."""

    task: str
    shift: Shift

    @property
    def folder(self) -> str:
        suite = SUITES[self.task.partition("/")[0]]
        return suite if self.shift == "none" else f"{suite}_{SUFFIXES[self.shift]}"

    @property
    def problem(self) -> Path:
        return libero_folder() / "bddl_files" / self.folder / f"{self._name}.bddl"

    @property
    def start_states(self) -> Path:
        path = libero_folder() / "init_files" / self.folder / f"{self._name}.pruned_init"
        return path if path.exists() else path.with_name(f"{path.name}.npz")

    @property
    def instruction(self) -> str:
        """The demonstrations' wording, unless the shift has changed the problem's.

        The datasets spell out the file's name, which no shift changes. The problem file has a wording of its own
        even unshifted ("the akita black bowl"), which would add a paraphrase to every other shift.
        """
        if self._reworded():
            return self._language()
        return re.sub(r"^[A-Z_]+SCENE\d+_", "", self._name).replace("_", " ")

    def why_not(self) -> str | None:
        for kind, path in ("problem files", self.problem), ("start states", self.start_states):
            if not path.is_file():
                return f"the installed LIBERO lacks {kind} for {self._suites()}; {self._remedy()}"
        if self.shift in ("semantic", "task") and not self._reworded():
            return f"{self.folder} has the unshifted instruction; fetch LIBERO-PRO's files again"
        return None

    @property
    def _name(self) -> str:
        return self.task.partition("/")[2]

    def _language(self) -> str:
        found = re.search(r"\(:language\s([^()]*)\)", self.problem.read_text("utf-8"))
        if found is None:
            raise InputError(f"{self.problem} has no instruction; fetch the file again")
        return " ".join(found[1].lower().split())  # As LIBERO's parser gives it.

    def _reworded(self) -> bool:
        return self._language() != TaskFiles(self.task, "none")._language()

    def _suites(self) -> str:
        return "its suites" if self.shift == "none" else f"the _{SUFFIXES[self.shift]} suites"

    def _remedy(self) -> str:
        if self.shift == "none":
            return "install it again"
        if self.shift == "environment":
            return "generate them with LIBERO-PRO's scripts, or use another shift"
        return "install LIBERO-PRO and its data files in place of hf-libero"
