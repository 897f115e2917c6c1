"""The trainer's own optimiser step, outside its loop."""

from collections.abc import Sequence

import torch

from future_imagination import CachedTarget
from thinkworld_policy import Example, ThinkWorld
from thinkworld_policy.processing.loading import StepBatches
from thinkworld_trainer.engine import Machine
from thinkworld_trainer.engine.loop import make_optimizer, take_step
from thinkworld_trainer.engine.metrics import PendingMetrics
from thinkworld_trainer.recipe import Recipe
from thinkworld_trainer.stages import Stage


def dino_target(model: ThinkWorld, bf16: bool) -> CachedTarget:
    """The model's target. Its random weights are drawn on the device, where that takes no time."""
    from transformers import AutoConfig, AutoModel
    from transformers.initialization import no_init_weights

    config, dtype = model.manifest.target, torch.bfloat16 if bf16 else torch.float32
    target = CachedTarget(config, model.device, dtype)
    with no_init_weights():
        encoder = target.encoder
    with model.device:
        encoder.model.load_state_dict(
            AutoModel.from_config(AutoConfig.for_model(**config.random_init)).state_dict()
        )
    return target


class Stepper:
    """A stage that has begun, with its optimiser. A `rate` of 0 does all the work and leaves the weights alone."""

    def __init__(
        self,
        kind: type[Stage],
        recipe: Recipe,
        data: object,
        model: ThinkWorld,
        target: CachedTarget,
        bf16: bool,
        rate: float = 0,
    ) -> None:
        machine = Machine(recipe.machine, model.device, bf16=bf16)
        self.stage = kind(getattr(recipe, kind.name), data, recipe.augmentation, machine, seed=0)
        self.stage.begin(model, target)
        self.optimizer = make_optimizer(self.stage, recipe.optimizer, machine)
        self.optimizer.schedule(lambda _: rate)

    def batches(self, examples: Sequence[Example]) -> StepBatches:
        """The examples as the loader would hand them over."""
        batches = StepBatches({"main": self.stage.batches.micro_batches(examples)})
        return batches.pin_memory() if self.stage.model.device.type == "cuda" else batches

    def __call__(self, batches: StepBatches) -> PendingMetrics:
        return take_step(self.stage, batches, self.optimizer)
