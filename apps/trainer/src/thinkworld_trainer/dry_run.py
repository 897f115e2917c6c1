"""What a recipe would train and what that needs, worked out on a model that has sizes but no weights."""

import math
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean

import numpy as np
import torch

from thinkworld_episodes import (
    Embodiment,
    Observation,
    Sample,
    Scale,
    Statistics,
    WristPath,
    open_sources,
    training_statistics,
)
from thinkworld_policy import Example, ThinkWorld, build_model, load_model
from thinkworld_policy.checkpoint.storage import load_manifest, locate
from thinkworld_trainer.data import Data
from thinkworld_trainer.loading import StepData, Steps
from thinkworld_trainer.loop import unfreeze
from thinkworld_trainer.machine import Machine
from thinkworld_trainer.memory import Footprint, count
from thinkworld_trainer.recipe import Recipe
from thinkworld_trainer.stages.base import Stage, language_parameters
from thinkworld_trainer.stages.supervised import Acting
from thinkworld_trainer.train import plan, stages_with_steps

_SAMPLES, _RANKS = 32, (1, 8, 64)
_JOINTS = tuple(f"joint_{i}" for i in range(14))
_ASSUMED = Embodiment(
    name="assumed",
    setup="two YAM arms",
    control="absolute joint",
    cameras=("top", "left", "right"),
    state_names=_JOINTS,
    action_names=_JOINTS,
    fps=30,
)


def dry_run(recipe: Recipe) -> Iterator[str]:
    """The lines to print. It writes no run folder and records no demonstrations."""
    if recipe.init:
        recipe = recipe.model_copy(update={"init": str(locate(recipe.init, weights=False))})
    prompt = load_manifest(Path(recipe.init)).prompt if recipe.init else recipe.model.prompt
    mixture = recipe.data.mixture.model_copy(update={"history_frames": prompt.history_frames})
    data, machine = (
        Data(open_sources(recipe.data.sources), mixture),
        Machine(recipe.machine, torch.device("meta")),
    )
    stages = (plan if data.sources else stages_with_steps)(recipe, data, machine)
    model = _hollow_model(recipe, data)

    yield from (source.summary() for source in data.sources)
    if not data.sources:
        yield f"No data: assuming two arms, three 480 x 640 cameras and {prompt.history_frames} history frames."
    yield f"{'Parameters':<14}{_sizes(model, trainable=False)}"
    for stage in stages:
        if data.sources:
            stage.check(model)
        examples, dropped = _examples(stage, model)
        tokens = [len(example.prompt.ids) + len(example.turn.ids) for example in examples]
        with torch.device("meta"):
            unfreeze(stage, model)
        footprint = Footprint(recipe, stage, model, examples[tokens.index(max(tokens))])
        memory = [
            f"{math.ceil(footprint.total(n) / 2**30)} GiB on {'one GPU' if n == 1 else f'each of {n}'}"
            for n in _RANKS
            if n <= stage.config.batch
        ]
        yield f"\n{stage.name:<14}{stage.config.steps:,} steps of {stage.config.batch} samples"
        yield f"  trains      {_sizes(model, trainable=True)}"
        spread = (
            f" on average and {max(tokens):,} at most, over {len(tokens)} samples" if data.sources else ""
        )
        yield f"  tokens      {fmean(tokens):,.0f}{spread}" + f"; {dropped} more were too long" * bool(
            dropped
        )
        yield f"  GPU memory  about {', '.join(memory)}, at micro_batch {recipe.machine.micro_batch}"


def _sizes(model: ThinkWorld, trainable: bool) -> str:
    adapters = [weight for name, weight in model.named_parameters() if "lora_" in name]
    parts = {
        "language model": set(language_parameters(model)) - set(adapters),
        "LoRA": adapters,
        "vision tower": [weight for part in model.backbone.vision for weight in part.parameters()],
        "future head": model.future_head.parameters(),
        "action expert": model.expert.parameters(),
    }
    sizes = {name: count(p for p in part if p.requires_grad or not trainable) for name, part in parts.items()}
    listed = ", ".join(f"{name} {_millions(size)}" for name, size in sizes.items() if size)
    return f"{_millions(sum(sizes.values()))}: {listed}"


def _millions(number: int) -> str:
    return f"{number / 1e6:,.{1 if number > 1e7 else 3}f}M"


def _examples(stage: Stage, model: ThinkWorld) -> tuple[list[Example], int]:
    """Some samples of the stage's last phase, and how many were dropped on the way."""
    if stage.data.sources:
        stream = [stream for stream in stage.streams("train") if stream.name == "main"][-1]
        steps, tally = (
            Steps([stream], model.processor, model.expert.config.action_width, stage.machine),
            StepData(),
        )
        # Apart, because neighbouring samples come from one episode.
        return [steps.example(stream, 101 * i, tally) for i in range(_SAMPLES)], tally.dropped
    picture, steps_ahead = np.zeros((480, 640, 3), np.uint8), _ASSUMED.steps
    history = (picture,) * model.manifest.prompt.history_frames
    seen = Observation(
        dict.fromkeys(_ASSUMED.cameras, picture), "put the cup on the plate", np.zeros(14), history
    )
    reach = np.linspace((0, 0, 0, 0, 0, 0, 1), (0.1, 0.1, 0.1, 0, 0, 0, 1), steps_ahead + 1)
    actions = np.zeros((steps_ahead, len(_JOINTS)), np.float32)
    sample = Sample(seen, _ASSUMED, picture, WristPath(np.stack([reach, reach], axis=1)), actions)
    targets = {"actions"} if isinstance(stage, Acting) else {"wrists", "future"}
    return [model.processor.example(sample, 0, targets)], 0


def _hollow_model(recipe: Recipe, data: Data) -> ThinkWorld:
    unit = Scale(low=(-1,) * len(_JOINTS), high=(1,) * len(_JOINTS))
    embodiments = {body.name: body for body in [source.embodiment for source in data.sources] or [_ASSUMED]}
    statistics = training_statistics(data.sources, data.config) or {
        "assumed": Statistics(state=unit, actions=unit)
    }
    if recipe.init:
        model = load_model(recipe.init, weights=False)
        model.adopt(embodiments, statistics)
        return model
    config = recipe.model.model_copy(update={"random_weights": True, "expert_weights": None})
    tokenizer = data.motion_tokenizer(recipe.tokenizer, recipe.seed)
    with torch.device("meta"):
        model = build_model(config, tokenizer, embodiments, statistics, data.instructions())
    pretrained = isinstance(config.backbone, str) and not recipe.model.random_weights
    model.manifest = model.manifest.model_copy(update={"pretrained": pretrained})
    return model
