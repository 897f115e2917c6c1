"""The `meta` folder of a LeRobot dataset, in versions 2.0, 2.1 and 3.0."""

import math
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import BaseModel, Field, ValidationError

from thinkworld_episodes.errors import InputError
from thinkworld_episodes.files import is_lfs_pointer, json_records, parse_json, read_text, with_suffix
from thinkworld_episodes.readers.contract import Column, Problem
from thinkworld_episodes.writer.tables import BOOKKEEPING

CAMERA_PREFIXES = ("observation.images.", "observation.image.", "observation.", "images.")
VERSIONS = ("v2.0", "v2.1", "v3.0")
MAX_EPISODES = 10_000_000


class Feature(BaseModel):
    dtype: str
    shape: list[int | None] | int | None = None
    names: Any = None
    info: dict[str, Any] | None = None
    video_info: dict[str, Any] | None = None

    @property
    def sides(self) -> list[int]:
        return [side or 0 for side in ([self.shape] if isinstance(self.shape, int) else self.shape or [])]

    @property
    def is_numeric(self) -> bool:
        # GR00T's sets declare vectors by their pandas type.
        is_vector = self.dtype == "object" and math.prod(self.sides) > 1
        return is_vector or self.dtype.startswith(("float", "double", "int", "uint", "bool"))

    @property
    def is_depth(self) -> bool:
        details = self.info or self.video_info or {}
        return bool(details.get("video.is_depth_map") or details.get("is_depth_map"))

    def image_size(self) -> tuple[int, int] | None:
        sides = self.sides
        if len(sides) != 3:
            return None
        return (sides[1], sides[2]) if sides[0] <= 4 < sides[2] else (sides[0], sides[1])

    def column(self) -> Column:
        width, names = math.prod(self.sides), _flat(self.names)
        # A single label for a whole vector, or too few, cannot be matched to channels.
        return Column(width, tuple(names) if len(names) == width else ())


class Info(BaseModel):
    codebase_version: str
    fps: float = Field(gt=0, allow_inf_nan=False)
    features: dict[str, Feature]
    robot_type: Any = None
    total_episodes: int | None = Field(default=None, le=MAX_EPISODES)
    total_frames: int | None = None
    chunks_size: int | None = None
    data_path: str | None = None
    video_path: str | None = None

    @property
    def is_v3(self) -> bool:
        return self.codebase_version == "v3.0"

    def camera_keys(self) -> dict[str, str]:
        """Colour cameras' feature keys by short name."""
        keys: dict[str, str] = {}
        for key, feature in self.features.items():
            if feature.dtype in ("video", "image") and not feature.is_depth:
                short = next((key.removeprefix(p) for p in CAMERA_PREFIXES if key.startswith(p)), key)
                keys[key if short in keys else short] = key
        return keys

    def columns(self) -> dict[str, Column]:
        return {
            key: feature.column()
            for key, feature in self.features.items()
            if feature.is_numeric and key not in BOOKKEEPING
        }


def _flat(names: Any) -> list[str]:
    if isinstance(names, dict):
        numbered = all(isinstance(index, int) for index in names.values())
        return sorted(names, key=names.__getitem__) if numbered else _flat(list(names.values()))
    if isinstance(names, list):
        return [name for part in names for name in _flat(part)]
    return [] if names is None else [str(names)]


def read_info(root: Path) -> Info:
    path = root / "meta/info.json"
    content = parse_json(read_text(path), path)
    version = content.get("codebase_version") if isinstance(content, dict) else None
    if version not in VERSIONS:
        raise InputError(
            f"{path} has codebase_version {version!r}; convert it to one of {', '.join(VERSIONS)}."
        )
    try:
        return Info.model_validate(content)
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"{path}: {'.'.join(map(str, first['loc']))}: {first['msg']}.") from None


def instruction(text: object) -> str:
    """DROID conversions join three wordings with bars, and any of them may be blank."""
    parts = text.split("|") if isinstance(text, str) else []
    if len(parts) == 3 or not "".join(parts).strip():
        return next((part.strip() for part in parts if part.strip()), "")
    return str(text).strip()


class Tables:
    """The episode and task tables. A part that cannot be read is a problem, not the end of the source."""

    def __init__(self, root: Path) -> None:
        self._meta = root / "meta"
        self.problems: list[Problem] = []
        folder = self._meta / "episodes"
        parts = with_suffix(folder, (".parquet",)) if folder.is_dir() else []
        self.episodes = {
            row["episode_index"]: row
            for path in parts or [self._meta / "episodes.jsonl"]
            for row in self._rows(path, "episode_index")
        }
        self.tasks = {
            row["task_index"]: instruction(row.get("task", row.get("__index_level_0__")))
            for name in ("tasks.jsonl", "tasks.parquet")
            for row in self._rows(self._meta / name, "task_index")
        }
        annotated = self._rows(self._meta / "tasks_annotated.parquet", "episode_index")
        self.annotated = {row["episode_index"]: instruction(row.get("task")) for row in annotated}

    def _rows(self, path: Path, key: str) -> list[dict[str, Any]]:
        if not path.exists():
            return []
        if is_lfs_pointer(path):
            return []  # The scan names every pointer.
        try:
            if path.suffix == ".parquet":
                with pq.ParquetFile(path) as file:
                    names = [name for name in file.schema_arrow.names if not name.startswith("stats/")]
                    rows = file.read(names, use_threads=False).to_pylist()
            else:
                rows = [row for _, row in json_records(path)]
        except (OSError, InputError, pa.ArrowException) as error:
            self.problems.append(Problem(f"meta/{path.relative_to(self._meta)} is unreadable: {error}"))
            return []
        whole = [row for row in rows if isinstance(row, dict) and isinstance(row.get(key), int)]
        if len(whole) < len(rows):
            self.problems.append(
                Problem(f"{len(rows) - len(whole)} rows of {path.name} are broken or lack {key}")
            )
        return whole
