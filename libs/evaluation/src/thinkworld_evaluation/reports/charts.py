"""Where things go in the page's SVG charts. The browser draws all text, so any script stays legible."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from thinkworld_evaluation.analyses.stored import Condition, PathExample, States

_CURVES = ("token_loss", "future_loss", "flow_loss", "reward", "kl", "malformed_share")
_POINTS = 120
_MARKS = 6
_LEAST_REACH, _MOST_ZOOM_OUT = 0.01, 4


class Curve(NamedTuple):
    """In a box of 200 by 100."""

    stage: str
    name: str
    line: str
    dots: list[list[float]]
    low: float
    high: float
    steps: int


def curves(lines: Sequence[dict[str, Any]]) -> list[Curve]:
    series: dict[tuple[str, str], list[tuple[int, float]]] = {}
    for line in lines:
        for name in (*_CURVES, *(f"validation_{name}" for name in _CURVES)):
            if name in line and np.isfinite(line[name]):
                series.setdefault((line["stage"], name), []).append((line["step"], line[name]))
    drawn = []
    for stage, name in [key for key in series if key[1] in _CURVES]:
        points = np.array(series[stage, name])
        smooth = np.array([part.mean(0) for part in np.array_split(points, min(_POINTS, len(points)))])
        both = np.array([*smooth, *series.get((stage, f"validation_{name}"), ())])
        low, high = both.min(0), both.max(0)
        scaled = ((both - low) / np.where(high > low, high - low, 1) * (200, -100) + (0, 100)).round(1)
        trace, dots = _polyline(scaled[: len(smooth)]), scaled[len(smooth) :].tolist()
        drawn.append(Curve(stage, name.replace("_", " "), trace, dots, low[1], high[1], int(points[-1, 0])))
    return drawn


def forest(table: dict[str, Condition]) -> dict[str, list[float]]:
    """For each CoD that was swapped in: zero, its interval's ends and its difference on moving patches, 0 to 100."""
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
    """The views, and the metres across a box. A wild CoD runs off the box rather than shrink the truth to a dot."""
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


def _polyline(points: NDArray[np.floating]) -> str:
    return " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
