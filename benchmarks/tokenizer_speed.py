"""Coding speed against FAST, and the cost of importing and fitting, for benchmarks/tokenizer.py."""

import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
from tokenizer_sources import Episodes, Size, load_sources, made_up_sources, paper_scales, split

from motion_tokenizer import MotionTokenizer

BATCH = 1000
SINGLES = 100
# Both give a path error of about 3 mm on DROID.
TOLERANCE, FAST_SCALE = 0.0043, 160
JOBS = ("batch encode", "batch decode", "one encode", "one decode")


def compare(
    peer: Any, sources: dict[str, Episodes], published: Path | None, size: Size
) -> dict[str, dict[str, dict[str, float]]]:
    """Print the tables, and return FAST's time over ours by vocabulary, source and job."""
    training, held_out = split(sources, 0, 3)
    batches = {name: np.resize(windows, (BATCH, *windows.shape[1:])) for name, windows in held_out.items()}
    ours = MotionTokenizer.fit(training, TOLERANCE, vocab_size=size.vocab_size, kind="wrist")
    normalised = [window / paper_scales(window) for window in training]
    fast = peer.fit(normalised, scale=FAST_SCALE, vocab_size=size.vocab_size) if peer else None
    _heading("Each with its own fitted vocabulary")
    ratios = {
        "fitted": {name: _race(name, fast, x / paper_scales(x), ours, x, size) for name, x in batches.items()}
    }
    if published is None:
        return ratios

    ours, fast = MotionTokenizer.from_pretrained(published), peer.from_pretrained_local(str(published))
    _heading("Both with the published FAST vocabulary; ids and decoded values are checked to be identical")
    ratios["published"] = {}
    for name, windows in batches.items():
        # The published vocabulary expects each channel's 1st and 99th percentiles at -1 and 1.
        low, high = np.quantile(windows, [0.01, 0.99], axis=(0, 1))
        actions = np.clip(2 * (windows - low) / (high - low + 1e-8) - 1, -1, 1)
        ids, shape = fast(actions), {"time_horizon": actions.shape[1], "action_dim": actions.shape[2]}
        if ours(actions) != ids or not np.array_equal(ours.decode(ids, **shape), fast.decode(ids, **shape)):
            sys.exit(f"ids or decoded values differ from FAST's on {name}")
        ratios["published"][name] = _race(name, fast, actions, ours, actions, size)
    return ratios


def start_up() -> dict[str, float]:
    """CPU seconds of fresh processes, the interpreter's own start included."""
    round_trip = "t = m.MotionTokenizer.default(); t.decode(t.encode([[[0.01] * 6]]), steps=1, channels=6)"
    with tempfile.TemporaryDirectory() as cache:

        def run(code: str) -> float:
            before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
            command = [sys.executable, "-c", f"import motion_tokenizer as m; {code}"]
            subprocess.run(command, check=True, env=os.environ | {"NUMBA_CACHE_DIR": cache})
            return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before

        figures = {"import_s": min(run("") for _ in range(3))}
        return figures | {"first_round_trip_s": run(round_trip), "later_round_trip_s": run(round_trip)}


def large_fit(samples: Path | None, count: int, size: Size) -> dict[str, float]:
    """Fit on `count` windows in a child. Call it before this process has grown: a child inherits its peak."""
    with ProcessPoolExecutor(1, mp_context=get_context("spawn")) as pool:
        return pool.submit(_large_fit, samples, count, size).result()


def _large_fit(samples: Path | None, count: int, size: Size) -> dict[str, float]:
    sources = made_up_sources() if samples is None else load_sources(samples)
    pools = [np.concatenate(episodes) for episodes in sources.values()]
    gains = np.random.default_rng(0).uniform(0.7, 1.4, count)
    # The sources take turns, and each window is rescaled so that no two are equal.
    turns = ((divmod(index, len(pools)), gain) for index, gain in enumerate(gains))
    windows = (pools[source][turn % len(pools[source])] * gain for (turn, source), gain in turns)
    start = time.process_time()
    MotionTokenizer.fit(windows, vocab_size=size.vocab_size, kind="wrist")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {"fit_windows": count, "fit_s": time.process_time() - start, "fit_peak_gb": peak / 1e9}


def _heading(title: str) -> None:
    print(f"\n{title}\nMicroseconds per window, FAST / ours\n{'':16}" + "".join(f"{job:>23}" for job in JOBS))


def _jobs(tokenizer: Any, batch: np.ndarray) -> list[tuple[Callable[[], Any], int]]:
    ids, shape = tokenizer(batch), {"time_horizon": batch.shape[1], "action_dim": batch.shape[2]}
    some = range(0, BATCH, BATCH // SINGLES)
    return [
        (lambda: tokenizer(batch), BATCH),
        (lambda: tokenizer.decode(ids, **shape), BATCH),
        (lambda: [tokenizer(batch[i : i + 1]) for i in some], SINGLES),
        (lambda: [tokenizer.decode(ids[i : i + 1], **shape) for i in some], SINGLES),
    ]


def _race(
    name: str, fast: Any, theirs: np.ndarray, ours: Any, batch: np.ndarray, size: Size
) -> dict[str, float]:
    ratios, row = {}, f"{f'{name} {batch.shape[1]}x{batch.shape[2]}':16}"
    sides = [_jobs(fast, theirs), _jobs(ours, batch)] if fast else [_jobs(ours, batch)]
    for job, *calls in zip(JOBS, *sides, strict=True):
        times = np.min([[_microseconds(*side) for side in calls] for _ in range(size.repeats)], axis=0)
        cell = f"- / {times[-1]:.1f}"
        if fast:
            ratios[job] = float(times[0] / times[1])
            cell = f"{times[0]:.0f} / {times[1]:.1f} = {ratios[job]:.1f}x"
        row += f"{cell:>23}"
    print(row, flush=True)
    return ratios


def _microseconds(call: Callable[[], Any], windows: int) -> float:
    start = time.process_time()
    call()
    return (time.process_time() - start) / windows * 1e6
