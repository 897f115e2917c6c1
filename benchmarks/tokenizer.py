"""The motion tokenizer against FAST (LeRobot's `UniversalActionProcessor`): tokens, speed and memory.

    python benchmarks/tokenizer.py --samples DIR [--only rate|speed|fit] [--plot FILE.png]

DIR holds `trajectories/NAME_*.npz` (`pose`, `offsets`, `fps`), EgoDex's HDF5 files under `egodex/`, and the
JSON files of `physical-intelligence/fast` in `fast_tokenizer/`. The peer is installed into `--peer` on first
use. Times are CPU time on one thread; `ratio` is the geometric mean of the sources' batch encoding ratios.
"""

import os

os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false")

import argparse
import json
from pathlib import Path
from statistics import geometric_mean

import tokenizer_rate
import tokenizer_speed
from tokenizer_sources import import_peer, load_sources


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--samples", type=Path, default=os.environ.get("THINKWORLD_SAMPLES"))
    parser.add_argument("--peer", type=Path, default=Path.home() / ".cache/thinkworld/peers/lerobot-0.7.1")
    parser.add_argument("--only", choices=["rate", "speed", "fit"])
    parser.add_argument(
        "--folds", type=int, choices=[1, 2, 3], default=3, help="thirds of the episodes to test on"
    )
    parser.add_argument("--fit-windows", type=int, default=1_000_000)
    parser.add_argument("--plot", type=Path, help="where to save the rate-distortion plot")
    options = parser.parse_args()
    if options.samples is None or not (sources := load_sources(options.samples)):
        parser.error("found no recordings; point --samples or THINKWORLD_SAMPLES at their folder")

    results = {}
    if options.only in (None, "fit"):
        results |= (
            tokenizer_speed.large_fit(options.samples, options.fit_windows) | tokenizer_speed.start_up()
        )
        print("\n".join(f"{name:20}{value:12,.2f}" for name, value in results.items()))
    if options.only != "fit":
        peer = import_peer(options.peer)
    if options.only in (None, "rate"):
        curves = tokenizer_rate.sweep(peer, sources, options.folds)
        gains = results["fewer_tokens"] = tokenizer_rate.compare(curves)
        if gains.keys() >= {"droid", "egodex"}:
            results["token_ratio"] = geometric_mean([gains["droid"], gains["egodex"]])
            print(f"Geometric mean over DROID and EgoDex: {results['token_ratio']:.2f}x")
        if options.plot:
            tokenizer_rate.plot(curves, options.plot)
    if options.only in (None, "speed"):
        speed = results["speed"] = tokenizer_speed.compare(peer, sources, options.samples / "fast_tokenizer")
        results["ratio"] = geometric_mean(jobs["batch encode"] for jobs in speed["fitted"].values())
    print(json.dumps(results))


if __name__ == "__main__":
    main()
