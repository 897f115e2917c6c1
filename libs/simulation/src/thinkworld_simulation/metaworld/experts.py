"""Scripted experts, which know where the objects and the goal are."""

import warnings

import numpy as np
from metaworld.policies import ENV_POLICY_MAP
from numpy.typing import NDArray


def expert_action(task: str, observation: NDArray[np.float64]) -> NDArray[np.float32]:
    """Returns the action of `task`'s expert, `[4]` from -1 to 1, for Meta-World's observation, `[39]`."""
    action: NDArray[np.floating]
    if task == "bin-picking":
        action = _pick_from_bin(observation)
    else:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Constant.s. may be too high")
            # Some experts write into their argument.
            action = ENV_POLICY_MAP[f"{task}-v3"]().get_action(observation.copy())  # type: ignore[abstract]
    return np.clip(action, -1, 1).astype(np.float32)


def _pick_from_bin(observation: NDArray[np.float64]) -> NDArray[np.float64]:
    """Lifts only once the fingers have closed.

    Meta-World's expert lifts as soon as it is level with the cube. At 20 Hz it then overshoots, opens its
    fingers and starts again, in most scenes for ever.
    """
    hand, opening, cube, goal = observation[:3], observation[3], observation[4:7], observation[-3:]
    # Nearer to the bin's wall, an open finger would land outside it.
    grasp = np.array([cube[0], np.clip(cube[1], 0.675, 0.725), cube[2] + 0.03])
    above_cube = np.linalg.norm(hand[:2] - grasp[:2]) < 0.025
    at_cube = above_cube and hand[2] - grasp[2] < 0.025
    if not above_cube:
        target = np.append(grasp[:2], 0.18)
    elif not at_cube or opening > 0.6:
        target = grasp
    elif np.linalg.norm(hand[:2] - goal[:2]) < 0.04:
        target = np.append(goal[:2], 0.04)
    elif hand[2] < 0.13:
        target = np.append(hand[:2], 0.2)
    else:
        target = np.append(goal[:2], 0.18)
    return np.append(10 * (target - hand), 0.6 if at_cube else -1)
