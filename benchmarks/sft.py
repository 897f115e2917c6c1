"""A VLM SFT step beside stock transformers on padded batches of 8.

    python benchmarks/sft.py

Both sides train the same weights on the same batches of the paper's mix, with a frozen vision tower, the same
precision and the same optimiser. Stock transformers has no future head, so the loss is the CoD's alone.
"""

import json
import sys
import tempfile
from pathlib import Path

import torch
from paper_model import (
    Generated,
    arguments,
    clock,
    describe,
    paper_model,
    smaller_parts,
    stock_inputs,
    write_backbone,
)

from thinkworld_policy import collate
from thinkworld_trainer.loading import StepData
from thinkworld_trainer.loop import begin, take_step
from thinkworld_trainer.machine import Machine, MachineConfig
from thinkworld_trainer.recipe import Recipe
from thinkworld_trainer.stages.supervised import VlmSft

BATCH = 8


def main() -> None:
    parser = arguments(__doc__, shrink=4)
    parser.add_argument("--steps", type=int, help="timed; 10 on a GPU, 4 on a CPU")
    parser.add_argument("--compile", action="store_true", help="our side, as machine.compile does")
    if torch.cuda.is_available():
        parser.set_defaults(shrink=2)  # At full size the stock side's batch does not fit in 80 GB.
    options = parser.parse_args()
    device, bf16, recipe = options.device, options.dtype == "bfloat16", Recipe()
    warm_up, steps = (3, options.steps or 10) if device.type == "cuda" else (0, options.steps or 4)
    print(f"{describe(device)}, {options.dtype}, widths and depths divided by {options.shrink}", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        model = paper_model(
            write_backbone(options.backbone, Path(folder), options.shrink), device, **smaller_parts(8)
        )
    config = MachineConfig(
        precision="bf16" if bf16 else "fp32", activation_checkpointing=False, compile=options.compile
    )
    stage = VlmSft(recipe.vlm_sft, Generated(), recipe.augmentation, Machine(config, device), seed=0)
    engine = begin(stage, model, recipe.optimizer)

    size = BATCH if device.type == "cuda" else 1  # machine.micro_batch: one sample already fills a core.

    # A rate of 0 does all of the optimiser's work and leaves both sides the same weights.
    def ours(examples: list) -> tuple[float, float]:
        data = StepData({"main": [collate(examples[i : i + size], 32) for i in range(0, BATCH, size)]})
        start = clock(device)
        return take_step(stage, model, None, data, engine, rate=0)["loss"], clock(device) - start

    def stock(examples: list) -> tuple[float, float]:
        inputs = stock_inputs(model, examples)
        labels = torch.full_like(inputs["input_ids"], -100)
        for row, example in enumerate(examples):
            said = slice(len(example.prompt.ids) + 1, len(example.prompt.ids) + len(example.turn.ids))
            labels[row, said] = inputs["input_ids"][row, said]
        start = clock(device)
        with torch.autocast(device.type, torch.bfloat16, enabled=bf16):
            loss = model.backbone.vlm(**inputs, labels=labels, use_cache=False).loss
        loss.backward()
        engine.step(rate=0)
        return loss.item(), clock(device) - start

    seconds = {"stock": 0.0, "ours": 0.0}
    print(f"{'tokens':>8}{'padded':>8}{'stock loss':>12}{'our loss':>12}{'stock s':>10}{'our s':>10}")
    for step in range(warm_up + steps):
        examples = [
            model.processor.example(Generated()[step * BATCH + i], 0, {"wrists"}) for i in range(BATCH)
        ]
        lengths = [len(example.prompt.ids) + len(example.turn.ids) for example in examples]
        (theirs, their_time), (mine, my_time) = stock(examples), ours(examples)
        print(
            f"{sum(lengths):8}{BATCH * max(lengths):8}{theirs:12.5f}{mine:12.5f}{their_time:10.3f}{my_time:10.3f}",
            flush=True,
        )
        if abs(mine / theirs - 1) > (2e-3 if bf16 else 1e-5):
            sys.exit("the losses differ")
        if step >= warm_up:
            seconds["stock"] += their_time
            seconds["ours"] += my_time
    rates = {side: BATCH * steps / total for side, total in seconds.items()}
    print(json.dumps({"ratio": seconds["stock"] / seconds["ours"], "samples_per_second": rates}))


if __name__ == "__main__":
    main()
