"""The constants of the reward and of the objective, with the paper's values as defaults."""

from typing import Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, PositiveFloat, model_validator


class RewardConfig(BaseModel):
    """A patch weighs `min_weight` up to the `low_quantile` of change, rising to 1 at the `high_quantile`."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    min_weight: float = Field(default=0.2, gt=0, le=1)
    low_quantile: float = Field(default=0.5, ge=0, le=1)
    high_quantile: float = Field(default=0.9, ge=0, le=1)
    static_spread: PositiveFloat = 1e-3
    """A scene whose two quantiles are closer than this is nearly static, and gets uniform weights."""

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.low_quantile >= self.high_quantile:
            raise ValueError("low_quantile must be below high_quantile")
        return self


class GRPOConfig(BaseModel):
    """The group size and the constants of the objective."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    group_size: int = Field(default=4, ge=2)
    clip_low: float = Field(default=0.8, gt=0, le=1)
    clip_high: float = Field(default=1.28, ge=1)
    """The bounds of the importance ratio itself, not distances from 1."""
    kl: NonNegativeFloat = 0.04
    replay_weight: float = Field(default=0.001, ge=0, le=1)
    malformed_margin: NonNegativeFloat = 0.05
    reward: RewardConfig = RewardConfig()


PAPER = GRPOConfig()
