"""RLDS datasets such as Open X-Embodiment's: shards in which each record holds a whole episode."""

import math
import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thinkworld_episodes.config import SourceConfig
from thinkworld_episodes.errors import InputError
from thinkworld_episodes.files import folder_of
from thinkworld_episodes.media import stills
from thinkworld_episodes.media.clips import Clip
from thinkworld_episodes.media.handles import held
from thinkworld_episodes.readers.contract import Column, Contents, Episode, Problem, Unusable, joined_columns
from thinkworld_episodes.readers.rlds.example import BYTES, Example
from thinkworld_episodes.readers.rlds.metadata import Feature, read_features, read_info
from thinkworld_episodes.readers.rlds.shards import SHARD_TYPES
from thinkworld_episodes.types import Image

SHARD_NAME = re.compile(r".*-(?P<split>\w+)\.(?P<type>tfrecord|array_record)-(?P<number>\d+)(-of-\d+)?")
STATE_KEYS = ("observation/state", "observation/proprio", "observation/robot_state")
# The last part of a feature's path, best first. DROID has up to three wordings, any of which may be blank.
INSTRUCTION_NAMES = (
    "language_instruction",
    "natural_language_instruction",
    "language_instruction_2",
    "language_instruction_3",
    "instruction",
    "task_description",
    "prompt",
)


class RldsReader:
    """Reads one split of a version's folder, or a single shard. RLDS states no rate.

    The scan reads each shard once and keeps where each image lies, so a sample reads only its own images.
    Episodes are numbered through the shards in order.
    """

    def __init__(self, path: Path, config: SourceConfig) -> None:
        self.root = folder_of(path)
        info = read_info(self.root)
        if info.file_format not in SHARD_TYPES:
            raise InputError(
                f"{path} is stored as {info.file_format}: save it with the file format tfrecord."
            )
        self._shard_type = SHARD_TYPES[info.file_format]
        self._steps, episode_features = read_features(self.root)
        self._single = SHARD_NAME.fullmatch(path.name) if path.is_file() else None
        split = config.split or (self._single["split"] if self._single else "train")
        lengths = {listed.name: listed.shard_lengths for listed in info.splits}
        if lengths and split not in lengths:
            raise InputError(f"{path} has no split {split!r}: set `split` to one of {', '.join(lengths)}.")
        self._lengths = lengths.get(split, [])
        self._shards = {
            int(name["number"]): name.string
            for file in ([path] if self._single else self.root.iterdir())
            if not file.name.startswith(".")
            and (name := SHARD_NAME.fullmatch(file.name))
            and (name["split"], name["type"]) == (split, info.file_format)
        }
        if not self._shards:
            raise InputError(f"{path} has no shard of the split {split!r}: download some, or set `split`.")

        self._camera_keys = {
            key.removeprefix("observation/"): key
            for key, feature in self._steps.items()
            if _is_camera(feature)
        }
        sizes = {camera: _size(self._steps[key]) for camera, key in self._camera_keys.items()}
        columns = {
            key: Column(math.prod(feature.shape))
            for key, feature in self._steps.items()
            if feature.kind == "numbers" and len(feature.shape) < 3 and min(feature.shape, default=1) > 0
        }
        state = joined_columns([key for key in STATE_KEYS if key in columns][:1], columns)
        parts = [key for key in columns if key.startswith("action/") and "terminate" not in key]
        self.contents = Contents(
            "rlds", None, sizes, columns, info.name, state, joined_columns(parts, columns)
        )
        features = {f"steps/{key}": feature for key, feature in self._steps.items()} | episode_features
        self._instructions = {
            key: feature
            for name in INSTRUCTION_NAMES
            for key, feature in features.items()
            if key.rpartition("/")[2] == name and (feature.kind == "text" or feature.dtype == "int32")
        }

    def files(self) -> list[Path]:
        names = ["dataset_info.json", "features.json", *sorted(self._shards.values())]
        return [self.root / name for name in names]

    def scan(self, columns: Sequence[str], cameras: Sequence[str]) -> Iterator[Episode | Problem]:
        first = 0
        for number in sorted({*range(len(self._lengths)), *self._shards}):
            listed = self._lengths[number] if number < len(self._lengths) else 0
            found, fault = 0, Unusable("missing shard", f"shard {number}")
            if name := self._shards.get(number):
                fault = Unusable("short shard", f"{name} ends early")
                try:
                    with closing(self._shard_type(self.root / name)) as shard:
                        for address, record in shard.records():
                            yield self._episode(first + found, name, address, record, columns, cameras)
                            found += 1
                except OSError as error:
                    fault, listed = Unusable("unreadable shard", f"{name}: {error}"), max(listed, found + 1)
            if name or not self._single:
                yield from (fault.skip(f"episode {first + index}", 0) for index in range(found, listed))
            first += max(listed, found)

    def _episode(
        self,
        number: int,
        shard: str,
        address: int,
        record: bytes | None,
        keys: Sequence[str],
        cameras: Sequence[str],
    ) -> Episode | Problem:
        name, length = f"episode {number}", 0
        try:
            if record is None:
                raise OSError("its checksum is wrong")
            example = Example(record)
            counted = next(iter(cameras or self._camera_keys))
            length = len(example.spans(f"steps/{self._camera_keys[counted]}"))
            if self._is_failed_attempt(example):
                raise Unusable("marked as a failed attempt")
            columns = {key: self._column(example, key, length) for key in keys}
            clips = {camera: self._clip(example, camera, length, shard, address) for camera in cameras}
            texts, text_ids = self._texts(example, length)
        except Unusable as fault:
            return fault.skip(name, length)
        except KeyError as error:
            return Unusable("missing feature", error).skip(name, length)
        except OSError as error:
            return Unusable("damaged record", f"{shard}: {error}").skip(name, length)
        return Episode(name, length, clips, texts, text_ids, columns)

    def _is_failed_attempt(self, example: Example) -> bool:
        """DROID's release includes its failures, which only the recording's path tells apart."""
        key = "episode_metadata/file_path"
        is_droid = self.contents.robot_type.startswith(("droid", "r2d2"))
        return is_droid and key in example.features and b"/failure/" in b"".join(example.strings(key))

    def _column(self, example: Example, key: str, length: int) -> NDArray[Any]:
        feature, width = self._steps[key], self.contents.columns[key].width
        if example.features[f"steps/{key}"].kind == BYTES:
            values = _array(
                b"".join(_inflated(cell, feature) for cell in example.strings(f"steps/{key}")), feature
            )
        else:
            values = example.numbers(f"steps/{key}")
        if values.size != length * width:
            raise Unusable("broken column", f"{key} has {values.size} numbers, not {length} x {width}")
        return values.reshape(length, width)

    def _clip(self, example: Example, camera: str, length: int, shard: str, address: int) -> Clip:
        """The key lists the record's address, and then the gap before each image and its size."""
        spans = example.spans(f"steps/{self._camera_keys[camera]}")
        if len(spans) != length:
            raise Unusable("too few images", f"{camera} has {len(spans)} of {length}")
        distances = np.diff(np.ravel(spans), prepend=0)
        return Clip("reader", shard, f"{camera}:{address}:{','.join(map(str, distances))}")

    def read_images(self, clip: Clip, rows: Sequence[int]) -> list[Image]:
        camera, address, distances = clip.key.rsplit(":", 2)
        spans = np.array(distances.split(","), np.int64).cumsum().reshape(-1, 2)
        feature = self._steps[self._camera_keys[camera]]
        shard = held("media", (self, clip.path), lambda: self._shard_type(self.root / clip.path))
        return [_image(shard.read(int(address), *spans[row].tolist()), feature) for row in rows]

    def _texts(self, example: Example, length: int) -> tuple[list[str], Any]:
        for key, feature in self._instructions.items():
            if key not in example.features:
                continue
            if feature.kind == "text":
                cells = example.strings(key)
            else:
                # Language Table stores each instruction's UTF-8 bytes as integers, padded with zeros.
                codes, width = (
                    example.numbers(key).astype(np.uint8).tobytes(),
                    max(1, math.prod(feature.shape)),
                )
                cells = [codes[start : start + width].rstrip(b"\0") for start in range(0, len(codes), width)]
            steps = [cell.decode(errors="replace").strip() for cell in cells]
            if first := next(filter(None, steps), None):
                if len(steps) != length:
                    return [first], 0
                ids = {text: index for index, text in enumerate(dict.fromkeys(filter(None, steps)))}
                return list(ids), np.array([ids[text or first] for text in steps])
        return [""], 0


