"""One prompt: token ids, their positions, and the images that fill its visual tokens."""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import lru_cache
from zlib import crc32

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from thinkworld_episodes import Image
from thinkworld_episodes.media.frame_cache import FrameCache
from thinkworld_policy.processing.augmentation import COLOR_CHANGES, Augmentation
from thinkworld_policy.processing.vocabulary import Vocabulary

_RESIZED: dict[tuple[int, tuple[int, int]], Tensor] = {}
"""By a frame's identity and the size. An entry goes when its frame does."""
_DISTORTED, _DISTORTED_BYTES = FrameCache(), 2**29
"""Distorting a small image takes longer than the rest of its sample's preparation."""


@dataclass(frozen=True)
class VisionInput:
    """Frames that the vision tower encodes together. Pixels are made on demand, so a cache can skip them."""

    frames: tuple[Image, ...]
    size: tuple[int, int]

    def pixels(self, augmentation: Augmentation | None = None) -> Tensor:
        """The frames, resized and augmented, as uint8 `[frames, 3, height, width]`."""
        # The permuted view of a channels-last array resizes fastest.
        frames = torch.from_numpy(np.array(self.frames).transpose(0, 3, 1, 2))
        if augmentation is None:
            return resize(frames, self.size)
        checksums = (crc32(frame.tobytes()) for frame in self.frames)
        key = (augmentation, self.size, *checksums) if augmentation.recurs else None
        if (kept := _DISTORTED.get(key)) is not None:
            return torch.from_numpy(kept)
        distorted = augmentation.distort(resize(augmentation.crop(frames), self.size))
        if key:
            _DISTORTED.put(key, distorted.numpy(), _DISTORTED_BYTES)
        return distorted

    def remembered_pixels(self) -> Tensor:
        """`pixels()`, resizing each frame only once. For a dataset's frames, which are read-only and never change."""
        if self.frames[0].shape[:2] == self.size or any(frame.flags.writeable for frame in self.frames):
            return self.pixels()
        for frame in self.frames:
            if (key := (id(frame), self.size)) not in _RESIZED:
                _RESIZED[key] = VisionInput((frame,), self.size).pixels()
                weakref.finalize(frame, _RESIZED.pop, key)
        return torch.cat([_RESIZED[id(frame), self.size] for frame in self.frames])


def resize(frames: Tensor, size: tuple[int, int]) -> Tensor:
    """Antialiased bicubic, as transformers' processors resize."""
    if frames.shape[-2:] == size:
        return frames
    if frames.is_cpu:
        return F.interpolate(frames, size, mode="bicubic", antialias=True)
    # Only the CPU has a kernel for bytes. It resizes across and then down, and rounds after each pass.
    exact = frames.to(torch.float32, memory_format=torch.contiguous_format)
    for after in (frames.shape[-2], size[1]), size:
        exact = F.interpolate(exact, after, mode="bicubic", antialias=True).round_().clamp_(0, 255)
    return exact.byte()


@dataclass(frozen=True)
class Grid:
    """The run of placeholder tokens that an image's features replace.

    For a backbone with plain RoPE, give one row: the positions then count the tokens.
    """

    image: VisionInput
    token: int
    rows: int
    columns: int


Piece = str | int | Grid
"""Plain text, a control token's id, or an image."""


@dataclass(frozen=True)
class Prompt:
    ids: NDArray[np.int64]
    """`[tokens]`."""
    positions: NDArray[np.int64]
    """`[3, tokens]`: time, row and column. Text counts up on all three."""
    images: tuple[VisionInput, ...]
    spans: tuple[range, ...]
    """Where in `ids` each image's tokens lie."""
    kept: tuple[NDArray[np.bool_], ...] | None = None
    """After `drop_patches`, a mask for each image of which of its visual tokens are left."""
    color_noise: tuple[tuple[int, float], ...] | None = None
    """After `with_color_noise`, which of the colour changes each image gets, and how strongly."""

    def with_color_noise(self, strength: float, rng: np.random.Generator) -> "Prompt":
        """Draws a colour change for each current view. The history, whose tokens are pooled, gets none."""
        changes = rng.integers(COLOR_CHANGES, size=len(self.images)).tolist()
        gains = [rng.uniform(-strength, strength) * (len(image.frames) == 1) for image in self.images]
        return replace(self, color_noise=tuple(zip(changes, gains, strict=True)))

    def drop_patches(self, share: float, rng: np.random.Generator) -> "Prompt":
        """Removes this share of each image's tokens, rounded down, at random. The others keep their positions."""
        keep = np.ones(len(self.ids), dtype=bool)
        spans, dropped = [], 0
        for span in self.spans:
            count = int(share * len(span))
            if count:
                keep[span.start + rng.permutation(len(span))[:count]] = False
            spans.append(range(span.start - dropped, span.stop - dropped - count))
            dropped += count
        kept = tuple(keep[span.start : span.stop] for span in self.spans)
        return replace(
            self, ids=self.ids[keep], positions=self.positions[:, keep], spans=tuple(spans), kept=kept
        )


def lay_out(pieces: Iterable[Piece], vocabulary: Vocabulary) -> Prompt:
    """Turns pieces into a prompt. Neighbouring texts are tokenized as one, as the whole string would be."""
    ids: list[int] = []
    grids: list[tuple[range, int]] = []
    images, text = [], ""
    for piece in pieces:
        if isinstance(piece, str):
            text += piece
            continue
        if text:
            ids += vocabulary.encode(text)
            text = ""
        if isinstance(piece, Grid):
            grids.append((range(len(ids), len(ids) + piece.rows * piece.columns), piece.columns))
            images.append(piece.image)
            ids += [piece.token] * (piece.rows * piece.columns)
        else:
            ids.append(piece)
    ids += vocabulary.encode(text)
    positions = _positions(len(ids), tuple(grids)).copy()
    return Prompt(np.array(ids, np.int64), positions, tuple(images), tuple(span for span, _ in grids))


@lru_cache(512)
def _positions(tokens: int, grids: tuple[tuple[range, int], ...]) -> NDArray[np.int64]:
    """M-RoPE's positions `[3, tokens]`, from each grid's span and number of columns. Prompts have few layouts.

    For a text token, a 2 x 2 grid and another text token:

        time      0   1 1 1 1   3
        row       0   1 1 2 2   3
        column    0   1 2 1 2   3
    """
    positions = np.arange(tokens, dtype=np.int64)[None].repeat(3, axis=0)
    for span, columns in grids:
        row, column = np.divmod(np.arange(len(span)), columns)
        positions[:, span.start : span.stop] = positions[0, span.start] + np.array([0 * row, row, column])
        positions[:, span.stop :] -= len(span) - max(len(span) // columns, columns)
    return positions
