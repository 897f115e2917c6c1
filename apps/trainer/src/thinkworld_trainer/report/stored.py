"""What `analyses.json` holds: all that the page shows of the analyses, so that writing it needs no model."""

from typing import Literal

from pydantic import BaseModel, Field, ValidationError

from thinkworld_episodes import InputError
from thinkworld_trainer.run_folder import RunFolder
from thinkworld_trainer.settings import Settings

Interval = tuple[float, float] | None
"""95%, over whole episodes. None with a single episode."""
Point = tuple[float, float, float]


class Picture(Settings):
    kind: Literal["png", "jpeg"]
    base64: str = Field(pattern=r"^[A-Za-z0-9+/=]+$")
    width: int
    height: int


class Condition(Settings):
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


class Window(Settings):
    source: str
    episode: str
    """As `thinkworld inspect` names it."""
    frame: int
    all: dict[str, float]
    """The cosine under each condition that the window has."""
    moving: dict[str, float]


class SourceRow(Settings):
    name: str
    samples: int
    moving: dict[str, float]
    """Only the conditions that all its windows have."""


class Looks(Settings):
    """Where one kind of token looks."""

    views: dict[str, Picture]
    shares: dict[str, float]
    history: float


class Example(Settings):
    window: Window
    instruction: str
    current: Picture
    future: Picture
    observed: Picture
    imagined: dict[str, Picture]
    cod_looks: Looks
    future_looks: Looks


class State(Settings):
    x: float
    y: float
    direction: str
    source: str


class States(Settings):
    points: list[State]
    neighbours: dict[str, tuple[float, float]]
    """How often the nearest state of another episode has the same direction or source, and by chance."""


class PathExample(Settings):
    window: Window
    instruction: str
    decoded: list[list[Point]] | None
    """For each hand."""
    true: list[list[Point]] | None
    error: float | None


class PathRow(Settings):
    source: str
    samples: int
    malformed: int
    compared: int
    error: float | None
    median: float | None
    no_motion: float | None


class Paths(Settings):
    rows: list[PathRow]
    examples: list[PathExample]


class Moment(Settings):
    time: float
    current: Picture
    reached: Picture
    observed: Picture
    imagined: Picture
    cosine: float
    copy_cosine: float


class Rollout(Settings):
    task: str
    instruction: str
    success: bool
    moments: list[Moment]


class Analyses(BaseModel):
    model_config = Settings.model_config

    model: str = ""
    """Which weights were analysed, in words."""
    thinks: bool = False
    notes: list[str] = []
    left_out: dict[str, str] = {}
    """Why each missing analysis is."""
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
        path = run.path / "analyses.json"
        if not path.exists():
            return None
        try:
            return cls.model_validate(
                {key: value for key, value in run.read("analyses").items() if key != "version"}
            )
        except ValueError as error:
            cause = (
                "is damaged"
                if isinstance(error, ValidationError) or error.__cause__
                else "is of another version"
            )
            raise InputError(f"{path} {cause}: compute it anew with `thinkworld report --again`.") from error
