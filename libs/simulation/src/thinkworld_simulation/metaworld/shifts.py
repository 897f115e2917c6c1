"""What each shift changes in Meta-World, and which tasks it applies to."""

from typing import Literal

from thinkworld_simulation.metaworld.tasks import BUTTON_TASKS, SKILLS
from thinkworld_simulation.shifts import Shift

PARAPHRASES = {
    "assembly": "drop the ring over the post",
    "basketball": "dunk the ball through the hoop",
    "bin-picking": "transfer the cube into the second container",
    "box-close": "cover the box with its lid",
    "button-press": "push the button in",
    "button-press-topdown": "push down on the top of the button",
    "button-press-topdown-wall": "clear the barrier, then push down on the top of the button",
    "button-press-wall": "get beyond the barrier, then push the button in",
    "coffee-button": "switch the coffee maker on with its button",
    "coffee-pull": "draw the cup back from the coffee maker",
    "coffee-push": "slide the cup beneath the coffee maker",
    "dial-turn": "rotate the knob",
    "disassemble": "take the ring off its post",
    "door-close": "swing the door shut",
    "door-lock": "turn the latch until the door is locked",
    "door-open": "swing the door wide",
    "door-unlock": "release the lock on the door",
    "drawer-close": "push the drawer shut",
    "drawer-open": "pull the drawer out",
    "faucet-close": "turn the tap off",
    "faucet-open": "turn the tap on",
    "hammer": "drive in the nail with the hammer",
    "hand-insert": "bring the block down inside the opening",
    "handle-press": "push the handle to the bottom",
    "handle-press-side": "from the side, push the handle to the bottom",
    "handle-pull": "lift the handle to the top",
    "handle-pull-side": "from the side, lift the handle to the top",
    "lever-pull": "swing the lever upwards",
    "peg-insert-side": "slide the peg sideways into the opening",
    "peg-unplug-side": "unplug the peg towards the side",
    "pick-out-of-hole": "take the puck from the pit and raise it to the target",
    "pick-place": "grab the puck and bring it to the target",
    "pick-place-wall": "bring the puck across the barrier to the target",
    "plate-slide": "push the disc into the net",
    "plate-slide-back": "draw the disc back from the net",
    "plate-slide-back-side": "draw the disc from the net towards the side",
    "plate-slide-side": "push the disc into the net at the side",
    "push": "slide the puck over to the target",
    "push-back": "drag the block backwards onto the target",
    "push-wall": "slide the puck past the barrier to the target",
    "reach": "move the gripper to the target",
    "reach-wall": "move the gripper across the barrier to the target",
    "shelf-place": "set the block down on the ledge",
    "soccer": "roll the ball into the net",
    "stick-pull": "use the rod to drag the flask to the target",
    "stick-push": "use the rod to shove the flask to the target",
    "sweep": "brush the block over to the side of the table",
    "sweep-into": "brush the block into the opening",
    "window-close": "slide the window shut",
    "window-open": "slide the window aside",
}

Goal = Literal["marker", "puck", "reverse"]
"""Reach the marker and leave the object where it is, reach the puck, or turn the faucet the other way."""

NEW_GOALS: dict[str, tuple[Goal, str]] = {
    "drawer-open": ("marker", "reach the marker"),
    "faucet-close": ("reverse", "open the faucet"),
    "faucet-open": ("reverse", "close the faucet"),
    "pick-place": ("marker", "reach the marker"),
    "pick-place-wall": ("marker", "reach over the wall to the marker"),
    "push": ("marker", "reach the marker"),
    "push-back": ("marker", "reach the marker"),
    "push-wall": ("marker", "reach over the wall to the marker"),
    "reach": ("puck", "reach the puck"),
    "reach-wall": ("puck", "reach the puck"),
}

FIXED_IN_PLACE = {
    **dict.fromkeys(
        ("bin-picking", "hand-insert", "pick-out-of-hole"), "its bin or hole cannot move with the object"
    ),
    **dict.fromkeys(
        ("plate-slide", "plate-slide-back", "plate-slide-back-side", "plate-slide-side"),
        "Meta-World does not vary where the plate starts",
    ),
}


def why_not(task: str, shift: Shift) -> str | None:
    """The reason that `shift` does not apply to `task`, or None if it does."""
    if task in SKILLS and shift != "none":
        return "the drawer skills have no shifts"
    if task in BUTTON_TASKS and shift != "none":
        return "the button tasks have no shifts"
    if shift == "task" and task not in NEW_GOALS:
        return "the scene offers no second goal"
    return FIXED_IN_PLACE.get(task) if shift == "position" else None
