"""Samples per second against `LeRobotDataset`: 16 history frames, 3 views and the future frame at 640 x 480.

    python -m venv PEER && PEER/bin/pip install "lerobot[dataset]"    # Python 3.12+, FFmpeg
    python benchmarks/loader.py --peer PEER/bin/python

Both sides decode the same frames in the same order, in alternating batches, and are charged their CPU time.
Neither has a frame decoded beforehand, and every image is compared by checksum.
`--toy` runs our side alone, on a small dataset.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
import time
import zlib
from contextlib import nullcontext
from pathlib import Path

from loader_data import FPS, drifting_texture, encode, footage, write_dataset

from thinkworld_episodes import Mixture, MixtureConfig, open_source

CAMERAS = ("top", "left_wrist", "right_wrist")
EPISODES, LENGTH, CLIP_FRAMES = 20, 60 * FPS, 250
BATCH = 8
CASES = {"av1": "AV1, key frame every 2", "h264": "H.264, key frame every 250"}
ORDERS = {"default": MixtureConfig(), "independent": MixtureConfig(neighbours=1)}


class Peer:
    def __init__(self, python: str, root: Path, backend: str) -> None:
        command = [python, str(Path(__file__).with_name("loader_peer.py")), str(root), backend]
        offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(root.parent / "hub"), "OMP_NUM_THREADS": "1"}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self.process = subprocess.Popen(command, env=os.environ | offline, **pipes)
        self.versions = self._reply()

    def load(self, requests: list) -> dict:
        print(json.dumps(requests), file=self.process.stdin, flush=True)
        return self._reply()

    def _reply(self) -> dict:
        return json.loads(self.process.stdout.readline() or sys.exit("LeRobot failed; its error is above."))


def compare(root: Path, peer: Peer | None, config: MixtureConfig, batches: int) -> dict:
    """Our and the peer's CPU seconds per sample. The first batch opens the files, and is not counted."""
    mixture = Mixture([open_source(root)], config, seed=0, needs={"future"})
    ours = theirs = frames = 0.0
    for batch in range(batches + 1):
        seconds, requests, checksums = 0.0, [], []
        for position in range(batch * BATCH, (batch + 1) * BATCH):
            start = time.process_time()
            sample = mixture[position]
            seconds += time.process_time() - start
            _, episode, frame = mixture.locate(position)
            grid = list(range(0, frame, FPS // 2))[-16:]
            requests.append([episode * LENGTH + frame, [*(earlier - frame for earlier in grid), 0, FPS]])
            main, *wrists = sample.observation.images.values()
            checksums.append(
                [zlib.crc32(p) for p in (*sample.observation.history, main, sample.future, *wrists)]
            )
        reply = peer.load(requests) if peer else {"checksums": checksums, "seconds": math.nan}
        if reply["checksums"] != checksums:
            sys.exit(f"The images of batch {batch} differ from LeRobot's.")
        if batch:
            ours, theirs, frames = (
                ours + seconds,
                theirs + reply["seconds"],
                frames + sum(map(len, checksums)),
            )
    count = batches * BATCH
    return {"frames": frames / count, "ours": count / ours, "lerobot": count / theirs, "ratio": theirs / ours}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--peer", default=sys.executable, help="a Python that has LeRobot")
    parser.add_argument("--backend", default="torchcodec", choices=["torchcodec", "pyav"])
    parser.add_argument("--footage", type=Path, help="a video to encode, in place of a generated scene")
    parser.add_argument("--batches", type=int, default=8)
    parser.add_argument("--keep", type=Path, help="a folder in which to keep the datasets between runs")
    parser.add_argument("--toy", action="store_true", help="tiny sizes, to check that the benchmark runs")
    arguments = parser.parse_args()
    size, batches = ((30, 64, 64), 1) if arguments.toy else ((CLIP_FRAMES, 640, 480), arguments.batches)
    episodes = 2 if arguments.toy else EPISODES
    results = {}
    print(f"{'':30}{'order':12}{'frames':>8}{'ours /s':>10}{'LeRobot /s':>12}{'ratio':>8}")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ |= {"THINKWORLD_CACHE": scratch, "SVT_LOG": "1"}
        for case, title in CASES.items():
            root = (arguments.keep or Path(scratch)) / case
            if not root.exists():
                pictures = footage(arguments.footage, *size) if arguments.footage else drifting_texture(*size)
                write_dataset(root, encode(pictures, case), CAMERAS, episodes, LENGTH, episodes)
            peer = None if arguments.toy else Peer(arguments.peer, root, arguments.backend)
            with peer.process if peer else nullcontext():
                for order, config in ORDERS.items():
                    row = results[f"{case} {order}"] = compare(root, peer, config, batches)
                    rates = f"{row['ours']:10.1f}{row['lerobot']:12.1f}{row['ratio']:8.2f}"
                    print(f"{title:30}{order:12}{row['frames']:8.1f}{rates}", flush=True)
    if peer:
        ratio = min(results[f"{case} default"]["ratio"] for case in CASES)
        print(json.dumps({"ratio": round(ratio, 2), **peer.versions, **results}))


if __name__ == "__main__":
    main()
