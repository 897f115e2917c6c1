"""The saved format of the head and of the target: `config.json` with a version, and `model.safetensors`."""

import os
import re
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from safetensors import SafetensorError
from safetensors.torch import load_model, save_model
from torch import nn

from future_imagination.errors import InputError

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
    folder = Path(folder).expanduser()
    folder.mkdir(parents=True, exist_ok=True)
    if _holds_another_model(folder, kind):
        raise FileExistsError(
            f"{folder} holds another model's {_CONFIG}: give the {kind} a folder of its own"
        )
    header = _Header(format=kind, version=_VERSION, config=config.model_dump(mode="json"))
    # A save that fails half-way must leave the one before it.
    with TemporaryDirectory(dir=folder) as staging:
        Path(staging, _CONFIG).write_text(header.model_dump_json(indent=2) + "\n", encoding="utf-8")
        try:
            save_model(module, str(Path(staging, _WEIGHTS)))
        except SafetensorError as error:
            raise OSError(f"cannot write to {folder} ({error}): free some space or save elsewhere") from error
        for name in (_WEIGHTS, _CONFIG):
            Path(staging, name).replace(folder / name)


def load_config(source: Source, kind: str, config_type: type[Config]) -> Config:
    path = _file(source, _CONFIG)
    try:
        header = _Header.model_validate_json(path.read_text(encoding="utf-8-sig"))
        if header.format != kind:
            raise InputError(f"{path} describes a {header.format}: give the folder of a saved {kind}")
        if header.version != _VERSION:
            raise InputError(
                f"{path} has format version {header.version} and this release reads {_VERSION}: "
                "upgrade thinkworld-future-imagination"
            )
        return config_type.model_validate(header.config)
    except ValidationError as error:
        first = error.errors()[0]
        cause = ": ".join([*map(str, first["loc"]), first["msg"]])
        raise InputError(
            f"{path} is not a saved {kind} ({cause}): give what save_pretrained wrote"
        ) from error


def load_weights(source: Source, module: nn.Module) -> None:
    path = _file(source, _WEIGHTS)
    try:
        load_model(module, path)
    except SafetensorError as error:
        raise InputError(f"{path} is damaged or incomplete ({error}): copy or download it again") from error
    except RuntimeError as error:
        raise InputError(f"{path} does not fit its {_CONFIG}: both must come from one save") from error


def _holds_another_model(folder: Path, kind: str) -> bool:
    try:
        return _Header.model_validate_json((folder / _CONFIG).read_text(encoding="utf-8-sig")).format != kind
    except FileNotFoundError:
        return False
    except ValueError:
        return True


def _file(source: Source, name: str) -> Path:
    folder = Path(source).expanduser()
    if (folder / name).is_file():
        return folder / name
    if folder.exists() or not isinstance(source, str) or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source):
        raise FileNotFoundError(
            f"{source} has no {name}: give a folder that save_pretrained wrote, or a hub id (owner/name)"
        )

    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(source, name))
    except Exception as error:  # The hub's errors and its HTTP client's share no narrower base.
        raise FileNotFoundError(
            f"{source} is not a folder, and the hub gave no {name} ({type(error).__name__}): "
            "check the name and the network, and run `hf auth login` if it is gated or private"
        ) from error
