"""What augmentation and prompt building cost for one sample, after it is decoded, on one core.

    python benchmarks/prompts.py

Each sample has 16 history frames and a future frame. The peer is the paper's torchvision pipeline on every
frame followed by transformers' image processors; it builds no text, so it is given a head start.
"""

import json
import tempfile
from pathlib import Path

import numpy as np
import torch
from paper_model import (
    TABLE_4,
    arguments,
    clock,
    describe,
    paper_model,
    sample,
    smaller_parts,
    write_backbone,
)
from torchvision.transforms import v2
from transformers import AutoProcessor

from thinkworld_policy import AugmentationConfig, collate

REPEATS = 3


def main() -> None:
    options, cpu = arguments(__doc__, shrink=8).parse_args(), torch.device("cpu")
    print(describe(cpu))
    with tempfile.TemporaryDirectory() as folder:
        processor = paper_model(
            write_backbone(options.backbone, Path(folder), 8), cpu, **smaller_parts(8)
        ).processor
        stock = AutoProcessor.from_pretrained(folder)

    def peer(one, seed):
        torch.manual_seed(seed)
        transform = v2.Compose(
            [
                v2.RandomResizedCrop(one.future.shape[:2], scale=(0.95, 0.95)),
                v2.RandomRotation(5),
                v2.ColorJitter(0.2, 0.2, 0.2, 0.05),
                v2.RandomApply([v2.GaussianBlur(5, (0.1, 1.0))], p=0.2),
            ]
        )
        frames = [*one.observation.history, *one.observation.images.values(), one.future]
        frames = transform(torch.from_numpy(np.stack(frames)).permute(0, 3, 1, 2))
        stock.video_processor(
            frames[:16],
            size={"shortest_edge": 4096 * 16, "longest_edge": 50_176 * 16},
            do_sample_frames=False,
        )
        stock.image_processor(list(frames[16:-1]), size={"shortest_edge": 4096, "longest_edge": 200_704})

    sides = {
        "plain": lambda one, seed: collate([processor.example(one, seed)], 32),
        "augmented": lambda one, seed: collate(
            [processor.example(one, seed, augmentation=AugmentationConfig(wrist_dropout=0))], 32
        ),
        "peer": peer,
    }
    print(f"{'ms for a sample':16}" + "".join(f"{side:>12}" for side in sides))
    rows = {}
    names, repeats = (["bridge"], 1) if options.toy else (["yam", "droid", "bridge", "egoverse"], REPEATS)
    for name in names:
        one = sample(name, 16, np.random.default_rng(0))
        sides["plain"](one, 0)
        rows[name] = dict.fromkeys(sides, 0.0)
        for seed in range(repeats):
            for side, call in sides.items():
                start = clock(cpu)
                call(one, seed)
                rows[name][side] += 1000 * (clock(cpu) - start) / repeats
        print(
            f"{name:16}" + "".join(f"{ms:12.1f}" for ms in rows[name].values()),
            TABLE_4[name][2:4],
            flush=True,
        )
    print(json.dumps({"ratio": min(row["peer"] / row["augmented"] for row in rows.values()), "ms": rows}))


if __name__ == "__main__":
    main()
