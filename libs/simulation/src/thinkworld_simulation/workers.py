"""Runs episodes in this process or in several."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from contextlib import closing
from itertools import starmap
from multiprocessing.connection import Connection
from multiprocessing.connection import wait as wait_for
from typing import Any, ClassVar, Generic, Protocol, TypeVar

from thinkworld_episodes import InputError
from thinkworld_simulation.environment import Environment

Result = TypeVar("Result", covariant=True)
Kind = TypeVar("Kind", bound=Environment)

_AHEAD = 8
"""Episodes per worker that may be running or waiting to be read, which bounds memory."""
_EPISODES_PER_WORKER = 40
"""With fewer than this, a worker spends longer starting than it saves."""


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


class _Worker:
    """Runs episodes in a worker process, and abandons them once the parent closes its end of `stop`.

    Killing the process instead could cut a result in half, and leave the parent waiting for the rest.
    """

    current: ClassVar["_Worker"]

    def __init__(self, runner: Runner[Any], stop: Connection) -> None:
        _Worker.current = self
        self._runner, self._stop = runner, stop
        self._busy = self._stopped = False
        follow_parent()
        signal.signal(signal.SIGINT, self._on_interrupt)
        threading.Thread(target=self._await_stop, daemon=True).start()

    def _await_stop(self) -> None:
        wait_for([self._stop])
        self._stopped = True
        signal.raise_signal(signal.SIGINT)

    def _on_interrupt(self, *_: object) -> None:
        if self._stopped and self._busy:
            self._busy = False
            raise KeyboardInterrupt

    @classmethod
    def run(cls, *job: Any) -> Any:
        self = cls.current
        self._busy = True
        try:
            self._on_interrupt()
            return self._runner.run(*job)
        finally:
            self._busy = False


def follow_parent() -> None:
    """Makes this worker process ignore Ctrl-C, which its parent handles, and exit when the parent does."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent answers Ctrl-C, once.
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    """Exits when the parent does, so that a killed run leaves no orphans."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def run_episodes(
    runner: Runner[Result], jobs: Iterable[tuple[Any, ...]], workers: int, *, ordered: bool = True
) -> Generator[Result, None, None]:
    """Yields `runner.run(*job)` for each job. Closing the generator stops the workers in mid-episode.

    Args:
        runner: Copied to each worker.
        jobs: The arguments of each episode.
        workers: Processes. One means this process.
        ordered: Whether results keep the jobs' order. Otherwise each is yielded as soon as it is ready.
    """
    if workers == 1:
        with closing(runner):
            yield from starmap(runner.run, jobs)
        return

    # A forked child would inherit the parent's OpenGL context and threads in an unusable state.
    context = multiprocessing.get_context("spawn")
    stop, keep_going = context.Pipe(duplex=False)
    pool = ProcessPoolExecutor(workers, context, _Worker, (runner, stop))
    pending: list[Future[Result]] = []

    def take() -> Result:
        future = pending[0] if ordered else next(as_completed(pending))
        pending.remove(future)
        return future.result()

    try:
        for job in jobs:
            pending.append(pool.submit(_Worker.run, *job))
            if len(pending) >= _AHEAD * workers:
                yield take()
        while pending:
            yield take()
    except BrokenProcessPool as error:
        raise OSError(
            "a simulation worker died; free some memory, start the script under "
            "`if __name__ == '__main__':`, or use one worker"
        ) from error
    finally:
        keep_going.close()
        pool.shutdown(cancel_futures=True)
        stop.close()


def default_workers(episodes: int, cores: int | None = None) -> int:
    """Chooses a number of processes that pays for their start.

    Args:
        episodes: How many will be run.
        cores: By default, those that this process may use.

    Returns:
        From 1 to 8.
    """
    if cores is None:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min(cores, 8, episodes // _EPISODES_PER_WORKER))


def check_count(name: str, value: int, least: int) -> None:
    if value < least:
        raise InputError(f"{name} is {value}; it must be at least {least}")
