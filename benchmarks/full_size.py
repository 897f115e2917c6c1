"""Real optimiser steps of each stage at the paper's widths, with random weights, through the trainer's own step.

    python benchmarks/full_size.py                        # a GPU with 80 GB
    python benchmarks/full_size.py --stages finetune      # a GPU with 24 GB
    python benchmarks/full_size.py --depth 14 --steps 1 --batch 2     # a CPU: a fourteenth of the layers

Samples follow the paper's mix and are prepared beforehand; `prompts.py` times that. `finetune` is the shipped
recipe on its worst case: three cameras and a full history, half of the samples being video without actions.
Utilisation counts the matrix products that the samples need, without padding or recomputation, against
`--peak-tflops`.
"""

import gc
import json
import os
import tempfile
from pathlib import Path

import torch
from paper_model import Generated, arguments, clock, describe, paper_model, smaller_parts, write_backbone

from thinkworld_policy import Batch, ThinkWorld
from thinkworld_trainer.features import Features
from thinkworld_trainer.loading import Steps
from thinkworld_trainer.loop import begin, end, take_step
from thinkworld_trainer.machine import GROWING_SEGMENTS, Machine
from thinkworld_trainer.recipe import load_recipe
from thinkworld_trainer.stages.rl import Rl
from thinkworld_trainer.stages.supervised import ActionSft, PostTrain, VlmSft

STAGES = {
    "vlm_sft": VlmSft,
    "action_sft": ActionSft,
    "rl": Rl,
    "post_train": PostTrain,
    "finetune": PostTrain,
}
COD_TOKENS = 32
"""A random model would stop at its first token, so RL's is made to say this many."""
SMALL_CARD = 22.5 * 2**30
"""What a 24 GB card leaves to torch. `finetune` is held to it."""
SETTINGS = {
    "action_sft": ["action_sft.current_view=0"],
    "rl": [f"rl.max_cod_tokens={COD_TOKENS}"],
    "post_train": ["post_train.steps=50_000"],
    "finetune": ["init=this-model"],
}


def size(*modules: torch.nn.Module) -> int:
    return sum(weight.numel() for module in modules for weight in module.parameters())


def sft_flops(model: ThinkWorld, features: Features, batch: Batch) -> float:
    """2 per weight and token forward, and 4 more backward where a part is trained; attention likewise."""
    language, tower, head = model.backbone.language, model.backbone.vlm.model.visual, model.future_head
    prompts, turns = batch.prompts.mask.sum(1).double(), batch.turns.mask.sum((1, 2)).double()
    layer, layers = size(language.layers[0]), len(language.layers)
    flops = 6 * layer * ((layers - 1) * prompts.sum() + layers * turns.sum())
    flops += 6 * (layers - 1) * model.backbone.width * ((prompts + turns) ** 2).sum()
    flops += 6 * size(model.backbone.vlm.lm_head) * batch.turns.supervised.sum().double()
    for pixels in batch.prompts.pixels:
        patches = pixels.shape[-1] * pixels.shape[-2] // 256
        attention = 4 * len(tower.blocks) * tower.config.hidden_size * patches
        flops += (
            len(pixels)
            * patches
            * (2 * size(tower.blocks) + size(tower.merger, tower.deepstack_merger_list) / 2 + attention)
        )
    return float(flops) + len(batch.futures) * 196 * (2 * size(features.encoder) + 5 * size(head.layers))


def talk_motion(model: ThinkWorld) -> None:
    bias = torch.full((len(model.processor.vocabulary),), -30.0, device=model.device)
    bias[model.processor.vocabulary.motions.start :] = 0
    model.backbone.vlm.lm_head.bias = torch.nn.Parameter(bias)


def main() -> None:
    os.environ.setdefault(*GROWING_SEGMENTS)
    parser = arguments(__doc__, shrink=1)
    parser.add_argument("--depth", type=int, default=1, help="divides the number of layers alone")
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=list(STAGES))
    parser.add_argument("--steps", type=int, default=3, help="timed; on a GPU two more warm up")
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument(
        "--set", action="append", default=[], metavar="KEY=VALUE", help="for the paper recipe"
    )
    parser.add_argument(
        "--peak-tflops", type=float, default=989.4, help="by default an H100 SXM's dense BF16"
    )
    options = parser.parse_args()
    device, results = options.device, {}
    gpu = device.type == "cuda"
    print(f"{describe(device)}, layers divided by {options.depth}, {options.set}", flush=True)
    parts = smaller_parts(options.shrink)
    parts["expert"]["blocks"] //= options.depth
    parts["future"]["layers"] = max(1, 6 // options.depth)
    parts["target"]["random_init"]["num_hidden_layers"] //= options.depth
    with tempfile.TemporaryDirectory() as folder:
        model = paper_model(
            write_backbone(options.backbone, Path(folder), options.shrink, options.shrink * options.depth),
            device,
            **parts,
        )
    print({name: f"{size(part):,}" for name, part in model.named_children()}, flush=True)

    features = None
    for name in options.stages:
        kind, tuning = STAGES[name], name == "finetune"
        settings = [f"{kind.name}.batch={options.batch}", *SETTINGS.get(name, ())]
        settings += [f"rl.replay_batch={max(1, options.batch // 2)}"] * (kind is Rl)
        settings += [] if tuning else options.set
        recipe = load_recipe("finetune" if tuning else "paper", overrides=settings)
        machine = Machine(recipe.machine, device)
        features = features or Features(model.manifest.target, machine)
        robots = Generated().mixture({"actions"})
        data = {"finetune": Generated(("yam", "egoverse"), history=16), "post_train": robots}.get(
            name, Generated()
        )
        stage = kind(getattr(recipe, kind.name), data, recipe.augmentation, machine, seed=0)
        if kind is Rl:
            talk_motion(model)
        if gpu:
            torch.cuda.empty_cache()
            total = torch.cuda.get_device_properties(device).total_memory
            torch.cuda.set_per_process_memory_fraction(min(1.0, SMALL_CARD / total) if tuning else 1.0)
        engine = begin(stage, model, recipe.optimizer)
        steps = Steps(stage.streams("train"), model.processor, 32, machine)
        loaded = list(steps.load(range(2 * gpu + options.steps), machine.workers))
        if gpu:
            torch.cuda.reset_peak_memory_stats()
        losses, times = [], [clock(device)]
        for step in loaded:
            losses.append(take_step(stage, model, features, step, engine, rate=0.1)["loss"])
            times.append(clock(device))
        seconds = times[-1] - times[-1 - options.steps]
        row = {"trained": sum(p.numel() for p in engine.parameters), "loss": losses[-1]}
        row["samples_per_second"] = options.steps * options.batch / seconds
        if gpu:
            row["peak_gib"] = torch.cuda.max_memory_allocated() / 2**30
        if gpu and kind is VlmSft:
            flops = sum(sft_flops(model, features, b) for step in loaded[2:] for b in step.batches["main"])
            row["utilisation"] = flops / seconds / (options.peak_tflops * 1e12)
        print(f"{name:12}" + "".join(f"{key} {value:<12.4g}" for key, value in row.items()), flush=True)
        results[name] = row
        end(stage, model, engine)
        model.backbone.vlm.lm_head.bias = None
        del engine, stage
        gc.collect()
    print(json.dumps(results))


if __name__ == "__main__":
    main()
