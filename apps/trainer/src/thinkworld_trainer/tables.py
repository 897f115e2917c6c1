"""The figures of a `results.json` as tables of text, for the terminal and the report alike."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

_PATH_ERRORS = {"before": "before RL", "after": "after RL", "no_motion": "predicting no motion"}


class Table(NamedTuple):
    title: str
    note: str
    rows: list[list[str]]
    """The first is the head."""

    def __str__(self) -> str:
        widths = [max(map(len, column)) for column in zip(*self.rows, strict=True)]
        lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in self.rows)
        return "\n".join([f"{self.title}. {self.note}", *lines])


def experiment_tables(results: Mapping[str, Any]) -> Iterator[Table]:
    if errors := results.get("path_error"):
        intervals = results["path_error_intervals"]
        kinds = {"": "seen only as video", "labelled_": "labelled"}
        rows = [
            [
                title,
                *(_cell("path_error", errors.get(kind + name), intervals.get(kind + name)) for kind in kinds),
            ]
            for name, title in _PATH_ERRORS.items()
        ]
        note = "Error of the sampled CoD's path on held-out episodes, in mm, with 95% intervals."
        yield Table("Motion learned from video", note, [["", *kinds.values()], *rows])
    if shifts := results.get("shifts"):
        rows = [
            [name, _cell("shifted", score["success"], score["interval"])] for name, score in shifts.items()
        ]
        yield Table("Under shifts", "In percent, with 95% intervals.", [["shift", "success"], *rows])
    if comparison := results.get("comparison"):
        variants, seeds = comparison["variants"], ", ".join(map(str, comparison["seeds"]))
        figures = sorted({figure for own in variants.values() for figure in own})
        note = (
            "Success in percent and path error in mm. The 95% intervals cover the episodes, not the training."
        )
        yield Table(f"Variants on seeds {seeds}", note, _grid(figures, variants))
        differences = {
            name: {figure: cell["difference"] for figure, cell in own.items() if "difference" in cell}
            for name, own in variants.items()
        }
        if differences := {name: own for name, own in differences.items() if own}:
            title = f"Differences from {comparison['against']}"
            yield Table(title, "Paired by seed and episode.", _grid(figures, differences))


def _grid(figures: Sequence[str], variants: Mapping[str, Mapping[str, Any]]) -> list[list[str]]:
    cells = [[own.get(figure, {}) for own in variants.values()] for figure in figures]
    rows = [
        [figure, *(_cell(figure, cell.get("mean"), cell.get("interval")) for cell in row)]
        for figure, row in zip(figures, cells, strict=True)
        if any(row)
    ]
    return [["", *variants], *rows]


def _cell(figure: str, mean: float | None, interval: Sequence[float] | None) -> str:
    if mean is None or interval is None:
        return "-"
    scale = 1000 if figure.startswith("path_error") else 100
    return f"{scale * mean:.1f} ({scale * interval[0]:.1f} to {scale * interval[1]:.1f})"
