"""cod-rl on a toy token policy, which learns where each prompt leads from images alone.

A walker starts half-way along a corridor. The policy emits three moves, a fixed world model draws where they
would end, and the reward compares that image with the observed one. No move is ever labelled.
"""

import copy

import torch
from torch import Tensor, nn
from torch.distributions import Categorical

from cod_rl import Candidates, world_grpo_loss

MOVES = 3  # Tokens 0, 1 and 2 step left, stay and step right.
CELLS = 2 * MOVES + 1


def render(cell: Tensor) -> Tensor:
    """[...] -> [..., CELLS patches, 2 features]: a blurred walker on a plain background."""
    walker = (-((torch.arange(CELLS) - cell[..., None]) ** 2) / 8).exp()
    return torch.stack([walker, 1 - walker], dim=-1)


class Walker(nn.Module):
    """`sample` and `log_probs` are all that the TokenPolicy protocol asks for. A prompt is a goal's id."""

    def __init__(self) -> None:
        super().__init__()
        self.logits = nn.Parameter(torch.zeros(CELLS, MOVES, 3))

    def sample(self, prompts: Tensor, group_size: int) -> Candidates:
        moves = Categorical(logits=self.logits[prompts, None].expand(-1, group_size, -1, -1))
        tokens = moves.sample()
        return Candidates(
            tokens=tokens,
            mask=torch.ones_like(tokens, dtype=torch.bool),
            log_probs=moves.log_prob(tokens),
            well_formed=torch.ones(tokens.shape[:2], dtype=torch.bool),
            imagined=render(tokens.sum(dim=-1)),
        )

    def log_probs(self, prompts: Tensor, candidates: Candidates) -> Tensor:
        return Categorical(logits=self.logits[prompts, None]).log_prob(candidates.tokens)


def success(policy: Walker) -> float:
    goals = torch.arange(CELLS)
    return (policy.sample(goals, 200).tokens.sum(dim=-1) == goals[:, None]).float().mean().item()


def main(updates: int = 60) -> tuple[float, float]:
    """Returns the share of walks that end at their goal, before and after."""
    torch.manual_seed(0)
    policy = Walker()
    reference = copy.deepcopy(policy)
    before = success(policy)

    prompts = torch.arange(CELLS).repeat(4)
    future, current = render(prompts), render(torch.full_like(prompts, MOVES))
    optimizer = torch.optim.Adam(policy.parameters(), lr=0.1)
    for update in range(updates):
        loss, metrics = world_grpo_loss(policy, reference, prompts, future, current)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if update % 20 == 0:
            print(f"update {update:2}: reward {metrics['reward']:.3f}, KL {metrics['kl']:.3f}")

    after = success(policy)
    print(f"walks that end at their goal: {before:.0%} -> {after:.0%}")
    return before, after


if __name__ == "__main__":
    main()
