"""A recipe: everything that decides a run's result, read from TOML."""

import difflib
import tomllib
from collections.abc import Iterator, Sequence
from functools import reduce
from pathlib import Path
from typing import Any, NamedTuple, Self

from pydantic import Field, PositiveInt, ValidationError, model_validator

from thinkworld_episodes import InputError
from thinkworld_policy import AugmentationConfig, ModelConfig
from thinkworld_trainer.data import DataConfig, TokenizerConfig
from thinkworld_trainer.engine import OptimizerConfig
from thinkworld_trainer.machine import MachineConfig
from thinkworld_trainer.report.analyses import ReportConfig
from thinkworld_trainer.run_folder import RunFolder
from thinkworld_trainer.settings import Settings
from thinkworld_trainer.simulate import Name, SimulationConfig
from thinkworld_trainer.stages.rl import RlConfig
from thinkworld_trainer.stages.supervised import ActionSftConfig, PostTrainConfig, VlmSftConfig

SHIPPED = Path(__file__).parent / "recipes"
_MAX_BYTES, _MAX_DEPTH = 1_000_000, 16
STAGE_NAMES = ("vlm_sft", "action_sft", "rl", "post_train")


class ComparisonConfig(Settings):
    """Further runs, which differ from the recipe's own in their seed or in some settings."""

    name: Name = "main"
    """Of the recipe as it stands."""
    variants: dict[Name, dict[str, Any] | None] = Field(default={})
    """The settings that each changes. None drops one of a recipe that this one extends."""
    against: Name | None = None
    """The variant that differences are measured from. By default the recipe as it stands."""
    seeds: int = Field(1, ge=1, le=100)
    """Each variant runs on this many, counting up from the recipe's."""
    jobs: PositiveInt | None = None
    """Runs at a time. By default one for each core, or one on a GPU."""


class Recipe(Settings):
    """The defaults are the paper's. A stage with no steps is left out."""

    seed: int = Field(42, ge=0, lt=2**32)
    init: str | None = None
    """A checkpoint to start from, which then takes the place of `model` and `tokenizer`."""
    data: DataConfig = DataConfig()
    simulation: SimulationConfig | None = None
    tokenizer: TokenizerConfig = TokenizerConfig()
    model: ModelConfig = ModelConfig()
    augmentation: AugmentationConfig = AugmentationConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    vlm_sft: VlmSftConfig = VlmSftConfig()
    action_sft: ActionSftConfig = ActionSftConfig()
    rl: RlConfig = RlConfig()
    post_train: PostTrainConfig = PostTrainConfig()
    report: ReportConfig = ReportConfig()
    machine: MachineConfig = MachineConfig()
    comparison: ComparisonConfig | None = None

    @model_validator(mode="after")
    def _nothing_is_ignored(self) -> Self:
        if self.init == "":
            raise InputError("this recipe adapts a trained model: name it with --set init=CHECKPOINT")
        if self.optimizer.muon and self.machine.zero_stage == 2:
            raise InputError(
                "Muon runs without ZeRO: leave out machine.zero_stage, or set optimizer.muon=false"
            )
        return self

    def variants(self) -> dict[str, "Recipe"]:
        """The recipes of the comparison, this one first."""
        config = self.comparison or ComparisonConfig()
        own = self.model_dump(mode="json", exclude_unset=True, exclude={"comparison"})
        changes = {name: change for name, change in config.variants.items() if change is not None}
        if config.name in changes:
            raise InputError(f"comparison.name is {config.name}, and so is a variant: rename one.")
        if config.against not in (None, config.name, *changes):
            raise InputError(f"comparison.against is {config.against}, which is no variant: name one.")
        for name, change in changes.items():
            for key in change.keys() & {"seed", "comparison"}:
                raise InputError(f"The variant {name} sets {key}, which all variants share: remove it.")
        changes = {config.name: {}, **changes}
        return {name: _validated(f"Variant {name}", _merge(own, change)) for name, change in changes.items()}


def stored_recipe(run: RunFolder) -> Recipe:
    """The recipe that a run was started with."""
    fields = {key: value for key, value in run.read("recipe").items() if key != "version"}
    return _validated(str(run.path / "recipe.json"), fields, by_user=False)


def _validated(title: str, fields: dict[str, Any], by_user: bool = True) -> Recipe:
    try:
        recipe = Recipe.model_validate(fields)
    except ValidationError as error:
        raise InputError(f"{title}: {'; '.join(map(_explain, error.errors()))}.") from error
    if by_user and "history_frames" in recipe.data.mixture.model_fields_set:
        raise InputError(f"{title}: the model decides the history: set model.prompt.history_frames instead.")
    return recipe


class _Layer(NamedTuple):
    """A file's or the command line's settings. Later layers win."""

    fields: dict[str, Any]
    by_user: bool


def load_recipe(
    name: str, data: Sequence[str] = (), overrides: Sequence[str] = (), *, needs_init: bool = True
) -> Recipe:
    """A shipped name or a TOML file, with `data` in place of its sources and each `KEY=VALUE` applied.

    Without `needs_init`, a recipe that adapts a checkpoint and names none stands on its `model` instead.
    """
    layers = _read(name, Path(), depth=0)
    sources = [{"data": {"sources": [{"path": path} for path in data]}}] if data else []
    changes = [*sources, *map(_parse_override, overrides)]
    fields: dict[str, Any] = reduce(_merge, [*(layer.fields for layer in layers), *changes], {})
    if fields.get("init") == "" and not needs_init:
        fields["init"] = None
    recipe = _validated(f"Recipe {name}", fields)
    if recipe.comparison:
        recipe.variants()
    for key, reason in _ignored(recipe, [*layers, _Layer(reduce(_merge, changes, {}), by_user=True)]):
        raise InputError(f"Recipe {name}: {key} has no effect, because {reason}: change one of the two.")
    return recipe


