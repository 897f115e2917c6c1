"""Times the four libraries' imports, and their public functions on a small and a ten times larger input.

    python benchmarks/libraries.py [--only LIBRARY]

Figures are CPU time on one thread, as the best of up to five calls after a first. A growth of 10 is linear.
There is no peer here, so the last line gives the worst growth instead of a ratio.
"""

import os

os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"

import argparse
import json
import resource
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

import action_expert as ae
import cod_rl as rl
import future_imagination as fi
import motion_tokenizer as mt

Calls = dict[str, Callable[[], object]]


def tokenizer_calls(scale: int, folder: Path) -> Calls:
    random, tokenizer = np.random.default_rng(scale), mt.MotionTokenizer.default()
    windows = random.normal(0, 0.001, (700 * scale, 20, 12)).cumsum(axis=1)
    long = random.normal(0, 0.0005, (20, 40 * scale, 6)).cumsum(axis=1)
    poses = random.normal(0, 0.002, (7000 * scale, 2, 7)) + np.eye(7)[6]
    ids, long_ids = tokenizer.encode(windows), tokenizer.encode(long)
    shape = {"steps": long.shape[1], "channels": 6}
    return {
        "fit, 70 windows": lambda: mt.MotionTokenizer.fit(
            windows[: 70 * scale], kind="wrist", vocab_size=512
        ),
        "fit, vocabulary of 150": lambda: mt.MotionTokenizer.fit(
            windows[:200, :8, :6], kind="wrist", vocab_size=150 * scale
        ),
        "encode, 700 windows": lambda: tokenizer.encode(windows),
        "decode, 700 windows": lambda: tokenizer.decode(ids, steps=20, channels=12),
        "encode, 40 steps": lambda: tokenizer.encode(long),
        "decode, 40 steps": lambda: tokenizer.decode(long_ids, **shape),
        "is_valid, 40 steps": lambda: tokenizer.is_valid(long_ids[0], **shape),
        "allowed_next, 40 steps": lambda: tokenizer.allowed_next(long_ids[0], **shape),
        "wrist_deltas, 7,000 poses": lambda: mt.wrist_deltas(poses, mt.actor_frame([1, 1, 0], [0, 0, 1])),
        "path_errors, 700 windows": lambda: mt.path_errors(windows, windows),
        "save and load (one size)": lambda: save_and_load(tokenizer, folder),
    }


def imagination_calls(scale: int, folder: Path) -> Calls:
    predicted, future, current = torch.randn(3, 2 * scale, 196, 384)
    wide = torch.randn(2, 196, 128 * scale)
    sizes = {"input_width": 256, "width": 128, "heads": 4, "feature_width": 384}
    head, states = fi.FutureHead(fi.ImaginationConfig(layers=2, **sizes)), torch.randn(2 * scale, 64, 256)
    deep = fi.FutureHead(fi.ImaginationConfig(layers=2 * scale, **sizes))
    dino = {"model_type": "dinov2", "hidden_size": 192, "num_hidden_layers": 1}
    target = fi.DinoTarget(fi.TargetConfig(random_init=dino))
    deep_target = fi.DinoTarget(fi.TargetConfig(random_init=dino | {"num_hidden_layers": scale}))
    frames = torch.randint(256, (2 * scale, 3, 480, 640), dtype=torch.uint8)
    return {
        "future_loss and backward, 2 maps": lambda: fi.future_loss(leaf(predicted), future).backward(),
        "feature_metrics, 2 maps": lambda: fi.feature_metrics(predicted, future, current),
        "pca_colors, 4 maps": lambda: fi.pca_colors(predicted, future),
        "pca_colors, width 128": lambda: fi.pca_colors(wide),
        "FutureHead and backward, batch 2": lambda: head(states).sum().backward(),
        "DinoTarget, 2 frames": lambda: target(frames),
        "save and load a head, 2 layers": lambda: save_and_load(deep, folder),
        "save and load a target, 1 layer": lambda: save_and_load(deep_target, folder),
    }


