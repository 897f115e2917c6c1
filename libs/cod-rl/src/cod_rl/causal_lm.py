"""A transformers causal language model as a `TokenPolicy`."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from cod_rl.errors import InputError
from cod_rl.policy import Candidates

Prompts = Mapping[str, Tensor]


class CausalLMPolicy:
    """Samples with `generate` from the very distribution that `log_probs` scores.

    That is the plain softmax. transformers' default top-k and all of the model's own `generation_config`
    (temperature, top-p, penalties, beams...) are set aside, and dropout is off. The model is left as it was.

    A batch of prompts is what a tokenizer or a processor returns: `input_ids` and `attention_mask` [B, S], padded
    on either side, and any other tensors that the model takes, such as `pixel_values`.

    Example:
        >>> policy = CausalLMPolicy(model, imagine, max_new_tokens=32)
        >>> reference = CausalLMPolicy(copy.deepcopy(model), imagine, max_new_tokens=32)
        >>> prompts = tokenizer(texts, padding=True, return_tensors="pt")
        >>> loss, metrics = world_grpo_loss(policy, reference, prompts, future, current)

    Args:
        model: A decoder-only model with `generate`.
        imagine: `(prompts, tokens [B, K, T], mask [B, K, T]) -> [B, K, P, D]`, the features that each candidate
            leads one to expect. The reward function gets them.
        max_new_tokens: A candidate that has not ended by then is malformed.
        eos_token_id: The token or tokens that end a candidate, by default the model's. With `[]`, every candidate
            is well formed and has `max_new_tokens` tokens.
        allowed_tokens: The ids that may be sampled besides those, such as a motion vocabulary. By default, all
            but the placeholders of images and videos.
    """

    def __init__(
        self,
        model: Any,
        imagine: Callable[[Prompts, Tensor, Tensor], Tensor],
        *,
        max_new_tokens: int,
        eos_token_id: int | Sequence[int] | None = None,
        allowed_tokens: Sequence[int] | None = None,
    ) -> None:
        if model.config.is_encoder_decoder:
            raise InputError(f"{type(model).__name__} is an encoder-decoder: use a causal language model")
        if max_new_tokens < 1:
            raise InputError(f"max_new_tokens is {max_new_tokens}: allow at least 1")
        self.model, self.imagine, self.max_new_tokens = model, imagine, max_new_tokens
        eos = model.generation_config.eos_token_id if eos_token_id is None else eos_token_id
        self._eos: list[int] = [] if eos is None else torch.as_tensor(eos).flatten().tolist()
        self._suppressed = _suppressed(model, allowed_tokens, self._eos)

    @torch.no_grad()
    def sample(self, prompts: Prompts, group_size: int, /) -> Candidates:
        """Draw `group_size` candidates for each prompt, with torch's global generator."""
        from transformers import GenerationConfig

        config = GenerationConfig(
            do_sample=True,
            top_k=0,
            max_new_tokens=self.max_new_tokens,
            eos_token_id=self._eos or None,
            pad_token_id=self._eos[0] if self._eos else None,
            suppress_tokens=self._suppressed or None,
            output_scores=True,
            return_dict_in_generate=True,
        )
        inputs = self._inputs(prompts, group_size)
        with _without_dropout(self.model), _generation_config(self.model, config):
            output = self.model.generate(**inputs, generation_config=config)
        tokens = output.sequences[:, inputs["input_ids"].shape[1] :]
        # `scores` are the logits as they were sampled from, so `check_sampler` sees anything that altered them.
        steps = [_log_probs(scores, drawn) for scores, drawn in zip(output.scores, tokens.T, strict=True)]
        tokens, log_probs = _by_prompt(tokens, group_size), _by_prompt(torch.stack(steps, dim=1), group_size)

        ends = torch.isin(tokens, tokens.new_tensor(self._eos))
        mask = ends.cumsum(dim=2) - ends.long() == 0
        well_formed = ends.any(dim=2) if self._eos else mask.any(dim=2)
        imagined = self.imagine(prompts, tokens, mask)
        return Candidates(tokens, mask, torch.where(mask, log_probs, 0.0), well_formed, imagined)

    def log_probs(self, prompts: Prompts, candidates: Candidates, /) -> Tensor:
        """Score the candidates' tokens in one differentiable pass. Returns FP32 [B, K, T], with 0 on padding."""
        _, group_size, length = candidates.tokens.shape
        inputs = self._inputs(prompts, group_size)
        tokens = candidates.tokens.transpose(0, 1).flatten(0, 1)
        prompt_ids, prompt_mask = inputs["input_ids"], inputs["attention_mask"]
        # The last token predicts nothing. Padding after an end is seen only by more padding.
        whole: dict[str, Any] = {
            name: F.pad(value, (0, length - 1)) if value.shape == prompt_ids.shape else value
            for name, value in inputs.items()
        }
        whole["input_ids"] = torch.cat([prompt_ids, tokens[:, :-1]], dim=1)
        whole["attention_mask"] = F.pad(prompt_mask, (0, length - 1), value=1)
        if _takes(self.model, "position_ids") and not _places_its_own_tokens(self.model):
            # As `generate` counts them: a bare forward pass would count the padding too.
            whole["position_ids"] = (whole["attention_mask"].cumsum(dim=1) - 1).clamp(min=0)
        if _takes(self.model, "logits_to_keep"):
            whole["logits_to_keep"] = length
        with _without_dropout(self.model):
            logits = self.model(**whole, use_cache=False).logits[:, -length:].float()
        if self._suppressed:
            logits = logits.index_fill(-1, tokens.new_tensor(self._suppressed), -torch.inf)
        return torch.where(candidates.mask, _by_prompt(_log_probs(logits, tokens), group_size), 0.0)

    def _inputs(self, prompts: Prompts, group_size: int) -> dict[str, Tensor]:
        """Move the padding to the left, and repeat the batch `group_size` times."""
        inputs = {name: value.to(self.model.device) for name, value in prompts.items()}
        ids = inputs["input_ids"]
        real = inputs["attention_mask"] = inputs.get("attention_mask", torch.ones_like(ids)).long()
        order = real.argsort(dim=1, stable=True)
        # Whole batches end to end stay right for tensors with no batch axis, such as Qwen-VL's patches.
        return {
            name: torch.cat([value.gather(1, order) if value.shape == ids.shape else value] * group_size)
            for name, value in inputs.items()
        }


