"""The composed model: a VLM that writes CoDs, a head that imagines the future, and an expert that acts."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from future_imagination import LossConfig, future_loss
from thinkworld_episodes import InputError
from thinkworld_policy.backbones.attention import KVCache
from thinkworld_policy.model.outputs import ForwardPass, SuffixOutput
from thinkworld_policy.model.trainable import Trainable
from thinkworld_policy.processing.batch import Batch, Counts, Frame, Prompts, Turns, to_device

_PAPER_LOSS = LossConfig()
LOGITS_AT_ONCE = 2**27
"""The most logits that exist at a time. More are computed in chunks, and again in the backward pass."""


class ThinkWorld(Trainable):
    """The whole model. Make one with `build_model` or `load_model`.

    A training step is `sum(model.compute_losses(batch, model(batch)).values()).backward()`.
    """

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
