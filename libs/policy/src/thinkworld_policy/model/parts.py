"""The model's parts, and the robots that they fit."""

from collections.abc import Iterable

import torch
from torch import nn

from action_expert import ActionExpert
from future_imagination import FutureHead
from motion_tokenizer import MotionTokenizer
from thinkworld_episodes import Embodiment, InputError
from thinkworld_policy.backbones.base import Backbone
from thinkworld_policy.checkpoint.manifest import Manifest
from thinkworld_policy.processing.processor import Processor
from thinkworld_policy.processing.vocabulary import Vocabulary


class Parts(nn.Module):
    """Holds the backbone, the expert, the future head and the manifest of a `ThinkWorld`."""

    def __init__(
        self,
        manifest: Manifest,
        vocabulary: Vocabulary,
        motion_tokenizer: MotionTokenizer,
        backbone: Backbone,
        expert: ActionExpert,
        future_head: FutureHead | None,
    ) -> None:
        super().__init__()
        self.backbone, self.expert, self._head = backbone, expert, future_head
        self._tokenizers = vocabulary, motion_tokenizer
        self.manifest = manifest
        self.bf16 = False
        """Run the backbone and the head in BF16 over their FP32 weights. The expert stays in FP32."""

    @property
    def manifest(self) -> Manifest:
        """All that the model knows beside its weights. Setting it makes a new `processor`."""
        return self._manifest

    @manifest.setter
    def manifest(self, manifest: Manifest) -> None:
        vocabulary, motion_tokenizer = self._tokenizers
        self._manifest = manifest
        self.processor = Processor(
            manifest.prompt,
            self.backbone.chat_format(vocabulary),
            motion_tokenizer,
            manifest.statistics,
            manifest.future_queries,
            manifest.target.image_size,
            manifest.relative_actions,
        )

    @property
    def future_head(self) -> FutureHead:
        if self._head is None:
            raise InputError("This model was loaded without its future head: load it with future_head=True.")
        return self._head

    @property
    def has_future_head(self) -> bool:
        return self._head is not None

    def attach_future_head(self, head: FutureHead) -> None:
        """Gives a model that was loaded without its future head that head."""
        self._head = head

    @property
    def device(self) -> torch.device:
        return self.backbone.vlm.device

    @property
    def acting_depth(self) -> int | None:
        """How many of the backbone's layers it takes to act, if the expert's `layer_map` says. None for all."""
        layer_map = self.expert.config.layer_map
        return None if layer_map is None else max(layer_map) + 1

    def fit_chunks(self, embodiments: Iterable[Embodiment]) -> None:
        """Lets a loaded expert take these embodiments' chunks, where that loses nothing that it has learnt.

        Longer chunks need no new weights. For more channels, an expert that was never trained is made anew.
        """
        robots, config, output = list(embodiments), self.expert.config, self.expert.output.weight
        steps = max([config.max_steps, *(robot.steps for robot in robots)])
        channels = max([config.action_width, *(len(robot.action_names) for robot in robots)])
        self.expert.config = config = config.model_copy(update={"max_steps": steps})
        # A new expert's output layer is zero. Without weights to look at, the manifest has to do.
        untrained = not self.manifest.acts_for and (output.is_meta or not output.any())
        if channels > config.action_width and untrained:
            with torch.random.fork_rng(devices=[]), torch.device("meta" if output.is_meta else "cpu"):
                torch.default_generator.manual_seed(
                    0
                )  # The same weights on every rank, and in a resumed run.
                self.expert = ActionExpert(config.model_copy(update={"action_width": channels})).to(
                    output.device
                )

    def check_fits(self, embodiment: Embodiment) -> None:
        """Raises `InputError` if the embodiment's chunks are longer or wider than the expert takes."""
        limits, steps, channels = self.expert.config, embodiment.steps, len(embodiment.action_names)
        if channels > limits.action_width:
            raise InputError(
                f"{embodiment.name} has {channels} action channels, but the expert's weights take"
                f" {limits.action_width}: choose fewer channels, or train a new expert (leave out `init`,"
                " model.expert_weights and model.expert.action_width)."
            )
        if steps > limits.max_steps:
            raise InputError(
                f"{embodiment.name} has chunks of {steps} steps, but the expert takes {limits.max_steps}:"
                " leave out model.expert.max_steps, or shorten the embodiment's horizon."
            )