def expert_calls(scale: int, folder: Path) -> Calls:
    sizes = {"width": 128, "heads": 4, "mlp_width": 256, "context_width": 96}
    expert = ae.ActionExpert(ae.ExpertConfig(blocks=3, **sizes))
    deep = ae.ActionExpert(ae.ExpertConfig(blocks=3 * scale, **sizes))
    context, long = torch.randn(2, 3, 2 * scale, 150, 96), torch.randn(2, 3, 2, 150 * scale, 96)
    chunk = torch.randn(2 * scale, 20, 32)
    mask = torch.ones_like(chunk, dtype=torch.bool)
    sampler = ae.GraphedSampler(expert, layers=3, tokens=150, batch=2 * scale, steps=20)
    return {
        "ActionExpert, 3 blocks": lambda: ae.ActionExpert(deep.config),
        "draw, batch 2": lambda: expert.draw(range(2 * scale)),
        "loss and backward, batch 2": lambda: expert.loss(*context, chunk, mask).backward(),
        "loss and backward, 150 tokens": lambda: expert.loss(*long, chunk[:2], mask[:2]).backward(),
        "loss and backward, 3 blocks": lambda: deep.loss(*context[:, :, :2], chunk[:2], mask[:2]).backward(),
        "sample, batch 2": lambda: expert.sample(*context, chunk),
        "sample, 150 tokens": lambda: expert.sample(*long, chunk[:2]),
        "GraphedSampler, batch 2": lambda: sampler(*context, chunk),
        "continuation, batch 2": lambda: ae.continuation(chunk, 3, steps=20),
        "save, load and for_inference, 3 blocks": lambda: save_and_load(deep, folder).for_inference(),
    }


def rl_calls(scale: int, folder: Path) -> Calls:
    imagined, (future, current) = torch.randn(3 * scale, 4, 196, 768), torch.randn(2, 3 * scale, 196, 768)
    rewards, log_probs = torch.rand(300 * scale, 4), -torch.rand(300 * scale, 4, 50)
    mask = log_probs < -0.1
    return {
        "world_reward, 3 prompts": lambda: rl.world_reward(imagined, future, current),
        "motion_weights, 3 prompts": lambda: rl.motion_weights(future, current),
        "penalize_malformed, 300 prompts": lambda: rl.penalize_malformed(rewards, mask[..., 0]),
        "advantages, 300 prompts": lambda: rl.advantages(rewards),
        "grpo_loss and backward, 300 prompts": lambda: rl.grpo_loss(
            leaf(log_probs), log_probs, log_probs, rewards, mask
        ).loss.backward(),
    }


LIBRARIES = {
    "motion_tokenizer": tokenizer_calls,
    "future_imagination": imagination_calls,
    "action_expert": expert_calls,
    "cod_rl": rl_calls,
}
# What a new process does first, since that may import more.
STARTS = {
    "motion_tokenizer": ["MotionTokenizer.default().encode([[0.0] * 6])"],
    "future_imagination": [
        "FutureHead(ImaginationConfig(width=16, layers=1)).save_pretrained('.'); FutureHead.from_pretrained('.')"
    ],
    "action_expert": [
        "ActionExpert(ExpertConfig(width=16, blocks=1)).save_pretrained('.'); ActionExpert.from_pretrained('.')"
    ],
    "cod_rl": [],
}


def leaf(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().requires_grad_()


def save_and_load(thing, folder: Path):
    thing.save_pretrained(folder / type(thing).__name__)
    return type(thing).from_pretrained(folder / type(thing).__name__)


def seconds(call: Callable[[], object]) -> float:
    call()
    times: list[float] = []
    while len(times) < 5 and sum(times) < 0.2:
        start = time.process_time()
        call()
        times.append(time.process_time() - start)
    return min(times)


def process_seconds(code: str) -> float:
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    with TemporaryDirectory() as folder:
        subprocess.run([sys.executable, "-c", code], cwd=folder, check=True)
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--only", choices=LIBRARIES)
    parser.add_argument(
        "--toy", action="store_true", help="makes each small call once, to check that it runs"
    )
    options = parser.parse_args()
    libraries = [options.only] if options.only else list(LIBRARIES)
    growth = {}
    with TemporaryDirectory() as name:
        folder = Path(name)
        if options.toy:
            for library in libraries:
                for job, call in LIBRARIES[library](1, folder).items():
                    call()
                    print(f"{library}: {job}")
            return
        print(f"{'import torch':44}{1000 * process_seconds('import torch'):10.0f} ms")
        for library in libraries:
            print(f"\n{library:44}{'small, ms':>10}{'large, ms':>11}{'growth':>8}")
            small, large = (LIBRARIES[library](scale, folder) for scale in (1, 10))
            for job in small:
                first, second = seconds(small[job]), seconds(large[job])
                growth[f"{library}: {job}"] = second / first
                print(f"{job:44}{1000 * first:10.2f}{1000 * second:11.2f}{second / first:8.1f}")
            for job, code in zip(("import", "import and first use"), ["", *STARTS[library]], strict=False):
                print(f"{job:44}{1000 * process_seconds(f'from {library} import *; {code}'):10.0f}")
    worst = max(growth, key=growth.__getitem__)
    print(json.dumps({"worst_growth": round(growth[worst], 1), "job": worst}))


if __name__ == "__main__":
    main()
