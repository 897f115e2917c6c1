"""Renders the page from a run folder's files, or from analyses alone."""

import base64
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader

from thinkworld_episodes.atomic import write_atomically
from thinkworld_evaluation.analyses.stored import Analyses
from thinkworld_evaluation.reports import charts
from thinkworld_evaluation.runs import REPORT_TITLE, RunFolder
from thinkworld_evaluation.tables import experiment_tables

_TEMPLATES = Environment(loader=PackageLoader(__package__), autoescape=True)


def write_report(run: RunFolder) -> Path:
    """Writes a finished run's `report.html` from the files that it has stored, and returns its path."""
    write_atomically(run.report, render_run(run, Analyses.stored(run)))
    return run.report


def render_run(run: RunFolder, analyses: Analyses | None) -> bytes:
    results, recipe, lines = run.read("results"), run.read("recipe"), run.read_metrics()
    videos = [
        {"task": task, "outcome": outcome, "base64": base64.b64encode(path.read_bytes()).decode()}
        for path in sorted(run.videos.glob("*.*.*.mp4"))
        for task, _, outcome in [path.stem.rsplit(".", 2)]
    ]
    fields = {"results": results, "recipe": recipe, "curves": charts.curves(lines), "videos": videos}
    return render(run.path.resolve().name, analyses, tables=experiment_tables(results), **fields)


def render(name: str, analyses: Analyses | None, **run: Any) -> bytes:
    page = _TEMPLATES.get_template("page.html").render(
        title=REPORT_TITLE + name, name=name, analyses=analyses, charts=charts, **run
    )
    return page.encode(errors="replace")  # A file's name need not be Unicode.
