"""The saved format: `config.json` with a version, beside `model.safetensors`."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from pydantic import ValidationError
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from action_expert.config import ExpertConfig
from action_expert.errors import InputError

Source = str | os.PathLike[str]

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
_FORMAT = "action-expert"
_VERSION = 3
_ADDED_IN = {"distilled_steps": 2, "prediction": 3}
"""The version that brought each later field of the config."""


def save(folder: Source, config: ExpertConfig, weights: Mapping[str, Tensor]) -> None:
    folder = Path(folder).expanduser()
    folder.mkdir(parents=True, exist_ok=True)
    if (folder / CONFIG).exists() and read_json(folder / CONFIG).get("format") != _FORMAT:
        raise FileExistsError(f"{folder} holds another model's {CONFIG}: give the expert a folder of its own")
    header = _header(config)
    # Both files are whole before either replaces an earlier save.
    with TemporaryDirectory(dir=folder) as staging:
        try:
            save_file({name: weight.contiguous() for name, weight in weights.items()}, Path(staging, WEIGHTS))
        except SafetensorError as error:
            raise OSError(f"cannot write to {folder} ({error}): free some space or save elsewhere") from error
        Path(staging, CONFIG).write_text(json.dumps(header, indent=2) + "\n")
        for name in (WEIGHTS, CONFIG):
            Path(staging, name).replace(folder / name)


def _header(config: ExpertConfig) -> dict[str, Any]:
    """An expert is written in the oldest version that holds it, so that older releases read what they can run."""
    changed = config.model_dump(exclude_defaults=True)
    version = max([1, *(added for name, added in _ADDED_IN.items() if name in changed)])
    later = {name for name, added in _ADDED_IN.items() if added > version}
    return {"format": _FORMAT, "version": version, "config": config.model_dump(mode="json", exclude=later)}


def locate(source: Source, name: str) -> Path:
    """A file of a folder, or of a hub repository, from which only that file is fetched."""
    if (folder := Path(source).expanduser()).is_dir():
        if not (folder / name).is_file():
            raise FileNotFoundError(f"{source} has no {name}: give the folder of a whole checkpoint")
        return folder / name
    if not isinstance(source, str) or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source):
        raise FileNotFoundError(
            f"{source} is not a folder: give a checkpoint folder or a hub id (owner/name)"
        )

    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(source, name))
    except Exception as error:  # The hub's errors and its HTTP client's share no narrower base.
        raise FileNotFoundError(
            f"{source} is not a folder, and the hub did not give its {name} ({type(error).__name__}): "
            "check the name and the network, and run `hf auth login` if it is gated or private"
        ) from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON ({error}): copy or download it again") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} does not hold a JSON object: give the folder of a checkpoint")
    return content


def parse_config(fields: Any, path: Path) -> ExpertConfig:
    try:
        return ExpertConfig.model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"])) or "config"
        raise InputError(f"{path} has a bad {where} ({first['msg']}): correct it") from error


def load_config(source: Source) -> ExpertConfig:
    path = locate(source, CONFIG)
    header = read_json(path)
    if header.get("format") != _FORMAT:
        raise InputError(f"{path} is not a saved ActionExpert: for MolmoAct2 weights use from_molmoact2")
    if header.get("version") not in range(1, _VERSION + 1):
        raise InputError(
            f"{path} has format version {header.get('version')} and this release reads up to "
            f"{_VERSION}: upgrade thinkworld-action-expert"
        )
    return parse_config(header.get("config"), path)


@contextmanager
def open_weights(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, framework="pt") as file:
            yield file
    except SafetensorError as error:
        raise InputError(f"{path} is damaged or incomplete ({error}): copy or download it again") from error


def tensor_names(path: Path) -> list[str]:
    with open_weights(path) as file:
        return list(file.keys())


def check_names(found: set[str], expected: set[str], source: Source) -> None:
    if found != expected:
        problem = "lacks" if expected - found else "has the unexpected tensor"
        name = min(expected - found or found - expected)
        raise InputError(f"{source} {problem} {name}: its weights and its {CONFIG} must be of one model")


def read_into(path: Path, targets: Mapping[str, Tensor]) -> None:
    """Copy the named tensors, one at a time, so that memory never holds a second copy of the model."""
    with open_weights(path) as file:
        for name, target in targets.items():
            tensor = file.get_tensor(name)
            if tensor.shape != target.shape:
                raise InputError(
                    f"{name} in {path} is {list(tensor.shape)} but {CONFIG} implies {list(target.shape)}: "
                    "both must be of one model"
                )
            target.copy_(tensor)
