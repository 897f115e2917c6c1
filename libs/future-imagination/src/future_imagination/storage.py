"""The saved format of the head and of the target: `config.json` with a version, and `model.safetensors`."""

import os
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from safetensors import SafetensorError
from safetensors.torch import load_model, save_model
from torch import nn

Source = str | os.PathLike[str]
Config = TypeVar("Config", bound=BaseModel)

_CONFIG = "config.json"
_WEIGHTS = "model.safetensors"
_VERSION = 1


class _Header(BaseModel):
    format: str
    version: int
    config: Any = None


def save(folder: Source, kind: str, config: BaseModel, module: nn.Module) -> None:
    Path(folder).mkdir(parents=True, exist_ok=True)
    header = _Header(format=kind, version=_VERSION, config=config.model_dump(mode="json"))
    # A save that fails half-way must leave the one before it.
    with TemporaryDirectory(dir=folder) as staging:
        Path(staging, _CONFIG).write_text(header.model_dump_json(indent=2) + "\n", encoding="utf-8")
        try:
            save_model(module, str(Path(staging, _WEIGHTS)))
        except SafetensorError as error:
            raise OSError(f"cannot write to {folder} ({error}): free some space or save elsewhere") from error
        for name in (_WEIGHTS, _CONFIG):
            Path(staging, name).replace(Path(folder, name))


def load_config(source: Source, kind: str, config_type: type[Config]) -> Config:
    path = _file(source, _CONFIG)
    try:
        header = _Header.model_validate_json(path.read_text(encoding="utf-8-sig"))
        if header.format != kind:
            raise ValueError(f"{path} describes a {header.format}: give the folder of a saved {kind}")
        if header.version != _VERSION:
            raise ValueError(
                f"{path} has format version {header.version} and this release reads {_VERSION}: "
                "upgrade thinkworld-future-imagination"
            )
        return config_type.model_validate(header.config)
    except ValidationError as error:
        first = error.errors()[0]
        cause = ": ".join([*map(str, first["loc"]), first["msg"]])
        raise ValueError(
            f"{path} is not a saved {kind} ({cause}): give what save_pretrained wrote"
        ) from error


def load_weights(source: Source, module: nn.Module) -> None:
    path = _file(source, _WEIGHTS)
    try:
        load_model(module, path)
    except SafetensorError as error:
        raise ValueError(f"{path} is damaged or incomplete ({error}): copy or download it again") from error
    except RuntimeError as error:
        raise ValueError(f"{path} does not fit its {_CONFIG}: both must come from one save") from error


def _file(source: Source, name: str) -> Path:
    from transformers.utils import cached_file

    try:
        path = cached_file(source, name)
    except (OSError, ValueError) as error:
        raise FileNotFoundError(
            f"found no {name} in {source}: give a folder that save_pretrained wrote, or a hub id within reach"
        ) from error
    if path is None:
        raise FileNotFoundError(f"{source} has no {name}: give a folder that save_pretrained wrote")
    return Path(path)
