"""Real wrist motion as one-second windows, and the peer, for benchmarks/tokenizer.py."""

import importlib.util
import logging
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import h5py
import numpy as np
from scipy.spatial.transform import Rotation

from motion_tokenizer import actor_frame, wrist_deltas
from motion_tokenizer.budget import ROTATION_SCALE, TRANSLATION_SCALE

PEER = "lerobot==0.7.1"
PEER_FILE = "lerobot/policies/molmoact2/molmoact2_hf_model/action_tokenizer.py"
# Windows start at every frame, or further apart where a source would have more than this many.
MAX_WINDOWS = 8000

Episodes = list[np.ndarray]


class Size(NamedTuple):
    """How much work a run does."""

    vocab_size: int
    setting_stride: int
    """Every this many of a sweep's settings are tried."""
    repeats: int


FULL = Size(vocab_size=2048, setting_stride=1, repeats=7)
TOY = Size(vocab_size=512, setting_stride=4, repeats=1)


def made_up_sources() -> dict[str, Episodes]:
    """Three short episodes of smooth random wrist deltas, for a run with no recordings."""
    return {"made-up": list(np.random.default_rng(0).normal(0, 0.003, (3, 4, 10, 6)).cumsum(axis=2))}


def load_sources(folder: Path) -> dict[str, Episodes]:
    """`trajectories/NAME_*.npz` and `egodex/**/*.hdf5`, as each episode's windows."""
    sources = {}
    for path in sorted(folder.glob("trajectories/*.npz")):
        with np.load(path) as stored:
            episodes = [(poses, None) for poses in np.split(stored["pose"], stored["offsets"][1:-1])]
            sources[path.stem.split("_")[0]] = _windows(episodes, round(float(stored["fps"])))
    if files := sorted(folder.glob("egodex/**/*.hdf5")):
        sources["egodex"] = _windows([_egodex(path) for path in files], 30)
    return sources


def split(
    sources: dict[str, Episodes], fold: int, folds: int
) -> tuple[list[np.ndarray], dict[str, np.ndarray]]:
    """Windows of all sources to fit on, and each source's held-out episodes."""
    training = [
        window
        for episodes in sources.values()
        for index, episode in enumerate(episodes)
        if index % folds != fold
        for window in episode
    ]
    return training, {name: np.concatenate(episodes[fold::folds]) for name, episodes in sources.items()}


def paper_scales(windows: np.ndarray) -> np.ndarray:
    """What the paper divides each channel by before FAST sees it."""
    return np.resize(np.repeat([TRANSLATION_SCALE, ROTATION_SCALE], 3), windows.shape[-1])


def import_peer(folder: Path) -> Any:
    """LeRobot's `UniversalActionProcessor`, unchanged, without importing the rest of LeRobot."""
    if not (folder / PEER_FILE).is_file():
        installer = (
            ["uv", "pip", "install", "--python-version", "3.12"]
            if shutil.which("uv")
            else [sys.executable, "-m", "pip", "install", "--ignore-requires-python"]
        )
        subprocess.run([*installer, "--quiet", "--no-deps", "--target", folder, PEER], check=True)
    sys.modules["peer.utils_molmoact2"] = SimpleNamespace(hf_token=lambda: None)
    spec = importlib.util.spec_from_file_location("peer.model.action_tokenizer", folder / PEER_FILE)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    # It logs a traceback for each window that it cannot decode, which would count as its time.
    logging.disable(logging.WARNING)
    return module.UniversalActionProcessor


def _egodex(path: Path) -> tuple[np.ndarray, np.ndarray]:
    with h5py.File(path) as stored:
        hands = np.stack([stored["transforms/leftHand"], stored["transforms/rightHand"]], axis=1)
        forward = stored["transforms/camera"][:, :3, 2]
    quaternions = Rotation.from_matrix(hands[..., :3, :3].reshape(-1, 3, 3)).as_quat().reshape(-1, 2, 4)
    return np.concatenate([hands[..., :3, 3], quaternions], axis=-1), forward


def _windows(episodes: list[tuple[np.ndarray, np.ndarray | None]], steps: int) -> Episodes:
    stride = 1 + sum(len(poses) for poses, _ in episodes) // MAX_WINDOWS
    cut = []
    for poses, forward in episodes:
        if len(starts := np.arange(0, len(poses) - steps, stride)):
            frames = None if forward is None else [actor_frame(forward[i], [0, 1, 0]) for i in starts]
            cut.append(wrist_deltas(poses[starts[:, None] + np.arange(steps + 1)], frames))
    return cut
