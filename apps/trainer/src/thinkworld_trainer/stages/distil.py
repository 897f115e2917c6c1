"""Distillation: a student learns to land in one or two steps where the expert's sampler lands in ten."""

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor

from thinkworld_episodes import InputError
from thinkworld_policy import Batch, ThinkWorld
from thinkworld_policy.model.outputs import ForwardPass
from thinkworld_policy.processing.batch import Counts
from thinkworld_policy.processing.loading import Stream
from thinkworld_trainer.engine import ParameterGroup, Split
from thinkworld_trainer.stages.supervised import ExpertStage, SupervisedConfig


class DistilConfig(SupervisedConfig):
    steps: NonNegativeInt = 0
    learning_rate: PositiveFloat = 1e-4
    final_rate: float = Field(0.0, ge=0, le=1)
    sampling_steps: PositiveInt = 2
    """The student's network passes in a policy call."""


class Distil(ExpertStage[DistilConfig]):
    """Trains the student alone, which then samples in the flow network's place."""

    name, seed_offset = "distil", 5
    loss_names = ("distillation",)

    def streams(self, split: Split) -> list[Stream]:
        mixture = self.own_data.mixture({"actions"}, self.seed, split, load_future=False)
        return self._stream(mixture, split, {"actions"}, self.seed)

    def check(self, model: ThinkWorld) -> list[str]:
        if self.config.sampling_steps >= (steps := model.expert.config.euler_steps):
            raise InputError(f"The expert samples in {steps} steps: set distil.sampling_steps to fewer.")
        return super().check(model)

    def choose_parameters(self) -> dict[str, ParameterGroup]:
        student = self.model.expert.add_student(self.config.sampling_steps)
        return {"student": ParameterGroup(list(student.parameters()), self.config.learning_rate)}

    def terms(self, batch: Batch, output: ForwardPass, totals: Counts) -> dict[str, Tensor]:
        return {"distillation_loss": self.model.distillation_loss(batch, output, totals)}
