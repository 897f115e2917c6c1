"""What a source holds, which losses it can feed, and everything that is wrong with it."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from thinkworld_episodes.config import TARGETS, SourceConfig
from thinkworld_episodes.errors import InputError
from thinkworld_episodes.hub import TooLargeToFetch
from thinkworld_episodes.opening import SourceLike, as_config, open_unchecked, refusal, survey
from thinkworld_episodes.source import Source
from thinkworld_episodes.types import Embodiment

# Bytes. A look at a hub dataset should not start a download of hours.
DOWNLOAD_LIMIT = 2e9


class Inspection(BaseModel):
    """What `inspect_source` found. `thinkworld inspect --json` prints it."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    name: str
    format: str
    episodes: int = 0
    frames: int = 0
    """These two count all that the source lists, usable or not."""
    usable_episodes: int = 0
    hours: float = 0
    fps: float | None = None
    """As the source declares it; the embodiment has the rate at which it is read."""
    cameras: list[str] = Field(default_factory=list)
    """All of the source's; the embodiment has those that are used."""
    columns: dict[str, int] = Field(default_factory=dict)
    """The width of each numeric column, for writing an embodiment file."""
    embodiment: Embodiment | None = None
    targets: list[str] = Field(default_factory=list)
    lacks: dict[str, str] = Field(default_factory=dict)
    """The reason that each other target is missing."""
    problems: list[str] = Field(default_factory=list)
    skipped: dict[str, str] = Field(default_factory=dict)
    """Every skipped episode and the reason, where `problems` names only the first few."""
    usable: bool = False
    summary: str = ""
    members: list["Inspection"] = Field(default_factory=list)
    """The datasets of a collection."""

    def describe(self) -> str:
        """The text that `thinkworld inspect` prints."""
        episodes = "1 episode" if self.episodes == 1 else f"{self.episodes:,} episodes"
        columns = [f"{name} ({width})" for name, width in self.columns.items()]
        lines = [
            self.summary,
            f"Listed: {episodes}, {self.frames:,} frames",
            f"Cameras: {', '.join(self.cameras) or 'none'}",
            f"Columns: {', '.join(columns) or 'none'}",
            "Problems:" if self.problems else "No problems.",
            *(f"  {problem}" for problem in self.problems),
        ]
        return "\n".join(lines)


def inspect_source(source: SourceLike) -> Inspection:
    """Checks every episode of a dataset, without decoding whole videos.

    Args:
        source: A folder, a file, a hub id, or a `SourceConfig`. Of a hub dataset with more than 2 GB or 1,000
            files still to download, only the description is fetched.

    Returns:
        What it holds, what it can train and what is wrong with it, even if nothing in it is usable.

    Raises:
        InputError: If the path holds no dataset, or the settings do not fit it.
        OSError: If it cannot be found or read.
    """
    config = as_config(source)
    try:
        found = survey(config, DOWNLOAD_LIMIT)
    except TooLargeToFetch as large:
        if large.metadata is None:
            raise
        declared = inspect_source(config.model_copy(update={"path": str(large.metadata)}))
        unchecked = {"problems": [str(large)], "summary": str(large), "skipped": {}, "lacks": {}}
        return declared.model_copy(update={"name": config.path, **unchecked})
    if len(parts := found.parts(config)) > 1:
        return _collection(found.path.name, parts, found.notes())
    opened, contents = open_unchecked(config, found)
    return Inspection(
        name=opened.name,
        format=opened.format,
        episodes=opened.index.summary.episodes,
        frames=opened.index.summary.frames,
        usable_episodes=opened.episodes,
        hours=opened.hours,
        fps=None if opened.format == "questions" else contents.fps,
        cameras=list(contents.cameras),
        columns={key: column.width for key, column in contents.columns.items() if opened.format != "egodex"},
        embodiment=opened.embodiment,
        targets=[target for target in TARGETS if target in opened.targets],
        lacks=opened.lacks,
        problems=_problems(opened),
        skipped=opened.index.skipped(),
        usable=bool(opened.targets),
        summary=opened.summary(),
    )


def _problems(source: Source) -> list[str]:
    unexplained = not source.targets and refusal(source) not in source.problems
    return [refusal(source), *source.problems] if unexplained else source.problems


def _collection(name: str, parts: list[SourceConfig], notes: list[str]) -> Inspection:
    members = []
    for part in parts:
        try:
            members.append(inspect_source(part))
        except (InputError, OSError) as error:
            members.append(
                Inspection(name=part.path, format="unknown", problems=[str(error)], summary=str(error))
            )
    counts = ("episodes", "frames", "usable_episodes", "hours")
    totals: dict[str, Any] = {key: sum(getattr(member, key) for member in members) for key in counts}
    rates = {member.fps for member in members}
    return Inspection(
        name=name,
        format="collection",
        fps=rates.pop() if len(rates) == 1 else None,
        cameras=list(dict.fromkeys(camera for member in members for camera in member.cameras)),
        targets=[target for target in TARGETS if any(target in member.targets for member in members)],
        problems=notes + [f"{member.name}: {problem}" for member in members for problem in member.problems],
        usable=any(member.usable for member in members),
        summary="\n".join(member.summary for member in members),
        members=members,
        **totals,
    )
