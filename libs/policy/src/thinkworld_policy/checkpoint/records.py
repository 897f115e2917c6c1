"""What a checkpoint remembers of its training: the stages, the episodes, and how the datasets were read."""

import base64
import hashlib
from collections.abc import Mapping
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, model_validator

from thinkworld_episodes import InputError, Source
from thinkworld_episodes.sampling.windows import in_split

# Of a profile, these name files on the training machine or describe one dataset's recording, and not the robot.
LOCAL_KEYS = frozenset({"arms", "urdf", "calibration", "joint_unit", "to_robot_frame", "match"})


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class StageRecord(_Record):
    """One finished training stage."""

    stage: str
    steps: NonNegativeInt
    losses: tuple[str, ...]
    """Such as "token", "future", "flow" and "grpo"."""
    trained: tuple[Literal["vlm", "future_head", "expert", "student"], ...]
    """The parts whose weights the stage changed."""


class ReadingRecord(_Record):
    """How one embodiment's datasets were read, by which more data of that robot is recognised."""

    robot_types: tuple[str, ...] = ()
    """As the datasets declared them."""
    profiles: dict[str, dict[str, Any]] = {}
    """The embodiment file that the user gave, by the `Source.declared` of the datasets that it was given for."""

    def with_source(self, source: Source) -> "ReadingRecord":
        """Returns a copy that also covers `source`."""
        profiles = dict(self.profiles)
        if source.profile and (source.config.embodiment or source.config.fps):
            stored = source.profile.model_dump(mode="json", exclude=set(LOCAL_KEYS), exclude_defaults=True)
            profiles.setdefault(source.declared, stored)
        return ReadingRecord(robot_types=sorted({*self.robot_types, source.robot_type}), profiles=profiles)


class SplitRecord(_Record):
    """How training split one source."""

    source: str
    """The source's name when it was last trained on."""
    held_out: dict[str, NonNegativeInt]
    """The name and number of each episode that was held out of every run on this source."""
    digests: str = Field(pattern=r"^[A-Za-z0-9+/]*$", repr=False)
    """Base64 of each episode's `Source.episode_digests`, as 8 little-endian bytes."""

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if len(self.digests) % 4 == 1 or max(self.held_out.values(), default=-1) >= len(self.episodes()):
            raise InputError("a held-out episode has no digest")
        return self

    def episodes(self) -> NDArray[np.uint64]:
        """The digests of all the source's episodes."""
        return np.frombuffer(base64.b64decode(self.digests + "=="), "<u8")

    def trained(self) -> NDArray[np.uint64]:
        """The digests of the episodes that were trained on."""
        return np.delete(self.episodes(), list(self.held_out.values()))


def record_split(
    records: Mapping[str, SplitRecord], source: Source, fraction: float
) -> dict[str, SplitRecord]:
    """Returns `records` after a run on `source` that held out `fraction` of its episodes."""
    key, episodes = _key(source), np.flatnonzero(in_split(source, fraction, "validation")).tolist()
    if key in records:
        episodes = sorted(set(episodes) & set(records[key].held_out.values()))
    record = SplitRecord(
        source=source.name,
        held_out={source.episode_names[episode]: episode for episode in episodes},
        digests=base64.b64encode(_packed(source)).decode().rstrip("="),
    )
    return {**records, key: record}


def unseen_episodes(records: Mapping[str, SplitRecord], source: Source) -> list[int] | None:
    """The numbers of the source's episodes that no record was trained on, or None if none knows the source."""
    key, digests = _key(source), source.episode_digests
    unseen, known = np.ones(source.episodes, bool), key in records
    for other, record in records.items():
        if other == key:
            # By number, since a scripted dataset may repeat an episode's values with other images.
            unseen &= np.isin(np.arange(source.episodes), list(record.held_out.values()))
        else:
            known |= bool(np.isin(digests, record.episodes()).any())
            unseen &= ~np.isin(digests, record.trained())
    return np.flatnonzero(unseen).tolist() if known else None


def _packed(source: Source) -> bytes:
    return source.episode_digests.astype("<u8").tobytes()


def _key(source: Source) -> str:
    return hashlib.blake2b(_packed(source), digest_size=8).hexdigest()
