"""Runs episodes in this process or in several, with results in a fixed order."""

import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import closing
from itertools import starmap
from typing import Any, Generic, Protocol, TypeVar

from thinkworld_episodes import InputError
from thinkworld_simulation.environment import Environment

Result = TypeVar("Result", covariant=True)
Kind = TypeVar("Kind", bound=Environment)

_AHEAD = 8
"""Episodes per worker that may be running or waiting to be read, which bounds memory."""


class Runner(Protocol[Result]):
    """Picklable until its first episode; after that it may hold a simulator and a policy."""

    @property
    def run(self) -> Callable[..., Result]: ...

    def close(self) -> None: ...


class CurrentEnvironment(Generic[Kind]):
    """Keeps the latest task's environment: each takes long to build and is too large to keep fifty."""

    def __init__(self, make: Callable[..., Kind]) -> None:
        self._make = make
        self._open: dict[tuple[str, ...], Kind] = {}

    def get(self, *task: str) -> Kind:
        if task not in self._open:
            self.close()
            self._open[task] = self._make(*task)
        return self._open[task]

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1].close()


_runner: Runner[Any]


def _start_worker(runner: Runner[Any]) -> None:
    global _runner
    _runner = runner
    follow_parent()


def follow_parent() -> None:
    """In a worker process: leaves Ctrl-C to the parent, and ends when the parent does."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent answers Ctrl-C, once.
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    """Or a killed run would leave its workers waiting for ever."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _run(*job: Any) -> Any:
    return _runner.run(*job)


def run_episodes(
    runner: Runner[Result], jobs: Iterable[tuple[Any, ...]], workers: int
) -> Generator[Result, None, None]:
    """Yields `runner.run(*job)` for each job, in order. One worker means this process."""
    if workers == 1:
        with closing(runner):
            yield from starmap(runner.run, jobs)
        return

    # A forked child would inherit the parent's OpenGL context and threads in an unusable state.
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _start_worker, (runner,))
    pending: deque[Future[Result]] = deque()
    try:
        for job in jobs:
            pending.append(pool.submit(_run, *job))
            if len(pending) >= _AHEAD * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    except BrokenProcessPool as error:
        raise OSError(
            "a simulation worker died; free some memory, start the script under "
            "`if __name__ == '__main__':`, or use one worker"
        ) from error
    finally:
        pool.shutdown(cancel_futures=True)


def check_count(name: str, value: int, least: int) -> None:
    if value < least:
        raise InputError(f"{name} is {value}; it must be at least {least}")
