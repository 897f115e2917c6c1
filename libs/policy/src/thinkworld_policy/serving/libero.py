"""Where vla-eval's LIBERO benchmarks differ from LIBERO's datasets."""

import numpy as np
from numpy.typing import NDArray

from thinkworld_episodes import Embodiment

_POSE = ("x", "y", "z", "rx", "ry", "rz")


def is_libero(embodiment: Embodiment) -> bool:
    """Tells whether an embodiment has the channels of the `libero` preset."""
    return embodiment.state_names == (*_POSE, "left_finger", "right_finger") and embodiment.action_names in (
        (*_POSE, "gripper"),
        (*_POSE, "gripper_open"),
    )


def has_other_gripper(embodiment: Embodiment) -> bool:
    """Tells whether the `libero` preset found the recorded gripper to differ from the simulator's."""
    return embodiment.action_names in ((*_POSE, "gripper_open"), (*_POSE, "gripper_unknown"))


def dataset_state(state: NDArray[np.floating]) -> NDArray[np.floating]:
    """Rewrites a state's rotation vector as the datasets record the same rotation.

    The hand points down, half a turn about x. The datasets let rx pass through +pi. vla-eval's LIBERO-Pro has
    no setting for that, and jumps to -pi.
    """
    state = state.copy()
    if state[3] < 0:
        state[3:6] *= 1 - 2 * np.pi / np.linalg.norm(state[3:6])
    return state


def simulator_actions(actions: NDArray[np.float32], embodiment: Embodiment) -> NDArray[np.float32]:
    """Converts `[steps, 7]` actions to the simulator's gripper, which is -1 open and +1 closed."""
    actions = actions.copy()
    if embodiment.action_names[-1] == "gripper_open":
        actions[:, -1] = 1 - 2 * actions[:, -1]
    return actions
