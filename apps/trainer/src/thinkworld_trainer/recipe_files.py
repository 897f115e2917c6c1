"""Reads a recipe from TOML files and `KEY=VALUE` overrides, and refuses settings that would have no effect."""

import tomllib
from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from pathlib import Path
from typing import Any, NamedTuple

from thinkworld_episodes import InputError, SourceConfig
from thinkworld_policy import AugmentationConfig
from thinkworld_trainer.recipe import MAX_DEPTH, Recipe, flatten, merge, nest, validate_recipe

SHIPPED = Path(__file__).parent / "recipes"
_MAX_BYTES = 1_000_000


class _Layer(NamedTuple):
    """The settings of one file, or of the caller. Later layers win."""

    fields: dict[str, Any]
    shipped_name: str | None = None


def load_recipe(
    name: str | Path,
    data: Sequence[str | Path | SourceConfig] | str | Path = (),
    overrides: Sequence[str] | Mapping[str, Any] = (),
    *,
    needs_init: bool = True,
) -> Recipe:
    """Reads and checks a recipe.

    Args:
        name: A shipped recipe, such as `tiny` or `paper`, or a TOML file.
        data: Datasets' folders, hub ids or `SourceConfig`s, which replace the recipe's sources.
        overrides: Settings to change: `["rl.steps=0"]` as on the command line, or `{"rl.reward": my_reward}`.
        needs_init: If false, a recipe that adapts a checkpoint but names none builds its `model` instead.
    """
    paths = [data] if isinstance(data, str | Path) else data
    sources = [
        own.model_dump(exclude_unset=True) if isinstance(own, SourceConfig) else {"path": own}
        for own in paths
    ]
    changes = [{"data": {"sources": sources}}] if sources else []
    parsed = overrides.items() if isinstance(overrides, Mapping) else map(_parse_override, overrides)
    # The caller's settings are one layer, whose `steps` do not clear its own `epochs`.
    pairs = sorted(parsed, key=lambda pair: pair[0].endswith(".epochs"))
    changes += [nest(key, str(value) if isinstance(value, Path) else value) for key, value in pairs]
    layers = _read(str(name), Path(), depth=0)
    fields: dict[str, Any] = reduce(merge, [*(layer.fields for layer in layers), *changes], {})
    if fields.get("init") == "" and not needs_init:
        fields["init"] = None
    recipe = validate_recipe(f"Recipe {name}", fields)

    layers.append(_Layer(reduce(merge, changes, {})))
    if ignored := next(_ignored(recipe, layers), None):
        raise InputError(
            f"Recipe {name}: {ignored[0]} has no effect, because {ignored[1]}: change one of the two."
        )
    given = [f"{key}." for key in _users_keys(layers)]
    recipe._base = next((layer.shipped_name for layer in reversed(layers) if layer.shipped_name), None)
    recipe._inherited = {
        key: value
        for key, value in recipe.settings().items()
        if not any(own.startswith(f"{key}.") or f"{key}.".startswith(own) for own in given)
    }
    if any("history_frames" in own.data.mixture.model_fields_set for own in recipe.variants().values()):
        raise InputError(
            f"Recipe {name}: the model decides the history: set model.prompt.history_frames instead."
        )
    return recipe


def _users_keys(layers: Sequence[_Layer]) -> list[str]:
    return [key for layer in layers if not layer.shipped_name for key, _ in flatten(layer.fields)]


def _ignored(recipe: Recipe, layers: list[_Layer]) -> Iterator[tuple[str, str]]:
    """Yields the user's settings that another one overrules, with the reason. A shipped recipe's are only defaults."""

    def given(tables: tuple[str, ...], switch: str, since: int = 0) -> list[str]:
        keys, whole = _users_keys(layers[since:]), tuple(f"{table.rstrip('.')}." for table in tables)
        return [key for key in keys if f"{key}.".startswith(whole) and not key.startswith(switch)]

    if recipe.data.sources:
        tables: tuple[str, ...] = "simulation.demonstrations.", "simulation.recordings."
        recording = given(tables, "simulation.demonstrations.tasks")
        yield from ((key, "nothing is recorded where data is named") for key in recording)
    replaced: dict[str, tuple[object, tuple[str, ...]]] = {
        "init": (recipe.init, ("model.", "tokenizer.")),
        "tokenizer.pretrained": (recipe.tokenizer.pretrained, ("tokenizer.",)),
        "model.target.random_init": (recipe.model.target.random_init, ("model.target.model",)),
    }
    for switch, (value, tables) in replaced.items():
        # A checkpoint imports no code, so the recipe still names a backbone's class.
        keys = [key for key in given(tables, switch) if value and key != "model.backbone_class"]
        yield from ((key, f"{switch} takes its place") for key in keys)

    off: dict[tuple[str, str], tuple[str, ...]] = {
        (f"{name}.steps", "0"): (f"{name}.",) for name, part in recipe if getattr(part, "steps", None) == 0
    }
    for name, part in recipe:
        for switch, detail in ("epochs", "min_steps"), ("lora_rank", "lora_tokens"):
            if getattr(part, switch, True) is None:
                off[f"{name}.{switch}", "not set"] = (f"{name}.{detail}",)
    if not recipe.augmentation.images:
        names = AugmentationConfig.model_fields
        for_images = [name for name in names if not name.endswith(("_dropout", "_noise"))]
        off["augmentation.images", "false"] = tuple(f"augmentation.{name}" for name in for_images)
    if recipe.augmentation.color_noise and not (
        recipe.init or getattr(recipe.model.backbone, "vision", None)
    ):
        off["model.backbone.vision", "not set"] = ("augmentation.color_noise",)
    for (switch, value), tables in off.items():
        # Whoever turns something off means its earlier settings to lapse. A later one is a mistake.
        last = max((i for i, layer in enumerate(layers) if switch in dict(flatten(layer.fields))), default=-1)
        yield from ((key, f"{switch} is {value}") for key in given(tables, switch, since=last + 1))


def _read(name: str, beside: Path, depth: int) -> list[_Layer]:
    shipped = sorted(path.stem for path in SHIPPED.glob("*.toml"))
    path = SHIPPED / f"{name}.toml" if name in shipped else beside / Path(name).expanduser()
    if not path.is_file():
        raise FileNotFoundError(
            f"There is no recipe {name}: give a TOML file or one of {', '.join(shipped)}."
        )
    if depth > MAX_DEPTH:
        raise InputError(f"{path} extends itself, or over {MAX_DEPTH} other recipes: break the chain.")
    if path.stat().st_size > _MAX_BYTES:
        raise InputError(f"{path} is over {_MAX_BYTES:,} bytes, which no recipe needs: check the path.")
    try:
        fields = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid UTF-8 TOML ({error}): correct it.") from error
    base = fields.pop("extends", None)
    below = [] if base is None else _read(str(base), path.parent, depth + 1)
    return [*below, _Layer(fields, name if name in shipped else None)]


def _parse_override(override: str) -> tuple[str, Any]:
    key, equals, text = override.partition("=")
    if not equals or not key.strip() or key.count(".") > MAX_DEPTH:
        raise InputError(f"--set {override} is not KEY=VALUE: write, for example, --set vlm_sft.steps=100.")
    try:
        return key.strip(), tomllib.loads(f"value = {text}")["value"]
    except (tomllib.TOMLDecodeError, RecursionError):
        return key.strip(), text.strip()  # A bare word, such as a path.
