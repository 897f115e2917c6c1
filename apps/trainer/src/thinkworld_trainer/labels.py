"""Between RL and the stages after it, the model labels the video that has no wrist poses."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path

from cod_rl import world_reward
from future_imagination import CachedTarget
from thinkworld_episodes.plugins import resolve
from thinkworld_episodes.sampling.corpus import Corpus
from thinkworld_policy import ThinkWorld
from thinkworld_policy.labelling import Labeller, with_stored_labels
from thinkworld_trainer.engine import Machine
from thinkworld_trainer.plan import Plan


def labelled_data(
    plan: Plan, saved: Mapping[str, Path], folder: Path, target: CachedTarget, machine: Machine
) -> Corpus:
    """Returns the run's data with its labels. They are stored in `folder`, so a resumed run has the same."""
    recipe, rl = plan.recipe, plan.recipe.rl

    def model_after(*stages: str) -> ThinkWorld:
        paths = [saved[stage] for stage in stages if stage in saved]
        return (plan.load_model(paths[-1]) if paths else plan.initial_model()).to(machine.device)

    def models() -> tuple[ThinkWorld, ThinkWorld | None]:
        return model_after("vlm_sft", "rl"), model_after("vlm_sft") if rl.frozen_scorer else None

    reward = resolve(rl.reward) if rl.reward else partial(world_reward, config=rl.grpo.reward)
    settings = rl.max_cod_tokens, recipe.seed, rl.shuffle_futures
    with machine.together():
        labeller = Labeller(recipe.post_train.labels, models, target, reward, *settings)
        labeller.store(plan.data, folder, machine.rank, machine.world_size)
    return with_stored_labels(plan.data, folder)
