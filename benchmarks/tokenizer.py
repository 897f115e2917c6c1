"""The motion tokenizer against FAST (LeRobot's `UniversalActionProcessor`): tokens, speed and memory.

    python benchmarks/tokenizer.py --samples DIR [--only rate|speed|fit] [--plot FILE.png]
    python benchmarks/tokenizer.py --toy    # a few seconds on made-up motion

DIR holds `trajectories/NAME_*.npz` (`pose`, `offsets`, `fps`), EgoDex's HDF5 files under `egodex/`, and the
JSON files of `physical-intelligence/fast` in `fast_tokenizer/`. The peer is installed into `--peer` on first
use. Times are CPU time on one thread; `ratio` is the geometric mean of the sources' batch encoding ratios.
`--toy` installs nothing: where the peer is absent, only ours is measured and `ratio` is null.
"""

import os

os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false")

import argparse
import json
from pathlib import Path
from statistics import geometric_mean

import tokenizer_rate
import tokenizer_speed
from tokenizer_sources import FULL, PEER_FILE, TOY, import_peer, load_sources, made_up_sources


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
    parser.add_argument("--toy", action="store_true", help="tiny sizes, to check that the benchmark runs")
    options = parser.parse_args()
    if options.toy:
        options.samples, options.folds, options.fit_windows = None, 1, 100
        size, sources = TOY, made_up_sources()
    elif options.samples is not None and (sources := load_sources(options.samples)):
        size = FULL
    else:
        parser.error("found no recordings; point --samples or THINKWORLD_SAMPLES at their folder")

    results = {}
    if options.only in (None, "fit"):
        results |= tokenizer_speed.large_fit(options.samples, options.fit_windows, size)
        if not options.toy:
            results |= tokenizer_speed.start_up()
        print("\n".join(f"{name:20}{value:12,.2f}" for name, value in results.items()))
    peer = None
    if options.only != "fit" and (not options.toy or (options.peer / PEER_FILE).is_file()):
        peer = import_peer(options.peer)
    if options.only in (None, "rate"):
        curves = tokenizer_rate.sweep(peer, sources, options.folds, size)
        gains = results["fewer_tokens"] = tokenizer_rate.compare(curves)
        if gains.keys() >= {"droid", "egodex"}:
            results["token_ratio"] = geometric_mean([gains["droid"], gains["egodex"]])
            print(f"Geometric mean over DROID and EgoDex: {results['token_ratio']:.2f}x")
        if options.plot and peer:
            tokenizer_rate.plot(curves, options.plot)
    if options.only in (None, "speed"):
        published = None if options.toy else options.samples / "fast_tokenizer"
        speed = results["speed"] = tokenizer_speed.compare(peer, sources, published, size)
        ratios = [jobs["batch encode"] for jobs in speed["fitted"].values() if jobs]
        results["ratio"] = geometric_mean(ratios) if ratios else None
    print(json.dumps(results))


if __name__ == "__main__":
    main()
