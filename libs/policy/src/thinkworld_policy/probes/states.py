"""The paper's Figure 5: the `</think>` state, which sums up a CoD, beside the direction of the motion."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from thinkworld_episodes import InputError, Sample
from thinkworld_policy.model.vla import ThinkWorld
from thinkworld_policy.probes.cods import Cods, cods_for, require_thinking
from thinkworld_policy.probes.prefilling import BATCH

DIRECTIONS = ("+x", "+y", "-x", "-y", "still", "unlabelled")
"""In a robot's base frame. For a person +x is ahead and +y is to the left."""
_STILL_METRES = 0.005
_FEWEST = 4


class ThoughtStates(NamedTuple):
    states: NDArray[np.float32]
    """`[samples, width]`."""
    directions: list[str]
    """The direction of the measured horizontal motion of the hand that went furthest. Under 5 mm is `still`."""
    embodiments: list[str]

    def tsne(self, seed: int = 0) -> NDArray[np.float32]:
        """Embeds the states in two dimensions, as `[samples, 2]`. It needs scikit-learn."""
        from sklearn.manifold import TSNE

        if len(np.unique(self.states, axis=0)) < _FEWEST:
            raise InputError(f"t-SNE needs {_FEWEST} or more different states: give more samples.")
        perplexity = min(30, (len(self.states) - 1) / 3)
        return TSNE(perplexity=perplexity, max_iter=500, random_state=seed).fit_transform(self.states)


def thought_states(
    model: ThinkWorld,
    samples: Sequence[Sample],
    *,
    cods: Sequence[Cods] | None = None,
    seed: int = 0,
    batch: int = BATCH,
) -> ThoughtStates:
    """Collects the hidden state of `</think>` after each generated CoD, which never sees the measured motion.

    Args:
        model: One that writes CoDs.
        samples: Those without wrist poses get the direction `unlabelled`.
        cods: `write_cods` of these samples. By default they are sampled with `seed`.
        batch: How many samples run at once.
    """
    require_thinking(model)
    cods = cods_for(model, samples, cods, seed, batch)
    states = np.array([own.state for own in cods], dtype=np.float32).reshape(-1, model.backbone.width)
    embodiments = [own.embodiment.name for own in cods if own.embodiment]
    return ThoughtStates(states, [_direction(own.motion) for own in cods], embodiments)


def _direction(motion: NDArray[np.floating] | None) -> str:
    if motion is None:
        return "unlabelled"
    x, y = max(motion.sum(0).reshape(-1, 6)[:, :2], key=lambda way: float(np.hypot(*way)))
    return "still" if np.hypot(x, y) < _STILL_METRES else DIRECTIONS[np.argmax([x, y, -x, -y])]
