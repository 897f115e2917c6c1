"""The expert's sizes and its flow-matching constants."""

from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from action_expert.errors import InputError


class ExpertConfig(BaseModel):
    """The defaults are the released MolmoAct2 expert, which is the one ThinkWorld starts from."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    width: PositiveInt = 768
    blocks: PositiveInt = 36
    heads: PositiveInt = 8
    mlp_width: PositiveInt = 3072
    time_features: int = Field(default=256, ge=4, multiple_of=2)
    action_width: PositiveInt = 32
    max_steps: PositiveInt = 30
    context_width: PositiveInt = 1024
    """The backbone's key/value heads times its head size."""
    layer_map: tuple[NonNegativeInt, ...] | None = None
    """The backbone layer that each block reads. By default block i reads floor(layers * i / blocks)."""
    prediction: Literal["velocity", "actions"] = "velocity"
    """What the network outputs: the flow's velocity, learnt by its squared error, or the actions at the flow's end,
    learnt by each chunk's distance. A new expert learns the actions in fewer steps."""
    draws: PositiveInt = 8
    """The number of noises and flow times that the loss draws for each example."""
    euler_steps: PositiveInt = 10
    """The steps in which the flow network turns noise into actions."""
    distilled_steps: PositiveInt | None = None
    """The steps of the distilled student, which samples in the flow network's place. None if there is none."""
    time_beta: PositiveFloat = 1.5
    min_time: float = Field(default=0.001, ge=0, lt=1)
    """Training times are min_time + (1 - min_time) * Beta(1, time_beta); 0 is noise and 1 is data."""

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        if self.width % (2 * self.heads):
            raise ValueError(
                f"width {self.width} must be a multiple of {2 * self.heads}, "
                f"so that each of the {self.heads} heads has an even size for its rotary positions"
            )
        if self.layer_map is not None and len(self.layer_map) != self.blocks:
            raise ValueError(
                f"layer_map has {len(self.layer_map)} entries: give one for each of the {self.blocks} blocks"
            )
        if self.distilled_steps is not None and self.distilled_steps >= self.euler_steps:
            raise ValueError(
                f"distilled_steps is {self.distilled_steps}, which saves nothing: "
                f"use fewer than euler_steps ({self.euler_steps})"
            )
        return self

    @property
    def sampling_steps(self) -> int:
        """The number of network passes in one call of `sample`."""
        return self.distilled_steps or self.euler_steps

    def layers_read(self, layers: int) -> list[int]:
        """For each block, which of a backbone's `layers` layers it attends to."""
        if self.layer_map is None:
            return [layers * block // self.blocks for block in range(self.blocks)]
        if max(self.layer_map) >= layers:
            raise InputError(
                f"layer_map reads layer {max(self.layer_map)} but only {layers} layers were given: "
                "pass every layer of the backbone, or change layer_map"
            )
        return list(self.layer_map)
