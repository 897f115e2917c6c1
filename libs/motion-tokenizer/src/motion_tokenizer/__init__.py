"""Turns wrist motion and action chunks into short token sequences within an error budget."""

from motion_tokenizer.budget import ErrorBudget, path_errors
from motion_tokenizer.errors import InputError
from motion_tokenizer.poses import actor_frame, wrist_deltas
from motion_tokenizer.tokenizer import MotionTokenizer

__all__ = ["ErrorBudget", "InputError", "MotionTokenizer", "actor_frame", "path_errors", "wrist_deltas"]
