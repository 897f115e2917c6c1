"""Imagination along rollouts of the final policy in Meta-World."""

from typing import Any

from future_imagination import CachedTarget
from thinkworld_episodes import InputError
from thinkworld_evaluation.analyses.images import patches, photo
from thinkworld_evaluation.analyses.stored import Moment, Rollout
from thinkworld_evaluation.analyses.subject import Subject
from thinkworld_evaluation.metaworld import METAWORLD, stored_metaworld, trained_tasks
from thinkworld_policy import Policy, ThinkWorld
from thinkworld_policy.checkpoint.storage import load_manifest
from thinkworld_policy.probes import ImaginingPolicy
from thinkworld_simulation import evaluate


def rollouts(subject: Subject, model: ThinkWorld, target: CachedTarget) -> dict[str, Any]:
    """Runs the final policy in an unseen scene of its first task and of its last, while `model` imagines."""
    manifest = load_manifest(subject.policy)
    known, world = trained_tasks(manifest), stored_metaworld(manifest, subject.policy)
    tasks = list(dict.fromkeys([known[0], known[-1]]))
    acting = Policy.from_pretrained(
        subject.policy, METAWORLD, device=str(model.device), eager=True, backbone=subject.backbone
    )
    policy = ImaginingPolicy(acting, model)
    scores = evaluate(lambda: policy, world, tasks=tasks, episodes=1, seed=0)
    shown = []
    for episode, task in enumerate(tasks):
        if not policy.samples(episode):
            continue
        seen = policy.imagination(episode, target=target)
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
