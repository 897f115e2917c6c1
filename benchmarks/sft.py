"""A VLM SFT step beside stock transformers at its best settings.

    python benchmarks/sft.py [--compile]

Both sides train the same weights on the same samples of the paper's mix, with a frozen vision tower, the same
precision and the same optimiser. Stock transformers has no future head, so the loss is the CoD's alone.

The peer has every saving that it can take. Its samples are sorted by length and padded on the right, so it needs no
attention mask. Its inputs and positions are made and moved beforehand, its logits are computed only for supervised
tokens, and its layers are compiled if ours are. Its micro-batches hold up to each of `--peer-tokens`
in turn, and the fastest counts. It attends through PyTorch's kernels, as we do, and not through the flash-attn package.
"""

import json
import math
import os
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
from stepping import Stepper
from torch.nn import functional as F

from future_imagination import CachedTarget
from thinkworld_policy import Example, ThinkWorld
from thinkworld_trainer import load_recipe
from thinkworld_trainer.engine.machine import GROWING_SEGMENTS
from thinkworld_trainer.stages import VlmSft


def peer_groups(examples: list[Example], tokens: int) -> list[list[Example]]:
    """Longest first, as many in each as `tokens` hold with their padding, and at least one."""

    def length(example: Example) -> int:
        return len(example.prompt.ids) + len(example.turn.ids)

    left, groups = sorted(examples, key=length, reverse=True), []
    while left:
        count = max(1, tokens // length(left[0]))
        groups.append(left[:count])
        left = left[count:]
    return groups


def peer_batch(model: ThinkWorld, examples: list[Example]) -> tuple[dict, torch.Tensor, torch.Tensor]:
    """The stock model's inputs, the flat indices of the tokens that predict a label, and the labels."""
    inputs = stock_inputs(model, examples)
    inputs["position_ids"], _ = model.backbone.vlm.model.get_rope_index(
        **{name: value for name, value in inputs.items() if not name.startswith("pixel")}
    )
    del inputs["attention_mask"]
    length = inputs["input_ids"].shape[1]
    predictors = [
        row * length + len(example.prompt.ids) + index
        for row, example in enumerate(examples)
        for index in range(example.turn.supervised)
    ]
    index = torch.tensor(predictors, device=model.device)
    return inputs, index, inputs["input_ids"].flatten()[index + 1]


def peer_step(ours: Stepper, batches: list[tuple]) -> torch.Tensor:
    model, total = ours.stage.model, 0
    vlm, tokens = model.backbone.vlm, sum(len(labels) for *_, labels in batches)
    for inputs, predictors, labels in batches:
        with model.autocast():
            hidden = vlm.model(**inputs, use_cache=False).last_hidden_state
            loss = (
                F.cross_entropy(vlm.lm_head(hidden.flatten(0, 1)[predictors]), labels, reduction="sum")
                / tokens
            )
        loss.backward()
        total += loss.detach()
    ours.optimizer.step()
    return total


def compile_peer(model: ThinkWorld) -> None:
    """Layer by layer, as ours. We call the layers' parts and never the layers, so this does not reach our side."""
    for layer in model.backbone.language.layers:
        layer.compile(dynamic=True)
    for block in model.backbone.vlm.model.visual.blocks:
        # It loops over the images, and would be compiled again for every number of them.
        block.attn.forward = torch.compiler.disable(block.attn.forward)
        block.compile(dynamic=True)


def main() -> None:
    os.environ.setdefault(*GROWING_SEGMENTS)
    parser = arguments(__doc__, shrink=4)
    gpu = torch.cuda.is_available()
    parser.add_argument("--steps", type=int, default=2 if gpu else 4, help="timed")
    parser.add_argument("--batch", type=int, default=64 if gpu else 8)
    parser.add_argument("--compile", action="store_true", help="both sides, after a step to warm up")
    parser.add_argument("--peer-tokens", type=int, nargs="+", default=[8192, 13_000] if gpu else [1, 2048])
    options = parser.parse_args()
    device, bf16 = options.device, options.dtype == "bfloat16"
    batch, steps = (2, 1) if options.toy else (options.batch, options.steps)
    print(f"{describe(device)}, {options.dtype}, widths and depths divided by {options.shrink}", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        backbone = write_backbone(options.backbone, Path(folder), options.shrink)
        model = paper_model(backbone, device, **smaller_parts(8))
    settings = [f"vlm_sft.batch={batch}", f"machine.compile={str(options.compile).lower()}"]
    settings += [f"machine.precision={'bf16' if bf16 else 'fp32'}", "machine.activation_checkpointing=false"]
    recipe = load_recipe("paper", overrides=settings)
    ours = Stepper(VlmSft, recipe, Generated(), model, CachedTarget(model.manifest.target), bf16)
    if options.compile:
        compile_peer(model)

    warm_up = int(options.compile or device.type == "cuda")
    seconds = dict.fromkeys(["ours", *options.peer_tokens], 0.0)
    for step in range(warm_up + steps):
        examples = [
            model.processor.example(Generated()[step * batch + i], 0, {"wrists"}) for i in range(batch)
        ]
        batches = ours.batches(examples)
        start = clock(device)
        expected = ours(batches).read()["loss"]
        taken = {"ours": clock(device) - start}
        for size in options.peer_tokens:
            taken[size] = math.inf
            if seconds[size] == math.inf:
                continue
            try:
                batches = [peer_batch(model, group) for group in peer_groups(examples, size)]
                start = clock(device)
                loss = peer_step(ours, batches).item()
                taken[size] = clock(device) - start
            except torch.OutOfMemoryError:
                seconds[size] = math.inf
                model.zero_grad()
                continue
            if abs(loss / expected - 1) > (2e-3 if bf16 else 1e-5):
                sys.exit(f"The losses differ: ours is {expected} and the peer's {loss}.")
        row = "".join(f"{side:>6}: {time:<8.3f}" for side, time in taken.items())
        print(f"loss {expected:<9.5f} seconds, by the peer's tokens: {row}", flush=True)
        if step >= warm_up:
            seconds = {side: total + taken[side] for side, total in seconds.items()}
    best = min(options.peer_tokens, key=seconds.get)
    rates = {"stock": batch * steps / seconds[best], "ours": batch * steps / seconds["ours"]}
    ratio = seconds[best] / seconds["ours"]
    print(json.dumps({"ratio": ratio, "samples_per_second": rates, "peer_tokens": best}))


if __name__ == "__main__":
    main()
