"""Adds a loss term of your own to a supervised stage.

    python examples/extend_loss.py runs/my-loss [DATASET ...]

With no dataset it records a few Meta-World episodes. In a recipe file, run from this folder, the same term is

    [vlm_sft.losses.sharp]
    function = "extend_loss:low_entropy"
    weight = 0.1
"""

import sys
from pathlib import Path

from thinkworld_trainer import load_recipe, train


def low_entropy(model, batch, output):
    """The entropy of the VLM's predictions over each CoD, which this term pushes down.

    Args:
        model: The `ThinkWorld` that is being trained.
        batch: One micro-batch, on the model's device.
        output: `model(batch)`: the prompts' KV cache, and the hidden states of the assistant's turns.

    Returns:
        A scalar, the mean over the batch's samples. The trainer weights it by the micro-batch's size, so that the
        result does not depend on how a step is split.
    """
    if output.hidden is None:  # No sample has a CoD or a future.
        return batch.actions.new_zeros(())
    # The hidden state before each supervised token is the one that predicts it.
    predicts = batch.turns.supervised[:, :, 1:]
    log_probs = model.next_log_probs(output.hidden[:, :, :-1])
    entropy = -(log_probs.exp() * log_probs).sum(-1)
    per_sample = (entropy * predicts).sum(-1) / predicts.sum(-1).clamp(min=1)
    return per_sample.mean()


def main(out, *datasets):
    settings = {
        "vlm_sft.losses.sharp": {"function": low_entropy, "weight": 0.1},
        "action_sft.steps": 0,
        "rl.steps": 0,
        "post_train.steps": 0,
        "report.samples": 0,
    }
    train(load_recipe("smoke", datasets, settings), out)
    print(f"The term is logged as sharp_loss in {Path(out, 'metrics.jsonl')}.")


if __name__ == "__main__":
    main(*sys.argv[1:] or ["runs/my-loss"])