def _is_camera(feature: Feature) -> bool:
    """Colour images: encoded, or arrays that are stored as one byte string for each step."""
    is_colour = feature.dtype == "uint8" and len(feature.shape) == 3 and feature.shape[2] in (3, 4)
    return is_colour and (feature.kind == "image" or (feature.encoding != "none" and min(feature.shape) > 0))


def _size(feature: Feature) -> tuple[int, int] | None:
    height, width, _ = feature.shape
    return (height, width) if min(height, width) > 0 else None


def _inflated(cell: bytes, feature: Feature) -> bytes:
    try:
        return zlib.decompress(cell) if feature.encoding == "zlib" else cell
    except zlib.error as error:
        raise OSError(str(error)) from error


def _array(data: bytes, feature: Feature) -> NDArray[Any]:
    try:
        return np.frombuffer(data, feature.dtype)
    except (TypeError, ValueError) as error:
        raise OSError(f"its bytes are not {feature.dtype} numbers") from error


def _image(cell: bytes, feature: Feature) -> Image:
    if feature.kind == "image":
        return stills.decode(cell)
    pixels = _array(_inflated(cell, feature), feature)
    if pixels.size != math.prod(feature.shape):
        raise OSError(f"an image has {pixels.size} values, not {feature.shape}")
    return stills.from_pixels(pixels.reshape(feature.shape))
