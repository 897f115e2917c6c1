"""LeRobot's processor pipelines. They convert no values, because the policy works in the robot's own units."""

from collections.abc import Mapping
from typing import Any

from lerobot.processor import (
    AddBatchDimensionProcessorStep,
    PolicyProcessorPipeline,
    RenameObservationsProcessorStep,
    make_policy_processor_pipelines,
)

from lerobot_policy_thinkworld.configuration_thinkworld import ThinkWorldConfig

Pipelines = tuple[PolicyProcessorPipeline, PolicyProcessorPipeline]


def make_thinkworld_pre_post_processors(
    config: ThinkWorldConfig, preprocessor_overrides: Mapping[str, Any] | None = None, **_: Any
) -> Pipelines:
    """Makes a preprocessor that applies `--rename_map` and adds a batch dimension, and an empty postprocessor."""
    renaming = (preprocessor_overrides or {}).get("rename_observations_processor", {})
    steps = [RenameObservationsProcessorStep(**renaming), AddBatchDimensionProcessorStep()]
    return make_policy_processor_pipelines(steps, [])


# Without a function of this name, LeRobot would look for saved pipelines in the checkpoint.
make_thinkworld_pre_post_processors_from_pretrained = make_thinkworld_pre_post_processors
