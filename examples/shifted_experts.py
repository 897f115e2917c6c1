"""Shows that Meta-World's shifted scenes can be solved: python examples/shifted_experts.py [--tasks all]"""

import argparse
from contextlib import closing

from thinkworld_simulation import DEMO_TASKS, INSTRUCTIONS, SHIFTS, MetaWorldConfig
from thinkworld_simulation.environment import Stream, generator


def successes(world: MetaWorldConfig, task: str, episodes: int, seed: int) -> int:
    """Of the scripted expert, in the scenes that `thinkworld eval` draws for this seed."""
    count = 0
    with closing(world.make(task)) as environment:
        for episode in range(episodes):
            environment.reset(generator(Stream.EVALUATION, seed, task, episode))
            count += any(environment.step(environment.expert_action()) for _ in range(world.max_steps))
    return count


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", default=",".join(DEMO_TASKS))
    parser.add_argument("--shifts", default=",".join(SHIFTS))
    parser.add_argument("--episodes", type=int, default=15)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(arguments)
    tasks = list(INSTRUCTIONS) if options.tasks == "all" else options.tasks.split(",")
    for shift in options.shifts.split(","):
        world = MetaWorldConfig().shifted(shift)
        counts = {
            t: successes(world, t, options.episodes, options.seed) for t in tasks if not world.why_not(t)
        }
        short = ", ".join(f"{task} {count}" for task, count in counts.items() if count < options.episodes)
        total = f"{sum(counts.values())}/{len(counts) * options.episodes}"
        print(f"{shift:<12}{total:>8} on {len(counts)} tasks  {short}".rstrip(), flush=True)


if __name__ == "__main__":
    main()
