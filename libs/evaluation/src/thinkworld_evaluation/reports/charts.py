"""Computes the coordinates of the page's SVG charts. The browser draws all text, so any script stays legible."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from thinkworld_evaluation.analyses.stored import Condition, PathExample, States
from thinkworld_evaluation.open_loop.stored import Trace

_CURVES = ("reward", "kl", "malformed_share", "action_error")
"""The metrics that are drawn beside each term of the loss."""
_POINTS = 120
_MARKS = 6
_LEAST_REACH, _MOST_ZOOM_OUT = 0.01, 4


class Curve(NamedTuple):
    """One metric of one stage, in a box of 200 by 100. The line is training's and the dots are held-out values."""

    stage: str
    name: str
    line: str
    dots: list[list[float]]
    low: float
    high: float
    steps: int


def curves(lines: Sequence[dict[str, Any]]) -> list[Curve]:
    series: dict[tuple[str, str], tuple[list[Any], list[Any]]] = {}
    for line in lines:
        for key, value in line.items():
            name = key.removeprefix("validation_")
            if (
                (name in _CURVES or name.endswith("_loss"))
                and isinstance(value, int | float)
                and np.isfinite(value)
            ):
                training, held_out = series.setdefault((line["stage"], name), ([], []))
                (training if name == key else held_out).append((line["step"], value))
    drawn = []
    for (stage, name), (training, held_out) in series.items():
        parts = np.array_split(np.array(training), min(_POINTS, len(training))) if training else []
        points = np.array([*(part.mean(0) for part in parts), *held_out])
        low, high = points.min(0), points.max(0)
        scaled = _fitted(points, low, high, (200, 100))
        trace, dots = _polyline(scaled[: len(parts)]), scaled[len(parts) :].tolist()
        last_step = max(step for step, _ in training + held_out)
        drawn.append(Curve(stage, name.replace("_", " "), trace, dots, low[1], high[1], last_step))
    return drawn


class ActionPlot(NamedTuple):
    """One channel of one episode, in a box of 300 by 100."""

    channel: str
    recorded: list[str]
    """A line for each unbroken run of frames."""
    predicted: list[str]
    """A line for each chunk."""
    low: float
    high: float
    start: float
    end: float
    """In seconds."""


def action_plots(trace: Trace, channels: Sequence[str]) -> list[ActionPlot]:
    frames = [
        first + np.arange(len(chunk)) for first, chunk in zip(trace.frames, trace.recorded, strict=True)
    ]
    times = np.concatenate(frames) / trace.fps
    chunk_starts = np.cumsum([len(own) for own in frames])[:-1]
    gaps = np.flatnonzero(np.diff(np.concatenate(frames)) != 1) + 1
    recorded, predicted = np.concatenate(trace.recorded), np.concatenate(trace.predicted)
    plots = []
    for index, channel in enumerate(channels):
        points = np.stack([np.c_[times, recorded[:, index]], np.c_[times, predicted[:, index]]])
        low, high = points.min((0, 1)), points.max((0, 1))
        true, guessed = _fitted(points, low, high, (300, 100))
        lines = (
            list(map(_polyline, np.split(true, gaps))),
            list(map(_polyline, np.split(guessed, chunk_starts))),
        )
        plots.append(ActionPlot(channel, *lines, low[1], high[1], low[0], high[0]))
    return plots


def forest(table: dict[str, Condition]) -> dict[str, list[float]]:
    """Gives each swapped CoD's positions, from 0 to 100, of zero, of its interval's ends and of its difference."""
    rows = {
        name: [0, *(row.moving_difference_interval or [row.moving_difference] * 2), row.moving_difference]
        for name, row in table.items()
        if row.moving_difference is not None and name != "copy"
    }
    values = np.array(list(rows.values())).reshape(-1, 4)
    scaled = 100 * (values - values.min(initial=0)) / max(values.max(initial=0) - values.min(initial=0), 0.01)
    return dict(zip(rows, scaled.round(1).tolist(), strict=True))


class Scatter(NamedTuple):
    """In a box of 400 by 300."""

    points: list[dict[str, Any]]
    sources: list[str]
    """The name for each mark."""


def scatter(states: States) -> Scatter:
    positions = np.array([(point.x, point.y) for point in states.points])
    positions = (positions - positions.min(0)) / np.maximum(np.ptp(positions, axis=0), 1e-9) * (400, 300)
    sources = list(dict.fromkeys(point.source for point in states.points))
    points = [
        point.model_dump() | {"x": x, "y": y, "mark": min(sources.index(point.source), _MARKS - 1)}
        for point, (x, y) in zip(states.points, positions.round(1).tolist(), strict=True)
    ]
    return Scatter(points, sources if len(sources) <= _MARKS else [*sources[: _MARKS - 1], "all others"])


class PathView(NamedTuple):
    """One hand seen from one side, in a box of 100 by 100 whose middle is the start."""

    hand: str
    axes: str
    true: str
    decoded: str


def path_views(example: PathExample) -> tuple[list[PathView], float]:
    """Gives the views, and a box's width in metres. A wild CoD runs off the box, so the true path stays legible."""
    true, decoded = (np.array(path or np.zeros((0, 1, 3))) for path in (example.true, example.decoded))
    reach, wanted = (max(_LEAST_REACH, float(np.abs(path).max(initial=0))) for path in (true, decoded))
    reach = 1.15 * (np.clip(wanted, reach, _MOST_ZOOM_OUT * reach) if len(true) else wanted)
    hands = max(len(true), len(decoded))
    views = []
    for hand, name in enumerate(("left", "right") if hands == 2 else ("",) * hands):
        level = int(np.abs((true if len(true) else decoded)[hand, :, :2]).max(0).argmax())
        for axes in ([0, 1], [level, 2]):
            lines = [
                _polyline(50 + (path[hand][:, axes] / reach * (50, -50)).clip(-1e5, 1e5)) if len(path) else ""
                for path in (true, decoded)
            ]
            views.append(PathView(name, "".join("xyz"[axis] for axis in axes), *lines))
    return views, float(2 * reach)


def _fitted(
    points: NDArray[np.floating], low: NDArray[np.floating], high: NDArray[np.floating], box: tuple[int, int]
) -> NDArray[np.floating]:
    """Scales `[..., 2]` points into a box whose y runs downwards. A constant coordinate goes in the middle."""
    share = np.where(high > low, (points - low) / np.where(high > low, high - low, 1), 0.5)
    return (share * (box[0], -box[1]) + (0, box[1])).round(1)


def _polyline(points: NDArray[np.floating]) -> str:
    """A lone point is given twice, which draws a dot."""
    if len(points) == 1:
        points = points.repeat(2, axis=0)
    return " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
