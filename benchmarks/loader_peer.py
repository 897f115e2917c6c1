"""LeRobot's side of `loader.py`, run by the Python that has LeRobot: a request and a reply per line."""

import json
import sys
import time
import zlib
from importlib.metadata import version

import torch
from lerobot.datasets.lerobot_dataset import LeRobotDataset


def main(root: str, backend: str) -> None:
    torch.set_num_threads(1)
    main_view = "observation.images.top"
    deltas = {main_view: [*(step / 2 for step in range(-16, 1)), 1.0], "action": [i / 30 for i in range(30)]}
    # Bytes, not floats, are its fastest output.
    dataset = LeRobotDataset(
        "local/set", root, delta_timestamps=deltas, video_backend=backend, return_uint8=True
    )
    print(json.dumps({name: version(name) for name in ("lerobot", "torchcodec")}), flush=True)
    for line in sys.stdin:
        seconds, checksums = 0.0, []
        for row, offsets in json.loads(line):
            # Its offsets are fixed and our history lies on a grid, so each sample sets them to our frames.
            dataset.reader.delta_indices[main_view] = offsets
            start = time.process_time()
            item = dataset[row]
            seconds += time.process_time() - start
            views = [item[key].reshape(-1, *item[key].shape[-3:]) for key in dataset.meta.video_keys]
            checksums.append([zlib.crc32(f.permute(1, 2, 0).contiguous().numpy()) for f in torch.cat(views)])
        print(json.dumps({"seconds": seconds, "checksums": checksums}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