def _by_prompt(rows: Tensor, group_size: int) -> Tensor:
    """[K * B, T] -> [B, K, T]."""
    return rows.unflatten(0, (group_size, -1)).transpose(0, 1).contiguous()


def _log_probs(logits: Tensor, tokens: Tensor) -> Tensor:
    return logits.float().log_softmax(dim=-1).gather(-1, tokens[..., None])[..., 0]


def _suppressed(model: Any, allowed: Sequence[int] | None, eos: list[int]) -> list[int]:
    vocabulary = set(range(model.config.get_text_config().vocab_size))
    if allowed is None:
        placeholders = {getattr(model.config, name, None) for name in ("image_token_id", "video_token_id")}
        return sorted(vocabulary.intersection(placeholders))
    wanted = set(map(int, allowed))
    if not wanted or not wanted <= vocabulary:
        raise InputError(f"allowed_tokens must be one or more ids from 0 to {len(vocabulary) - 1}")
    return sorted(vocabulary - wanted - set(eos))


def _generators(model: Any) -> list[Any]:
    """The transformers model, which a wrapper such as PEFT's may hold."""
    return [module for module in model.modules() if vars(module).get("generation_config") is not None]


def _takes(model: Any, argument: str) -> bool:
    return any(argument in inspect.signature(module.forward).parameters for module in _generators(model))


def _places_its_own_tokens(model: Any) -> bool:
    """Whether the model derives multimodal rotary positions from the attention mask, as Qwen-VL does."""
    return any(hasattr(module, "get_rope_index") for module in model.modules())


@contextmanager
def _generation_config(model: Any, config: Any) -> Iterator[None]:
    """`generate` fills every setting that its caller leaves unset from the model's config, so replace that."""
    originals = {module: module.generation_config for module in _generators(model)}
    try:
        for module in originals:
            module.generation_config = config
        yield
    finally:
        for module, original in originals.items():
            module.generation_config = original


@contextmanager
def _without_dropout(model: Any) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()
        yield
    finally:
        for module, training in modes.items():
            module.training = training
