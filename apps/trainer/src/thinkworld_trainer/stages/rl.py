"""RL: GRPO on the world reward, with a weak replay of labelled CoDs."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor

from cod_rl import Candidates, GRPOConfig, advantages, rl_loss, roll_out, rollout_loss
from thinkworld_episodes import InputError
from thinkworld_episodes.plugins import Reference, resolve
from thinkworld_policy import Batch, ThinkWorld, think, to_device
from thinkworld_policy.model.generation import scoring_turns
from thinkworld_policy.processing.batch import Counts, Frame, Turns
from thinkworld_policy.processing.loading import StepBatches, Stream
from thinkworld_trainer.engine import MicroBatchLoss, ParameterGroup, Split
from thinkworld_trainer.stages.base import AdaptingConfig, Stage

_USELESS_SHARE = 0.9
"""With this share of flat groups or malformed candidates, the run says that RL had little to learn from."""


class RlConfig(AdaptingConfig):
    steps: NonNegativeInt = 2000
    learning_rate: PositiveFloat = 1e-6
    warmup: float = Field(0.025, ge=0, le=1)
    validate_every: PositiveInt = 200
    replay_batch: PositiveInt = 64
    replay_sources: tuple[str, ...] | None = Field(None, min_length=1)
    """By default all that have wrist poses, whatever `sources` names."""
    max_cod_tokens: PositiveInt = 256
    """A candidate that has not closed by then is malformed."""
    frozen_scorer: bool = False
    """Imagines with the model as RL began, so that the policy cannot bend its own reward."""
    shuffle_futures: bool = False
    """A control: rewards each sample by another's future."""
    reward: Reference | None = None
    """A function of the imagined, future and current features, as `cod_rl` takes it. By default the world reward."""
    grpo: GRPOConfig = GRPOConfig()


class EncodedBatch(NamedTuple):
    """A batch with its visual features. The tower is frozen, so they serve every pass of a step."""

    batch: Batch
    features: Tensor


@dataclass(frozen=True)
class CodCandidates(Candidates):
    turns: Turns
    """Made once, so that the passes which score them need not wait for the device."""
    scorer_log_probs: Tensor | None


@dataclass(frozen=True)
class CodPolicy:
    """The model as a `cod_rl.TokenPolicy`."""

    model: ThinkWorld
    max_tokens: int
    scorer: ThinkWorld | None = None
    """Imagines in the model's place."""
    is_scorer: bool = False
    """Whether this model was the candidates' scorer, and so has read them already."""

    def sample(self, prompts: EncodedBatch, group_size: int, /) -> Candidates:
        batch, shape = prompts.batch, (group_size, self.max_tokens)
        uniforms = np.stack(
            [np.random.default_rng(seed).random(shape, dtype=np.float32) for seed in batch.seeds]
        )
        cache = self.model.prefill(batch.prompts, prompts.features)
        scorer = (self.scorer, self.scorer.prefill(batch.prompts, prompts.features)) if self.scorer else None
        draws = torch.from_numpy(uniforms).to(self.model.device)
        thoughts = think(self.model, cache, batch.windows, draws, scorer)
        well_formed = thoughts.mask.new_tensor(
            [[cod is not None for cod in group] for group in thoughts.cods]
        )
        # Equal CoDs must score the same, or their rows' rounding errors would be standardised into a signal.
        first = (thoughts.tokens[:, :, None] == thoughts.tokens[:, None]).all(-1).byte().argmax(-1)
        imagined = thoughts.imagined.take_along_dim(first[..., None, None], dim=1)
        sampled = thoughts.tokens, thoughts.mask, thoughts.log_probs, well_formed, imagined
        return CodCandidates(*sampled, scoring_turns(self.model, *sampled[:2]), thoughts.scorer_log_probs)

    def log_probs(self, prompts: EncodedBatch, candidates: Candidates, /) -> Tensor:
        assert isinstance(candidates, CodCandidates)
        if self.is_scorer and candidates.scorer_log_probs is not None:
            return candidates.scorer_log_probs
        cache = self.model.prefill(prompts.batch.prompts, prompts.features)
        return self.model.forward_suffix(cache, candidates.turns).log_probs[..., 1:]


