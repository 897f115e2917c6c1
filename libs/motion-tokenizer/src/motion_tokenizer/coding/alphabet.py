"""The symbols that tokens are made of.

A window's coefficients, lowest frequency first, are whole numbers of quantiser steps. Each is written
as zero or more *carries*, which add a large round amount, and one *digit*, which adds a small amount and
moves to the next coefficient. A *finer* symbol shrinks the step from there on, for windows that the usual
step cannot hold within the budget. Coefficients that are never reached are zero, so any prefix has a meaning.

These tables are part of the stored format: changing one needs a new format version.
"""

import numpy as np

MAX_DIGIT = 15
MAX_CARRY = 4
CARRY_UNITS = (2 * MAX_DIGIT + 1) * (2 * MAX_CARRY + 1) ** np.arange(5)
MAX_VALUE = MAX_DIGIT + MAX_CARRY * int(CARRY_UNITS.sum())
# The finest holds any window of the longest allowed length: its rounding error is below the budget.
FINENESS = np.array([1, 2**0.5, 2, 8**0.5, 4, 8, 24])
# Rotation is lane 1 and all else is lane 0. Each lane has finer symbols of its own, one per level above 0.
LANES = 2
FINER_PER_LANE = len(FINENESS) - 1

_digits = np.arange(-MAX_DIGIT, MAX_DIGIT + 1)
_carries = np.outer(CARRY_UNITS, [m for m in range(-MAX_CARRY, MAX_CARRY + 1) if m]).ravel()
FIRST_CARRY = len(_digits)
FIRST_FINER = FIRST_CARRY + len(_carries)
AMOUNTS = np.concatenate([_digits, _carries, np.zeros(LANES * FINER_PER_LANE)])
SIZE = len(AMOUNTS)
