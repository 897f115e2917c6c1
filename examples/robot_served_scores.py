"""Evaluates a Meta-World checkpoint in this process and through the server, and compares every action.

    python examples/robot_served_scores.py runs/demo [--tasks reach,push] [--episodes 5]

It starts a server of its own, unless --url names a running `thinkworld-serve`.
"""

import argparse
import sys
from contextlib import ExitStack

import numpy as np

from thinkworld_policy import Policy
from thinkworld_policy.serving import RemotePolicy, ServerConfig, serve
from thinkworld_simulation import DEMO_TASKS, MetaWorldConfig, evaluate


class Recorded:
    def __init__(self, policy):
        self.policy, self.reset, self.chunks = policy, policy.reset, []

    def infer(self, observation):
        self.chunks.append(self.policy.infer(observation))
        return self.chunks[-1]


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checkpoint")
    parser.add_argument("--url")
    parser.add_argument("--tasks", type=lambda text: text.split(","), default=DEMO_TASKS)
    parser.add_argument("--episodes", type=int, default=5, help="per task")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(arguments)

    policy = Policy.from_pretrained(options.checkpoint, "metaworld")
    world = MetaWorldConfig.model_validate(policy.model.manifest.environments.get("metaworld", {}))
    settings = {"tasks": options.tasks, "episodes": options.episodes, "seed": options.seed}
    with ExitStack() as stack:
        url = options.url or stack.enter_context(serve(policy, ServerConfig(port=0))).url
        local, remote = Recorded(policy), Recorded(stack.enter_context(RemotePolicy(url)))
        here = evaluate(lambda: local, world, **settings)
        served = evaluate(lambda: remote, world, **settings)

    print(f"{'task':<24}{'in process':>12}{'served':>8}")
    for task in options.tasks:
        print(f"{task:<24}{here.tasks[task].success:>12.0%}{served.tasks[task].success:>8.0%}")
    print(f"{'all':<24}{here.success:>12.0%}{served.success:>8.0%}")
    identical = sum(map(np.array_equal, local.chunks, remote.chunks))
    print(f"{identical} of {len(local.chunks)} chunks are identical, bit for bit.")
    return here == served and identical == len(local.chunks) == len(remote.chunks)


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
