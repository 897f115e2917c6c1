"""Future imagination as an auxiliary loss on a small CNN policy.

A bar lies across the image, and its colour says which way to push it. The policy predicts the push, and its
features must also predict the DINO features of the next frame.

The DINO here is tiny and untrained, so nothing is downloaded. For real scenes, use
`TargetConfig(model="facebook/dinov2-small", image_size=112)`.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from future_imagination import (
    DinoTarget,
    FutureHead,
    ImaginationConfig,
    TargetConfig,
    feature_metrics,
    future_loss,
)

ROWS, PATCH, WIDTH = 4, 4, 32
FUTURE_WEIGHT = 3.0


def draw(rows: Tensor, pushes: Tensor) -> Tensor:
    frames = torch.zeros(len(rows), 3, ROWS * PATCH, ROWS * PATCH, dtype=torch.uint8)
    for frame, row, push in zip(frames, rows, pushes, strict=True):
        frame[int(push > 0), row * PATCH : (row + 1) * PATCH] = 255
    return frames


def transitions() -> tuple[Tensor, Tensor, Tensor]:
    """Every (frame, push, next frame): red goes up, green goes down, and the image wraps around."""
    rows, pushes = torch.cartesian_prod(torch.arange(ROWS), torch.tensor([-1, 1])).T
    return draw(rows, pushes), pushes.float(), draw((rows + pushes) % ROWS, pushes)


class Policy(nn.Module):
    def __init__(self, head: FutureHead) -> None:
        super().__init__()
        self.cnn = nn.Sequential(
            nn.Conv2d(3, WIDTH, PATCH, stride=PATCH),
            nn.GELU(),
            nn.Conv2d(WIDTH, WIDTH, ROWS),
            nn.BatchNorm2d(WIDTH),
            nn.Flatten(),
        )
        self.act = nn.Linear(WIDTH, 1)
        self.head = head

    def forward(self, frames: Tensor) -> tuple[Tensor, Tensor]:
        scene = self.cnn(frames / 255)
        # A transformer would take the queries as extra tokens. A CNN has no sequence, so they are added.
        return self.act(scene)[:, 0], self.head(scene[:, None] + self.head.queries)


def main(updates: int = 400) -> dict[str, float]:
    """Returns the action error, and the cosine on moving patches of the imagination and of two baselines."""
    torch.manual_seed(0)
    dino = {"model_type": "dinov2", "hidden_size": 24, "num_hidden_layers": 1, "patch_size": PATCH}
    target = DinoTarget(TargetConfig(image_size=ROWS * PATCH, random_init=dino))
    sizes = ImaginationConfig(
        queries=2,
        input_width=WIDTH,
        width=WIDTH,
        layers=1,
        heads=2,
        patches=target.patches,
        feature_width=target.feature_width,
    )
    policy = Policy(FutureHead(sizes))

    frames, pushes, next_frames = transitions()
    current, future = target(frames), target(next_frames)
    optimizer = torch.optim.Adam(policy.parameters(), lr=5e-3, betas=(0.9, 0.95), fused=True)
    for _ in range(updates):
        actions, imagined = policy(frames)
        (F.mse_loss(actions, pushes) + FUTURE_WEIGHT * future_loss(imagined, future)).backward()
        optimizer.step()
        optimizer.zero_grad()

    actions, imagined = policy(frames)
    results = {"action error": F.l1_loss(actions, pushes).item()}
    for name, guess in {"imagined": imagined, "shuffled": imagined.roll(2, 0), "no change": current}.items():
        results[name] = feature_metrics(guess, future, current).motion_cosine.item()
    for name, value in results.items():
        print(f"{name:13}{value:.2f}")
    return results


if __name__ == "__main__":
    main()
