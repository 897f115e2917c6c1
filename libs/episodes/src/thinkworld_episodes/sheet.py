"""Draws one sample as the model gets it, so that a wrong camera, turn or pose shows at a glance."""

import textwrap
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from thinkworld_episodes.atomic import atomic_file
from thinkworld_episodes.config import MixtureConfig
from thinkworld_episodes.opening import SourceLike, open_sources
from thinkworld_episodes.sampling.windows import Windows
from thinkworld_episodes.source import Source
from thinkworld_episodes.types import Image, Sample, WristPath

if TYPE_CHECKING:
    from PIL.Image import Image as PillowImage

WIDTH, MARGIN, LINE = 1280, 12, 22
HISTORY_SIDE, VIEW_SIDE = 146, 304
HAND_COLOURS = ("#1f6fd0", "#d0451f")
PLANES = {"x-y": (0, 1), "x-z": (0, 2), "y-z": (1, 2)}


def contact_sheet(source: Source | SourceLike, out_png: str | Path) -> Path:
    """Saves the history, views, future frame and wrist path of a window that has most of them.

    Args:
        source: An opened source, or anything that `open_source` takes.
        out_png: The image file to write.

    Returns:
        That file's path.
    """
    opened = source if isinstance(source, Source) else open_sources([source])[0]
    target = next(target for target in ("wrists", "future", "actions", "answer") if target in opened.targets)
    windows = Windows(opened, {target}, 0, "train")
    # Late in an episode there is a history to show.
    episode, frame = max(
        (windows[len(windows) * step // 16] for step in range(16)), key=lambda window: window[1]
    )
    sample = opened.sample(episode, frame, MixtureConfig(max_side=2 * VIEW_SIDE))
    title = f"{opened.name}, {opened.index.record(episode).name}, frame {frame}"
    path = Path(out_png).expanduser()
    with atomic_file(path) as partial:
        _draw(sample, title).save(partial, "PNG")
    return path


def _draw(sample: Sample, title: str) -> "PillowImage":
    from PIL import Image as Pillow
    from PIL import ImageDraw, ImageFont

    seen = sample.observation
    views = [(camera, _tile(image, VIEW_SIDE)) for camera, image in seen.images.items()]
    if sample.future is not None:
        views.append((f"future, +{sample.embodiment.horizon:g} s", _tile(sample.future, VIEW_SIDE)))
    history = [(f"history {i}", _tile(image, HISTORY_SIDE)) for i, image in enumerate(seen.history, 1)]
    lines = [title, *textwrap.wrap(f"Instruction: {seen.instruction or '(none)'}", 150)[:4]]
    lines += textwrap.wrap(f"Answer: {sample.answer}", 150)[:4] if sample.answer else []

    placed, top = [], MARGIN + LINE * len(lines)
    for tiles in (history, views, _plots(sample.wrists) if sample.wrists else []):
        left, height = MARGIN, 0
        for label, tile in tiles:
            if left + tile.width > WIDTH:
                left, top, height = MARGIN, top + height, 0
            placed.append((label, tile, left, top + MARGIN))
            left, height = left + tile.width + MARGIN, max(height, tile.height + LINE + MARGIN)
        top += height
    sheet = Pillow.new("RGB", (WIDTH, top + MARGIN), "white")
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(15)
    for number, line in enumerate(lines):
        pen.text((MARGIN, MARGIN + LINE * number), line, "black", font)
    for label, tile, left, top in placed:
        pen.text((left, top), label, "#444444", font)
        sheet.paste(tile, (left, top + LINE))
    return sheet


def _tile(pixels: Image, side: int) -> "PillowImage":
    from PIL import Image as Pillow
    from PIL import ImageOps

    return ImageOps.contain(Pillow.fromarray(pixels), (side, side))


def _plots(wrists: WristPath) -> list[tuple[str, "PillowImage"]]:
    """Each wrist's way from its start, in the frame of the poses and at one scale."""
    from PIL import Image as Pillow
    from PIL import ImageDraw

    moved = wrists.poses[:, :, :3] - wrists.poses[0, :, :3]
    reach, centre = max(1.1 * np.abs(moved).max(), 0.005), VIEW_SIDE / 2
    key = ", left blue" if moved.shape[1] == 2 else ""
    plots = []
    for plane, axes in PLANES.items():
        plot = Pillow.new("RGB", (VIEW_SIDE, VIEW_SIDE), "#f4f4f4")
        pen = ImageDraw.Draw(plot)
        pen.line([(0, centre), (VIEW_SIDE, centre)], "#cccccc")
        pen.line([(centre, 0), (centre, VIEW_SIDE)], "#cccccc")
        for path, colour in zip(moved.swapaxes(0, 1), HAND_COLOURS, strict=False):
            points = centre + path[:, axes] / reach * centre * (1, -1)
            pen.line(points.ravel().tolist(), colour, 3)
            pen.circle(points[-1].tolist(), 5, colour)
        plots.append((f"wrist {plane}, {200 * reach:.0f} cm across{key}", plot))
    return plots
