"""`thinkworld report`: the page of a run, or of any checkpoint on any data."""

from collections.abc import Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from tempfile import TemporaryFile

from thinkworld_episodes import InputError
from thinkworld_episodes.atomic import write_atomically
from thinkworld_evaluation.analyses.stored import Analyses
from thinkworld_evaluation.reports.page import render, render_run
from thinkworld_evaluation.runs import RunFolder, is_report

_PAGE = "report.html"


def report(path: str, data: Sequence[str] = (), out: Path | None = None, again: bool = False) -> Path:
    """Writes the page and returns its path. `again` recomputes the analyses that a run has stored.

    A run's folder is written to only if neither `data` nor `out` is given. Other pages go to `out`, which is an
    `.html` file or a folder, by default the current one.
    """
    folder = Path(path).expanduser()
    if not any((folder / name).is_file() for name in ("recipe.json", "results.json")):
        return _report_checkpoint(path, data, out)
    run = RunFolder(folder)
    render_run(run, None)  # An unfinished or damaged run is refused before any work is done.
    in_place = not data and out is None
    page = _writable(run.path if in_place else out)
    with run.claim() if in_place else nullcontext():
        found = None if data or again else Analyses.stored(run)
        if found is None:
            from thinkworld_evaluation.reports.computing import of_run  # Only this needs torch.

            found, gaps = of_run(run, data)
            if in_place and (gaps or not found.table) and _has_table(run):
                cause = next(iter([*gaps, *found.left_out.values()]))
                raise InputError(f"{cause} The stored analyses are kept: leave out --again, or give --data.")
            if in_place and not gaps:
                found.store(run)
        write_atomically(page, render_run(run, found))
    return page


def _has_table(run: RunFolder) -> bool:
    with suppress(ValueError):
        return bool((stored := Analyses.stored(run)) and stored.table)
    return False


def _report_checkpoint(path: str, data: Sequence[str], out: Path | None) -> Path:
    folder = Path(path).expanduser()
    local = any((folder / name).is_file() for name in ("thinkworld.json", "checkpoint/thinkworld.json"))
    if not local and (folder.exists() or not data):
        raise FileNotFoundError(
            f"{path} has no results.json or thinkworld.json: give the --out folder of a finished run,"
            " or a checkpoint with --data."
        )
    run = _run_around(folder.resolve()) if local else None
    if run is None and not data:
        raise InputError(
            f"{path} is a checkpoint outside any run: name what to analyse it on with --data PATH."
        )
    page = _writable(out)
    from thinkworld_evaluation.reports.computing import of_checkpoint

    write_atomically(page, render(path, of_checkpoint(path, run, data)))
    return page


def _run_around(checkpoint: Path) -> RunFolder | None:
    for run in map(RunFolder, checkpoint.parents[:2]):
        if (
            checkpoint in (run.checkpoint, run.after(checkpoint.name))
            and (run.path / "recipe.json").is_file()
        ):
            return run
    return None


def _writable(out: Path | None) -> Path:
    """The page's path, once it is known that the work will not be lost and that no one else's file will be."""
    page = (out or Path()).expanduser()
    if page.is_dir() or page.suffix.lower() not in (".html", ".htm"):
        page /= _PAGE
    try:
        if page.exists() and not is_report(page):
            raise InputError(f"{page} is not a ThinkWorld report: move it, or use another --out.")
        TemporaryFile(dir=next(folder for folder in page.parents if folder.exists())).close()
    except OSError as error:
        raise OSError(
            f"Cannot write {page} ({error.strerror}): use an --out that you can write to."
        ) from error
    return page
