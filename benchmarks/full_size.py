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
from contextlib import nullcontext
from pathlib import Path

import torch
from inspection import OperatorCount, check_gradient, print_profile, waits_printed
from paper_model import (
    COD_TOKENS,
    Generated,
    arguments,
    clock,
    describe,
    paper_model,
    smaller_parts,
    talk_motion,
    write_backbone,
)
from stepping import Stepper, dino_target

from future_imagination import CachedTarget
from thinkworld_policy import Batch, ThinkWorld
from thinkworld_trainer import load_recipe
from thinkworld_trainer.engine.loader import load_steps
from thinkworld_trainer.engine.machine import GROWING_SEGMENTS
from thinkworld_trainer.stages import ActionSft, PostTrain, Rl, VlmSft

STAGES = {
    "vlm_sft": VlmSft,
    "action_sft": ActionSft,
    "rl": Rl,
    "post_train": PostTrain,
    "finetune": PostTrain,
}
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


def sft_flops(model: ThinkWorld, target: CachedTarget, batch: Batch) -> float:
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
    return float(flops) + len(batch.futures) * 196 * (2 * size(target.encoder.model) + 5 * size(head.layers))


def main() -> None:
    os.environ.setdefault(*GROWING_SEGMENTS)
    parser = arguments(__doc__, shrink=1)
    parser.add_argument("--depth", type=int, default=1, help="divides the number of layers alone")
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=list(STAGES))
    parser.add_argument("--steps", type=int, default=3, help="timed")
    parser.add_argument("--warm-up", type=int, default=2 if torch.cuda.is_available() else 0, help="steps")
    parser.add_argument(
        "--inspect", action="store_true", help="checks and profiles VLM SFT; on a CPU, counts its operators"
    )
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument(
        "--set", action="append", default=[], metavar="KEY=VALUE", help="for the paper recipe"
    )
    parser.add_argument(
        "--peak-tflops", type=float, default=989.4, help="by default an H100 SXM's dense BF16"
    )
    options = parser.parse_args()
    if options.toy:
        options.steps, options.batch = 1, 2
    device, bf16, results = options.device, options.dtype == "bfloat16", {}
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

    target = dino_target(model, bf16)
    for name in options.stages:
        kind, tuning = STAGES[name], name == "finetune"
        samples = min(options.batch, 8) if tuning else options.batch
        settings = [f"{kind.name}.batch={samples}", *SETTINGS.get(name, ())]
        settings += [f"machine.precision={'bf16' if bf16 else 'fp32'}"]
        if kind is Rl:
            settings += [f"rl.replay_batch={max(1, options.batch // 2)}"]
        settings += [] if tuning else options.set
        recipe = load_recipe("finetune" if tuning else "paper", overrides=settings)
        robots = Generated().mixture({"actions"})
        data = {"finetune": Generated(("yam", "egoverse"), history=16), "post_train": robots}.get(
            name, Generated()
        )
        if kind is Rl:
            talk_motion(model)
        if gpu:
            torch.cuda.empty_cache()
            total = torch.cuda.get_device_properties(device).total_memory
            torch.cuda.set_per_process_memory_fraction(min(1.0, SMALL_CARD / total) if tuning else 1.0)
        stepper = Stepper(kind, recipe, data, model, target, bf16, rate=0.1)
        stage, warm_up = stepper.stage, options.warm_up
        loaded = list(
            load_steps(stage.batches, "train", range(warm_up + options.steps), stage.machine.workers, gpu)
        )
        if gpu:
            torch.cuda.reset_peak_memory_stats()
        sizes = [len(batch) for batch in loaded[-1].streams["main"]]
        print(
            f"{name}: micro-batches of {sizes}, {model.backbone.checkpointing:.0%} of the layers recomputed",
            flush=True,
        )
        for step in loaded[:warm_up]:
            start = clock(device)
            stepper(step)
            print(f"  a step to warm up took {clock(device) - start:.1f} s", flush=True)
        start = clock(device)
        with waits_printed() if gpu else nullcontext():
            metrics = [stepper(step) for step in loaded[warm_up:]]
        seconds = clock(device) - start
        row = {
            "trained": sum(p.numel() for p in stepper.optimizer.parameters),
            "loss": metrics[-1].read()["loss"],
        }
        row["samples_per_second"] = options.steps * samples / seconds
        if gpu:
            row["peak_gib"] = torch.cuda.max_memory_allocated() / 2**30
        if kind is Rl:  # Between the sampler's log-probabilities and those of the pass that learns.
            row |= {key: value for key, value in metrics[-1].read().items() if key.endswith("_gap")}
        if kind is VlmSft:
            flops = sum(
                sft_flops(model, target, b) for step in loaded[warm_up:] for b in step.streams["main"]
            )
            row["utilisation"] = flops / seconds / (options.peak_tflops * 1e12)
        print(f"{name:12}" + "".join(f"{key} {value:<12.4g}" for key, value in row.items()), flush=True)
        results[name] = row
        if options.inspect and kind is VlmSft:
            if gpu:
                print_profile(stepper, loaded[-1])
            else:
                with OperatorCount() as operators:
                    stepper(loaded[-1])
                print(f"  {operators.count:,} operators in a step")
            check_gradient(stepper, loaded[-1])
        stage.end()
        model.backbone.vlm.lm_head.bias = None
        del stepper, stage
        gc.collect()
    print(json.dumps(results))


if __name__ == "__main__":
    main()
