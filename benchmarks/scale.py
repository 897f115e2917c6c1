"""What a large source costs: indexing it once, opening it again, and drawing 20,000 samples. Needs Linux.

    python benchmarks/scale.py

Each step runs in a new process, so that its memory is its own. `ratio` is the 10 s that opening 100,000 episodes
may take, over the time that it took.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SAMPLES = 20_000
ALLOWED_SECONDS = 10
# Episodes, and frames in each. The second has ten times the first's frames, and the third ten times its episodes.
SIZES = ((10_000, 60), (10_000, 600), (100_000, 60))
FRAMES_PER_VIDEO = 30_000


def megabytes(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return int(next(line for line in lines if line.startswith(field)).split()[1]) // 1024


def measure(step: str, root: str, samples: int) -> dict:
    clock, cpu = time.perf_counter(), time.process_time()
    from thinkworld_episodes import Mixture, MixtureConfig, open_source, training_statistics

    source = open_source(root)
    mixture = Mixture([source], MixtureConfig(), seed=0, needs={"future", "actions"})
    if step == "statistics":
        training_statistics([source], MixtureConfig())
    course = []
    for position in range(samples if step == "sample" else 0):
        mixture[position]
        if (position + 1) % (samples // 10) == 0:
            course.append((megabytes("VmRSS"), len(list(Path("/proc/self/fd").iterdir()))))
    seconds = {"seconds": time.perf_counter() - clock, "cpu": time.process_time() - cpu}
    return {**seconds, "peak_mb": megabytes("VmHWM"), "course": course}


def main(toy: bool, samples: int) -> None:
    from loader_data import drifting_texture, encode, write_dataset

    sizes = ((20, 60),) if toy else SIZES
    clip, results = encode(drifting_texture(30, 64, 48), "h264"), {}
    print(f"{'episodes':>9}{'frames':>11}  {'step':12}{'seconds':>8}{'CPU s':>8}{'peak MB':>9}")
    for episodes, length in sizes:
        with tempfile.TemporaryDirectory() as scratch:
            write_dataset(
                root := Path(scratch, "set"),
                clip,
                ["top"],
                episodes,
                length,
                min(episodes, FRAMES_PER_VIDEO // length),
            )
            largest = (episodes, length) == sizes[-1]
            for step in ("index", "open", "statistics", "sample") if largest else ("index", "open"):
                command = [sys.executable, __file__, "--samples", str(samples), "--step", step, str(root)]
                output = subprocess.check_output(command, env=os.environ | {"THINKWORLD_CACHE": scratch})
                row = results[step] = json.loads(output)
                costs = f"{row['seconds']:8.1f}{row['cpu']:8.1f}{row['peak_mb']:9}"
                print(f"{episodes:9,}{episodes * length:11,}  {step:12}{costs}", flush=True)
    memory, files = zip(*results["sample"]["course"], strict=True)
    print(f"after every {samples // 10:,} samples: MB {list(memory)}, open files {list(files)}")
    opened = results["open"]
    figures = {
        "open_seconds": round(opened["seconds"], 2),
        "open_mb": opened["peak_mb"],
        "mb": memory,
        "files": files,
    }
    print(json.dumps({"ratio": round(ALLOWED_SECONDS / opened["seconds"], 1), **figures}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--step", nargs=2, help=argparse.SUPPRESS)
    parser.add_argument("--samples", type=int, default=SAMPLES)
    parser.add_argument("--toy", action="store_true", help="tiny sizes, to check that the benchmark runs")
    options = parser.parse_args()
    if options.step:
        print(json.dumps(measure(*options.step, options.samples)))
    else:
        main(options.toy, 20 if options.toy else options.samples)
