"""Runs independent training jobs side by side, each in a process of its own."""

import multiprocessing
import signal
import sys
from collections.abc import Callable, Sequence
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess

import torch

from thinkworld_trainer.engine.faults import Stopped, is_refusal, stop_requests


def run_in_processes(jobs: Sequence[Callable[[], None]], at_once: int, threads: int) -> None:
    """Calls each job in a new process with `threads` threads, `at_once` at a time.

    A stop signal, or the failure of one job, asks the running ones to save and waits until they have.
    """
    waiting, context = list(jobs), multiprocessing.get_context("spawn")
    running: list[BaseProcess] = []
    with stop_requests() as stop:
        try:
            while (waiting or running) and not stop.is_set():
                while waiting and len(running) < at_once:
                    running.append(context.Process(target=_run_job, args=(waiting.pop(0), threads)))
                    running[-1].start()
                wait([process.sentinel for process in running], timeout=0.1)
                for process in [process for process in running if not process.is_alive()]:
                    running.remove(process)
                    if process.exitcode and not stop.is_set():
                        raise OSError(
                            f"A run's process ended with status {process.exitcode}, and the others have saved. If it"
                            " gave no reason above, free some memory or lower comparison.jobs, and run again."
                        )
        finally:
            for process in running:
                process.terminate()  # SIGTERM, on which a job that is training ends its step and saves.
            for process in running:
                process.join()
        if stop.is_set():
            raise Stopped("every run")


def _run_job(job: Callable[[], None], threads: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent passes Ctrl-C on as SIGTERM.
    torch.set_num_threads(threads)
    try:
        job()
    except Stopped:
        sys.exit(130)
    except Exception as error:
        if not is_refusal(error):
            raise
        sys.exit(f"Error: {error}")
