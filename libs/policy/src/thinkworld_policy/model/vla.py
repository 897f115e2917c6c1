"""The composed model: a VLM that writes CoDs, a head that imagines the future, and an expert that acts."""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Self

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from action_expert import ActionExpert
from future_imagination import FutureHead, LossConfig, future_loss
from motion_tokenizer import MotionTokenizer
from thinkworld_episodes import Embodiment, InputError
from thinkworld_policy.backbones.attention import KVCache
from thinkworld_policy.backbones.base import Backbone
from thinkworld_policy.checkpoint.manifest import Manifest
from thinkworld_policy.model.lora import Lora
from thinkworld_policy.model.outputs import ForwardPass, SuffixOutput
from thinkworld_policy.processing.batch import Batch, Counts, Frame, Prompts, Turns, to_device
from thinkworld_policy.processing.processor import Processor
from thinkworld_policy.processing.vocabulary import Vocabulary

_PAPER_LOSS = LossConfig()
LOGITS_AT_ONCE = 2**27
"""The most logits that exist at a time. More are computed in chunks, and again in the backward pass."""


def bf16_pays(device: torch.device, width: int) -> bool:
    """A CPU builds new BF16 kernels for each length of batch, which a narrow backbone never earns back."""
    return device.type != "cpu" or width >= 512


