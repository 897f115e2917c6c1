"""The `--policy.*` options, and the features that LeRobot expects a policy's configuration to declare."""

import logging
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NoReturn

from lerobot.configs import FeatureType, PolicyFeature, PreTrainedConfig
from lerobot.utils.constants import ACTION, OBS_IMAGES, OBS_STATE

from thinkworld_episodes import Embodiment, InputError

if TYPE_CHECKING:
    from thinkworld_policy import Manifest

_log = logging.getLogger(__name__)
NO_TRAINING = "LeRobot only runs ThinkWorld checkpoints: train and save them with `thinkworld train`."


@PreTrainedConfig.register_subclass("thinkworld")
@dataclass
class ThinkWorldConfig(PreTrainedConfig):
    """How to run a ThinkWorld checkpoint. All that describes the model is read from the checkpoint itself."""

    # Which robot, if the checkpoint acts for several.
    embodiment: str | None = None
    # Actions executed before the policy is asked again. By default, half a chunk.
    n_action_steps: int | None = None
    # The robot's key for each channel or camera that the checkpoint names differently.
    robot_keys: dict[str, str] = field(default_factory=dict)
    # auto, bf16 or fp32.
    precision: str = "auto"
    # No compilation and no CUDA graphs.
    eager: bool = False
    # Of each episode's noise.
    seed: int = 0
    # The class of the checkpoint's VLM as module:Name, if it is not one of ThinkWorld's.
    backbone: str | None = None
    # Run a checkpoint that still needs post-training.
    allow_stale_expert: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self.action_feature_names: list[str] | None = None
        """The robot's action keys in the checkpoint's order. LeRobot labels our actions with them."""
        self._preview_features()

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        # For --policy.path, LeRobot sets the path after `__post_init__`.
        if name == "pretrained_path" and hasattr(self, "action_feature_names"):
            self._preview_features()

    def _preview_features(self) -> None:
        """Declares the features at once, because LeRobot compares them with a simulator's before it loads us."""
        if self.pretrained_path is None:
            return
        try:
            self.declare_features(self.read_manifest().robot(self.embodiment))
        except (InputError, OSError) as error:
            # Raised here, it would end as "Couldn't instantiate class". Loading the policy raises it again.
            _log.error("%s", error)

    def read_manifest(self) -> "Manifest":
        """Reads what the checkpoint says about itself, without fetching or loading its weights."""
        from thinkworld_policy.checkpoint.folders import locate_whole
        from thinkworld_policy.checkpoint.storage import load_manifest

        if self.pretrained_path is None:
            raise InputError("No checkpoint is named: pass --policy.path=CHECKPOINT.")
        if self.pretrained_revision is not None:
            raise InputError(
                "A revision cannot be chosen here: fetch it with `hf download`, and give its folder."
            )
        return load_manifest(locate_whole(self.pretrained_path, future_head=False, weights=False))

    def declare_features(self, embodiment: Embodiment) -> None:
        """Fills in `input_features` and `output_features`. Images may have any size, whatever is declared."""
        cameras = [self.robot_keys.get(camera, camera) for camera in embodiment.cameras]
        inputs = {f"{OBS_IMAGES}.{key}": PolicyFeature(FeatureType.VISUAL, (3, 480, 640)) for key in cameras}
        if embodiment.state_names:
            inputs[OBS_STATE] = PolicyFeature(FeatureType.STATE, (len(embodiment.state_names),))
        self.input_features = inputs
        self.output_features = {ACTION: PolicyFeature(FeatureType.ACTION, (len(embodiment.action_names),))}

    def validate_features(self) -> None:
        """Does nothing, because the features come from the checkpoint."""

    # The policy keeps its own history, so it asks LeRobot for no other frames.
    @property
    def observation_delta_indices(self) -> None:
        return None

    @property
    def action_delta_indices(self) -> None:
        return None

    @property
    def reward_delta_indices(self) -> None:
        return None

    def get_optimizer_preset(self) -> NoReturn:
        raise InputError(NO_TRAINING)

    def get_scheduler_preset(self) -> NoReturn:
        raise InputError(NO_TRAINING)
