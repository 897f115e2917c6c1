"""RL: GRPO on the world reward, with a weak replay of labelled CoDs."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor

from cod_rl import Candidates, GRPOConfig, advantages, rl_loss, roll_out, rollout_loss
from thinkworld_episodes import InputError
from thinkworld_policy import Batch, ThinkWorld, score, think, to_device
from thinkworld_policy.processing.batch import Frame
from thinkworld_trainer.engine import Parts
from thinkworld_trainer.features import Features
from thinkworld_trainer.loading import StepData, Stream
from thinkworld_trainer.stages.base import Share, Split, Stage, StageConfig, language_parameters


class RlConfig(StageConfig):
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
    grpo: GRPOConfig = GRPOConfig()


class Seen(NamedTuple):
    """A batch with its visual features. The tower is frozen, so they serve every pass of a step."""

    batch: Batch
    features: Tensor


@dataclass(frozen=True)
class CodPolicy:
    """The model as `cod_rl` sees it."""

    model: ThinkWorld
    max_tokens: int
    scorer: ThinkWorld | None = None
    """Imagines in the model's place."""

    def sample(self, prompts: Seen, group_size: int, /) -> Candidates:
        batch, shape = prompts.batch, (group_size, self.max_tokens)
        uniforms = np.stack(
            [np.random.default_rng(seed).random(shape, dtype=np.float32) for seed in batch.seeds]
        )
        context = self.model.prefill(batch.prompts, prompts.features)
        scorer = (self.scorer, self.scorer.prefill(batch.prompts, prompts.features)) if self.scorer else None
        draws = torch.from_numpy(uniforms).to(self.model.device)
        thoughts = think(self.model, context, batch.windows, draws, scorer)
        well_formed = thoughts.mask.new_tensor(
            [[cod is not None for cod in group] for group in thoughts.cods]
        )
        # Equal CoDs must score the same, or their rows' rounding errors would be standardised into a signal.
        first = (thoughts.tokens[:, :, None] == thoughts.tokens[:, None]).all(-1).byte().argmax(-1)
        imagined = thoughts.imagined.take_along_dim(first[..., None, None], dim=1)
        return Candidates(thoughts.tokens, thoughts.mask, thoughts.log_probs, well_formed, imagined)

    def log_probs(self, prompts: Seen, candidates: Candidates, /) -> Tensor:
        context = self.model.prefill(prompts.batch.prompts, prompts.features)
        return score(self.model, context, candidates.tokens, candidates.mask)


@dataclass
class Rl(Stage[RlConfig]):
    name = "rl"
    _frozen: ThinkWorld | None = None

    def streams(self, split: Split) -> list[Stream]:
        config, always = self.config, range(2**32)
        videos = self.own.mixture({"future"}, self.seed, split)
        if not videos:
            return []
        streams = [Stream(videos, config.batch, always, self.seed, {"future", "current"})]
        replayed = self.data.only(config.replay_sources)
        labelled = replayed.mixture({"wrists"}, self.seed + 2**32, split, load_future=False)
        if labelled and config.grpo.replay_weight:
            streams.append(
                Stream(labelled, config.replay_batch, always, self.seed, {"wrists"}, name="replay")
            )
        return streams

    def begin(self, model: ThinkWorld) -> Parts:
        if self.config.grpo.kl or self.config.frozen_scorer:
            shared = [model.processor, model.expert, model.future_head, *model.backbone.vision]
            self._frozen = copy.deepcopy(model, {id(part): part for part in shared}).requires_grad_(False)
        return [(language_parameters(model), self.config.learning_rate)]

    def shares(self, model: ThinkWorld, features: Features, data: StepData) -> Iterator[Share]:
        config, frozen = self.config, self._frozen
        policy = CodPolicy(model, config.max_cod_tokens, frozen if config.frozen_scorer else None)
        reference = CodPolicy(frozen, config.max_cod_tokens) if frozen and config.grpo.kl else None
        batches = [to_device(batch, model.device) for batch in data.batches["main"]]
        seen = [Seen(batch, model.encode_images(batch.prompts)) for batch in batches]
        futures = [frame for batch in batches for frame in batch.futures]
        if config.shuffle_futures:
            futures = _deranged(futures, batches[0].seeds[0])
        waiting = iter(futures)
        rollouts = [
            roll_out(
                policy, reference, s, features(list(islice(waiting, len(s.batch)))), features(s.batch.currents),
                config.grpo,
            )
            for s in seen
        ]  # fmt: skip
        rewards = torch.cat([rollout.rewards for rollout in rollouts])
        standardised = advantages(rewards, self._gather).split([len(batch) for batch in batches])
        replays = data.batches.get("replay", [])
        (tokens,) = self.total(sum(int(batch.turns.supervised.sum()) for batch in replays))
        zero = rewards.new_zeros(())
        for prompts, rollout, advantage in zip(seen, rollouts, standardised, strict=True):
            loss, metrics = rollout_loss(policy, prompts, rollout, advantage, config.grpo)
            weight = len(prompts.batch) / config.batch
            weighted = {
                name: value * (1 if name.endswith("_gap") else weight) for name, value in metrics.items()
            }
            yield Share(rl_loss(weight * loss, zero, config.grpo), weighted)

        for batch in replays:
            batch = to_device(batch, model.device)
            replay = -model.forward_suffix(model.prefill(batch.prompts), batch.turns).log_probs.sum() / tokens
            yield Share(rl_loss(zero, replay, config.grpo), {"replay_loss": replay})

    def end(self, model: ThinkWorld) -> None:
        self._frozen = None

    def _gather(self, local: Tensor) -> Tensor:
        return local.new_tensor([row for rows in self.machine.gather(local.tolist()) for row in rows])


def _deranged(frames: list[Frame], seed: int) -> list[Frame]:
    """In a random order in which none keeps its place."""
    if len(frames) < 2:
        raise InputError("rl.shuffle_futures needs two samples on each rank: raise rl.batch.")
    cycle = np.random.default_rng(seed).permutation(len(frames))
    return [frames[i] for i in np.roll(cycle, 1)[cycle.argsort()]]
