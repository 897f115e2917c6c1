"""Works out what each action channel commands, from the channels' names and values."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from thinkworld_episodes.sampling.scale import ActionChannel
from thinkworld_episodes.sampling.units import is_gripper, name_words
from thinkworld_episodes.types import Embodiment

Values = NDArray[np.float64]

DELTA_WORD = re.compile(r"delta|vel|velocity|velocities|speed|twist|[dvw]r?[xyz]|d(roll|pitch|yaw|q\d*)")
DELTA_CONTROL = re.compile(r"delta|velocit|relative|twist", re.IGNORECASE)
# Words that tell a command from a measurement, and not one joint from another.
ROLE_WORDS = frozenset(
    {"action", "actions", "cmd", "command", "target", "goal", "leader"}
    | {"observation", "obs", "state", "follower", "pos", "position", "positions"}
)
# A target follows its state if their RMS difference is below this share of the target's standard deviation.
FOLLOWS_BY_NAME, FOLLOWS_BY_VALUE = 0.75, 0.5
# On a robot known to take positions, a named pair may differ by this share of the range that it is judged by.
SAME_UNIT = 0.3
# A delta correlates at least this well with the change of some state channel.
DRIVES = 0.5
# A value this share of the range from one of its ends is at that end.
NEAR_END = 0.05
# A command with this share of its values at the ends is a switch, such as "open" and "closed".
SWITCH = 0.9


class Frames(NamedTuple):
    """Rows of states and actions, `[rows, channels]`."""

    state: Values
    actions: Values
    state_change: Values
    """Over the next few frames."""


class _Evidence(NamedTuple):
    mean: Values
    spread: Values
    at_ends: Values
    """These three are of each action channel."""
    distance: Values
    """`[action channels, state channels]`: the RMS difference."""
    drive: Values
    """`[action channels]`: the greatest correlation with the change of a state channel."""


def action_channels(
    embodiment: Embodiment, blocks: Iterable[Frames], low: Values, high: Values
) -> tuple[ActionChannel, ...]:
    """Classifies each action channel.

    Args:
        embodiment: Gives the channels' names and the words for the robot's control.
        blocks: The training rows, without glitches.
        low: Each action channel's least value.
        high: Each action channel's greatest value.
    """
    names, evidence = embodiment.action_names, _evidence(blocks, low, high)
    grippers = is_gripper(names)
    switches = (evidence.at_ends >= np.where(grippers, SWITCH, 1)) & (high > low)
    may_be_delta = ~grippers & ~switches

    deltas = np.array([any(map(DELTA_WORD.fullmatch, name_words(name))) for name in names])
    if DELTA_CONTROL.search(embodiment.control or ""):
        deltas |= may_be_delta
    positions = _positions(embodiment, evidence, np.flatnonzero(~deltas).tolist(), high - low, grippers)

    may_be_delta &= (low < 0) & (high > 0)
    may_be_delta[list(positions)] = False
    driving = may_be_delta & (evidence.drive >= DRIVES)
    if driving.sum() >= 2:
        # A rotation's delta is seldom the change of one state channel, but it centres on 0 like its neighbours.
        driving |= may_be_delta & (np.abs(evidence.mean) <= evidence.spread)
    deltas |= driving

    channels = []
    for index in range(len(names)):
        if index in positions:
            # A switch has two values, which an offset from a lagging state would smear.
            channels.append(
                ActionChannel(kind="position", state=positions[index], relative=not switches[index])
            )
        else:
            channels.append(ActionChannel(kind="delta" if deltas[index] else "other"))
    return tuple(channels)


def _positions(
    embodiment: Embodiment, evidence: _Evidence, candidates: list[int], widths: Values, grippers: NDArray[Any]
) -> dict[int, int]:
    """The state channel of each candidate action channel that is an absolute target."""
    if not embodiment.state_names:
        return {}
    named = _namesakes(embodiment, candidates)
    found = {}
    for action in candidates:
        distances, spread = evidence.distance[action], evidence.spread[action]
        if action in named and distances[named[action]] <= FOLLOWS_BY_NAME * spread:
            found[action] = named[action]
        elif distances.min() < FOLLOWS_BY_VALUE * spread:
            found[action] = int(distances.argmin())

    # Values say little of a joint that hardly moves and sags under its weight, or of a gripper that squeezes an
    # object. Their names decide, once the robot is known to take positions.
    moving = [action for action in named if widths[action] > 0]
    confirmed = [action for action in moving if found.get(action) == named[action]]
    if "absolute" in (embodiment.control or "") or (confirmed and 3 * len(confirmed) >= len(moving)):
        usual = np.median(widths[confirmed]) if confirmed else 0.0
        for action, state in named.items():
            width = widths[action] if grippers[action] and widths[action] else max(widths[action], usual)
            if evidence.distance[action, state] <= SAME_UNIT * width:
                found.setdefault(action, state)
    return found


def _namesakes(embodiment: Embodiment, candidates: list[int]) -> dict[int, int]:
    """Pairs action and state channels with one name, such as `left.cmd_gripper` and `left.obs_gripper`."""

    def joint(name: str) -> tuple[str, ...]:
        return tuple(word for word in name_words(name) if word not in ROLE_WORDS)

    exact = {name: index for index, name in enumerate(embodiment.state_names)}
    loose = {joint(name): index for name, index in reversed(exact.items())}
    pairs = {}
    for action in candidates:
        name = embodiment.action_names[action]
        if (state := exact.get(name, loose.get(joint(name)))) is not None:
            pairs[action] = state
    return pairs


def _evidence(blocks: Iterable[Frames], low: Values, high: Values) -> _Evidence:
    """One pass, which adds up the first and second moments of all the columns."""
    count, actions = 0, len(low)
    origin: Any = None
    sums: Any = 0
    products: Any = 0
    at_ends: Any = 0
    for block in blocks:
        columns = np.concatenate([block.actions, block.state, block.state_change], axis=1)
        # Measured from the first row, a constant column has a variance of exactly 0.
        origin = columns[0].copy() if origin is None else origin
        columns -= origin
        count, sums, products = (
            count + len(columns),
            sums + columns.sum(axis=0),
            products + columns.T @ columns,
        )
        from_ends = np.minimum(block.actions - low, high - block.actions)
        at_ends += (from_ends <= NEAR_END * (high - low)).sum(axis=0)

    covariance = products / count - np.outer(sums, sums) / count**2
    mean, variance = origin + sums / count, covariance.diagonal().clip(min=0)
    own = slice(actions)
    state = slice(actions, (len(mean) + actions) // 2)
    change = slice(state.stop, None)
    squared_distance = (
        np.subtract.outer(mean[own], mean[state]) ** 2
        + np.add.outer(variance[own], variance[state])
        - 2 * covariance[own, state]
    )
    spreads = np.sqrt(np.outer(variance[own], variance[change]))
    correlation = covariance[own, change] / np.where(spreads > 0, spreads, np.inf)
    return _Evidence(
        mean=mean[own],
        spread=np.sqrt(variance[own]),
        at_ends=at_ends / count,
        distance=np.sqrt(squared_distance.clip(min=0)),
        drive=np.abs(correlation).max(axis=1, initial=0),
    )
