"""The action expert on another transformer's KV cache: a frozen GPT-2 reads a command, and the expert draws it.

The GPT-2 is tiny and untrained, so nothing is downloaded. Any model that returns a cache works the same way.
"""

import torch
from torch import Tensor
from transformers import GPT2Config, GPT2Model

from action_expert import ActionExpert, ExpertConfig

MOVES = {"go left": (-1.0, 0.0), "go right": (1.0, 0.0), "go up": (0.0, 1.0), "go down": (0.0, -1.0)}
STEPS = 4


@torch.no_grad()
def read_commands() -> tuple[list[Tensor], list[Tensor], Tensor]:
    config = GPT2Config(vocab_size=256, n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
    commands = [torch.tensor(list(command.encode())) for command in MOVES]
    ids = torch.nn.utils.rnn.pad_sequence(commands, batch_first=True)
    _, cache = GPT2Model(config).eval()(ids, attention_mask=ids > 0, use_cache=True).to_tuple()
    return [layer.keys for layer in cache.layers], [layer.values for layer in cache.layers], ids > 0


def main(updates: int = 400) -> float:
    """Returns the mean error of the sampled actions."""
    torch.manual_seed(0)
    keys, values, context_mask = read_commands()

    # A straight line for each command, on 2 of the expert's 8 channels.
    actions = torch.zeros(len(MOVES), STEPS, 8)
    actions[..., :2] = torch.tensor(list(MOVES.values()))[:, None] * torch.linspace(0.25, 1, STEPS)[:, None]
    mask = (torch.arange(8) < 2).expand_as(actions)

    sizes = ExpertConfig(width=32, blocks=2, heads=2, mlp_width=64, action_width=8, context_width=32)
    expert = ActionExpert(sizes)
    optimizer = torch.optim.Adam(expert.parameters(), lr=1e-2, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, updates)
    for _ in range(updates):
        expert.loss(keys, values, actions, mask, context_mask).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()

    sampled = expert.for_inference().sample(keys, values, mask=mask, context_mask=context_mask)
    for command, (x, y) in zip(MOVES, sampled[:, -1, :2].tolist(), strict=True):
        print(f"{command:9} ends at ({x:+.2f}, {y:+.2f})")
    return (sampled - actions)[mask].abs().mean().item()


if __name__ == "__main__":
    main()
