"""Renders the page from a run folder's files, or from analyses alone."""

import base64
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, TemplateError

from thinkworld_episodes import InputError
from thinkworld_trainer.report import charts
from thinkworld_trainer.report.stored import Analyses
from thinkworld_trainer.run_folder import RunFolder, write_whole
from thinkworld_trainer.tables import experiment_tables

TITLE = "ThinkWorld: "
_TEMPLATES = Environment(loader=PackageLoader(__package__, "."), autoescape=True)


def write_report(run: RunFolder) -> Path:
    write_whole(run.path / "report.html", render_run(run, Analyses.stored(run)))
    return run.path / "report.html"


def render_run(run: RunFolder, analyses: Analyses | None) -> bytes:
    results, recipe, lines = run.read("results"), run.read("recipe"), run.read_metrics()
    videos = [
        {"task": task, "outcome": outcome, "base64": _base64(path)}
        for path in sorted((run.path / "videos").glob("*.*.*.mp4"))
        for task, _, outcome in [path.stem.rsplit(".", 2)]
    ]
    drawn = run.path / "futures.png"  # All that a run of version 0.1 can show once its data has gone.
    futures = _base64(drawn) if drawn.exists() and not (analyses and analyses.examples) else None
    try:
        fields = {"results": results, "recipe": recipe, "curves": charts.curves(lines), "videos": videos}
        return render(
            run.path.resolve().name, analyses, futures=futures, tables=experiment_tables(results), **fields
        )
    except (TemplateError, LookupError, TypeError, ValueError) as error:
        raise InputError(
            f"The results, metrics or analyses in {run.path} are damaged ({error}): restore them."
        ) from error


def render(name: str, analyses: Analyses | None, **run: Any) -> bytes:
    page = _TEMPLATES.get_template("page.html").render(
        title=TITLE + name, name=name, analyses=analyses, charts=charts, **run
    )
    return page.encode(errors="replace")  # A file's name need not be Unicode.


def _base64(path: Path) -> str:
    return base64.b64encode(path.read_bytes()).decode()
