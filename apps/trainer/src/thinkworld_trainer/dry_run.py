"""What a recipe would train and what that needs, worked out on a model that has sizes but no weights."""

import math
from collections.abc import Iterator
from statistics import fmean

import torch

from future_imagination import CachedTarget
from thinkworld_episodes import open_sources
from thinkworld_policy import Example
from thinkworld_policy.model import memory
from thinkworld_policy.processing.loading import StepBatches
from thinkworld_trainer.engine import Machine
from thinkworld_trainer.engine.muon import hidden_matrices
from thinkworld_trainer.plan import Plan
from thinkworld_trainer.recipe import Recipe
from thinkworld_trainer.stages import Rl, Stage
from thinkworld_trainer.stages.supervised import ExpertStage

_SAMPLES, _WORLD_SIZES = 32, (1, 8, 64)


def dry_run(recipe: Recipe) -> Iterator[str]:
    """Yields the lines to print. It writes no run folder and records no demonstrations."""
    plan = Plan(recipe, open_sources(recipe.data.sources), Machine(recipe.machine, torch.device("meta")))
    sources = plan.data.sources
    for source in sources:
        yield "\n  ".join([source.summary(), *source.problems])
    if not sources:
        plan.embodiments["assumed"], plan.statistics["assumed"] = (
            memory.ASSUMED_EMBODIMENT,
            memory.ASSUMED_STATISTICS,
        )
        frames = plan.data.config.history_frames
        yield f"No data: assuming two arms, three 480 x 640 cameras and {frames} history frames."
    model = plan.initial_model()
    yield from plan.notes
    yield f"{'Parameters':<14}{memory.describe_parameters(model)}"
    for stage in plan.stages:
        yield f"\n{stage.name:<14}{stage.describe_length()}"
        yield from stage.check(model) if sources else ()
        with torch.device("meta"):
            stage.begin(model, CachedTarget(model.manifest.target))
        yield f"  trains      {memory.describe_parameters(model, trainable=True)}"

        examples, dropped = _examples(stage)
        tokens = [len(example.prompt.ids) + len(example.turn.ids) for example in examples]
        spread = f" on average and {max(tokens):,} at most, over {len(tokens)} samples" if sources else ""
        too_long = f"; {dropped} more were too long" if dropped else ""
        yield f"  tokens      {fmean(tokens):,.0f}{spread}{too_long}"

        estimate = estimate_memory(recipe, stage, examples[tokens.index(max(tokens))])
        needs = [
            f"{math.ceil(estimate.total(size) / 2**30)} GiB on {'one GPU' if size == 1 else f'each of {size}'}"
            for size in _WORLD_SIZES
            if size <= stage.config.batch
        ]
        more = "; a run uses what more there is" if recipe.machine.micro_batch == "auto" else ""
        yield f"  GPU memory  about {', '.join(needs)}, at micro_batch {estimate.micro_batch}{more}"
        model.finish_training()


def estimate_memory(recipe: Recipe, stage: Stage, longest: Example) -> memory.MemoryEstimate:
    """For a stage that has begun. Where the machine's settings are `auto`, it is the least that will do."""
    rl = stage.config if isinstance(stage, Rl) else None
    return memory.MemoryEstimate(
        stage.model,
        longest,
        stage.config.batch,
        1 if recipe.machine.micro_batch == "auto" else recipe.machine.micro_batch,
        bf16=recipe.machine.precision != "fp32",
        checkpointing=recipe.machine.activation_checkpointing is not False,
        group_size=stage.group_size,
        reference=bool(rl and (rl.grpo.kl or rl.frozen_scorer) and not rl.lora_rank),
        muon_matrices=hidden_matrices(stage.model) if recipe.optimizer.muon else None,
    )


def _examples(stage: Stage) -> tuple[list[Example], int]:
    """Returns some samples of the stage's last phase, and how many were dropped on the way."""
    if not stage.data.sources:
        targets = {"actions"} if isinstance(stage, ExpertStage) else {"wrists", "future"}
        sample = memory.assumed_sample(stage.data.config.history_frames)
        return [stage.model.processor.example(sample, 0, targets)], 0
    stream, made = [stream for stream in stage.streams("train") if stream.name == "main"][-1], StepBatches()
    # Far apart, because neighbouring samples come from one episode.
    return [stage.batches.example(stream, 101 * i, made) for i in range(_SAMPLES)], made.dropped
