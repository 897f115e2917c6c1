"""Times each dataset reader at two sizes: indexing once, opening again, and drawing samples. Needs Linux.

    python benchmarks/readers.py [--toy]

Times are CPU time, with the files in the page cache. A sample has its history and its future frame, and is drawn
independently of the one before. Each dataset is measured in a new process, so that its memory is its own. A reader
may be twice as slow at the large size as at the small one: `ratio` is that allowance over the worst slowdown.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import numpy as np


class Size(NamedTuple):
    episodes: tuple[int, int]
    frames: int
    side: int
    samples: int


ALLOWED_SLOWDOWN = 2
FULL, TOY = Size((50, 500), 50, 128, 200), Size((1, 2), 12, 16, 4)


def measure(root: str, samples: int) -> dict[str, float]:
    from scale import megabytes

    from thinkworld_episodes import Mixture, MixtureConfig, SourceConfig, open_source
    from thinkworld_episodes.embodiments import matching  # noqa: F401 - imports are not to be timed
    from thinkworld_episodes.readers import detection  # noqa: F401

    config, marks = SourceConfig(path=root, fps=10), [time.process_time()]
    for _ in range(2):
        source = open_source(config)
        marks.append(time.process_time())
    if source.index.summary.skipped:
        raise RuntimeError(f"Not every episode was read: {source.problems}")
    mixture = Mixture([source], MixtureConfig(neighbours=1, validation_fraction=0), seed=0, needs={"future"})
    for index in range(samples):
        mixture[index]
    return {
        "index_seconds": round(marks[1] - marks[0], 2),
        "open_seconds": round(marks[2] - marks[1], 2),
        "samples_per_second": round(samples / (time.process_time() - marks[2]), 1),
        "peak_mb": megabytes("VmHWM"),
    }


def main(toy: bool) -> None:
    from loader_data import drifting_texture
    from readers_data import WRITERS

    size, results = TOY if toy else FULL, {}
    images = np.array(list(drifting_texture(size.frames, size.side, size.side)))
    print(f"{'reader':22}{'episodes':>9}{'index s':>9}{'open s':>8}{'samples/s':>11}{'peak MB':>9}")
    for name, write in WRITERS.items():
        if "JPEG XL" in name and not find_spec("imagecodecs"):
            print(f"{name:22} needs thinkworld-episodes[image-codecs]")
            continue
        results[name] = []
        for episodes in size.episodes:
            with tempfile.TemporaryDirectory() as scratch:
                (root := Path(scratch, "set")).mkdir()
                write(root, images, episodes)
                os.environ["THINKWORLD_CACHE"] = scratch
                if toy:
                    row = measure(str(root), size.samples)
                else:
                    row = json.loads(subprocess.check_output([sys.executable, __file__, "--measure", root]))
            results[name].append({"episodes": episodes, **row})
            times = f"{row['index_seconds']:9.2f}{row['open_seconds']:8.2f}{row['samples_per_second']:11.0f}"
            print(f"{name:22}{episodes:9}{times}{row['peak_mb']:9}", flush=True)
    ratio = min(
        large["samples_per_second"] / small["samples_per_second"] for small, large in results.values()
    )
    print(json.dumps({"readers": results, "ratio": round(ALLOWED_SLOWDOWN * ratio, 2)}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--toy", action="store_true", help="Run in seconds, to check that the script works.")
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        print(json.dumps(measure(arguments.measure, FULL.samples)))
    else:
        main(arguments.toy)
