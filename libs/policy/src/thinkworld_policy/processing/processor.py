"""From an observation to a prompt and from a sample to an example: one path for training and deployment."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from hashlib import blake2b

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import BaseModel, ConfigDict, Field, PositiveInt

from motion_tokenizer import MotionTokenizer, actor_frame, wrist_deltas
from thinkworld_episodes import (
    Embodiment,
    Image,
    InputError,
    Observation,
    Sample,
    Scale,
    Statistics,
    WristPath,
)
from thinkworld_policy.backbones.chat import ChatFormat
from thinkworld_policy.processing.actions import ActionSpace
from thinkworld_policy.processing.augmentation import Augmentation, AugmentationConfig
from thinkworld_policy.processing.batch import Example, Frame, Turn, assistant_turn
from thinkworld_policy.processing.prompt import Piece, Prompt, VisionInput, lay_out
from thinkworld_policy.processing.template import instruction_text
from thinkworld_policy.processing.vocabulary import STATE_BINS, Vocabulary

ALL_TARGETS = frozenset({"wrists", "future", "actions", "answer"})
_REMEMBERED_CODS = 50_000
_STATE_MARGIN = 0.1
"""A state within this share of its range's width outside that range gets no tokens for a wider one."""


class PromptConfig(BaseModel):
    """The sizes of a prompt. Areas are in pixels."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    min_pixels: PositiveInt = 4096
    image_pixels: PositiveInt = 200_704
    """The largest area of a current view. The aspect ratio is kept."""
    history_pixels: PositiveInt = 50_176
    history_frames: int = Field(16, ge=0)
    max_tokens: PositiveInt = 2048
    """Of the prompt and the assistant's turn together."""
    blind: bool = False
    """Blanks every image in the prompt, in training and deployment: the baseline that cannot see."""


class TooLongError(InputError):
    """The sequence has more than `max_tokens` tokens. Cutting it would cut its supervision."""


def motion_of(wrists: WristPath) -> NDArray[np.floating]:
    """Gives the wrist deltas `[steps, 6 * hands]`, in the robot's base frame or, for a person, the actor frame."""
    if wrists.forward is None or wrists.up is None:
        return wrist_deltas(wrists.poses)
    return wrist_deltas(wrists.poses, actor_frame(wrists.forward, wrists.up))