@dataclass
class Rl(Stage[RlConfig]):
    name, seed_offset = "rl", 3
    loss_names = ("grpo",)
    _frozen: ThinkWorld | None = None
    _checked = False
    """Whether the sampler has been checked against the scorer. That waits for the device, so it is done once."""

    def __post_init__(self) -> None:
        self._reward_fn = self.config.reward and resolve(self.config.reward)

    @property
    def group_size(self) -> int:
        return self.config.grpo.group_size

    def streams(self, split: Split) -> list[Stream]:
        config = self.config
        videos = self.own_data.mixture({"future"}, self.seed, split)
        if not videos:
            return []
        streams = [Stream(videos, config.batch, self.seed, {"future", "current"})]
        replayed = self.data.only(config.replay_sources)
        labelled = replayed.mixture({"wrists"}, self.seed + 2**32, split, load_future=False)
        if labelled and config.grpo.replay_weight:
            streams.append(Stream(labelled, config.replay_batch, self.seed, {"wrists"}, name="replay"))
        return streams

    def choose_parameters(self) -> dict[str, ParameterGroup]:
        if self.config.grpo.kl or self.config.frozen_scorer:
            self._frozen = self.model.frozen_copy(share_weights=bool(self.config.lora_rank))
        return {"vlm": self.config.vlm_group(self.model, self.model.language_parameters())}

    def losses(self, batches: StepBatches) -> Iterator[MicroBatchLoss]:
        model, config, frozen = self.model, self.config, self._frozen
        policy = CodPolicy(model, config.max_cod_tokens, frozen if config.frozen_scorer else None)
        reference = (
            CodPolicy(frozen, config.max_cod_tokens, is_scorer=True) if frozen and config.grpo.kl else None
        )
        on_device = [to_device(batch, model.device) for batch in batches.streams["main"]]
        encoded = [EncodedBatch(batch, model.encode_images(batch.prompts)) for batch in on_device]
        frames = [frame for batch in on_device for frame in batch.futures]
        futures = iter(_deranged(frames, on_device[0].seeds[0]) if config.shuffle_futures else frames)
        rollouts = []
        for prompts in encoded:
            observed = (
                self.target(list(islice(futures, len(prompts.batch)))),
                self.target(prompts.batch.currents),
            )
            rollouts.append(
                roll_out(policy, reference, prompts, *observed, config.grpo, reward_fn=self._reward_fn)
            )

        rewards = torch.cat([rollout.rewards for rollout in rollouts])
        standardised = advantages(rewards, self._gather).split([len(batch) for batch in on_device])
        replays = batches.streams.get("replay", [])
        totals = Counts(*self.sum_over_ranks(sum(batch.counts.tokens for batch in replays), 0, 0))
        zero = rewards.new_zeros(())
        for index, (prompts, rollout) in enumerate(zip(encoded, rollouts, strict=True)):
            loss, metrics = rollout_loss(
                policy, prompts, rollout, standardised[index], config.grpo, on_policy=not self._checked
            )
            self._checked = True
            weight = len(prompts.batch) / config.batch
            weighted = {
                name: value if name.endswith("_gap") else weight * value for name, value in metrics.items()
            }
            dropped = 0 if index else batches.dropped
            yield MicroBatchLoss(rl_loss(weight * loss, zero, config.grpo), {**weighted, "dropped": dropped})

        for batch in replays:
            batch = to_device(batch, model.device)
            replay = model.compute_losses(batch, model(batch), totals)["token_loss"]
            yield MicroBatchLoss(rl_loss(zero, replay, config.grpo), {"replay_loss": replay})

    def end(self) -> None:
        self._frozen = None
        super().end()

    def review(self, metrics: list[dict[str, float]]) -> list[str]:
        malformed, flat = (
            fmean(step[name] for step in metrics) for name in ("malformed_share", "flat_share")
        )
        if malformed >= _USELESS_SHARE:
            return [
                f"rl had almost nothing to learn from: {malformed:.0%} of the sampled CoDs were malformed."
                " Train vlm_sft for longer, or raise rl.max_cod_tokens."
            ]
        if flat >= _USELESS_SHARE:
            return [
                f"rl had almost nothing to learn from: {flat:.0%} of the groups were flat, with one reward for all"
                " their candidates. Give it video that vlm_sft has not seen, or set rl.steps=0."
            ]
        return []

    def _gather(self, local: Tensor) -> Tensor:
        return local.new_tensor([row for rows in self.machine.gather(local.tolist()) for row in rows])


def _deranged(frames: list[Frame], seed: int) -> list[Frame]:
    """Returns the frames in a random order in which none keeps its index."""
    if len(frames) < 2:
        raise InputError("rl.shuffle_futures needs two samples on each rank: raise rl.batch.")
    cycle = np.random.default_rng(seed).permutation(len(frames))
    return [frames[i] for i in np.roll(cycle, 1)[cycle.argsort()]]
