"""What a trainer does to the model before and after a stage."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Self

import torch
from torch import nn

from thinkworld_policy.checkpoint.manifest import Manifest
from thinkworld_policy.model.lora import Lora
from thinkworld_policy.model.parts import Parts


class Trainable(Parts):
    """Chooses which of a `ThinkWorld`'s weights learn, where, and in which precision."""

    _lora: Lora | None = None

    def vlm_parameters(self) -> list[nn.Parameter]:
        """Every parameter of the backbone that may be trained: all but those of a tower that stays frozen."""
        return _parameters_outside(self.backbone, self.backbone.frozen)

    def language_parameters(self) -> list[nn.Parameter]:
        """The backbone's parameters without those of the vision tower and its projector."""
        return _parameters_outside(self.backbone, self.backbone.vision)

    def prepare(
        self,
        device: torch.device,
        *,
        bf16: bool = False,
        tower_bf16: bool = False,
        checkpointing: float = 0,
        compile: bool = False,
        feature_cache_mb: int = 1000,
    ) -> None:
        """Moves the model to `device`, and sets it up so that a training step depends on its data alone.

        Args:
            device: Where to train.
            bf16: Run the backbone and the head in BF16.
            tower_bf16: Run a frozen tower in BF16, which pays even before a decoder too narrow for `bf16`.
            checkpointing: As for `set_checkpointing`.
            compile: Compile the backbone's layers.
            feature_cache_mb: The memory for a frozen tower's features, which are kept from stage to stage.
        """
        self.to(device).eval()
        for weight in self.parameters():
            # Weights mapped from a file lie at odd addresses, where kernels round otherwise than in an unbroken run.
            if weight.data_ptr() % 64:
                weight.data = weight.data.clone()
        self.bf16 = bf16
        self.backbone.start_training(feature_cache_mb, tower_bf16)
        # cuDNN's attention plans anew for every shape, which costs more than it saves when lengths keep changing.
        torch.backends.cuda.enable_cudnn_sdp(False)
        if compile:
            self.backbone.compile(dynamic=True)
        self.set_checkpointing(checkpointing)

    def set_checkpointing(self, share: float) -> None:
        """Saves memory by recomputing this share of the backbone's layers, and with any the expert's too."""
        self.backbone.checkpointing, self.expert.checkpointing = share, share > 0

    def set_trainable(self, parameters: Iterable[nn.Parameter]) -> None:
        """Freezes all other parameters. With `bf16`, frozen matrices are held in BF16 until `finish_training`."""
        self.backbone.restore_frozen()
        self.requires_grad_(False)
        for parameter in parameters:
            parameter.requires_grad_(True)
        if self.bf16:
            self.backbone.round_frozen()

    def finish_training(self) -> None:
        """Makes the model ready to be saved: restores the frozen matrices' precision and merges any LoRA."""
        self.backbone.restore_frozen()
        self.merge_lora()

    @contextmanager
    def as_finished(self, manifest: Manifest) -> Iterator[Self]:
        """Yields, for `save_model` alone, what `finish_training` would make. Training goes on unchanged after it."""
        finished = copy.copy(self)
        finished.manifest = manifest
        with (
            self.backbone.unrounded(),
            self._lora.merged() if self._lora else nullcontext(),
            ExitStack() as undo,
        ):
            for weight in self.parameters():
                # ZeRO's weights are views of one buffer, which safetensors refuses.
                if weight.untyped_storage().nbytes() > weight.nbytes:
                    undo.callback(setattr, weight, "data", weight.data)
                    weight.data = weight.data.to("cpu", copy=True)
            yield finished

    def add_lora(self, rank: int, *, tokens: bool = False) -> list[nn.Parameter]:
        """Adds LoRA adapters to the language model's linear layers, and returns their parameters. It needs peft.

        With `tokens`, the embeddings and logits of the motion, state and think tokens are trained too.
        """
        self._lora = Lora(self.backbone, rank, self.processor.vocabulary.added if tokens else ())
        return self._lora.parameters()

    def merge_lora(self) -> None:
        """Adds the adapters into the weights and removes them. Without adapters it does nothing."""
        if self._lora:
            self._lora.merge()
            self._lora = None

    def frozen_copy(self, *, share_weights: bool = False) -> Self:
        """Copies the language model, as RL's reference. The other parts are shared, and become frozen here too.

        Before `add_lora`, pass `share_weights`: adapters leave the weights as they are, so the copy takes no memory.
        """
        shared: list[object] = [
            self.processor,
            self._tokenizers,
            self.expert,
            self._head,
            *self.backbone.vision,
        ]
        if share_weights:
            shared += self.backbone.parameters()
        return copy.deepcopy(self, {id(part): part for part in shared}).requires_grad_(False)


def _parameters_outside(whole: nn.Module, parts: Iterable[nn.Module]) -> list[nn.Parameter]:
    excluded = {parameter for part in parts for parameter in part.parameters()}
    return [parameter for parameter in whole.parameters() if parameter not in excluded]
