"""Trains RL with a reward of your own.

    python examples/extend_reward.py runs/my-reward [DATASET ...]

With no dataset it records a few Meta-World episodes. From this folder, the command line does the same with
`thinkworld train smoke --set rl.reward=extend_reward:change_direction`.
"""

import sys
from pathlib import Path

import torch
from torch.nn import functional as F

from thinkworld_trainer import load_recipe, train


def change_direction(imagined, future, current):
    """Rewards imagining that the scene changes in the way that it really did.

    The world reward compares features, so a candidate that imagines no motion still scores well where little
    moves. This one compares the changes in the features.

    Args:
        imagined: `[prompts, candidates, patches, features]`, the future that follows each sampled CoD.
        future: `[prompts, patches, features]`, the DINO features of the frame one second later.
        current: The same for the current frame.

    Returns:
        `[prompts, candidates]`, from -1 to 1. Only the differences among a prompt's candidates matter.
    """
    imagined, future, current = (F.normalize(x, dim=-1) for x in (imagined, future, current))
    imagined_change = (imagined - current[:, None]).flatten(2)
    real_change = (future - current).flatten(1)
    return torch.cosine_similarity(imagined_change, real_change[:, None], dim=-1)


def main(out, *datasets):
    settings = {
        "rl.reward": change_direction,
        "action_sft.steps": 0,
        "post_train.steps": 0,
        "report.samples": 0,
    }
    results = train(load_recipe("smoke", datasets, settings), out)
    print(
        f"RL took {results['stages']['rl']['steps']} steps. Its rewards are in {Path(out, 'metrics.jsonl')}."
    )


if __name__ == "__main__":
    main(*sys.argv[1:] or ["runs/my-reward"])
