"""Records what a run's result depends on, so that it resumes as it began or is refused."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Any

from thinkworld_episodes import InputError, Source, Statistics
from thinkworld_episodes.sampling.corpus import Corpus
from thinkworld_episodes.sampling.statistics import percentile_statistics
from thinkworld_evaluation import RunFolder, console
from thinkworld_evaluation.keeping import reopen, steps_done
from thinkworld_policy.checkpoint.folders import locate
from thinkworld_trainer.recipe import Recipe, flatten, merge, nest, validate_recipe
from thinkworld_trainer.stages import STAGES, Stage

_LENGTH = "steps", "epochs", "min_steps"


def has_trained(folder: RunFolder) -> bool:
    saved = any(path.exists() for path in (folder.checkpoint, folder.snapshots, folder.path / "stages"))
    return saved or (folder.metrics.exists() and folder.metrics.stat().st_size > 0)


def recipe_to_run(recipe: Recipe, folder: RunFolder) -> Recipe:
    """Returns `recipe` for a new run. For one that has begun, returns the recipe that it began with.

    Defaults and shipped recipes may have changed since then. What the user sets, or did set, must be the same.
    """
    if not (folder.is_run and (has_trained(folder) or folder.demonstrations.exists())):
        return recipe
    fields, stored = folder.read("recipe"), _stored_recipe(folder)
    base, own_keys = fields.get("extends", recipe._base), _users_keys(recipe)
    before, now, users = _pinned(stored), _pinned(recipe), [*fields.get("given", []), *own_keys]
    # Whether a finished run can take a new length depends on the data, so `continue_run` decides that.
    lengths = _lengths(recipe, own_keys) if folder.checkpoint.exists() else {}
    before |= lengths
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
        if key not in now or key in users or key in lengths
    ]
    resumed = validate_recipe("Recipe", reduce(merge, own, stored.model_dump(exclude_defaults=True)))
    resumed._base, resumed._inherited = base, {key: before[key] for key in before if key not in users}
    return resumed


def continue_run(recipe: Recipe, stages: Sequence[Stage], folder: RunFolder, is_main: bool) -> None:
    """Reopens a finished run whose last stage has become longer, and gives that stage its `first_step`.

    `distil` may follow that stage, and then runs again.
    """
    if folder.checkpoint.exists() and (
        changes := _differences(_pinned(_stored_recipe(folder)), _pinned(recipe))
    ):
        done, planned = steps_done(folder), {stage.name: stage.config.steps for stage in stages}
        last = next((name for name in reversed(done) if name != "distil"), "distil")
        changed = [name for name in done | planned if done.get(name) != planned.get(name)]
        longer = [name for name in (last, "distil") if name in done and planned.get(name, 0) > done[name]]
        if not set(changed) <= set(longer):
            raise InputError(
                f"{folder.path} holds a finished run with a different recipe ({changes[0]}): to continue it, give"
                f" only {last} more than its {done.get(last, 0):,} steps. Otherwise use another --out."
            )
        if longer and is_main:
            folder.write("recipe", _stored_form(recipe) | {"continued": {longer[0]: done[longer[0]]}})
        if not longer:
            console.print(
                f"The new settings give the steps that the run has had: raise {last}.steps for more."
            )
    continued = folder.read("recipe").get("continued", {})
    for stage in stages:
        stage.first_step = continued.get(stage.name, 0)
        if stage.first_step and is_main:
            reopen(folder, stage.name, stage.first_step)


@dataclass(frozen=True)
class Record:
    """The files that hold what a run began with. Each method writes its file if `writable`, and checks against it."""

    folder: RunFolder
    writable: bool

    @property
    def is_version_1(self) -> bool:
        return not self.writable and self.folder.read("data")["version"] == 1

    def pin_recipe(self, recipe: Recipe) -> None:
        self._pin("recipe", _stored_form(recipe))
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
    old, new = ({key: json.dumps(value) for key, value in _leaves(fields)} for fields in (before, now))
    changed = [key for key in old | new if old.get(key, "null") != new.get(key, "null")]
    return [f"{key} was {old.get(key, 'absent'):.200}, now {new.get(key, 'absent'):.200}" for key in changed]


def _leaves(fields: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """As `flatten`, but also opens the list of sources, so that a message can name the one setting that differs."""
    for key, value in flatten(fields):
        yield from (
            flatten({key: dict(enumerate(value))}) if key == "data.sources" and value else [(key, value)]
        )


def _stored_form(recipe: Recipe) -> dict[str, Any]:
    fields = recipe.model_dump(mode="json", exclude=_unpinned(recipe))
    return fields | {"extends": recipe._base, "given": _users_keys(recipe)}


def _stored_recipe(folder: RunFolder) -> Recipe:
    fields = folder.read("recipe")
    settings = {key: fields[key] for key in fields if key not in ("version", "extends", "given", "continued")}
    return validate_recipe(str(folder.file("recipe")), settings)


def _lengths(recipe: Recipe, given: list[str]) -> dict[str, Any]:
    """Returns all three settings of the length of each stage for which one of them is given."""
    now, tables = recipe.settings(), [[f"{kind.name}.{key}" for key in _LENGTH] for kind in STAGES]
    return {key: now[key] for keys in tables if set(keys) & set(given) for key in keys}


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
