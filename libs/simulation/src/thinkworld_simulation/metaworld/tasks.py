"""Meta-World's tasks and what the policy is told to do in each."""

DEMO_TASKS = (
    "reach",
    "push",
    "drawer-open",
    "door-open",
    "button-press-topdown",
    "faucet-open",
    "faucet-close",
    "window-open",
)

GRASP_TASKS = ("pick-place", "peg-insert-side", "assembly", "basketball", "shelf-place", "bin-picking")
"""Tasks that need a grasp. A step cap of 60 is enough for their experts."""

SKILLS = {
    "skill-open": "open the drawer",
    "skill-close": "close the drawer",
    "skill-open-close": "open the drawer, then close the drawer",
}
"""Tasks of ours in the scene of drawer-open. Dithering can pass the sequence, so prefer `BUTTON_TASKS`."""

BUTTON_TASKS = {
    "press-red": "press the red button",
    "press-green": "press the green button",
    "press-red-green": "press the red button, then the green button",
    "press-green-red": "press the green button, then the red button",
}
"""Tasks of ours in one scene with two buttons, for composing skills."""

INSTRUCTIONS = {
    "assembly": "put the ring on the peg",
    "basketball": "put the ball in the basket",
    "bin-picking": "move the cube to the other bin",
    "box-close": "put the lid on the box",
    "button-press": "press the button",
    "button-press-topdown": "press the button from above",
    "button-press-topdown-wall": "go over the wall and press the button from above",
    "button-press-wall": "go past the wall and press the button",
    "coffee-button": "press the button of the coffee machine",
    "coffee-pull": "pull the mug away from the coffee machine",
    "coffee-push": "push the mug under the coffee machine",
    "dial-turn": "turn the dial",
    "disassemble": "lift the ring off the peg",
    "door-close": "close the door",
    "door-lock": "lock the door",
    "door-open": "open the door",
    "door-unlock": "unlock the door",
    "drawer-close": "close the drawer",
    "drawer-open": "open the drawer",
    "faucet-close": "close the faucet",
    "faucet-open": "open the faucet",
    "hammer": "hammer the nail in",
    "hand-insert": "lower the block into the hole",
    "handle-press": "press the handle down",
    "handle-press-side": "press the handle down from the side",
    "handle-pull": "pull the handle up",
    "handle-pull-side": "pull the handle up from the side",
    "lever-pull": "raise the lever",
    "peg-insert-side": "insert the peg into the hole from the side",
    "peg-unplug-side": "pull the plug out sideways",
    "pick-out-of-hole": "lift the puck out of the hole to the marker",
    "pick-place": "pick up the puck and carry it to the marker",
    "pick-place-wall": "carry the puck over the wall to the marker",
    "plate-slide": "slide the plate into the goal",
    "plate-slide-back": "slide the plate out of the goal",
    "plate-slide-back-side": "slide the plate sideways out of the goal",
    "plate-slide-side": "slide the plate sideways into the goal",
    "push": "push the puck to the marker",
    "push-back": "pull the block back to the marker",
    "push-wall": "push the puck around the wall to the marker",
    "reach": "reach the marker",
    "reach-wall": "reach over the wall to the marker",
    "shelf-place": "put the block on the shelf",
    "soccer": "push the ball into the goal",
    "stick-pull": "pull the flask to the marker with the stick",
    "stick-push": "push the flask to the marker with the stick",
    "sweep": "sweep the block to the edge of the table",
    "sweep-into": "sweep the block into the hole",
    "window-close": "close the window",
    "window-open": "open the window",
}
"""Meta-World's own fifty tasks."""

ALL_TASKS = INSTRUCTIONS | SKILLS | BUTTON_TASKS
"""The instruction of every task that `MetaWorldConfig` can run."""
