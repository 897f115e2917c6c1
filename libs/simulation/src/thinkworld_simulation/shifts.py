"""The ways in which a test may differ from training, by the names of LIBERO-PRO's results."""

from typing import Literal, get_args

from thinkworld_episodes import InputError

Shift = Literal["none", "object", "position", "semantic", "task", "environment"]
SHIFTS: tuple[Shift, ...] = get_args(Shift)

SUFFIXES: dict[Shift, str] = {
    "object": "object",
    "position": "swap",
    "semantic": "lan",
    "task": "task",
    "environment": "env",
}
"""What LIBERO-PRO's folders call them."""


def shift_named(name: str) -> Shift:
    for shift in SHIFTS:
        if name.lower() in (shift, SUFFIXES.get(shift)):
            return shift
    raise InputError(f"there is no shift {name!r}; use {', '.join(SHIFTS)} or all")
