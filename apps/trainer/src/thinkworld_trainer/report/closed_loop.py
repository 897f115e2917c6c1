"""Imagination along rollouts of the final policy in Meta-World."""

from pathlib import Path
from typing import Any

from thinkworld_episodes import InputError
from thinkworld_policy import Policy, ThinkWorld
from thinkworld_policy.checkpoint.storage import load_manifest
from thinkworld_policy.probes import ImaginingPolicy
from thinkworld_simulation import evaluate
from thinkworld_trainer.features import Features
from thinkworld_trainer.report.pictures import patches, photo
from thinkworld_trainer.report.stored import Moment, Rollout
from thinkworld_trainer.simulate import stored_metaworld, trained_tasks


def rollouts(actor: Path, model: ThinkWorld, features: Features) -> dict[str, Any]:
    """One unseen scene of each of the first and last tasks that the policy learnt."""
    manifest = load_manifest(actor)
    if "metaworld" not in manifest.acts_for:
        raise InputError(
            "The checkpoint does not act in Meta-World. For another world or a robot, use ImaginingPolicy."
        )
    known, world = trained_tasks(manifest), stored_metaworld(manifest, actor)
    tasks = list(dict.fromkeys([known[0], known[-1]]))
    policy = ImaginingPolicy(
        Policy.from_pretrained(actor, "metaworld", device=str(model.device), eager=True), model
    )
    scores = evaluate(lambda: policy, world, tasks=tasks, episodes=1, seed=0)
    shown = []
    for episode, task in enumerate(tasks):
        if not policy.samples(episode):
            continue
        seen = policy.imagination(episode, target=features)
        moments = [
            Moment(
                time=time,
                current=photo(seen.current[i]),
                reached=photo(seen.reached[i]),
                observed=patches(seen.observed[i]),
                imagined=patches(seen.imagined[i]),
                cosine=seen.cosines[i, 1],
                copy_cosine=seen.copy_cosines[i, 1],
            )
            for i, time in enumerate(seen.times)
        ]
        success = scores.tasks[task].success == 1
        shown.append(Rollout(task=task, instruction=seen.instruction, success=success, moments=moments))
    if not shown:
        raise InputError("The rollouts ended within one horizon.")
    return {"rollouts": shown}
