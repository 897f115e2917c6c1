"""The words of the paper's prompt."""

from collections.abc import Sequence

from thinkworld_episodes import Embodiment

_TASK = "The task is to"
_STATE = " The current state of the robot is "


def instruction_text(
    instruction: str, embodiment: Embodiment, state: Sequence[int], history_frames: int
) -> list[str | int]:
    """The text of the user's turn, around the state's token ids. Without a state its sentence is left out."""
    task = " ".join(instruction.lower().split()).rstrip(".!?;:, ")
    opening = (f"{_TASK} {task}. " if task else "") + _setup(embodiment)
    closing = _closing(embodiment, history_frames)
    return [opening + _STATE, *state, "." + closing] if state else [opening + closing]


def fixed_phrases(embodiment: Embodiment, history_frames: int) -> set[str]:
    """The stretches of text that are the same in many of this embodiment's prompts."""
    setups = [before + _setup(embodiment) + after for before in ("", ". ") for after in ("", _STATE)]
    closings = [
        before + _closing(embodiment, frames) for before in ("", ".") for frames in range(history_frames + 1)
    ]
    return {_TASK, *setups, *closings}


def _setup(embodiment: Embodiment) -> str:
    control = f" with {embodiment.control} control" if embodiment.control else ""
    return f"The setup is {embodiment.setup}{control}."


def _closing(embodiment: Embodiment, history_frames: int) -> str:
    media = (
        f"A {history_frames}-frame history video is followed by the current observation image."
        if history_frames
        else "The current observation frame is provided."
    )
    horizon = "one second" if embodiment.horizon == 1 else f"{embodiment.horizon:g} seconds"
    return (
        f" {media} The future visual target is the main-view observation exactly {horizon} after the current"
        " observation. Given these, produce a future motion plan and then predict the future state"
        f" {horizon} in the future."
    )
