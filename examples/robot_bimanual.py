"""One control loop for two arms with three cameras, and for the Meta-World simulator.

    python examples/robot_bimanual.py CHECKPOINT --instruction "Fold the towel."
    python examples/robot_bimanual.py CHECKPOINT --metaworld reach
    python examples/robot_bimanual.py ws://127.0.0.1:8000 --metaworld reach --asynchronous

`Arm` and `Camera` are stand-ins that move nothing. Replace them with your drivers.
"""

import argparse
from contextlib import ExitStack, closing

import numpy as np

from thinkworld_policy import Observation
from thinkworld_policy.serving import RemotePolicy, run_episode

JOINTS = ("joint1", "joint2", "joint3", "joint4", "joint5", "joint6", "gripper")
CHANNELS = tuple(f"{side}_{joint}" for side in ("left", "right") for joint in JOINTS)
MAX_MOVE = 0.1
"""Per command, in radians or in the gripper's range."""


class Arm:
    def __init__(self):
        self.positions = np.zeros(len(JOINTS))

    def read(self):
        return self.positions

    def move_to(self, positions):
        self.positions = positions

    def stop(self):
        self.move_to(self.read())


class Camera:
    def read(self):
        """uint8 RGB `[height, width, 3]`. OpenCV gives BGR."""
        return np.full((90, 160, 3), 128, np.uint8)


class BimanualRobot:
    action_names = CHANNELS

    def __init__(self, instruction):
        self.instruction = instruction
        self.arms = [Arm(), Arm()]
        self.cameras = {"top": Camera(), "left": Camera(), "right": Camera()}

    def observe(self):
        positions = np.concatenate([arm.read() for arm in self.arms])
        return Observation(
            images={name: camera.read() for name, camera in self.cameras.items()},
            instruction=self.instruction,
            # By name, so that a checkpoint with another order cannot swap the arms.
            state=dict(zip(CHANNELS, positions, strict=True)),
        )

    def act(self, action):
        for arm, target in zip(self.arms, np.split(action, 2), strict=True):
            arm.move_to(target)

    def close(self):
        for arm in self.arms:
            arm.stop()


class SimulatedRobot:
    def __init__(self, task, settings):
        from thinkworld_simulation import MetaWorldConfig

        world = MetaWorldConfig.model_validate(settings)
        self.action_names = world.action_names
        self.environment = world.make(task)
        self.environment.reset(np.random.default_rng(0))

    def observe(self):
        return Observation(self.environment.images(), self.environment.instruction, self.environment.state())

    def act(self, action):
        return self.environment.step(action)

    def close(self):
        self.environment.close()


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("policy", help="a checkpoint, or the ws:// address of thinkworld-serve")
    parser.add_argument("--instruction", default="Fold the towel.")
    parser.add_argument("--metaworld", metavar="TASK", help="drive the simulator")
    parser.add_argument("--steps", type=int, default=125)
    parser.add_argument("--rate", type=float, help="actions per second; by default the training data's")
    parser.add_argument("--asynchronous", action="store_true", help="use real-time chunking")
    options = parser.parse_args(arguments)

    with ExitStack() as stack:
        if options.policy.startswith(("ws://", "wss://")):
            policy = stack.enter_context(RemotePolicy(options.policy))
            environments = policy.environments
        else:
            from thinkworld_policy import Policy

            policy = Policy.from_pretrained(options.policy)
            environments = policy.model.manifest.environments
        if options.metaworld:
            robot = SimulatedRobot(options.metaworld, environments.get("metaworld", {}))
        else:
            robot = BimanualRobot(options.instruction)
        stack.enter_context(closing(robot))
        report = run_episode(
            policy,
            robot,
            max_steps=options.steps,
            rate=options.rate,
            asynchronous=options.asynchronous,
            max_move=None if options.metaworld else MAX_MOVE,
        )
    print(f"{report} with {policy.path}")
    return robot, report


if __name__ == "__main__":
    main()