def _ignored(recipe: Recipe, layers: list[_Layer]) -> Iterator[tuple[str, str]]:
    """The user's settings that another one overrules. Those of a shipped recipe are only defaults."""
    keys = [list(_keys(layer.fields)) for layer in layers]

    def given(tables: tuple[str, ...], switch: str, since: int = 0) -> list[str]:
        own = [key for place in range(since, len(keys)) if layers[place].by_user for key in keys[place]]
        return [key for key in own if key.startswith(tables) and not key.startswith(switch)]

    replaced: dict[str, tuple[object, tuple[str, ...]]] = {
        "init": (recipe.init, ("model.", "tokenizer.")),
        "tokenizer.pretrained": (recipe.tokenizer.pretrained, ("tokenizer.",)),
        "model.target.random_init": (recipe.model.target.random_init, ("model.target.model",)),
    }
    if recipe.data.sources:
        recording = given(
            ("simulation.demonstrations.", "simulation.recordings."), "simulation.demonstrations.tasks"
        )
        yield from ((key, "nothing is recorded where data is named") for key in recording)
    for switch, (value, tables) in replaced.items():
        yield from ((key, f"{switch} takes its place") for key in given(tables, switch) if value)

    pictures = set(AugmentationConfig.model_fields) - {"state_dropout", "wrist_dropout"}
    off: dict[str, tuple[str, ...]] = {
        f"{name}.steps": (f"{name}.",) for name, part in recipe if getattr(part, "steps", None) == 0
    }
    if not recipe.augmentation.images:
        off["augmentation.images"] = tuple(f"augmentation.{name}" for name in pictures)
    for switch, tables in off.items():
        # Whoever turns something off means its earlier settings to lapse. A later one is a mistake.
        last = max((place for place, its in enumerate(keys) if switch in its), default=-1)
        value = "0" if switch.endswith("steps") else "false"
        yield from ((key, f"{switch} is {value}") for key in given(tables, switch, since=last + 1))


def _keys(fields: dict[str, Any], depth: int = 3) -> Iterator[str]:
    for key, value in fields.items():
        if isinstance(value, dict) and depth > 1:
            yield from (f"{key}.{inner}" for inner in _keys(value, depth - 1))
        else:
            yield key


def _read(name: str, beside: Path, depth: int) -> list[_Layer]:
    shipped = sorted(path.stem for path in SHIPPED.glob("*.toml"))
    path = SHIPPED / f"{name}.toml" if name in shipped else beside / Path(name).expanduser()
    if not path.is_file():
        raise FileNotFoundError(
            f"There is no recipe {name}: give a TOML file or one of {', '.join(shipped)}."
        )
    if depth > _MAX_DEPTH:
        raise InputError(f"{path} extends itself, or over {_MAX_DEPTH} other recipes: break the chain.")
    if path.stat().st_size > _MAX_BYTES:
        raise InputError(f"{path} is over {_MAX_BYTES:,} bytes, which no recipe needs: check the path.")
    try:
        fields = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid UTF-8 TOML ({error}): correct it.") from error
    base = fields.pop("extends", None)
    below = [] if base is None else _read(str(base), path.parent, depth + 1)
    return [*below, _Layer(fields, by_user=name not in shipped)]


def _merge(base: Any, change: Any, depth: int = 0) -> Any:
    if not isinstance(change, dict) or depth > _MAX_DEPTH:
        return None if isinstance(change, str) and change.lower() == "none" else change  # TOML has no null.
    if isinstance(base, list) and set(change) <= set(map(str, range(len(base)))):
        return [_merge(item, change.get(str(i), item), depth + 1) for i, item in enumerate(base)]
    table = base if isinstance(base, dict) else {}
    return table | {key: _merge(table.get(key), value, depth + 1) for key, value in change.items()}


def _parse_override(override: str) -> dict[str, Any]:
    key, equals, text = override.partition("=")
    if not equals or not key.strip() or key.count(".") > _MAX_DEPTH:
        raise InputError(f"--set {override} is not KEY=VALUE: write, for example, --set vlm_sft.steps=100.")
    try:
        value: Any = tomllib.loads(f"value = {text}")["value"]
    except (tomllib.TOMLDecodeError, RecursionError):
        value = text.strip()  # A bare word, such as a path.
    for part in reversed(key.strip().split(".")):
        value = {part: value}
    return value


def _explain(error: Any) -> str:
    *parents, last = [str(part) for part in error["loc"]] or [""]
    where = ".".join([*parents, last])
    if error["type"] == "tuple_type" and isinstance(error["input"], dict):
        return f"{where} is a list with no item {', '.join(error['input'])}, so name one that it has, from 0"
    if error["type"] != "extra_forbidden":
        return f"{where}{': ' if where else ''}{error['msg'].removeprefix('Value error, ')}"
    names = {
        name for table in Recipe.model_json_schema()["$defs"].values() for name in table.get("properties", ())
    }
    guesses = difflib.get_close_matches(last, (names | set(Recipe.model_fields)) - {last}, n=1)
    return f"{where} is not a setting" + (f" (did you mean {guesses[0]}?)" if guesses else ", so remove it")
