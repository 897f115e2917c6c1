"""What a recipe's `[report]` table can set."""

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt


class Frozen(BaseModel):
    """The base of settings and of stored results."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class ReportConfig(Frozen):
    """What is computed at the end of a run."""

    samples: NonNegativeInt = 256
    """Held-out windows to analyse, shared evenly by the sources. A large model on a CPU takes fewer by default."""
    sources: tuple[str, ...] | None = Field(None, min_length=1)
    """The sources to analyse, by the names that a run prints. By default all."""
    pictures: bool = True
    """False computes the paper's Table 2 alone."""
    chunks: NonNegativeInt | None = None
    """The most policy calls in each robot's open-loop evaluation. By default as `thinkworld eval`; 0 skips it."""
