"""Figures as tables of text, which the terminal and the report share."""

import json
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import rich.table
from rich.console import Console

from thinkworld_evaluation.open_loop.stored import ChannelError, OpenLoop
from thinkworld_evaluation.reports.verdicts import action_verdict, digits

if TYPE_CHECKING:
    from thinkworld_simulation import Benchmark

_PATH_ERRORS = {"before": "before RL", "after": "after RL", "no_motion": "predicting no motion"}


class Table(NamedTuple):
    title: str
    note: str
    rows: list[list[str]]
    """The first row holds the columns' names."""

    def print(self) -> None:
        """Prints to standard output. No cell is cut or wrapped, so that a script can read the lines."""
        grid = rich.table.Table(box=None, pad_edge=False)
        for index, name in enumerate(self.rows[0]):
            grid.add_column(name, justify="right" if index else "left")
        for row in self.rows[1:]:
            grid.add_row(*row)
        if self.title:
            print(f"{self.title}. {self.note}")
        Console(markup=False, highlight=False, emoji=False, width=100_000).print(grid)


def print_results(results: Mapping[str, Any]) -> None:
    """Prints the tables of a run's `results.json`, each followed by a blank line."""
    for fields in results.get("open_loop", {}).values():
        _print_channels(OpenLoop.model_validate(fields))
        print()
    tables = list(experiment_tables(results))
    if "success" in results:
        tables.insert(0, success_table(results, results["per_task"]))
    if "from_video" in results:
        rows = _success_rows(results["from_video"].items())
        tables.insert(
            1, Table("Learned from the hand alone", "The robot has no demonstration of this.", rows)
        )
    for table in tables:
        table.print()
        print()


def print_benchmark(benchmark: "Benchmark", as_json: bool = False) -> None:
    """Prints a closed-loop evaluation as tables or as JSON. What it left out goes to standard error."""
    for line in benchmark.omissions():
        print(line, file=sys.stderr)
    if as_json:
        print(benchmark.model_dump_json())
        return
    for name, scores in benchmark.shifts.items():
        if list(benchmark.shifts) != ["none"]:
            print(f"Shift: {name}")
        fields = scores.model_dump()
        success_table(fields, fields["tasks"]).print()
        print()
    if len(benchmark.shifts) > 1 or any(len(scores.suites) > 1 for scores in benchmark.shifts.values()):
        print(benchmark.table())


def print_open_loop(result: OpenLoop, as_json: bool = False) -> None:
    """Prints an open-loop evaluation as a table and a verdict, or as JSON. Its notes go to standard error."""
    for line in result.notes:
        print(line, file=sys.stderr)
    if as_json:
        print(json.dumps(result.summary()))
        return
    _print_channels(result)


def _print_channels(result: OpenLoop) -> None:
    channel_table(result).print()
    verdict = action_verdict(result)
    print(f"\n{verdict.question} {verdict.answer}.", *verdict.details, sep="\n")


def channel_table(result: OpenLoop) -> Table:
    """Builds a row for each action channel, and one for all of them."""
    overall = ChannelError(
        error=result.error,
        hold_still_error=result.hold_still_error,
        jump=result.jump,
        recorded_jump=max(channel.recorded_jump for channel in result.channels.values()),
    )
    rows = [["channel", "error", "holding still", "ratio", "worst jump", "recorded jump"]]
    for name, own in [*result.channels.items(), ("all", overall)]:
        ratio = f"{own.error / own.hold_still_error:.0%}" if own.hold_still_error else "-"
        errors = digits(own.error), digits(own.hold_still_error)
        rows.append([name, *errors, ratio, digits(own.jump), digits(own.recorded_jump)])
    note = "Mean absolute error over whole chunks, and the worst jump at a chunk's first step, in the robot's units."
    return Table(f"Actions of {result.embodiment}", note, rows)


def success_table(overall: Mapping[str, Any], tasks: Mapping[str, Mapping[str, Any]]) -> Table:
    return Table("", "", _success_rows([*tasks.items(), ("all", overall)]))


def _success_rows(scores: Iterable[tuple[str, Mapping[str, Any]]]) -> list[list[str]]:
    rows = [["task", "success", "95% interval", "episodes"]]
    for name, score in scores:
        low, high = score["interval"]
        rows.append([name, f"{score['success']:.0%}", f"{low:.0%} to {high:>4.0%}", str(score["episodes"])])
    return rows


def experiment_tables(results: Mapping[str, Any]) -> Iterator[Table]:
    """Yields the tables of path errors, shifts and variants that a run's results have."""
    if results.get("path_error"):
        yield _path_error_table(results["path_error"], results["path_error_intervals"])
    if shifts := results.get("shifts"):
        rows = [
            [name, _cell("shifted", score["success"], score["interval"])] for name, score in shifts.items()
        ]
        yield Table("Under shifts", "In percent, with 95% intervals.", [["shift", "success"], *rows])
    if results.get("comparison"):
        yield from _comparison_tables(results["comparison"])


def _path_error_table(errors: Mapping[str, float], intervals: Mapping[str, Sequence[float]]) -> Table:
    rows = [["", "seen only as video", "labelled"]]
    for name, title in _PATH_ERRORS.items():
        cells = [
            _cell("path_error", errors.get(key), intervals.get(key)) for key in (name, f"labelled_{name}")
        ]
        rows.append([title, *cells])
    note = "Error of the sampled CoD's path on held-out episodes, in mm, with 95% intervals."
    return Table("Motion learned from video", note, rows)


def _comparison_tables(comparison: Mapping[str, Any]) -> Iterator[Table]:
    variants, seeds = comparison["variants"], ", ".join(map(str, comparison["seeds"]))
    figures = sorted({figure for own in variants.values() for figure in own})
    note = "Success in percent and path error in mm. The 95% intervals cover the episodes, not the training."
    yield Table(f"Variants on seeds {seeds}", note, _grid(figures, variants))
    differences = {
        name: {figure: cell["difference"] for figure, cell in own.items() if "difference" in cell}
        for name, own in variants.items()
    }
    if differences := {name: own for name, own in differences.items() if own}:
        title = f"Differences from {comparison['against']}"
        yield Table(title, "Paired by seed and episode.", _grid(figures, differences))


def _grid(figures: Sequence[str], variants: Mapping[str, Mapping[str, Any]]) -> list[list[str]]:
    rows = [["", *variants]]
    for figure in figures:
        cells = [own.get(figure, {}) for own in variants.values()]
        if any(cells):
            rows.append([figure, *(_cell(figure, cell.get("mean"), cell.get("interval")) for cell in cells)])
    return rows


def _cell(figure: str, mean: float | None, interval: Sequence[float] | None) -> str:
    if mean is None or interval is None:
        return "-"
    scale = 1000 if figure.startswith("path_error") else 100
    return f"{scale * mean:.1f} ({scale * interval[0]:.1f} to {scale * interval[1]:.1f})"
