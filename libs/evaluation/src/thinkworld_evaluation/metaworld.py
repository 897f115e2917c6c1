"""What a checkpoint records about Meta-World, so that evaluation renders the scenes as training saw them."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from thinkworld_episodes import InputError
from thinkworld_policy.checkpoint.manifest import Manifest
from thinkworld_simulation import ALL_TASKS, BUTTON_TASKS, DEMO_TASKS, INSTRUCTIONS, MetaWorldConfig

METAWORLD = "metaworld"
"""The name of both the embodiment and the environment."""


def with_metaworld(
    manifest: Manifest,
    world: MetaWorldConfig | None = None,
    tasks: Sequence[str] | None = None,
    instructions: Iterable[str] = (),
) -> Manifest:
    """Notes in a manifest how Meta-World was rendered, and which tasks to evaluate.

    Args:
        manifest: Of a model that is trained on Meta-World.
        world: The settings of the recordings. None keeps those that the manifest has.
        tasks: The tasks to evaluate. By default, those whose instruction is among `instructions`.
        instructions: Those of the demonstrations.
    """
    seen = set(instructions)
    tasks = tasks or [task for task, text in (INSTRUCTIONS | BUTTON_TASKS).items() if text in seen]
    environments = dict(manifest.environments)
    if world is not None:
        environments[METAWORLD] = world.model_dump(mode="json")
    environments["metaworld_tasks"] = {task: ALL_TASKS[task] for task in tasks}
    return manifest.model_copy(update={"environments": environments})


def trained_tasks(manifest: Manifest) -> list[str]:
    return list(manifest.environments.get("metaworld_tasks") or DEMO_TASKS)


def stored_metaworld(manifest: Manifest, checkpoint: str | Path) -> MetaWorldConfig:
    if METAWORLD not in manifest.acts_for:
        raise InputError(
            f"{checkpoint} was not trained on Meta-World: train one that is with `thinkworld demo`."
        )
    return MetaWorldConfig.model_validate(manifest.environments.get(METAWORLD, {}))
