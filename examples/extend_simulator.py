"""A simulator of your own, in numpy alone: python examples/extend_simulator.py

To evaluate a checkpoint that was trained on recordings of it:

    cd examples && thinkworld eval CHECKPOINT --env extend_simulator:Plane
"""

from dataclasses import dataclass

import numpy as np

from thinkworld_simulation import Environment, World, evaluate

SIZE = 32
COLOURS = {"red": (255, 0, 0), "green": (0, 255, 0)}


class PlaneEnvironment(Environment):
    """A white dot must reach the red or the green one. Positions are in pixels."""

    def __init__(self, task):
        self.task, self.instruction = task, f"go to the {task} dot"

    def reset(self, scene, episode):
        cells = scene.choice(SIZE * SIZE, 3, replace=False)
        self.position, *goals = np.column_stack(np.divmod(cells, SIZE)).astype(np.float32)
        self.goals = dict(zip(COLOURS, goals, strict=True))

    def step(self, action):
        self.position = np.clip(self.position + np.clip(action, -1, 1), 0, SIZE - 1)
        return bool(np.linalg.norm(self.position - self.goals[self.task]) < 1)

    def state(self):
        return self.position.astype(np.float32)

    def images(self):
        image = np.zeros((SIZE, SIZE, 3), np.uint8)
        image[tuple(self.position.round().astype(int))] = 255
        for name, goal in self.goals.items():
            image[tuple(goal.astype(int))] = COLOURS[name]
        return {"top": image}


@dataclass(frozen=True)
class Plane(World):
    max_steps: int = 40  # `thinkworld eval --max-steps` sets it.

    tasks = tuple(COLOURS)
    fps = 10
    action_names = ("down", "right")

    def step_cap(self, task):
        return self.max_steps

    def make(self, task):
        return PlaneEnvironment(task)


class Seeker:
    """A policy that finds the named colour in the image, and returns a chunk of four steps towards it."""

    def reset(self):
        pass

    def infer(self, observation):
        colour = COLOURS[observation.instruction.split()[-2]]
        goal = np.argwhere((observation.images["top"] == colour).all(-1))[0]
        return np.tile((goal - observation.state) / 2, (4, 1))


if __name__ == "__main__":
    result = evaluate(Seeker, Plane(), tasks=Plane.tasks, episodes=10, seed=0)
    print(f"{result.success:.0%} of {result.episodes} episodes succeeded")
