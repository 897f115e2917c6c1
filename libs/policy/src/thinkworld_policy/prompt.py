"""One prompt: token ids, their positions, and the pictures that fill its visual tokens."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from thinkworld_episodes import Image
from thinkworld_policy.augmentation import Augmentation
from thinkworld_policy.vocabulary import Vocabulary


@dataclass(frozen=True)
class Picture:
    """Frames that the vision tower encodes together. Pixels are made on demand, so a cache can skip them."""

    frames: tuple[Image, ...]
    size: tuple[int, int]

    def pixels(self, augmentation: Augmentation | None = None) -> Tensor:
        """uint8 `[frames, 3, height, width]`."""
        resized = []
        for frame in self.frames:
            # torch wants positive strides and a writable array; the permuted view resizes fastest.
            view = torch.from_numpy(np.require(frame, requirements=["C", "W"])).permute(2, 0, 1)[None]
            if augmentation:
                view = augmentation.crop(view)
            resized.append(resize(view, self.size))
        stacked = torch.cat(resized) if len(resized) > 1 else resized[0]
        return augmentation.distort(stacked) if augmentation else stacked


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
    """The run of placeholder tokens that a picture's features replace."""

    picture: Picture
    token: int
    rows: int
    columns: int


Piece = str | int | Grid
"""Plain text, a control token's id, or a picture."""


@dataclass(frozen=True)
class Prompt:
    ids: NDArray[np.int64]
    """`[tokens]`."""
    positions: NDArray[np.int64]
    """`[3, tokens]`: time, row and column. Text counts up on all three."""
    pictures: tuple[Picture, ...]
    spans: tuple[range, ...]
    """Where in `ids` each picture's tokens lie."""


def lay_out(pieces: Iterable[Piece], vocabulary: Vocabulary) -> Prompt:
    """Tokenizes neighbouring texts as one, as a tokenizer given the whole string would."""
    ids: list[int] = []
    grids: list[tuple[Grid, range]] = []
    for is_text, run in groupby(pieces, key=lambda piece: isinstance(piece, str)):
        if is_text:
            ids += vocabulary.encode("".join(map(str, run)))
            continue
        for piece in run:
            if isinstance(piece, Grid):
                grids.append((piece, range(len(ids), len(ids) + piece.rows * piece.columns)))
                ids += [piece.token] * (piece.rows * piece.columns)
            else:
                ids.append(int(piece))

    positions = np.arange(len(ids), dtype=np.int64)[None].repeat(3, axis=0)
    for grid, span in grids:
        start = positions[0, span.start]
        row, column = np.divmod(np.arange(len(span)), grid.columns)
        positions[:, span.start : span.stop] = start + np.array([0 * row, row, column])
        positions[:, span.stop :] -= len(span) - max(grid.rows, grid.columns)
    pictures = tuple(grid.picture for grid, _ in grids)
    return Prompt(np.array(ids, dtype=np.int64), positions, pictures, tuple(span for _, span in grids))
