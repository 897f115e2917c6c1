"""What a finished run was trained on, read from its `data.json` without changing the run."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ValidationError

from thinkworld_episodes import (
    InputError,
    MixtureConfig,
    Source,
    SourceConfig,
    open_sources,
    retarget_sources,
)
from thinkworld_episodes.hub import local_path
from thinkworld_episodes.sampling.corpus import CorpusConfig
from thinkworld_evaluation.failures import on_bad_input
from thinkworld_evaluation.runs import RunFolder
from thinkworld_simulation import SimulationConfig, recorded_sources


class StoredSource(BaseModel):
    config: SourceConfig
    identity: dict[str, Any] = {}


class RunData(BaseModel):
    """A run's sources and their split. With no arguments, that of a checkpoint outside any run."""

    sources: list[StoredSource] = []
    mixture: MixtureConfig = MixtureConfig()
    hours: list[float] = []
    """Version 1 knew a source only by its length."""

    @classmethod
    def of(cls, run: RunFolder) -> Self:
        fields = run.read("data")
        try:
            if "hours" in fields and "sources" not in fields:
                fields = _from_version_1(run, run.read("recipe")) | {"hours": fields["hours"]}
            data = cls.model_validate({"sources": None} | fields)
        except ValidationError as error:
            where = ".".join(map(str, error.errors()[0]["loc"])) or "data"
            raise InputError(
                f"The data.json or recipe.json of {run.path} is damaged at {where}: restore it, or upgrade"
                " ThinkWorld."
            ) from error
        for source in data.sources:
            source.config = _moved_with(run, source.config)
        return data

    def mixture_of(self, source: Source) -> MixtureConfig | None:
        """Gives the settings that split a source if it is one of the run's own, wherever it has moved to."""
        content = _content(source.identity())
        own = source.hours in self.hours or any(
            _content(stored.identity) == content for stored in self.sources
        )
        return self.mixture if own else None

    def config_for(self, path: str) -> SourceConfig | None:
        """Gives the settings with which the run read the dataset at a path, if there is exactly one such source."""
        found = [own.config for own in self.sources if _resolved(own.config.path) == _resolved(path)]
        return found[0] if len(found) == 1 else None

    def reopen(self) -> tuple[list[Source], list[str]]:
        """Opens the sources that can still be read. Also gives a line for each that has gone or changed."""
        usable: list[SourceConfig] = []
        gaps: list[str] = []
        for stored in self.sources:
            if reader := stored.config.reader:  # Opening a run imports no code that its files name.
                gaps.append(
                    f"{stored.config.path} needs a reader of your own: give it as --data with --reader {reader}."
                )
                continue
            with on_bad_input(lambda reason: gaps.append(f"A source of the run cannot be read. {reason}")):
                local_path(
                    stored.config.path, download_limit=0
                )  # A report is no reason to download it again.
                open_sources([stored.config])
                usable.append(stored.config)
        sources = open_sources(usable)
        with on_bad_input(lambda reason: gaps.append(f"A source of the run is not retargeted. {reason}")):
            sources = retarget_sources(sources, self.mixture)
        gaps += [
            f"The source {s.name} has changed since training." for s in sources if not self.mixture_of(s)
        ]
        return sources, gaps


def _from_version_1(run: RunFolder, recipe: Mapping[str, Any]) -> dict[str, Any]:
    """Version 1 named its sources in the recipe alone."""
    data = CorpusConfig.model_validate(recipe.get("data"))
    configs = data.sources
    if not configs and recipe.get("simulation"):
        configs = recorded_sources(SimulationConfig.model_validate(recipe["simulation"]), run.path)
    return {"sources": [{"config": config} for config in configs], "mixture": data.mixture}


def _moved_with(run: RunFolder, config: SourceConfig) -> SourceConfig:
    """A run's own recordings lie in its folder, wherever that is now."""
    path = Path(config.path)
    for folder in run.demonstrations, run.recordings / path.name:
        if folder.is_dir() and path.match(folder.relative_to(run.path).as_posix()):
            return config.model_copy(update={"path": str(folder)})
    return config


def _content(identity: Mapping[str, Any]) -> list[Any]:
    """The part of a source's identity that stays when fine-tuning reorders its cameras and channels."""
    return [identity.get(key) for key in ("episodes", "frames", "instructions", "state and actions")]


def _resolved(path: str) -> Path:
    return Path(path).expanduser().resolve()
