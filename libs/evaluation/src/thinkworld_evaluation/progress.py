"""What the terminal shows. It all goes to standard error, which leaves standard output to `--json`."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

_LOG_SECONDS = 30
console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


@contextmanager
def progress_bar(title: str, total: int, done: int = 0) -> Iterator[Callable[[str], None]]:
    """Yields a function to call after each unit of work. A log file gets a line now and then instead of a bar."""
    columns = (
        TextColumn("{task.description:<12}"),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(elapsed_when_finished=True),
        TextColumn("{task.fields[note]}"),
    )
    with Progress(*columns, console=console, refresh_per_second=2) as bar:
        task, logged = bar.add_task(title, total=total, completed=done, note=""), time.monotonic()

        def advance(note: str) -> None:
            nonlocal logged
            bar.update(task, advance=1, note=note)
            if not console.is_terminal and time.monotonic() - logged > _LOG_SECONDS:
                logged, state = time.monotonic(), bar.tasks[0]
                left = timedelta(seconds=round(state.time_remaining or 0))
                console.print(f"{title} {state.completed:.0f}/{total}, {left} left  {note}")

        yield advance
