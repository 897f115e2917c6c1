"""The CoD and the imagined future for one live observation. Acting needs neither."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from thinkworld_episodes import Embodiment, InputError
from thinkworld_policy.model.generation import think
from thinkworld_policy.model.vla import ThinkWorld
from thinkworld_policy.processing.batch import collate_prompts, to_device
from thinkworld_policy.processing.prompt import Prompt

MAX_COD_TOKENS = 256


@dataclass(frozen=True)
class Plan:
    """What the model expects to happen over the next horizon."""

    tokens: tuple[int, ...]
    """The CoD, as the motion tokenizer's ids."""
    wrist_deltas: NDArray[np.float64] | None
    """`[steps, hands, 6]`: each step's translation in metres and rotation vector in radians, in the robot's base
    frame. None if the CoD is malformed."""
    features: NDArray[np.float32]
    """`[patches, features]`: the imagined DINO features of the main view, one horizon later."""

    @property
    def wrist_path(self) -> NDArray[np.float64] | None:
        """`[steps + 1, hands, 3]`: in metres from where each wrist is now. None if the CoD is malformed."""
        if self.wrist_deltas is None:
            return None
        return np.pad(self.wrist_deltas[..., :3], ((1, 0), (0, 0), (0, 0))).cumsum(axis=0)


@torch.no_grad()
def plan(model: ThinkWorld, prompt: Prompt, embodiment: Embodiment, seed: int) -> Plan:
    """Samples one CoD after the prompt at temperature 1, as RL does, and imagines the future after it."""
    prompts = collate_prompts([prompt], [[image.pixels() for image in prompt.images]])
    steps, channels = embodiment.steps, 6 * embodiment.hands
    uniforms = np.random.default_rng(seed).random((1, 1, MAX_COD_TOKENS), dtype=np.float32)
    cache = model.prefill(to_device(prompts, model.device))
    thoughts = think(model, cache, [(steps, channels)], torch.from_numpy(uniforms).to(model.device))

    features = thoughts.imagined[0, 0].float().cpu().numpy()
    if not np.isfinite(features).all():
        raise InputError("The model imagined NaN or infinity: its checkpoint is damaged or diverged.")
    motions = model.processor.vocabulary.motions
    sampled = thoughts.tokens[thoughts.mask].tolist()
    tokens = tuple(token - motions.start for token in sampled if token in motions)
    if thoughts.cods[0][0] is None:
        return Plan(tokens, None, features)
    deltas = model.processor.motion_tokenizer.decode([tokens], steps=steps, channels=channels)
    return Plan(tokens, deltas.reshape(steps, embodiment.hands, 6), features)
