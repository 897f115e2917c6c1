"""Renders the page, from a run folder's files or from figures alone."""

import base64
from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined

from thinkworld_episodes import InputError
from thinkworld_episodes.atomic import write_atomically
from thinkworld_evaluation.analyses.stored import Analyses
from thinkworld_evaluation.open_loop.stored import Replays
from thinkworld_evaluation.reports import charts
from thinkworld_evaluation.reports.checks import read_results
from thinkworld_evaluation.reports.tables import channel_table, experiment_tables
from thinkworld_evaluation.reports.verdicts import digits, verdicts
from thinkworld_evaluation.runs import REPORT_TITLE, RunFolder, is_report

_TEMPLATES = Environment(
    loader=PackageLoader(__package__), autoescape=True, trim_blocks=True, undefined=StrictUndefined
)
_TEMPLATES.globals.update(charts=charts, channel_table=channel_table, digits=digits)


class Training(NamedTuple):
    """What the page shows of a run, beside the figures that can be computed again."""

    results: dict[str, Any]
    recipe: dict[str, Any]
    curves: list[charts.Curve]
    videos: list[dict[str, str]]

    @classmethod
    def of(cls, run: RunFolder) -> "Training":
        """Refuses a run that is unfinished or damaged."""
        results, recipe = read_results(run), run.read("recipe")
        if "success" not in results and not run.demonstrations.exists():
            recipe.pop("simulation", None)  # The run used none of it.
        videos = []
        for path in sorted(run.videos.glob("*.*.*.mp4")):
            task, _, outcome = path.stem.rsplit(".", 2)
            video = {"task": task, "outcome": outcome, "base64": _base64(path)}
            if (hand := run.hand_video(task)).exists():
                video["hand"] = _base64(hand)
            videos.append(video)
        return cls(results, recipe, charts.curves(run.read_metrics()), videos)


def _base64(path: Path) -> str:
    return base64.b64encode(path.read_bytes()).decode()


def write_report(run: RunFolder) -> Path:
    """Writes a finished run's `report.html` from the files that it has stored, and returns its path."""
    page = render(run.path.resolve().name, Training.of(run), Analyses.stored(run), Replays.stored(run))
    write_atomically(run.report, page)
    return run.report


def render(
    name: str,
    training: Training | None = None,
    analyses: Analyses | None = None,
    replays: Replays | None = None,
    problems: Mapping[str, Sequence[str]] | None = None,
) -> bytes:
    """Gives the page, which needs no other file. `problems` are by source, and by default those of the training."""
    results = training.results if training else None
    if problems is None and results:
        problems = results.get("problems")
    page = _TEMPLATES.get_template("page.html").render(
        title=REPORT_TITLE + name,
        name=name,
        verdicts=verdicts(results, replays, analyses, problems),
        training=training,
        results=results,
        tables=experiment_tables(results or {}),
        analyses=analyses,
        replays=replays,
    )
    return page.encode(errors="replace")  # A file's name need not be Unicode.


def writable_page(out: str | Path, name: str = "report.html") -> Path:
    """Gives the path of a page, once it is known that it can be written and replaces no one else's file.

    `out` is an `.html` file, or the folder for a page called `name`.
    """
    page = Path(out).expanduser()
    if page.is_dir() or page.suffix.lower() not in (".html", ".htm"):
        page /= name
    try:
        if page.exists() and not is_report(page):
            raise InputError(f"{page} is not a ThinkWorld report: move it, or use another --out.")
        TemporaryFile(dir=next(folder for folder in page.parents if folder.exists())).close()
    except OSError as error:
        raise OSError(
            f"Cannot write {page} ({error.strerror}): use an --out that you can write to."
        ) from error
    return page
