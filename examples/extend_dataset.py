"""A dataset format from outside the library: a folder for each episode, with a CSV table and a PNG for each frame.

    python examples/extend_dataset.py

To train on it, run from this folder, and name the class in the recipe's source:

    reader = "extend_dataset:FolderReader"
"""

import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from thinkworld_episodes import Clip, Column, Contents, Episode, Problem, SourceConfig, open_source

JOINTS = ("shoulder", "elbow", "gripper")


class FolderReader:
    def __init__(self, path: Path, config: SourceConfig):
        self.root = path
        # Columns named `state` and `action` need no embodiment file.
        columns = {"state": Column(3, JOINTS), "action": Column(3, JOINTS)}
        self.contents = Contents(
            "folders", fps=10, cameras={"front": None}, columns=columns, robot_type="my_arm"
        )

    def files(self):
        return sorted(self.root.glob("*/*"))

    def scan(self, columns, cameras):
        for folder in sorted(table.parent for table in self.root.glob("*/joints.csv")):
            rows = np.loadtxt(folder / "joints.csv", delimiter=",", ndmin=2)
            if len(list(folder.glob("*.png"))) < len(rows):
                yield Problem("missing images", folder.name, skipped_frames=len(rows))
                continue
            yield Episode(
                name=folder.name,
                length=len(rows),
                clips={"front": Clip("reader", folder.name)},
                texts=[(folder / "task.txt").read_text(encoding="utf-8")],
                columns={"state": rows[:, :3], "action": rows[:, 3:]},
            )

    def read_images(self, clip, rows):
        return [np.asarray(Image.open(self.root / clip.path / f"{row}.png").convert("RGB")) for row in rows]


def record(root: Path, episodes: int = 3, frames: int = 25) -> None:
    """Stands in for your recorder. Each image is as bright as ten times its frame's number."""
    for episode in range(episodes):
        folder = root / f"take_{episode}"
        folder.mkdir(parents=True)
        joints = np.sin(np.arange(frames + 1)[:, None] / 8 + np.arange(3) + episode)
        np.savetxt(folder / "joints.csv", np.hstack([joints[:-1], joints[1:]]), delimiter=",")
        (folder / "task.txt").write_text("wave")
        for frame in range(frames):
            Image.new("RGB", (32, 32), (10 * frame,) * 3).save(folder / f"{frame}.png")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        record(Path(scratch, "waves"))
        source = open_source(SourceConfig(path=Path(scratch, "waves"), reader=FolderReader))
        sample = source.sample(episode=1, frame=5)
        print(source.summary())
        print(
            f"{sample.observation.instruction}: {len(sample.actions)} actions, future frame {sample.future.max() // 10}"
        )
