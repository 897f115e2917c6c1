"""What `analyses.json` holds: all that the page shows of the analyses, so that writing it needs no model."""

from typing import Literal, Self

from pydantic import Field

from thinkworld_evaluation.config import Frozen
from thinkworld_evaluation.runs import StoredFile

Interval = tuple[float, float] | None
"""95%, over whole episodes. None with a single episode."""
Point = tuple[float, float, float]


class EmbeddedImage(Frozen):
    kind: Literal["png", "jpeg"]
    base64: str = Field(pattern=r"^[A-Za-z0-9+/=]+$")
    width: int
    height: int


class Condition(Frozen):
    """A row of Table 2. The differences are this condition minus `generated`, window by window."""

    samples: int
    episodes: int
    unchanged: int
    """Windows in which this condition's CoD is the generated one."""
    all: float
    all_interval: Interval
    moving: float
    moving_interval: Interval
    all_difference: float | None = None
    all_difference_interval: Interval = None
    moving_difference: float | None = None
    moving_difference_interval: Interval = None


class Window(Frozen):
    """One analysed sample."""

    source: str
    episode: str
    """As `thinkworld inspect` names it."""
    frame: int
    all: dict[str, float]
    """The cosine under each condition that the window has."""
    moving: dict[str, float]


class SourceRow(Frozen):
    name: str
    samples: int
    moving: dict[str, float]
    """Only the conditions that all its windows have."""


class Attention(Frozen):
    """Where one kind of token attends: a heat map and a share of all attention for each camera."""

    views: dict[str, EmbeddedImage]
    shares: dict[str, float]
    history: float


class Example(Frozen):
    """The frames, feature maps and attention of one window."""

    window: Window
    instruction: str
    current: EmbeddedImage
    future: EmbeddedImage
    observed: EmbeddedImage
    imagined: dict[str, EmbeddedImage]
    cod_looks: Attention
    future_looks: Attention


class State(Frozen):
    """One point of the t-SNE."""

    x: float
    y: float
    direction: str
    source: str


class States(Frozen):
    points: list[State]
    neighbours: dict[str, tuple[float, float]]
    """How often the nearest state of another episode has the same direction or source, and by chance."""


class PathExample(Frozen):
    window: Window
    instruction: str
    decoded: list[list[Point]] | None
    """For each hand."""
    true: list[list[Point]] | None
    error: float | None


class PathRow(Frozen):
    """One source's path errors, in metres, over the `compared` windows: those with a measured path."""

    source: str
    samples: int
    malformed: int
    compared: int
    error: float | None
    median: float | None
    no_motion: float | None
    difference_interval: Interval = None
    """Of `error - no_motion`."""


class Paths(Frozen):
    rows: list[PathRow]
    examples: list[PathExample]


class Moment(Frozen):
    """One policy call of a rollout, and the frame one horizon later."""

    time: float
    current: EmbeddedImage
    reached: EmbeddedImage
    observed: EmbeddedImage
    imagined: EmbeddedImage
    cosine: float
    copy_cosine: float


class Rollout(Frozen):
    task: str
    instruction: str
    success: bool
    moments: list[Moment]


class Analyses(StoredFile):
    """All of the analyses of one model."""

    file_name = "analyses"

    model: str = ""
    """Which weights were analysed, in words."""
    thinks: bool = False
    notes: list[str] = Field(default=[])
    left_out: dict[str, str] = Field(default={})
    """The reason that each skipped analysis was skipped."""
    table: dict[str, Condition] = Field(default={})
    malformed: int = 0
    near_donors: int = 0
    """The windows whose donor CoD comes from their own episode, because there was no other."""
    sources: list[SourceRow] = Field(default=[])
    windows: list[Window] = Field(default=[])
    examples: list[Example] = Field(default=[])
    layers: tuple[int, ...] = ()
    states: States | None = None
    paths: Paths | None = None
    rollouts: list[Rollout] = Field(default=[])

    def from_version_1(self) -> Self:
        # Version 1 told every robot's owner that it had no rollout in Meta-World.
        left_out = {
            what: why for what, why in self.left_out.items() if "does not act in Meta-World" not in why
        }
        notes = list(self.notes)
        if self.paths:
            notes.append(
                "The wrist paths' errors were stored by version 0.2, which left out malformed CoDs and set no limit"
                " on an error. `thinkworld report --again` computes them anew."
            )
        return self.model_copy(update={"left_out": left_out, "notes": notes})
