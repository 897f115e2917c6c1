"""A recipe: every setting that decides a run's result."""

import difflib
import re
from collections.abc import Iterator, Mapping
from typing import Any, Self

from pydantic import Field, PositiveInt, PrivateAttr, ValidationError, model_validator

from thinkworld_episodes import InputError
from thinkworld_episodes.sampling.corpus import CorpusConfig
from thinkworld_evaluation import ReportConfig
from thinkworld_policy import AugmentationConfig, ModelConfig
from thinkworld_policy.processing.motion import TokenizerConfig
from thinkworld_simulation.sources import Name, SimulationConfig
from thinkworld_trainer.engine import MachineConfig, OptimizerConfig, Settings
from thinkworld_trainer.stages.distil import DistilConfig
from thinkworld_trainer.stages.rl import RlConfig
from thinkworld_trainer.stages.supervised import ActionSftConfig, PostTrainConfig, VlmSftConfig

MAX_DEPTH = 16
"""Of nested tables, and of recipes that extend each other."""
_SCRATCH_TOWER = re.compile(r"model\.(backbone\.(vision_.*|patch|position_grid)|prompt\..*_pixels)")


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
    data: CorpusConfig = CorpusConfig()
    simulation: SimulationConfig | None = None
    tokenizer: TokenizerConfig = TokenizerConfig()
    model: ModelConfig = ModelConfig()
    augmentation: AugmentationConfig = AugmentationConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    vlm_sft: VlmSftConfig = VlmSftConfig()
    action_sft: ActionSftConfig = ActionSftConfig()
    rl: RlConfig = RlConfig()
    post_train: PostTrainConfig = PostTrainConfig()
    distil: DistilConfig = DistilConfig()
    keep_best: bool = False
    """Measures the held-out action error whenever the expert is validated, and keeps the best model in `best/`."""
    report: ReportConfig = ReportConfig()
    machine: MachineConfig = MachineConfig()
    comparison: ComparisonConfig | None = None

    _base: str | None = PrivateAttr(None)
    """The shipped recipe that this one is, or extends."""
    _inherited: dict[str, Any] = PrivateAttr({})
    """By dotted key, the values that came from the defaults or a shipped recipe and not from the user."""

    @model_validator(mode="after")
    def _nothing_is_ignored(self) -> Self:
        if self.init == "":
            raise InputError("this recipe adapts a trained model: name it with --set init=CHECKPOINT")
        if self.optimizer.muon and self.machine.zero_stage == 2:
            raise InputError(
                "Muon runs without ZeRO: leave out machine.zero_stage, or set optimizer.muon=false"
            )
        return self

    def settings(self) -> dict[str, Any]:
        """Returns every setting's JSON value by its dotted key, such as `rl.grpo.kl`."""
        return dict(flatten(self.model_dump(mode="json")))

    def is_inherited(self, key: str, value: Any) -> bool:
        """Whether the user left a setting alone, so that it has `value` from a default or a shipped recipe."""
        return key in self._inherited and self._inherited[key] == value

    def unused_sizes(self) -> list[str]:
        """Names the user's sizes for a vision tower from scratch, if the model has a pretrained one."""
        if self.init or not getattr(self.model.backbone, "vision", None):
            return []
        return [
            f"{key} has no effect beside model.backbone.vision. `tiny-scratch` trains a tower of its own."
            for key, value in self.settings().items()
            if _SCRATCH_TOWER.fullmatch(key) and self._inherited and not self.is_inherited(key, value)
        ]

    def variants(self) -> dict[str, "Recipe"]:
        """Returns the recipes of the comparison by name, this one first."""
        config = self.comparison or ComparisonConfig()
        changes = {name: change for name, change in config.variants.items() if change is not None}
        if config.name in changes:
            raise InputError(f"comparison.name is {config.name}, and so is a variant: rename one.")
        if config.against not in (None, config.name, *changes):
            raise InputError(f"comparison.against is {config.against}, which is no variant: name one.")
        return {name: self._variant(name, change) for name, change in {config.name: {}, **changes}.items()}

    def _variant(self, name: str, change: dict[str, Any]) -> "Recipe":
        if shared := change.keys() & {"seed", "comparison"}:
            raise InputError(f"The variant {name} sets {min(shared)}, which all variants share: remove it.")
        own = self.model_dump(exclude_unset=True, exclude={"comparison"})
        variant = validate_recipe(f"Variant {name}", merge(own, change))
        variant._base, table = self._base, f"comparison.variants.{name}."
        variant._inherited = {
            key: value
            for key, value in variant.settings().items()
            if self.is_inherited(key, value) or table + key in self._inherited
        }
        return variant


def validate_recipe(title: str, fields: Mapping[str, Any]) -> Recipe:
    """Makes a recipe of nested tables. A mistake is reported on one line that begins with `title`."""
    try:
        return Recipe.model_validate(fields)
    except ValidationError as error:
        raise InputError(f"{title}: {'; '.join(map(_explain, error.errors()))}.") from error


def flatten(fields: Mapping[str, Any], depth: int = MAX_DEPTH) -> Iterator[tuple[str, Any]]:
    """Yields the values of nested tables with their dotted keys. A list counts as one value."""
    for key, value in fields.items():
        if isinstance(value, dict) and depth > 1:
            yield from ((f"{key}.{inner}", leaf) for inner, leaf in flatten(value, depth - 1))
        else:
            yield key, value


def nest(key: str, value: Any) -> dict[str, Any]:
    """Returns the nested tables that hold `value` under a dotted key."""
    for part in reversed(key.split(".")):
        value = {part: value}
    return value


def merge(base: Any, change: Any, depth: int = 0) -> Any:
    """Applies `change` on top of `base`. Tables merge, a numeric key picks from a list, and "none" clears.

    A stage's `steps` also clears its earlier `epochs`, so that whoever names a length gets that length.
    """
    if not isinstance(change, dict) or depth > MAX_DEPTH:
        return None if isinstance(change, str) and change.lower() == "none" else change  # TOML has no null.
    if isinstance(base, list | tuple) and set(change) <= set(map(str, range(len(base)))):
        return [merge(item, change.get(str(i), item), depth + 1) for i, item in enumerate(base)]
    table = base if isinstance(base, dict) else {}
    if "steps" in change and "epochs" in table:
        table = table | {"epochs": None}
    return table | {key: merge(table.get(key), value, depth + 1) for key, value in change.items()}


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
