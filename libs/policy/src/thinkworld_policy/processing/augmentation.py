"""The paper's image augmentation, drawn once and replayed over all the frames of a sample."""

from dataclasses import dataclass, replace
from zlib import crc32

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, PositiveInt
from torch import Tensor

from thinkworld_episodes import Image

COLOR_CHANGES = 256
"""How many recoloured views `color_noise` draws from."""


def turn_hue(frames: Tensor, turns: float) -> Tensor:
    """torchvision's `adjust_hue` for uint8, without the trip through HSV that would be most of the augmentation."""
    red, green, blue = frames.float().split(1, dim=-3)
    high = red.maximum(green).maximum(blue)
    chroma = high - red.minimum(green).minimum(blue)
    # The hue in sixths of a turn, times the chroma. `lerp` selects as `where` would, but is vectorised.
    below_red, below_green = (high - red).sign_(), (high - green).sign_()
    hue = (green - blue).lerp_(
        (blue - red + 2 * chroma).lerp_(red - green + 4 * chroma, below_green), below_red
    )
    sixths = hue / chroma.clamp(min=1) + (6 * turns + high.new_tensor([5, 3, 1])[:, None, None])
    sixths -= 6 * (sixths / 6).floor_()
    return high.addcmul(chroma, sixths.minimum(4 - sixths).clamp_(0, 1), value=-1).round_().byte()


@dataclass(frozen=True)
class Augmentation:
    """One draw. The crop is in fractions of a side, so it fits cameras of any size."""

    side: float
    top: float
    left: float
    degrees: float
    colors: tuple[tuple[int, float], ...]
    """Which of brightness, contrast, saturation and hue to adjust and by how much, in order."""
    blur: float | None
    gray: bool = False
    recurs: bool = False
    """Whether this frame will get the same draw again, so that the result is worth keeping."""

    def without_geometry(self) -> "Augmentation":
        """For answers that name points in the image, which must stay where they are."""
        return replace(self, side=1.0, top=0.0, left=0.0, degrees=0.0)

    def crop(self, frame: Tensor) -> Tensor:
        height, width = frame.shape[-2:]
        top, left = int(self.top * height), int(self.left * width)
        return frame[..., top : top + round(self.side * height), left : left + round(self.side * width)]

    def distort(self, frames: Tensor) -> Tensor:
        """Everything after the crop. It runs on the resized frames, which are far fewer pixels."""
        from torchvision.transforms.v2 import functional as tf  # Slow to import.

        adjustments = (tf.adjust_brightness, tf.adjust_contrast, tf.adjust_saturation, turn_hue)
        if self.degrees:
            frames = tf.rotate(frames, self.degrees)
        for which, amount in self.colors:
            frames = adjustments[which](frames, amount)
        if self.gray:
            frames = tf.rgb_to_grayscale(frames, 3).contiguous()
        return tf.gaussian_blur(frames, [5, 5], [self.blur]) if self.blur else frames


class AugmentationConfig(BaseModel):
    """What supervised training does to a sample. RL and deployment do none of it."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    state_dropout: float = Field(0.1, ge=0, le=1)
    state_noise: float = Field(0.0, ge=0, le=1)
    """The standard deviation of noise on the prompt's state, as a share of each channel's range. Without it a small
    model learns single bins by heart, and tells retargeted video from the robot's own data by them."""
    anchor_noise: float = Field(0.0, ge=0, le=1)
    """The same for only those channels from which relative actions are measured. The true state still anchors the
    commands, so this costs them no precision."""
    wrist_dropout: float = Field(0.2, ge=0, le=1)
    history_dropout: float = Field(0.0, ge=0, le=1)
    """The share of samples without their history. It trains the mode in which unmarked episodes are served."""
    patch_dropout: float = Field(0.0, ge=0, lt=1)
    """The share of each image's visual tokens that is left out of the prompt, rounded down."""
    color_noise: float = Field(0.0, ge=0, le=10)
    """Adds to a view's frozen DINO features what recolouring did to another view's, times a number between minus and
    plus this. It takes effect after `measure_color_changes`."""
    images: bool = True
    """False leaves the images as they are, whatever the values below."""
    crop_area: float = Field(0.95, gt=0, le=1)
    degrees: float = Field(5.0, ge=0, le=180)
    color: float = Field(0.2, ge=0, lt=1)
    """The range of brightness, contrast and saturation around 1."""
    hue: float = Field(0.05, ge=0, le=0.5)
    blur_probability: float = Field(0.2, ge=0, le=1)
    gray_probability: float = Field(0.0, ge=0, le=1)
    """The share of samples whose images lose their colour."""
    versions: PositiveInt | None = None
    """Gives each frame only this many different draws, so that a frozen tower encodes each of them once."""

    def draw(self, rng: np.random.Generator, frame: Image | None = None) -> Augmentation | None:
        """Draws the distortion of a sample whose main view is `frame`."""
        if not self.images:
            return None
        recurs = False
        if self.versions and frame is not None:
            version = int(rng.integers(self.versions))
            rng, recurs = np.random.default_rng([crc32(frame.tobytes()), version]), True
        side = self.crop_area**0.5
        top, left = rng.uniform(0, 1 - side, 2).tolist()
        amounts = [*rng.uniform(1 - self.color, 1 + self.color, 3).tolist(), rng.uniform(-self.hue, self.hue)]
        colors = tuple((which, amounts[which]) for which in rng.permutation(4).tolist())
        blur = rng.uniform(0.1, 1.0) if rng.random() < self.blur_probability else None
        degrees = rng.uniform(-self.degrees, self.degrees)
        gray = bool(self.gray_probability) and rng.random() < self.gray_probability
        return Augmentation(side, top, left, degrees, colors, blur, gray, recurs)
