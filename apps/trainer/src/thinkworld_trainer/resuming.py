"""Records what a run's result depends on, so that it resumes as it began or is refused."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Any

from thinkworld_episodes import InputError, Source, Statistics
from thinkworld_episodes.sampling.corpus import Corpus
from thinkworld_episodes.sampling.statistics import percentile_statistics
from thinkworld_evaluation import RunFolder, console
from thinkworld_policy.checkpoint.folders import locate
from thinkworld_trainer.recipe import Recipe, flatten, merge, nest, validate_recipe


def has_trained(folder: RunFolder) -> bool:
    saved = any(path.exists() for path in (folder.checkpoint, folder.snapshots, folder.path / "stages"))
    return saved or (folder.metrics.exists() and folder.metrics.stat().st_size > 0)


def recipe_to_run(recipe: Recipe, folder: RunFolder) -> Recipe:
    """Returns `recipe` for a new run. For one that has begun, returns the recipe that it began with.

    Defaults and shipped recipes may have changed since then. What the user sets, or did set, must be the same.
    """
    if not (folder.is_run and (has_trained(folder) or folder.demonstrations.exists())):
        return recipe
    fields = folder.read("recipe")
    base, given = fields.pop("extends", recipe._base), fields.pop("given", [])
    del fields["version"]
    stored = validate_recipe(str(folder.file("recipe")), fields)
    before, now, users = _pinned(stored), _pinned(recipe), [*given, *_users_keys(recipe)]
    refuse_changes(
        folder,
        "recipe",
        {"the shipped recipe": base} | {key: before.get(key) for key in users},
        {"the shipped recipe": recipe._base} | {key: now.get(key) for key in users},
    )
    if not (moved := _differences(before, now)):
        return recipe
    console.print(f"Resuming with the settings that the run began with ({'; '.join(moved[:3])}).")
    # The user's own settings are laid over the stored ones again, since some may be Python objects.
    own = [
        nest(key, value)
        for key, value in flatten(recipe.model_dump(exclude_unset=True))
        if key not in now or key in users
    ]
    resumed = validate_recipe("Recipe", reduce(merge, own, stored.model_dump(exclude_defaults=True)))
    resumed._base, resumed._inherited = base, {key: before[key] for key in before if key not in users}
    return resumed


@dataclass(frozen=True)
class Record:
    """The files that hold what a run began with. Each method writes its file if `writable`, and checks against it."""

    folder: RunFolder
    writable: bool

    @property
    def is_version_1(self) -> bool:
        return self.folder.read("recipe")["version"] == 1

    def pin_recipe(self, recipe: Recipe) -> None:
        fields = recipe.model_dump(mode="json", exclude=_unpinned(recipe))
        self._pin("recipe", fields | {"extends": recipe._base, "given": _users_keys(recipe)})
        if recipe.init:
            # A snapshot holds only what its stage trains, and the other weights are read from `init` again.
            root = locate(recipe.init)
            weights = root.glob("*/*.safetensors")
            now = {path.relative_to(root).as_posix(): _fingerprint(path) for path in weights}
            refuse_changes(self.folder, "init", self._pin("init", now), now)

    def pin_precision(self, precision: str, bf16: bool) -> bool:
        """Returns whether the run began in BF16, which holds on whatever hardware it goes on."""
        before = self._pin("machine", {"precision": precision, "bf16": bf16})
        refuse_changes(self.folder, "machine", before, before | {"precision": precision})
        return before["bf16"]

    def pin_data(self, data: Corpus, statistics: Mapping[str, Statistics]) -> dict[str, Statistics]:
        """Returns the statistics that the run began with."""
        sources = [_describe(source) for source in data.sources]
        now = {"sources": sources, "mixture": data.config.model_dump(mode="json")}
        before = self._pin("data", now | {"statistics": _as_json(statistics)})
        if self.is_version_1:  # It knew its data by these figures alone.
            percentiles = percentile_statistics(data.sources, data.config)
            hours = [source.hours for source in data.sources]
            refuse_changes(self.folder, "data", before, {"hours": hours, **_as_json(percentiles)})
            return percentiles
        then = {source["name"]: source["identity"] for source in before["sources"]}
        refuse_changes(self.folder, "data", then, {source.name: source.identity() for source in data.sources})
        return {name: Statistics.model_validate(value) for name, value in before["statistics"].items()}

    def _pin(self, name: str, fields: Mapping[str, Any]) -> dict[str, Any]:
        if self.writable:
            self.folder.write(name, fields)
        return {key: value for key, value in self.folder.read(name).items() if key != "version"}


def refuse_changes(folder: RunFolder, name: str, before: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    if changes := _differences(before, now):
        raise InputError(
            f"{folder.path} holds a run with a different {name} ({'; '.join(changes[:3])}): undo the change,"
            " use another --out, or delete that folder to start again."
        )


def _differences(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    old, new = ({key: json.dumps(value) for key, value in flatten(fields)} for fields in (before, now))
    changed = [key for key in old | new if old.get(key, "null") != new.get(key, "null")]
    return [f"{key} was {old.get(key, 'absent'):.200}, now {new.get(key, 'absent'):.200}" for key in changed]


def _unpinned(recipe: Recipe) -> set[str]:
    return {"machine", "comparison", "model", "tokenizer"} if recipe.init else {"machine", "comparison"}


def _pinned(recipe: Recipe) -> dict[str, Any]:
    unused = _unpinned(recipe)
    return {key: value for key, value in recipe.settings().items() if key.split(".")[0] not in unused}


def _users_keys(recipe: Recipe) -> list[str]:
    return [key for key, value in _pinned(recipe).items() if not recipe.is_inherited(key, value)]


def _describe(source: Source) -> dict[str, Any]:
    config = source.config.model_dump(mode="json")
    return {"name": source.name, "config": config, "identity": source.identity(), "problems": source.problems}


def _as_json(statistics: Mapping[str, Statistics]) -> dict[str, Any]:
    return {name: value.model_dump(mode="json") for name, value in statistics.items()}


def _fingerprint(path: Path) -> str:
    """Digests 256 stretches spread over the file, since other training changes nearly every weight."""
    digest, size = hashlib.blake2b(digest_size=6), path.stat().st_size
    with path.open("rb") as file:
        for part in range(256):
            file.seek(size * part // 256)
            digest.update(file.read(4096))
    return digest.hexdigest()
