"""Opens a finished run's data again, without changing the run."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel, ValidationError

from thinkworld_episodes import InputError, MixtureConfig, Source, SourceConfig, open_sources
from thinkworld_episodes.hub import local_path
from thinkworld_evaluation.config import ReportConfig
from thinkworld_evaluation.failures import on_bad_input
from thinkworld_evaluation.runs import RunFolder


class Reopened(NamedTuple):
    sources: list[Source]
    mixture: MixtureConfig
    config: ReportConfig
    unsplit: list[str]
    """The sources that are not known to be the run's own, so that no episode is known to be held out."""
    gaps: list[str]
    """Why some of the run's data is missing."""


class _StoredSource(BaseModel):
    name: str | None = None
    config: SourceConfig
    identity: dict[str, Any] | None = None


class _StoredData(BaseModel):
    """What a report needs of `data.json`."""

    sources: list[_StoredSource]
    mixture: MixtureConfig
    hours: list[float] = []
    """All that version 1 knew a source by."""

    def has(self, source: Source) -> bool:
        """Whether a source is one of the run's own, wherever it has moved to."""
        return source.hours in self.hours or any(own.identity == source.identity() for own in self.sources)


def reopen(run: RunFolder | None, paths: Sequence[str]) -> Reopened:
    """Opens `paths`, or else the run's own sources. One of those that has gone becomes a gap."""
    if run is None:
        sources = open_sources(paths)
        return Reopened(sources, MixtureConfig(), ReportConfig(), [source.name for source in sources], [])

    stored, asked = _read(run)
    gaps: list[str] = []
    if paths:
        sources = open_sources(paths)
    else:
        sources = _what_remains(run, stored.sources, gaps)
        sources = [source for source in sources if asked.sources is None or source.name in asked.sources]
    changed = [source.name for source in sources if not stored.has(source)]
    if changed and not paths:
        gaps.append(f"{', '.join(changed)} changed after training, so other episodes may be held out now.")
    config = ReportConfig(samples=asked.samples or ReportConfig().samples)
    return Reopened(sources, stored.mixture, config, changed if paths else [], gaps)


def _read(run: RunFolder) -> tuple[_StoredData, ReportConfig]:
    recipe, data = run.read("recipe"), run.read("data")
    try:
        if "hours" in data:
            data = _from_version_1(run, recipe) | {"hours": data["hours"]}
        return _StoredData.model_validate(data), ReportConfig.model_validate(recipe.get("report", {}))
    except ValidationError as error:
        where = ".".join(map(str, error.errors()[0]["loc"]))
        raise InputError(
            f"The recipe.json or data.json of {run.path} is damaged at {where}: restore it, or upgrade ThinkWorld."
        ) from error


class _Recording(BaseModel):
    body: str
    withhold: tuple[str, ...]
    weight: float | None


class _World(BaseModel):
    cameras: tuple[str, ...]


class _Simulation(BaseModel):
    world: _World
    demonstrations: _Recording
    recordings: dict[str, _Recording | None]


class _Data(BaseModel):
    sources: list[SourceConfig]
    mixture: MixtureConfig


class _RecipeVersion1(BaseModel):
    data: _Data
    simulation: _Simulation | None


def _from_version_1(run: RunFolder, fields: Mapping[str, Any]) -> dict[str, Any]:
    """Version 1 named its sources in the recipe alone, and its recordings only by their folders."""
    recipe = _RecipeVersion1.model_validate(fields)
    configs: list[Any] = list(recipe.data.sources)
    if not configs and (simulation := recipe.simulation):
        recordings = {run.demonstrations: simulation.demonstrations}
        recordings |= {run.recordings / name: own for name, own in simulation.recordings.items() if own}
        order = None if simulation.world.cameras[:1] == ("main",) else simulation.world.cameras
        for folder, recording in recordings.items():
            cameras = order if recording.body == "robot" else None
            configs.append({"path": folder, "cameras": cameras} | recording.model_dump(exclude={"body"}))
    return {"sources": [{"config": config} for config in configs], "mixture": recipe.data.mixture}


def _what_remains(run: RunFolder, stored: Sequence[_StoredSource], gaps: list[str]) -> list[Source]:
    usable = []
    for config in (_moved_with(run, own.config) for own in stored):
        with on_bad_input(lambda reason: gaps.append(f"A source of the run cannot be read. {reason}")):
            local_path(config.path, download_limit=0)  # A report is no reason to download a corpus again.
            open_sources([config])
            usable.append(config)
    return open_sources(usable)


def _moved_with(run: RunFolder, config: SourceConfig) -> SourceConfig:
    """A run's own recordings lie in its folder, wherever that is now."""
    path = Path(config.path)
    for folder in run.demonstrations, run.recordings / path.name:
        if folder.is_dir() and path.match(folder.relative_to(run.path).as_posix()):
            return config.model_copy(update={"path": str(folder)})
    return config
