"""The composed model: a backbone that thinks in CoDs, a head that imagines, an expert that acts."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from action_expert import ActionExpert
from future_imagination import FutureHead
from motion_tokenizer import MotionTokenizer
from thinkworld_episodes import Embodiment, InputError, Statistics
from thinkworld_policy.backbones.attention import KVCache
from thinkworld_policy.backbones.base import Backbone
from thinkworld_policy.checkpoint.manifest import Manifest
from thinkworld_policy.processing.batch import Prompts, Turns
from thinkworld_policy.processing.processor import Processor
from thinkworld_policy.processing.vocabulary import Vocabulary


def has_bf16(device: torch.device) -> bool:
    """Whether the hardware computes in BF16. Emulated, it is slower than FP32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


@dataclass(frozen=True)
class SuffixOutput:
    log_probs: Tensor
    """`[B, G, T]`: of each supervised token, and 0 elsewhere."""
    imagined: Tensor | None
    """`[turns with queries, patches, features]`, or None if there are none."""


class ThinkWorld(nn.Module):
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
        self.manifest = manifest
        self.backbone, self.expert, self._head = backbone, expert, future_head
        self.processor = Processor(
            manifest.prompt,
            backbone.chat_format(vocabulary),
            motion_tokenizer,
            manifest.statistics,
            manifest.future_queries,
            manifest.target.image_size,
        )
        self.bf16 = False
        """Run the backbone and the head in BF16 over their FP32 weights. The expert stays in FP32."""

    @property
    def future_head(self) -> FutureHead:
        if self._head is None:
            raise InputError("This model was loaded without its future head: load it with future_head=True.")
        return self._head

    @property
    def device(self) -> torch.device:
        return self.backbone.vlm.device

    def adopt(self, embodiments: Mapping[str, Embodiment], statistics: Mapping[str, Statistics]) -> None:
        """Turns a trained model to new data. It acts for no one until its expert has seen the new scales."""
        changes = {"embodiments": dict(embodiments), "statistics": dict(statistics), "acts_for": ()}
        self.manifest = self.manifest.model_copy(update=changes)
        self.processor = replace(self.processor, statistics=self.manifest.statistics)

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.bf16)

    def encode_images(self, prompts: Prompts) -> Tensor:
        with self.autocast():
            return self.backbone.features(prompts)

    def prefill(self, prompts: Prompts, features: Tensor | None = None) -> KVCache:
        """The prompts' keys and values: all that the expert is given."""
        with self.autocast():
            return self.backbone.prefill(prompts, features)

    def embed(self, ids: Tensor) -> Tensor:
        """Embeds token ids, of which the negative ones are future queries."""
        embeddings = self.backbone.language.embed_tokens(ids.clamp(min=0))
        if self._head is not None:
            queries = nn.functional.embedding((-1 - ids).clamp(min=0), self._head.queries)
            embeddings = torch.where(ids[..., None] < 0, queries.to(embeddings.dtype), embeddings)
        return embeddings

    def extend(self, context: KVCache, ids: Tensor, mask: Tensor) -> tuple[Tensor, KVCache]:
        """Hidden states for `[B, G, T]` ids as `embed` takes them."""
        embeddings = self.embed(ids)
        with self.autocast():
            return self.backbone.extend(context, embeddings, mask)

    def next_log_probs(self, hidden: Tensor) -> Tensor:
        with self.autocast():
            return self.backbone.log_probs(hidden)

    def forward_suffix(self, context: KVCache, turns: Turns) -> SuffixOutput:
        """Teacher-forces the turns. Logits are computed only where they are supervised."""
        hidden, _ = self.extend(context, turns.ids, turns.mask)
        log_probs = torch.zeros_like(turns.ids, dtype=torch.float32)
        if len(said := turns.ids[turns.supervised]):
            scores = self.next_log_probs(hidden[:, :, :-1][turns.supervised[:, :, 1:]])
            log_probs = log_probs.masked_scatter(turns.supervised, scores.gather(1, said[:, None]))

        states = hidden[turns.ids < 0]
        if len(states) == 0:
            return SuffixOutput(log_probs, None)
        with self.autocast():
            imagined = self.future_head(states.unflatten(0, (-1, self.manifest.future_queries)))
        return SuffixOutput(log_probs, imagined.float())
