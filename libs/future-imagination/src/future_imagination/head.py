"""The future queries, and the decoder from their hidden states to a map of patch features."""

from typing import Self

import torch
from pydantic import BaseModel, ConfigDict, PositiveInt, model_validator
from torch import Tensor, nn

from future_imagination import storage
from future_imagination.storage import Source

_FORMAT = "future-head"


class ImaginationConfig(BaseModel):
    """The paper's sizes. It leaves out the decoder's `width`, `heads` and `mlp_ratio`, so those are ours."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    queries: PositiveInt = 64
    input_width: PositiveInt = 2048
    width: PositiveInt = 1280
    layers: PositiveInt = 6
    heads: PositiveInt = 16
    mlp_ratio: PositiveInt = 4
    patches: PositiveInt = 196
    feature_width: PositiveInt = 1280

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.width % self.heads:
            raise ValueError(f"width {self.width} must be a multiple of heads ({self.heads})")
        return self


class FutureHead(nn.Module):
    """Decodes the hidden states of learned queries into a map of future patch features.

    A two-layer MLP maps the states to the decoder's width. One learned slot per patch then reads them through
    pre-norm layers of self-attention, cross-attention and an MLP.

    Example:
        >>> inputs = torch.cat([embeddings, head.queries.expand(len(embeddings), -1, -1)], dim=1)
        >>> imagined = head(model(inputs)[:, -head.config.queries :])
    """

    def __init__(self, config: ImaginationConfig | None = None) -> None:
        super().__init__()
        self.config = config = config or ImaginationConfig()
        # The queries stand among token embeddings, so they start at that scale.
        self.queries = nn.Parameter(0.02 * torch.randn(config.queries, config.input_width))
        # Only its slot tells a patch where it is, so it starts large enough to outlast the layers' updates.
        self.slots = nn.Parameter(torch.randn(config.patches, config.width))
        self.project = nn.Sequential(
            nn.LayerNorm(config.input_width),
            nn.Linear(config.input_width, config.width),
            nn.GELU(),
            nn.Linear(config.width, config.width),
            nn.LayerNorm(config.width),
        )
        self.layers = nn.ModuleList(
            nn.TransformerDecoderLayer(
                config.width,
                config.heads,
                config.mlp_ratio * config.width,
                dropout=0.0,
                activation="gelu",
                batch_first=True,
                norm_first=True,
            )
            for _ in range(config.layers)
        )
        self.output = nn.Sequential(nn.LayerNorm(config.width), nn.Linear(config.width, config.feature_width))

    def forward(self, query_states: Tensor) -> Tensor:
        """Imagine the future's patch features.

        Args:
            query_states: [B, queries, input_width] of any float dtype, the model's output at the queries' positions.

        Returns:
            [B, patches, feature_width] in the head's dtype, not normalised.
        """
        if query_states.shape[1:] != self.queries.shape:
            raise ValueError(
                f"query_states must be [batch, {self.config.queries}, {self.config.input_width}], not "
                f"{list(query_states.shape)}: pass the hidden states at the queries' positions only"
            )
        memory = self.project(query_states.to(self.slots.dtype))
        hidden = self.slots.expand(len(memory), -1, -1)
        for layer in self.layers:
            hidden = layer(hidden, memory)
        return self.output(hidden)

    def save_pretrained(self, folder: Source) -> None:
        """Write `config.json` and `model.safetensors` into `folder`, which must hold no other model."""
        storage.save(folder, _FORMAT, self.config, self)

    @classmethod
    def from_pretrained(cls, source: Source) -> Self:
        """Load what `save_pretrained` wrote, from a folder or a hub id, in FP32 on the CPU."""
        config = storage.load_config(source, _FORMAT, ImaginationConfig)
        with torch.device("meta"):
            head = cls(config)
        storage.load_weights(source, head.to_empty(device="cpu"))
        return head.eval()
