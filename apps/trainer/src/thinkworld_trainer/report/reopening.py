"""A finished run's data and settings, read without changing the run."""

from collections.abc import Sequence
from typing import NamedTuple

from pydantic import ValidationError

from thinkworld_episodes import InputError, Source, SourceConfig, open_sources
from thinkworld_episodes.hub import local_path
from thinkworld_trainer.data import Data, DataConfig
from thinkworld_trainer.machine import MachineConfig
from thinkworld_trainer.report.analyses import ReportConfig
from thinkworld_trainer.run_folder import RunFolder
from thinkworld_trainer.simulate import SimulationConfig, recorded_sources

_FEATURE_CACHE_MB = 256


class Reopened(NamedTuple):
    data: Data
    config: ReportConfig
    machine: MachineConfig
    whole: list[str]
    """The sources that are not known to be the run's own, so that no episode is known to be held out."""
    notes: list[str]
    """Why some of the run's data is missing."""


def reopen(run: RunFolder | None, paths: Sequence[str]) -> Reopened:
    """With `paths` in place of the run's own sources. A run's source that has gone becomes a note."""
    machine = MachineConfig(feature_cache_mb=_FEATURE_CACHE_MB)
    if run is None:
        sources = open_sources(paths)
        return Reopened(
            Data(sources, DataConfig().mixture), ReportConfig(), machine, [s.name for s in sources], []
        )

    recipe, hours = run.read("recipe"), run.read("data").get("hours")
    try:
        data, asked = (
            DataConfig.model_validate(recipe.get("data")),
            ReportConfig.model_validate(recipe.get("report", {})),
        )
        simulation = (
            SimulationConfig.model_validate(recipe["simulation"]) if recipe.get("simulation") else None
        )
    except ValidationError as error:
        where = ".".join(map(str, error.errors()[0]["loc"])) or "data"
        raise InputError(
            f"{run.path / 'recipe.json'} is damaged at {where}: restore it, or upgrade ThinkWorld."
        ) from error
    if not isinstance(hours, list):
        raise InputError(f"{run.path / 'data.json'} is damaged: restore it.")

    notes: list[str] = []
    if paths:
        sources = open_sources(paths)
    else:
        sources = _what_remains(
            data.sources or (recorded_sources(simulation, run) if simulation else ()), notes
        )
        sources = [source for source in sources if asked.sources is None or source.name in asked.sources]
    # A source is known by its length, wherever it has moved to.
    changed = [source.name for source in sources if source.hours not in hours]
    if changed and not paths:
        notes.append(f"{', '.join(changed)} changed after training, so other episodes may be held out now.")
    config = ReportConfig(samples=asked.samples or ReportConfig().samples)
    return Reopened(Data(sources, data.mixture), config, machine, changed if paths else [], notes)


def _what_remains(configs: Sequence[SourceConfig], notes: list[str]) -> list[Source]:
    usable = []
    for config in configs:
        try:
            local_path(config.path, download_limit=0)  # A report is no reason to download a corpus again.
            open_sources([config])
            usable.append(config)
        except (ValueError, OSError) as error:
            notes.append(f"A source of the run cannot be read. {' '.join(str(error).split())}")
    return open_sources(usable)
