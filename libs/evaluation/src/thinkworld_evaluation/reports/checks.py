"""Checks that a stored `results.json` has what the page reads, so that an error in rendering is known to be a bug."""

from typing import Any

from pydantic import BaseModel, ValidationError

from thinkworld_episodes import InputError
from thinkworld_evaluation.runs import RunFolder

_Interval = tuple[float, float]


class _Stage(BaseModel):
    steps: int
    seconds: float
    first_loss: float
    last_loss: float
    validation_loss: float | None
    dropped: int


class _Score(BaseModel):
    success: float
    interval: _Interval
    episodes: int


class _Simulated(_Score):
    per_task: dict[str, _Score]


class _PathErrors(BaseModel):
    path_error: dict[str, float]
    path_error_intervals: dict[str, _Interval]


class _Figure(BaseModel):
    mean: float
    interval: _Interval
    difference: "_Figure | None" = None


class _Comparison(BaseModel):
    seeds: list[int]
    against: str
    variants: dict[str, dict[str, _Figure]]


class _Results(BaseModel):
    sources: list[str]
    stages: dict[str, _Stage]
    problems: dict[str, list[str]] = {}
    notes: list[str] = []
    shifts: dict[str, _Score] = {}
    from_video: dict[str, _Score] = {}
    comparison: _Comparison | None = None


def read_results(run: RunFolder) -> dict[str, Any]:
    """Reads a run's `results.json`, and refuses one that is damaged."""
    results = run.read("results")
    try:
        _Results.model_validate(results)
        if "success" in results:
            _Simulated.model_validate(results)
        if "path_error" in results:
            _PathErrors.model_validate(results)
    except ValidationError as error:
        where = ".".join(map(str, error.errors()[0]["loc"]))
        raise InputError(f"{run.file('results')} is damaged at {where}: restore it.") from error
    return results