def has_bf16(device: torch.device) -> bool:
    """Whether the hardware computes in BF16. Emulated BF16 is slower than FP32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


class ThinkWorld(nn.Module):
    """The whole model. Make one with `build_model` or `load_model`.

    A training step is `sum(model.compute_losses(batch, model(batch)).values()).backward()`.
    """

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
        self._lora: Lora | None = None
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

    # Losses and actions

    def forward(self, batch: Batch) -> ForwardPass:
        """Runs the prompts, with the assistant's turns if any has a target.

        Args:
            batch: From `collate`, on the model's device.
        """
        if batch.sequences is None:
            prefilled = self.prefill(batch.prompts, depth=self.acting_depth)
            return ForwardPass(lambda: prefilled)
        embeddings = self.embed(batch.turns.ids)
        with self.autocast():
            hidden, cache = self.backbone.prefill_and_extend(
                batch.prompts, batch.turns, embeddings, batch.sequences
            )
        suffix = self._read_out(hidden, batch.turns)
        return ForwardPass(cache, suffix.hidden, suffix.log_probs, suffix.imagined)

    def compute_losses(
        self,
        batch: Batch,
        output: ForwardPass,
        totals: Counts | None = None,
        target: Callable[[Sequence[Frame]], Tensor] | None = None,
        future_config: LossConfig = _PAPER_LOSS,
    ) -> dict[str, Tensor]:
        """Computes each loss for which the batch has targets.

        Args:
            batch: The batch that `output` came from.
            output: `model(batch)`.
            totals: The counts of the whole step, over all micro-batches and ranks. Each loss is divided by its
                entry, so that the micro-batches' losses add up to the step's mean. By default `batch.counts`.
            target: Gives the DINO features of frames, as `future_imagination.CachedTarget` does. Needed only if
                the batch has futures.
            future_config: The future loss's constants.

        Returns:
            Unweighted FP32 scalars under some of the keys `token_loss` (cross-entropy of CoDs and answers),
            `future_loss` and `flow_loss`, in that order.
        """
        counts, totals, losses = batch.counts, totals or batch.counts, {}
        if counts.tokens and output.log_probs is not None:
            losses["token_loss"] = -output.log_probs.sum() / totals.tokens
        if output.imagined is not None:
            if target is None:
                raise InputError(
                    "The batch has future frames: pass target=CachedTarget(model.manifest.target)."
                )
            mean = future_loss(output.imagined, target(batch.futures), config=future_config)
            losses["future_loss"] = counts.futures / totals.futures * mean
        if counts.action_entries:
            losses["flow_loss"] = self._action_loss(self.expert.loss, batch, output, totals)
        return losses

    def distillation_loss(self, batch: Batch, output: ForwardPass, totals: Counts | None = None) -> Tensor:
        """Computes the loss of the student from `expert.add_student`. The arguments are `compute_losses`'s."""
        return self._action_loss(self.expert.distillation_loss, batch, output, totals or batch.counts)

    def _action_loss(
        self, loss: Callable[..., Tensor], batch: Batch, output: ForwardPass, totals: Counts
    ) -> Tensor:
        noise, time = to_device(tuple(self.expert.draw(batch.seeds, batch.actions.shape[1])), self.device)
        mean = loss(
            output.cache.keys, output.cache.values, batch.actions, batch.action_mask, batch.prompts.mask,
            noise=noise, time=time, layout=batch.layout,
        )  # fmt: skip
        return batch.counts.action_entries / totals.action_entries * mean

    @torch.no_grad()
    def sample_actions(self, prompts: Prompts, mask: Tensor, noise: Tensor | None = None) -> Tensor:
        """Samples a chunk of actions for each prompt. `Policy` does the same in the robot's units.

        Args:
            prompts: A batch's prompts.
            mask: Bool `[B, steps, action_width]`, true on the robot's steps and channels, as `batch.action_mask`.
            noise: Where the flow starts, of the same shape. By default drawn from torch's global generator.

        Returns:
            Normalised actions `[B, steps, action_width]`, with 0 where `mask` is false.
        """
        cache = self.prefill(prompts, depth=self.acting_depth)
        return self.expert.sample(cache.keys, cache.values, noise, mask, prompts.mask)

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

    # The passes that make up `forward`

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.bf16)

    def encode_images(self, prompts: Prompts) -> Tensor:
        """The visual features `[levels, visual tokens, width]` of a batch, which `prefill` can reuse."""
        with self.autocast():
            return self.backbone.features(prompts)

    def prefill(self, prompts: Prompts, features: Tensor | None = None, depth: int | None = None) -> KVCache:
        """Runs the prompts, and returns their keys and values in all layers or the first `depth`."""
        with self.autocast():
            return self.backbone.prefill(prompts, features, depth)

    def embed(self, ids: Tensor) -> Tensor:
        """Embeds token ids `[...]` as `[..., width]`. Negative ids are future queries."""
        embeddings = self.backbone.language.embed_tokens(ids.clamp(min=0))
        if self._head is not None:
            queries = nn.functional.embedding((-1 - ids).clamp(min=0), self._head.queries)
            embeddings = torch.where(ids[..., None] < 0, queries.to(embeddings.dtype), embeddings)
        return embeddings

    def extend(self, cache: KVCache, ids: Tensor, mask: Tensor) -> tuple[Tensor, KVCache]:
        """Appends `[B, G, T]` ids to the cache. Returns their hidden states `[B, G, T, width]` and the new cache."""
        embeddings = self.embed(ids)
        with self.autocast():
            return self.backbone.extend(cache, embeddings, mask)

    def next_log_probs(self, hidden: Tensor) -> Tensor:
        """The next token's FP32 log-probabilities `[..., vocabulary]`, from hidden states `[..., width]`."""
        with self.autocast():
            return self.backbone.log_probs(hidden)

    def forward_suffix(self, cache: KVCache, turns: Turns) -> SuffixOutput:
        """Teacher-forces the turns after their prompts. Logits are computed only for supervised tokens."""
        embeddings = self.embed(turns.ids)
        with self.autocast():
            hidden, _ = self.backbone.extend(cache, embeddings, turns.mask, packing=turns.packing)
        return self._read_out(hidden, turns)

    read, respond = prefill, forward_suffix  # Their names in the manual of 0.2.0.

    def _read_out(self, hidden: Tensor, turns: Turns) -> SuffixOutput:
        states, imagined = hidden.flatten(0, 2), None
        log_probs = states.new_zeros(len(states), dtype=torch.float32)
        if len(turns.labels):
            scores = self._label_log_probs(states.index_select(0, turns.label_indices - 1), turns.labels)
            log_probs = log_probs.index_copy(0, turns.label_indices, scores)
        if len(turns.query_indices):
            queries = states.index_select(0, turns.query_indices).unflatten(
                0, (-1, self.manifest.future_queries)
            )
            with self.autocast():
                imagined = self.future_head(queries).float()
        return SuffixOutput(hidden, log_probs.view(turns.ids.shape), imagined)

    def _label_log_probs(self, states: Tensor, labels: Tensor) -> Tensor:
        def chunk(states: Tensor, labels: Tensor) -> Tensor:
            return self.next_log_probs(states).gather(1, labels[:, None])[:, 0]

        size = max(1, LOGITS_AT_ONCE // len(self.processor.vocabulary))
        if len(labels) <= size:
            return chunk(states, labels)
        chunks = zip(states.split(size), labels.split(size), strict=True)
        return torch.cat([checkpoint(chunk, *part, use_reentrant=False) for part in chunks])

    # What a trainer does before and after a stage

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