@dataclass(frozen=True)
class Processor:
    """Makes prompts and training examples. It holds no weights, so it is cheap to send to data-loader workers."""

    config: PromptConfig
    chat: ChatFormat
    motion_tokenizer: MotionTokenizer
    statistics: Mapping[str, Statistics]
    future_queries: int
    future_size: int
    """The side of the DINO target's input."""
    relative_actions: bool = False
    """Whether position targets are predicted as offsets from the current state."""
    _cods: dict[bytes, list[int]] = field(default_factory=dict, init=False, repr=False, compare=False)

    @property
    def vocabulary(self) -> Vocabulary:
        return self.chat.vocabulary

    def prompt(self, observation: Observation, embodiment: Embodiment) -> Prompt:
        """Lays out the paper's prompt: the history, the current views that are present, then the text.

        Raises:
            TooLongError: If it has more than `max_tokens` tokens.
        """
        history = observation.history[max(0, len(observation.history) - self.config.history_frames) :]
        state = self._state_tokens(observation.state, embodiment)
        text = instruction_text(observation.instruction, embodiment, state, len(history))
        media = self._media(history, observation, embodiment)
        return self._within_limit(lay_out(self.chat.user_turn([*media, *text]), self.vocabulary))

    def example(
        self,
        sample: Sample,
        seed: int,
        targets: Collection[str] = ALL_TARGETS,
        augmentation: AugmentationConfig | None = None,
    ) -> Example:
        """Prepares a sample for training. The result depends on the arguments alone.

        Args:
            sample: A window in native units.
            seed: Decides the augmentation, and later the example's flow noise.
            targets: Which of the sample's targets to prepare. "current" adds the frame that RL's reward needs.
            augmentation: Dropout and image distortion. None leaves the sample as it is.
        """
        observation, embodiment, distortion = sample.observation, sample.embodiment, None
        if augmentation:
            rng = np.random.default_rng(seed)
            observation = _drop_inputs(sample, augmentation, rng)
            if observation.state is not None and (augmentation.state_noise or augmentation.anchor_noise):
                noise = self._state_noise(embodiment, augmentation, rng)
                observation = replace(observation, state=observation.state + noise)
            distortion = augmentation.draw(rng, observation.images.get(embodiment.cameras[0]))

        current = future = actions = None
        if sample.answer is not None:
            prompt, turn = self._question(observation, embodiment, sample.answer)
            distortion = distortion and distortion.without_geometry()
        else:
            prompt = self.prompt(observation, embodiment)
            if "future" in targets and sample.future is not None:
                future = self._frame(sample.future, sample.future_id, distortion)
            if "current" in targets and future:
                current = self._frame(
                    observation.images[embodiment.cameras[0]], sample.current_id, distortion
                )
            turn = self._turn(sample.wrists if "wrists" in targets else None, imagine=future is not None)
        if "actions" in targets and sample.actions is not None:
            # Offsets are from the true state, also where the prompt does not show it.
            state = sample.recorded_state if sample.observation.state is None else sample.observation.state
            actions = self.action_space(embodiment).encode(sample.actions, state)

        self._within_limit(prompt, len(turn.ids))
        if augmentation and augmentation.patch_dropout:
            prompt = prompt.drop_patches(augmentation.patch_dropout, rng)
        if augmentation and augmentation.color_noise:
            prompt = prompt.with_color_noise(augmentation.color_noise, rng)
        pixels = tuple(
            image.pixels(distortion) if distortion else image.remembered_pixels() for image in prompt.images
        )
        window = (embodiment.steps, 6 * embodiment.hands)
        return Example(prompt, pixels, turn, window, current, future, actions, seed)

    def scale(self, embodiment: Embodiment, kind: str) -> Scale:
        """Gives the scale of an embodiment's `state`, or of its absolute `actions`."""
        scale = getattr(self.statistics.get(embodiment.name), kind, None)
        if scale is None:
            raise InputError(
                f"The model has no {kind} statistics for {embodiment.name!r}: train it on such data."
            )
        return scale

    def action_space(self, embodiment: Embodiment) -> ActionSpace:
        """Gives the mapping between an embodiment's commands and the expert's numbers."""
        scale, statistics = self.scale(embodiment, "actions"), self.statistics[embodiment.name]
        return ActionSpace(scale, statistics.channels, statistics.offsets if self.relative_actions else None)

    def commands(
        self, normal: ArrayLike, embodiment: Embodiment, state: ArrayLike | None
    ) -> NDArray[np.float32]:
        """Turns the expert's output for one observation into bounded commands.

        Args:
            normal: `[steps, action channels]`, without the expert's padding channels.
            embodiment: The robot.
            state: The observation's state, `[state channels]` in native units.

        Returns:
            `[steps, action channels]`: absolute, in native units.
        """
        return self.action_space(embodiment).decode(normal, state)

    def _state_noise(
        self, embodiment: Embodiment, config: AugmentationConfig, rng: np.random.Generator
    ) -> NDArray[np.float32]:
        scale = self.scale(embodiment, "state")
        shares = np.full(len(scale.low), config.state_noise)
        for channel in self.statistics[embodiment.name].channels if self.relative_actions else ():
            if channel.relative:
                shares[channel.state] = max(config.state_noise, config.anchor_noise)
        if not shares.any():
            return np.zeros(len(shares), np.float32)
        return rng.normal(0, shares * np.subtract(scale.high, scale.low)).astype(np.float32)

    def _state_tokens(self, state: NDArray[np.floating] | None, embodiment: Embodiment) -> list[int]:
        if state is None:
            return []
        # A state outside the range of the first training saturates its bins, so it is written once more for
        # each wider range that it needs. Every other state keeps the prompt that the weights know.
        scales = [self.scale(embodiment, "state")]
        widest = self.statistics[embodiment.name].state_scales[-1]
        for wider in self.statistics[embodiment.name].state_extensions:
            if _is_beyond(state, scales[-1], widest):
                scales.append(wider)
        vocabulary, ids = self.vocabulary, []
        for scale in scales:
            bins = np.rint((scale.normalize(state) + 1) / 2 * (STATE_BINS - 1)).astype(np.int64)
            tokens = (bins + vocabulary.states.start).tolist()
            ids += [vocabulary.id("<state_start>"), *tokens, vocabulary.id("<state_end>")]
        return ids

    def _media(
        self, history: Sequence[Image], observation: Observation, embodiment: Embodiment
    ) -> list[Piece]:
        config = self.config
        cameras = [index for index, name in enumerate(embodiment.cameras) if name in observation.images]
        views = [observation.images[embodiment.cameras[index]] for index in cameras]
        if config.blind:
            history, views = tuple(map(np.zeros_like, history)), list(map(np.zeros_like, views))
        pieces: list[Piece] = []
        if history:
            size = self.chat.size(history[0], config.min_pixels, config.history_pixels)
            pieces += self.chat.video(history, size, embodiment.history_rate)
        for camera, view in zip(cameras, views, strict=True):
            pieces += self.chat.view(
                view, self.chat.size(view, config.min_pixels, config.image_pixels), camera
            )
        return pieces

    def _turn(self, wrists: WristPath | None, *, imagine: bool) -> Turn:
        queries = self.future_queries if imagine else 0
        if wrists is not None:
            return assistant_turn(self.vocabulary, self._cod(wrists), queries)
        # With no label the CoD is empty, and the model must not learn to leave it so.
        return assistant_turn(self.vocabulary, (), queries, supervised=False) if imagine else Turn()

    def _cod(self, wrists: WristPath) -> list[int]:
        """Encodes a wrist path. Results are cached by content, since a small dataset is passed over many times."""
        parts = [
            np.asarray(x, np.float64) for x in (wrists.poses, wrists.forward, wrists.up) if x is not None
        ]
        key = blake2b(b"".join(b"%a%b" % (x.shape, x.tobytes()) for x in parts), digest_size=16).digest()
        if (cod := self._cods.get(key)) is None:
            cod = self.motion_tokenizer.encode(motion_of(wrists))[0]
            if len(self._cods) < _REMEMBERED_CODS:
                self._cods[key] = cod
        return cod

    def _question(self, observation: Observation, embodiment: Embodiment, answer: str) -> tuple[Prompt, Turn]:
        media = self._media(observation.history, observation, embodiment)
        whole = lay_out(self.chat.user_turn([*media, observation.instruction]), self.vocabulary)
        # Only a turn's tokens predict anything, so the prompt's last token opens the turn.
        ids = [int(whole.ids[-1]), *lay_out(self.chat.answer(answer), self.vocabulary).ids.tolist()]
        return replace(whole, ids=whole.ids[:-1], positions=whole.positions[:, :-1]), Turn(ids, len(ids) - 1)

    def _frame(self, image: Image, name: Hashable, distortion: Augmentation | None) -> Frame:
        # The aspect ratio stays until DINO squares it, so that a rotation matches the prompt's.
        shrink = min(1.0, self.future_size / min(image.shape[:2]))
        size = round(image.shape[0] * shrink), round(image.shape[1] * shrink)
        if distortion and name is not None:
            name = (name, distortion) if distortion.recurs else None
        return Frame(VisionInput((image,), size).pixels(distortion)[0], name)

    def _within_limit(self, prompt: Prompt, turn_tokens: int = 0) -> Prompt:
        tokens = len(prompt.ids) + turn_tokens
        if tokens > self.config.max_tokens:
            raise TooLongError(
                f"The sequence has {tokens} tokens, over the model's prompt.max_tokens of"
                f" {self.config.max_tokens}: shorten the text, or train with a higher limit or fewer pixels."
            )
        return prompt


def _is_beyond(state: ArrayLike, inner: Scale, outer: Scale) -> bool:
    """Whether a state lies clearly outside `inner`, on a side where `outer` reaches further."""
    reached = np.clip(state, outer.low, outer.high)
    excess = np.abs(reached - reached.clip(inner.low, inner.high))
    return bool((excess > _STATE_MARGIN * np.subtract(inner.high, inner.low)).any())


def _drop_inputs(sample: Sample, config: AugmentationConfig, rng: np.random.Generator) -> Observation:
    observation, embodiment = sample.observation, sample.embodiment
    if rng.random() < config.state_dropout:
        observation = replace(observation, state=None)
    if rng.random() < config.wrist_dropout:
        hidden = set(embodiment.wrist_cameras) - {embodiment.cameras[0]}
        images = {name: image for name, image in observation.images.items() if name not in hidden}
        observation = replace(observation, images=images)
    # A question's history is the video that it asks about.
    if config.history_dropout and sample.answer is None and rng.random() < config.history_dropout:
        observation = replace(observation, history=())
    return observation
