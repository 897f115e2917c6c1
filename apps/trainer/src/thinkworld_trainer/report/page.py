"""Renders the page from a run folder's files."""

import base64
import io
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader
from matplotlib.figure import Figure

from thinkworld_trainer.run_folder import RunFolder, write_whole

_CURVES = ("token_loss", "future_loss", "flow_loss", "reward", "kl", "malformed_share")
_POINTS = 120


def write_report(run: RunFolder) -> Path:
    results, futures = run.read("results"), run.path / "futures.png"
    videos = [
        {"task": task, "outcome": outcome, "uri": _uri("video/mp4", path.read_bytes())}
        for path in sorted((run.path / "videos").glob("*.*.*.mp4"))
        for task, _, outcome in [path.stem.rsplit(".", 2)]
    ]
    template = Environment(loader=PackageLoader(__package__, "."), autoescape=True).get_template("page.html")
    page = template.render(
        name=run.path.resolve().name,
        results=results,
        recipe=run.read("recipe"),
        curves=_uri("image/png", _curves(run.read_metrics())),
        futures=_uri("image/png", futures.read_bytes()) if futures.exists() else None,
        videos=videos,
    )
    write_whole(run.path / "report.html", page.encode())
    return run.path / "report.html"


def _uri(kind: str, content: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


def _curves(lines: list[dict[str, Any]]) -> bytes:
    series: dict[tuple[str, str], list[tuple[int, float]]] = {}
    for line in lines:
        for name in line.keys() - {"stage"}:
            series.setdefault((line["stage"], name), []).append((line["step"], line[name]))
    stages = dict.fromkeys(line["stage"] for line in lines)
    shown = [(stage, name) for stage in stages for name in _CURVES if (stage, name) in series]
    rows = max(1, -(-len(shown) // 4))
    figure = Figure(figsize=(12, 2.5 * rows), layout="constrained")
    for place, (stage, name) in enumerate(shown, start=1):
        axes, points = figure.add_subplot(rows, 4, place), np.array(series[stage, name])
        smooth = np.array([part.mean(0) for part in np.array_split(points, min(_POINTS, len(points)))])
        axes.plot(*smooth.T, color="#2563eb", linewidth=1.3)
        if held_out := series.get((stage, f"validation_{name}")):
            axes.plot(*np.array(held_out).T, "o", color="#ea580c", markersize=4)
        axes.set_title(f"{stage}: {name.replace('_', ' ')}", fontsize=10)
        axes.spines[["top", "right"]].set_visible(False)
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=100)
    return png.getvalue()
