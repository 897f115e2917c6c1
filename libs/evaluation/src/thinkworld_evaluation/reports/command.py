"""`thinkworld report`: the page of a run, or of any checkpoint on any data."""

from collections.abc import Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

from thinkworld_episodes import InputError, SourceConfig
from thinkworld_episodes.atomic import write_atomically
from thinkworld_evaluation.analyses.stored import Analyses
from thinkworld_evaluation.open_loop.stored import Replays
from thinkworld_evaluation.reports.page import Training, render, writable_page
from thinkworld_evaluation.runs import RunFolder
from thinkworld_evaluation.sources import Datasets, as_configs


def report(
    path: str | Path,
    data: Datasets = (),
    out: str | Path | None = None,
    again: bool = False,
    *,
    backbone: Any = None,
) -> Path:
    """Writes one HTML page with a run's verdicts, its plots and the paper's analyses.

    A run's folder is written to only if neither `data` nor `out` is given.

    Args:
        path: A finished run's folder, or a checkpoint's folder or hub id.
        data: Datasets to use in place of the run's. A checkpoint outside any run needs some.
        out: An `.html` file, or a folder for `report.html`. By default the run's folder, or else the current one.
        again: Computes the figures anew, although the run has stored them.
        backbone: The class, or its `module:Name`, of a backbone that is not ThinkWorld's own.

    Returns:
        The page's path.
    """
    run, configs = RunFolder(Path(path).expanduser()), as_configs(data)
    # With only its results left, a run is refused for what it has lost.
    if run.is_run or (run.file("results").is_file() and not configs):
        return _report_run(run, configs, out, again, backbone)
    return _report_checkpoint(str(path), configs, out, backbone)


def _report_run(
    run: RunFolder, configs: Sequence[SourceConfig], out: str | Path | None, again: bool, backbone: Any
) -> Path:
    training, name = Training.of(run), run.path.resolve().name
    in_place = not configs and out is None
    page = writable_page(run.report if in_place else out or Path())
    with run.claim() if in_place else nullcontext():
        if not configs and not again and (analyses := Analyses.stored(run)):
            write_atomically(page, render(name, training, analyses, Replays.stored(run)))
            return page

        from thinkworld_evaluation.reports.computing import of_run  # Only this needs torch.

        analyses, replays, problems, gaps = of_run(run, configs, backbone)
        if in_place and (gaps or not analyses.table) and _has_table(run):
            cause = next(iter([*gaps, *analyses.left_out.values()]))
            raise InputError(f"{cause} The stored analyses are kept: leave out --again, or give --data.")
        if not configs and (gaps or replays.left_out):
            replays = Replays.stored(run) or replays  # What is stored was measured with nothing missing.
        if in_place and not gaps:
            analyses.store(run)
            replays.store(run)
        write_atomically(page, render(name, training, analyses, replays, problems))
    return page


def _has_table(run: RunFolder) -> bool:
    with suppress(InputError):
        return bool((stored := Analyses.stored(run)) and stored.table)
    return False


def _report_checkpoint(
    path: str, configs: Sequence[SourceConfig], out: str | Path | None, backbone: Any
) -> Path:
    folder = Path(path).expanduser()
    is_local = any((folder / name).is_file() for name in ("thinkworld.json", "checkpoint/thinkworld.json"))
    if not is_local and (folder.exists() or not configs):
        raise FileNotFoundError(
            f"{path} has no results.json or thinkworld.json: give the --out folder of a finished run,"
            " or a checkpoint with --data."
        )
    run = RunFolder.around(folder) if is_local else None
    if run is None and not configs:
        raise InputError(
            f"{path} is a checkpoint outside any run: name what to analyse it on with --data PATH."
        )
    page = writable_page(out or Path())

    from thinkworld_evaluation.reports.computing import of_checkpoint

    analyses, replays, problems, _ = of_checkpoint(path, run, configs, backbone)
    write_atomically(page, render(path, None, analyses, replays, problems))
    return page
