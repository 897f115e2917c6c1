"""What `analyses.json` holds: all that the page shows of the analyses, so that writing it needs no model."""

from typing import Literal

from pydantic import BaseModel, Field, ValidationError

from thinkworld_episodes import InputError
from thinkworld_evaluation.config import Frozen
from thinkworld_evaluation.runs import RunFolder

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
    window: Window
    instruction: str
    current: EmbeddedImage
    future: EmbeddedImage
    observed: EmbeddedImage
    imagined: dict[str, EmbeddedImage]
    cod_looks: Attention
    future_looks: Attention


class State(Frozen):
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
    source: str
    samples: int
    malformed: int
    compared: int
    error: float | None
    median: float | None
    no_motion: float | None


class Paths(Frozen):
    rows: list[PathRow]
    examples: list[PathExample]


class Moment(Frozen):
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


class Analyses(BaseModel):
    """All of the analyses of one model."""

    model_config = Frozen.model_config

    model: str = ""
    """Which weights were analysed, in words."""
    thinks: bool = False
    notes: list[str] = []
    left_out: dict[str, str] = {}
    """The reason that each skipped analysis was skipped."""
    table: dict[str, Condition] = {}
    malformed: int = 0
    near_donors: int = 0
    """Windows whose donor is of their own episode, for want of another."""
    sources: list[SourceRow] = []
    windows: list[Window] = []
    examples: list[Example] = []
    layers: tuple[int, ...] = ()
    states: States | None = None
    paths: Paths | None = None
    rollouts: list[Rollout] = []

    def store(self, run: RunFolder) -> None:
        run.write("analyses", self.model_dump(mode="json"))

    @classmethod
    def stored(cls, run: RunFolder) -> "Analyses | None":
        path = run.file("analyses")
        if not path.exists():
            return None
        try:
            return cls.model_validate(
                {key: value for key, value in run.read("analyses").items() if key != "version"}
            )
        except (InputError, ValidationError) as error:
            cause = (
                "is damaged"
                if isinstance(error, ValidationError) or error.__cause__
                else "is of another version"
            )
            raise InputError(f"{path} {cause}: compute it anew with `thinkworld report --again`.") from error
