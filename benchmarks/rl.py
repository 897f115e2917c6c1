"""A whole RL step beside TRL's GRPOTrainer: the same Qwen3-VL, K = 4, about 1,000 prompt tokens, KL on.

    pip install --no-deps --target PEER trl datasets   # and whichever of their dependencies are missing
    python benchmarks/rl.py --peer PEER

TRL takes no video, so the prompt is five 480 x 640 pictures. Each side prepares its pictures, samples 32 tokens
for each candidate, runs the reference, and updates the language model. Our step also imagines each candidate's
future and encodes two frames with DINO; TRL is given its rewards for nothing. Neither replays.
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
from full_size import COD_TOKENS, talk_motion
from paper_model import (
    Generated,
    arguments,
    clock,
    describe,
    paper_model,
    picture,
    sample,
    smaller_parts,
    stock_inputs,
    write_backbone,
)
from PIL import Image
from transformers import AutoProcessor, TrainerCallback

from cod_rl import Candidates, world_grpo_loss
from thinkworld_policy import Example, ThinkWorld, collate, to_device
from thinkworld_policy.processing.batch import Turn
from thinkworld_trainer.features import Features
from thinkworld_trainer.loading import StepData
from thinkworld_trainer.loop import begin, take_step
from thinkworld_trainer.machine import Machine, MachineConfig
from thinkworld_trainer.recipe import Recipe
from thinkworld_trainer.stages.rl import CodPolicy, Rl, RlConfig, Seen

K, VIEWS = 4, 5


def five_views(seed: int):
    rng = np.random.default_rng(seed)
    one = sample("egoverse", 0, rng)
    images = {f"view_{i}": picture(rng, (480, 640)) for i in range(VIEWS)}
    body = one.embodiment.model_copy(update={"cameras": tuple(images)})
    return replace(one, embodiment=body, observation=replace(one.observation, images=images))


class Unshared:
    """Our policy with every candidate as a prompt of its own, encoded again for every pass."""

    def __init__(self, policy: CodPolicy) -> None:
        self.policy = policy

    def _seen(self, examples: list[Example]) -> Seen:
        copies = [replace(example, seed=K * example.seed + k) for example in examples for k in range(K)]
        batch = to_device(collate(copies, 32), self.policy.model.device)
        return Seen(batch, self.policy.model.encode_images(batch.prompts))

    def sample(self, examples: list[Example], group_size: int) -> Candidates:
        alone = self.policy.sample(self._encoden(examples), 1)
        return Candidates(**{name: value[:, 0].unflatten(0, (-1, K)) for name, value in vars(alone).items()})

    def log_probs(self, examples: list[Example], candidates: Candidates) -> torch.Tensor:
        alone = Candidates(**{name: value.flatten(0, 1)[:, None] for name, value in vars(candidates).items()})
        return self.policy.log_probs(self._encoden(examples), alone)[:, 0].unflatten(0, (-1, K))


@torch.no_grad()
def disagreement(model: ThinkWorld, example: Example) -> float:
    """Between our sampler's log-probabilities and those of the stock model, which is what TRL runs."""
    batch = to_device(collate([example], 32), model.device)
    candidates = CodPolicy(model, COD_TOKENS).sample(Seen(batch, model.encode_images(batch.prompts)), K)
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
    parser.add_argument("--peer", required=True, help="a folder that holds the trl and datasets packages")
    parser.add_argument("--prompts", type=int, help="in a step; 2 on a GPU, 1 on a CPU")
    options = parser.parse_args()
    sys.path.append(options.peer)
    device, bf16, recipe = options.device, options.dtype == "bfloat16", Recipe()
    prompts, steps = (options.prompts or 2, 4) if device.type == "cuda" else (options.prompts or 1, 2)
    print(f"{describe(device)}, {options.dtype}, widths and depths divided by {options.shrink}", flush=True)
    scratch = tempfile.TemporaryDirectory()
    folder = write_backbone(options.backbone, Path(scratch.name), options.shrink)
    model = paper_model(folder, device, **smaller_parts(options.shrink))
    model.backbone.vlm.save_pretrained(folder)
    talk_motion(model)

    machine = Machine(
        MachineConfig(precision="bf16" if bf16 else "fp32", activation_checkpointing=False), device
    )
    stage = Rl(
        RlConfig(batch=prompts, max_cod_tokens=COD_TOKENS), Generated(), recipe.augmentation, machine, seed=0
    )
    engine, features = begin(stage, model, recipe.optimizer), Features(model.manifest.target, machine)
    example = model.processor.example(five_views(0), 0, {"future", "current"})
    gap = disagreement(model, example)
    print(
        f"{len(example.prompt.ids)} prompt tokens; log-probabilities differ from stock by at most {gap:.1e}",
        flush=True,
    )
    if gap > (0.1 if bf16 else 1e-4):
        sys.exit("the results differ")

    def shared(examples: list[Example]) -> None:
        take_step(stage, model, features, StepData({"main": [collate(examples, 32)]}), engine, rate=1)

    def unshared(examples: list[Example]) -> None:
        policy, reference = Unshared(CodPolicy(model, COD_TOKENS)), Unshared(stage._reference)
        observed = [
            features([getattr(example, which) for example in examples]) for which in ("future", "current")
        ]
        world_grpo_loss(policy, reference, examples, *observed).loss.backward()
        engine.step(rate=1)

    seconds: dict[str, list[float]] = {"ours": [], "ours, nothing shared": []}
    for step in range(steps):
        samples = [five_views(step * prompts + i) for i in range(prompts)]
        for name, take in zip(seconds, (shared, unshared), strict=True):
            start = clock(device)
            take([model.processor.example(one, i, {"future", "current"}) for i, one in enumerate(samples)])
            seconds[name].append(clock(device) - start)
    spoken = model.processor.vocabulary.tokenizer.decode(
        example.prompt.ids.tolist(), skip_special_tokens=False
    )
    text = spoken.rpartition("<|vision_end|>")[2].partition("<|im_end|>")[0]
    model = engine = features = stage = None
    gc.collect()
    seconds["TRL"] = trl_seconds(folder, text, prompts, steps, device, bf16)

    medians = {
        name: statistics.median(times[1:]) for name, times in seconds.items()
    }  # The first step warms up.
    for name, median in medians.items():
        print(f"{name:24}{median:10.3f} s for a step of {prompts} prompts")
    ratios = {"ratio": medians["TRL"], "sharing_ratio": medians["ours, nothing shared"]}
    print(json.dumps({name: time / medians["ours"] for name, time in ratios.items()} | {"seconds": medians}))


if __name__ == "__main__":
    main()
