"""The deployed policy: an observation in, a chunk of actions in the robot's own units out."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from thinkworld_episodes import Embodiment, Observation
from thinkworld_policy.batch import Prompts, collate_prompts, to_device
from thinkworld_policy.checkpoint import load_model
from thinkworld_policy.checks import checked
from thinkworld_policy.history import History
from thinkworld_policy.model import Manifest, ThinkWorld


class Policy:
    """Acts for one embodiment. It writes no CoD, imagines nothing and computes no logits."""

    def __init__(self, model: ThinkWorld, embodiment: str | None = None, *, seed: int = 0) -> None:
        self.model, self.seed = model, seed
        self.embodiment = _choose(model.manifest, embodiment)
        self.reset()

    @classmethod
    def from_pretrained(
        cls, source: str | Path, embodiment: str | None = None, *, device: str | None = None, seed: int = 0
    ) -> "Policy":
        """From a checkpoint folder or hub id. Name the embodiment if it was trained on several robots."""
        model = load_model(source, future_head=False)
        model.to(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        model.expert.for_inference()
        return cls(model, embodiment, seed=seed)

    def reset(self) -> None:
        """Begins an episode: forgets the history and restarts the noise."""
        self._history = History(self.embodiment, self.model.manifest.prompt.history_frames)
        self._rng = np.random.default_rng(self.seed)

    def prompts(self, observations: Sequence[Observation]) -> Prompts:
        prompts = [self.model.processor.prompt(observation, self.embodiment) for observation in observations]
        return collate_prompts(prompts, [[picture.pixels() for picture in p.pictures] for p in prompts])

    @torch.inference_mode()
    def infer(self, observation: Observation) -> NDArray[np.float32]:
        """`[steps, channels]` in native units, in the order of `embodiment.action_names`."""
        model, embodiment = self.model, self.embodiment
        observation = self._history.recall(checked(observation, embodiment))
        prompts = to_device(self.prompts([observation]), model.device)
        context = model.read(prompts)

        shape = (1, embodiment.steps, model.expert.config.action_width)
        noise = torch.from_numpy(self._rng.standard_normal(shape, dtype=np.float32)).to(model.device)
        mask = (torch.arange(shape[2], device=model.device) < len(embodiment.action_names)).expand(shape)
        chunk = model.expert.sample(context.keys, context.values, noise=noise, mask=mask)
        actions = chunk[0, :, : len(embodiment.action_names)].cpu().numpy()
        if not np.isfinite(actions).all():
            raise ValueError(
                "The model gave an action that is not finite: its checkpoint is damaged or diverged."
            )
        self._history.remember(observation)
        return (
            model.processor.scale(embodiment, "actions").denormalize(actions.clip(-1, 1)).astype(np.float32)
        )


def _choose(manifest: Manifest, name: str | None) -> Embodiment:
    robots = manifest.acts_for
    if not robots:
        raise ValueError(
            "This checkpoint's expert is untrained: run action_sft or post_train on robot data first."
        )
    if name is None and len(robots) == 1:
        name = robots[0]
    if name not in robots:
        raise ValueError(f"This checkpoint acts for {', '.join(robots)}: name one of them as the embodiment.")
    return manifest.embodiments[name]
