"""Sampling padded to one shape, so that one CUDA graph serves every call."""

import torch
from torch import Tensor

from action_expert.checks import check_chunk, check_context, check_previous, check_shape
from action_expert.chunking import Continuation
from action_expert.context import Layers, merge_heads
from action_expert.expert import ActionExpert
from action_expert.replay import Graphed


class GraphedSampler:
    """Replays `expert.sample` as one CUDA graph, for chunks of one shape over any KV cache up to a length.

    The graph is captured here, once, and caches are padded to it, so a new prompt length never stalls a
    call. Off CUDA, the same padded call runs without a graph; `graphed` says which. The expert must stay
    on its device, and the sampler serves one thread at a time.

    Args:
        expert: The expert, usually after `for_inference()` and `compile()`.
        layers: The number of layers in the KV cache.
        tokens: The longest cache.
        batch: The number of examples in every call.
        steps: The length of every chunk, by default the expert's `max_steps`.
    """

    @torch.inference_mode(False)
    def __init__(
        self, expert: ActionExpert, *, layers: int, tokens: int, batch: int = 1, steps: int | None = None
    ) -> None:
        self._config = config = expert.config
        weight = expert.embed.weight
        chunk = (batch, steps or config.max_steps, config.action_width)
        # Matrix products are fastest on lengths that are a multiple of 64.
        self.tokens = tokens + -tokens % 64
        self._context = weight.new_zeros(2, layers, batch, self.tokens, config.context_width)
        self._context_mask = weight.new_ones(batch, self.tokens, dtype=torch.bool)
        self._noise = weight.new_zeros(chunk, dtype=torch.float32)
        self._mask = weight.new_ones(chunk, dtype=torch.bool)
        self._previous = Continuation(torch.zeros_like(self._noise), self._noise.new_zeros(chunk[:2]))
        keys, values = (half.unbind() for half in self._context)

        def sample() -> Tensor:
            return expert.sample(
                keys, values, self._noise, self._mask, self._context_mask, previous=self._previous
            )

        self.graphed = weight.is_cuda
        self._replay = Graphed(sample, weight.device) if self.graphed else sample
        if self.graphed:
            self._replay()

    @torch.no_grad()
    def __call__(
        self,
        keys: Layers,
        values: Layers,
        noise: Tensor,
        mask: Tensor | None = None,
        context_mask: Tensor | None = None,
        *,
        previous: Continuation | None = None,
    ) -> Tensor:
        """Take the arguments of `ActionExpert.sample`, and return its FP32 [B, steps, action_width] actions."""
        check_shape("noise", noise, self._noise.shape)
        check_chunk("noise", noise, mask, self._config)
        check_context(keys, values, context_mask, len(noise), self._config)
        check_previous(previous, noise)
        tokens, layers = keys[0].shape[-2], self._context.shape[1]
        if tokens > self.tokens or len(keys) != layers:
            raise ValueError(
                f"got {len(keys)} layers of {tokens} tokens but this sampler takes {layers} of up to "
                f"{self.tokens}: build one with those sizes"
            )
        self._context[..., :tokens, :] = torch.stack([merge_heads(x) for x in (*keys, *values)]).unflatten(
            0, (2, -1)
        )
        # Hidden is not enough: a NaN left by an earlier, longer context would survive its zero weight.
        self._context[..., tokens:, :] = 0
        self._context_mask[:, :tokens] = True if context_mask is None else context_mask
        self._context_mask[:, tokens:] = False
        self._noise.copy_(noise)
        self._mask[:] = True if mask is None else mask
        self._previous.actions[:], self._previous.weights[:] = (0, 0) if previous is None else previous
        return self._replay()
