"""A recipe: everything that decides a run's result, read from TOML."""

import difflib
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from pydantic import Field, ValidationError, model_validator

from thinkworld_policy import AugmentationConfig, ModelConfig
from thinkworld_trainer.data import DataConfig, TokenizerConfig
from thinkworld_trainer.engine import OptimizerConfig
from thinkworld_trainer.machine import MachineConfig
from thinkworld_trainer.settings import Settings
from thinkworld_trainer.simulate import SimulationConfig
from thinkworld_trainer.stages.rl import RlConfig
from thinkworld_trainer.stages.supervised import ActionSftConfig, PostTrainConfig, VlmSftConfig

SHIPPED = Path(__file__).parent / "recipes"
_MAX_BYTES, _MAX_DEPTH = 1_000_000, 16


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
    machine: MachineConfig = MachineConfig()

    @model_validator(mode="after")
    def _nothing_is_ignored(self) -> Self:
        if self.init == "":
            raise ValueError("this recipe adapts a trained model: name it with --set init=CHECKPOINT")
        if "history_frames" in self.data.mixture.model_fields_set:
            raise ValueError("the model decides the history: set model.prompt.history_frames instead")
        return self


def load_recipe(name: str, data: Sequence[str] = (), overrides: Sequence[str] = ()) -> Recipe:
    """A shipped name or a TOML file, with `data` in place of its sources and each `KEY=VALUE` applied."""
    fields = _read(name, Path(), depth=0)
    if data:
        fields = _merge(fields, {"data": {"sources": [{"path": path} for path in data]}})
    for override in overrides:
        change = _parse_override(override)
        fields = _merge(fields, change)
        if fields.get("init") and (fixed := {"model", "tokenizer"} & change.keys()):
            raise ValueError(f"{min(fixed)} comes from the init checkpoint: leave out --set {override}.")
    try:
        return Recipe.model_validate(fields)
    except ValidationError as error:
        raise ValueError(f"Recipe {name}: {'; '.join(map(_explain, error.errors()))}.") from error


def _read(name: str, beside: Path, depth: int) -> dict[str, Any]:
    shipped = sorted(path.stem for path in SHIPPED.glob("*.toml"))
    path = SHIPPED / f"{name}.toml" if name in shipped else beside / Path(name).expanduser()
    if not path.is_file():
        raise FileNotFoundError(
            f"There is no recipe {name}: give a TOML file or one of {', '.join(shipped)}."
        )
    if depth > _MAX_DEPTH:
        raise ValueError(f"{path} extends itself, or over {_MAX_DEPTH} other recipes: break the chain.")
    if path.stat().st_size > _MAX_BYTES:
        raise ValueError(f"{path} is over {_MAX_BYTES:,} bytes, which no recipe needs: check the path.")
    try:
        fields = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ValueError(f"{path} is not valid UTF-8 TOML ({error}): correct it.") from error
    if fields.get("init") and (fixed := {"model", "tokenizer"} & fields.keys()):
        raise ValueError(f"{path}: [{min(fixed)}] comes from the init checkpoint, so leave it out.")
    base = fields.pop("extends", None)
    return fields if base is None else _merge(_read(str(base), path.parent, depth + 1), fields)


def _merge(base: Any, change: Any) -> Any:
    if isinstance(base, dict) and isinstance(change, dict):
        return base | {key: _merge(base.get(key), value) for key, value in change.items()}
    if isinstance(base, list) and isinstance(change, dict) and set(change) <= set(map(str, range(len(base)))):
        return [_merge(item, change[str(i)]) if str(i) in change else item for i, item in enumerate(base)]
    return change


def _parse_override(override: str) -> dict[str, Any]:
    key, equals, text = override.partition("=")
    if not equals or not key.strip() or key.count(".") > _MAX_DEPTH:
        raise ValueError(f"--set {override} is not KEY=VALUE: write, for example, --set vlm_sft.steps=100.")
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
    if error["type"] != "extra_forbidden":
        return f"{where}{': ' if where else ''}{error['msg'].removeprefix('Value error, ')}"
    names = {
        name for table in Recipe.model_json_schema()["$defs"].values() for name in table.get("properties", ())
    }
    guesses = difflib.get_close_matches(last, (names | set(Recipe.model_fields)) - {last}, n=1)
    return f"{where} is not a setting" + (f" (did you mean {guesses[0]}?)" if guesses else ", so remove it")
