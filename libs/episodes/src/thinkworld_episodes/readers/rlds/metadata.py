"""The two files that describe a TensorFlow Datasets folder: `dataset_info.json` and `features.json`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple, TypeVar

from pydantic import BaseModel, ConfigDict, NonNegativeInt, ValidationError
from pydantic.alias_generators import to_camel

from thinkworld_episodes.errors import InputError
from thinkworld_episodes.files import parse_json, read_text


class _Proto(BaseModel):
    """A protobuf message as JSON, which may spell its keys either way and leaves out defaults."""

    model_config = ConfigDict(alias_generator=to_camel, populate_by_name=True)


Message = TypeVar("Message", bound=_Proto)


class Split(_Proto):
    name: str
    shard_lengths: list[NonNegativeInt] = []


class DatasetInfo(_Proto):
    name: str = ""
    file_format: str = "tfrecord"
    splits: list[Split] = []


class _Shape(_Proto):
    dimensions: list[int] = []


class _Tensor(_Proto):
    shape: _Shape = _Shape()
    dtype: str = "uint8"
    encoding: str = "none"


class _Dictionary(_Proto):
    features: dict[str, "_Node"] = {}


class _Sequence(_Proto):
    feature: "_Node"


class _Node(_Proto):
    features_dict: _Dictionary | None = None
    sequence: _Sequence | None = None
    tensor: _Tensor | None = None
    image: _Tensor | None = None
    text: _Proto | None = None
    class_label: _Proto | None = None


class Feature(NamedTuple):
    kind: Literal["numbers", "image", "text"]
    shape: tuple[int, ...] = ()
    """Of one step's value. An unknown size is -1."""
    dtype: str = "int64"
    encoding: str = "none"
    """For numbers: "bytes" or "zlib" where each step's array is stored as a byte string."""


def read_info(folder: Path) -> DatasetInfo:
    return _read(DatasetInfo, folder / "dataset_info.json")


def read_features(folder: Path) -> tuple[dict[str, Feature], dict[str, Feature]]:
    """Gives the features of a step and those of a whole episode, by paths such as `observation/state`."""
    path = folder / "features.json"
    root = _read(_Node, path)
    steps = root.features_dict.features.get("steps") if root.features_dict else None
    if steps is None or steps.sequence is None:
        raise InputError(
            f"{path} describes no RLDS `steps`: give a dataset of episodes, saved by TensorFlow Datasets 4.5 or later."
        )
    return dict(_leaves(steps.sequence.feature, ())), dict(_leaves(root, ()))


def _leaves(node: _Node, path: tuple[str, ...]) -> Iterator[tuple[str, Feature]]:
    """Inner sequences, whose lengths vary, are left out."""
    key = "/".join(path)
    if node.features_dict:
        for name, child in sorted(node.features_dict.features.items()):
            yield from _leaves(child, (*path, name))
    elif node.text or (node.tensor and node.tensor.dtype == "string" and not node.tensor.shape.dimensions):
        yield key, Feature("text")
    elif node.class_label:
        yield key, Feature("numbers")
    elif node.image:
        yield key, Feature("image", tuple(node.image.shape.dimensions), node.image.dtype)
    elif node.tensor and node.tensor.dtype != "string":
        tensor = node.tensor
        yield key, Feature("numbers", tuple(tensor.shape.dimensions), tensor.dtype, tensor.encoding.lower())


def _read(message: type[Message], path: Path) -> Message:
    if not path.is_file():
        raise InputError(f"{path.parent} holds RLDS shards but no {path.name}: download that file too.")
    try:
        return message.model_validate(parse_json(read_text(path), path))
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"])) or "its content"
        raise InputError(
            f"{path} is not as TensorFlow Datasets writes it: {where}: {first['msg']}."
        ) from None
