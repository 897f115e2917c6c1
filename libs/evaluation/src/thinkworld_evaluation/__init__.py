"""Judges a ThinkWorld checkpoint: open loop, closed loop, and the report.

Names load when they are first used, so that a command starts fast and a stored report renders without torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from thinkworld_evaluation.closed_loop import evaluate_closed_loop as evaluate_closed_loop
    from thinkworld_evaluation.comparison import compare_runs as compare_runs
    from thinkworld_evaluation.config import ReportConfig as ReportConfig
    from thinkworld_evaluation.intervals import Measure as Measure
    from thinkworld_evaluation.intervals import mean_interval as mean_interval
    from thinkworld_evaluation.metaworld import with_metaworld as with_metaworld
    from thinkworld_evaluation.open_loop.command import evaluate_open_loop as evaluate_open_loop
    from thinkworld_evaluation.open_loop.scoring import held_out_action_error as held_out_action_error
    from thinkworld_evaluation.open_loop.stored import OpenLoop as OpenLoop
    from thinkworld_evaluation.progress import console as console
    from thinkworld_evaluation.progress import progress_bar as progress_bar
    from thinkworld_evaluation.reports.command import report as report
    from thinkworld_evaluation.reports.page import write_report as write_report
    from thinkworld_evaluation.reports.tables import print_benchmark as print_benchmark
    from thinkworld_evaluation.reports.tables import print_open_loop as print_open_loop
    from thinkworld_evaluation.reports.tables import print_results as print_results
    from thinkworld_evaluation.results import conclude_run as conclude_run
    from thinkworld_evaluation.runs import RunFolder as RunFolder

_NAMES = {
    "closed_loop": ("evaluate_closed_loop",),
    "comparison": ("compare_runs",),
    "config": ("ReportConfig",),
    "intervals": ("Measure", "mean_interval"),
    "metaworld": ("with_metaworld",),
    "open_loop.command": ("evaluate_open_loop",),
    "open_loop.scoring": ("held_out_action_error",),
    "open_loop.stored": ("OpenLoop",),
    "progress": ("console", "progress_bar"),
    "reports.command": ("report",),
    "reports.page": ("write_report",),
    "results": ("conclude_run",),
    "runs": ("RunFolder",),
    "reports.tables": ("print_benchmark", "print_open_loop", "print_results"),
}
_MODULES = {name: f"{__name__}.{module}" for module, names in _NAMES.items() for name in names}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return list(_MODULES)
