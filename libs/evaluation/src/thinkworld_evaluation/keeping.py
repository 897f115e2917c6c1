"""The models that a run keeps beside its last one: the best, those asked for, and those that it went on from."""

import json
import shutil
from collections.abc import Callable
from pathlib import Path

from pydantic import ValidationError

from thinkworld_episodes import InputError
from thinkworld_episodes.atomic import atomic_folder, write_atomically
from thinkworld_evaluation.config import Frozen
from thinkworld_evaluation.runs import RunFolder
from thinkworld_policy.checkpoint.folders import LEROBOT_CONFIG, LEROBOT_CONTENT

_VALIDATION = "validation.json"


class Validation(Frozen):
    """Where in a run its best model was found."""

    stage: str
    step: int
    action_error: float
    """On held-out episodes, as a share of the error of holding still."""


def best_validation(run: RunFolder) -> Validation | None:
    """Reads the record in the run's `best/`, if it has one."""
    path = run.best / _VALIDATION
    if not path.is_file():
        return None
    try:
        return Validation.model_validate_json(path.read_bytes())
    except ValidationError as error:
        raise InputError(f"{path} is damaged: restore it, or delete {run.best}.") from error


def keep_if_best(run: RunFolder, found: Validation, save: Callable[[Path], object]) -> None:
    """Calls `save` with an empty folder that then becomes `best/`, unless the model there is at least as good."""
    new, old = run.path / ".best.new", run.path / ".best.old"

    def install() -> None:
        if new.exists():
            if run.best.exists():
                run.best.rename(old)
            new.rename(run.best)
        shutil.rmtree(old, ignore_errors=True)

    if run.best.exists() and not best_validation(run):
        raise InputError(f"ThinkWorld did not write {run.best}: move it, and run the same command again.")
    install()  # A crash may have interrupted the last one.
    best = best_validation(run)
    if best is None or found.action_error < best.action_error:
        with atomic_folder(new) as folder:
            save(folder)
            (folder / _VALIDATION).write_text(json.dumps(found.model_dump()), encoding="utf-8")
        install()


def steps_done(run: RunFolder) -> dict[str, int]:
    """Gives the last step that each stage has logged, in the order in which they ran."""
    return {line["stage"]: line["step"] for line in run.read_metrics()}


def reopen(run: RunFolder, stage: str, step: int) -> None:
    """Makes a finished run unfinished, so that `stage` can go on from the model that it left after `step`.

    That model moves to `run.kept(stage, step)`. If a stage followed, its model is kept too, and it has to run again.
    After a crash a second call completes the first, and any later call does nothing.
    """
    kept, model = run.kept(stage, step), run.model_after(stage)
    if kept.exists() or steps_done(run).get(stage) != step:
        return
    for path in run.report, *map(run.file, ("results", "measures", "analyses", "open_loop")):
        path.unlink(missing_ok=True)
    for folder in run.evaluation, run.videos, run.snapshots:
        if folder.exists():
            shutil.rmtree(folder)
    run.checkpoints.mkdir(exist_ok=True)
    stages = list(steps_done(run))
    if model != run.checkpoint and run.checkpoint.exists():
        run.checkpoint.rename(kept.with_name(f"{kept.name}-{stages[-1]}"))
    later = stages[stages.index(stage) + 1 :]
    run.write_metrics([line for line in run.read_metrics() if line["stage"] not in later])
    model.rename(kept)


def name_policy_for_lerobot(run: RunFolder) -> None:
    """Writes the file by which `lerobot-rollout --policy.path=RUN` finds our plugin, unless that name is taken."""
    path = run.path / LEROBOT_CONFIG
    if not (path.exists() or path.is_symlink()):
        write_atomically(path, LEROBOT_CONTENT)
