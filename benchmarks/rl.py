"""A whole RL step beside TRL's GRPOTrainer: the same Qwen3-VL, K = 4, about 1,000 prompt tokens, KL on.

    pip install --no-deps --target PEER trl datasets   # and whichever of their dependencies are missing
    python benchmarks/rl.py --peer PEER

TRL takes no video, so the prompt is five 480 x 640 images. Each side prepares its images, samples 32 tokens
for each candidate, runs the reference, and updates the language model. Our step also imagines each candidate's
future and encodes two frames with DINO; TRL is given its rewards for nothing. Neither replays, recomputes
activations or compiles, and both freeze the vision tower. Without `--peer` only our side runs, and `ratio` is null.
"""

import gc
import json
import statistics
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from paper_model import (
    COD_TOKENS,
    Generated,
    arguments,
    clock,
    describe,
    paper_model,
    picture,
    sample,
    smaller_parts,
    stock_inputs,
    talk_motion,
    write_backbone,
)
from PIL import Image
from stepping import Stepper, dino_target
from transformers import AutoProcessor, TrainerCallback

from thinkworld_policy import Example, ThinkWorld, collate, to_device
from thinkworld_policy.model.generation import generate
from thinkworld_policy.processing.batch import Turn
from thinkworld_trainer import load_recipe
from thinkworld_trainer.stages import Rl

K, VIEWS = 4, 5


def five_views(seed: int):
    rng = np.random.default_rng(seed)
    one = sample("egoverse", 0, rng)
    images = {f"view_{i}": picture(rng, (480, 640)) for i in range(VIEWS)}
    body = one.embodiment.model_copy(update={"cameras": tuple(images)})
    return replace(one, embodiment=body, observation=replace(one.observation, images=images))


@torch.no_grad()
def disagreement(model: ThinkWorld, example: Example) -> float:
    """Between our sampler's log-probabilities and those of the stock model, which is what TRL runs."""
    batch = to_device(collate([example], 32), model.device)
    candidates = generate(
        model, model.prefill(batch.prompts), torch.rand(1, K, COD_TOKENS, device=model.device)
    )
    said = candidates.tokens[0, -1]
    turn = Turn([model.processor.vocabulary.think, *said[:-1].tolist()])
    with model.autocast():
        logits = model.backbone.vlm(
            **stock_inputs(model, [replace(example, turn=turn)]), logits_to_keep=len(said)
        ).logits
    return float(
        (logits[0].float().log_softmax(-1).gather(1, said[:, None])[:, 0] - candidates.log_probs[0, -1])
        .abs()
        .max()
    )


def trl_seconds(
    folder: Path, text: str, prompts: int, steps: int, device: torch.device, bf16: bool
) -> list[float]:
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    processor = AutoProcessor.from_pretrained(folder)
    processor.image_processor.size = type(processor.image_processor.size)(
        shortest_edge=4096, longest_edge=200_704
    )
    views = [
        [Image.fromarray(image) for image in five_views(i).observation.images.values()]
        for i in range(prompts * steps)
    ]
    rows = Dataset.from_dict({"index": range(len(views))}).with_transform(
        lambda batch: {
            "prompt": [[{"role": "user", "content": text}] for _ in batch["index"]],
            "images": [views[i] for i in batch["index"]],
        }
    )
    times = []

    class Timer(TrainerCallback):
        def on_step_begin(self, *_: object, **__: object) -> None:
            times.append(-clock(device))

        def on_step_end(self, *_: object, **__: object) -> None:
            times[-1] += clock(device)

    config = GRPOConfig(
        output_dir=str(folder / "trl"),
        per_device_train_batch_size=prompts * K,
        num_generations=K,
        max_completion_length=COD_TOKENS,
        generation_kwargs={"suppress_tokens": sorted(processor.tokenizer.added_tokens_decoder)},
        beta=0.04,
        epsilon_high=0.28,
        loss_type="grpo",
        max_steps=steps,
        bf16=bf16,
        use_cpu=device.type == "cpu",
        gradient_checkpointing=False,
        model_init_kwargs={"dtype": "float32"},
        report_to="none",
        save_strategy="no",
        logging_strategy="no",
        disable_tqdm=True,
    )

    def reward(completions: list, **_: object) -> list[float]:
        return [float(i % K) for i in range(len(completions))]

    trainer = GRPOTrainer(str(folder), reward, config, rows, processing_class=processor, callbacks=[Timer()])
    trainer.model.model.visual.requires_grad_(False)
    trainer.train()
    return times


def main() -> None:
    parser = arguments(__doc__, shrink=4)
    parser.add_argument("--peer", help="a folder that holds the trl and datasets packages")
    parser.add_argument("--prompts", type=int, help="in a step; 2 on a GPU, 1 on a CPU")
    options = parser.parse_args()
    device, bf16 = options.device, options.dtype == "bfloat16"
    prompts, steps = (options.prompts or 2, 4) if device.type == "cuda" else (options.prompts or 1, 2)
    print(f"{describe(device)}, {options.dtype}, widths and depths divided by {options.shrink}", flush=True)
    scratch = tempfile.TemporaryDirectory()
    folder = write_backbone(options.backbone, Path(scratch.name), options.shrink)
    model = paper_model(folder, device, **smaller_parts(options.shrink))
    if options.peer:
        model.backbone.vlm.save_pretrained(folder)
    talk_motion(model)

    settings = [f"rl.batch={prompts}", f"rl.max_cod_tokens={COD_TOKENS}", "machine.compile=false"]
    settings += [f"machine.precision={'bf16' if bf16 else 'fp32'}", "machine.activation_checkpointing=false"]
    recipe = load_recipe("paper", overrides=settings)
    ours = Stepper(Rl, recipe, Generated(), model, dino_target(model, bf16), bf16, rate=1)
    example = model.processor.example(five_views(0), 0, {"future", "current"})
    gap = disagreement(model, example)
    print(
        f"{len(example.prompt.ids)} prompt tokens; log-probabilities differ from stock by {gap:.1e}",
        flush=True,
    )
    if gap > (0.1 if bf16 else 1e-4):
        sys.exit("The results differ.")

    seconds: dict[str, list[float]] = {"ours": []}
    for step in range(steps):
        samples = [five_views(step * prompts + i) for i in range(prompts)]
        start = clock(device)
        examples = [model.processor.example(one, i, {"future", "current"}) for i, one in enumerate(samples)]
        ours(ours.batches(examples)).read()
        seconds["ours"].append(clock(device) - start)
    if options.peer:
        whole = model.processor.vocabulary.tokenizer.decode(
            example.prompt.ids.tolist(), skip_special_tokens=False
        )
        text = whole.rpartition("<|vision_end|>")[2].partition("<|im_end|>")[0]
        del model, ours
        gc.collect()
        sys.path.append(options.peer)
        seconds["TRL"] = trl_seconds(folder, text, prompts, steps, device, bf16)

    # The first step warms up.
    medians = {name: statistics.median(times[1:]) for name, times in seconds.items()}
    for name, median in medians.items():
        print(f"{name:8}{median:10.3f} s for a step of {prompts} prompts")
    print(
        json.dumps({"ratio": medians["TRL"] / medians["ours"] if options.peer else None, "seconds": medians})
    )


if __name__ == "__main__":
    main()
