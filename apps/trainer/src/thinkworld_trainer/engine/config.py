"""The engine's settings. The defaults are the paper's where it gives one."""

import math
from typing import Literal

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)


class Settings(BaseModel):
    """The base of every part of a recipe."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class LoopConfig(Settings):
    """How long an objective is trained, on what schedule, and how often it is validated."""

    steps: NonNegativeInt
    warmup: float = Field(0.05, ge=0, le=1)
    """The fraction of the steps over which the learning rate rises."""
    final_rate: float = Field(1.0, ge=0, le=1)
    """The fraction of the learning rate that a cosine decay leaves at the end. 1 is a constant rate."""
    validate_every: PositiveInt = 1000
    """In steps. The last step is always validated."""
    keep_every: PositiveInt | None = None
    """In steps. These are validated too, so that the objective can keep a copy of its model."""
    validation_batches: NonNegativeInt = 4

    def keeps(self, step: int) -> bool:
        return bool(self.keep_every and step % self.keep_every == 0 and step < self.steps)

    def lr_scale(self, step: int, first_step: int = 0) -> float:
        """Returns the factor on the learning rates at `step`, for a schedule that begins at `first_step`."""
        step, steps = step - first_step, self.steps - first_step
        warmup = round(self.warmup * steps)
        if step < warmup:
            return (step + 1) / warmup
        cosine = (1 + math.cos(math.pi * (step - warmup) / max(1, steps - warmup))) / 2
        return self.final_rate + (1 - self.final_rate) * cosine


class OptimizerConfig(Settings):
    beta1: float = Field(0.9, ge=0, lt=1)
    beta2: float = Field(0.95, ge=0, lt=1)
    epsilon: PositiveFloat = 1e-8
    weight_decay: NonNegativeFloat = 0.1
    """On matrices; biases and norms do not decay."""
    max_gradient_norm: PositiveFloat = 1.0
    muon: bool = False
    """Muon for the linear layers, with `beta1` as its momentum. The paper uses AdamW throughout."""


class MachineConfig(Settings):
    """How a recipe is carried out. All but `precision` may change when a run is resumed."""

    device: Literal["auto", "cpu", "cuda"] = "auto"
    precision: Literal["auto", "bf16", "fp32"] = "auto"
    """Of the VLM's arithmetic. `auto` is BF16 wherever the hardware has it and it is faster."""
    micro_batch: PositiveInt | Literal["auto"] = "auto"
    """Samples that one rank runs at a time. Gradients accumulate up to a stage's `batch`. `auto` takes what fits."""
    activation_checkpointing: bool | Literal["auto"] = "auto"
    """`auto` recomputes only as many layers as the memory requires."""
    compile: bool = False
    """Compiles the backbone's layers: a minute's wait at the start of a stage, then faster steps on a GPU."""
    workers: NonNegativeInt | None = None
    """Data-loading processes of each rank. By default up to 12 beside a GPU, and none on a CPU."""
    feature_cache_mb: NonNegativeInt = 0
    """For the DINO features of frames that are not augmented."""
    save_minutes: PositiveFloat = 15
    """Between snapshots, which is the most work that a crash can cost."""
    zero_stage: Literal[1, 2] = 1
    wandb_project: str | None = None
