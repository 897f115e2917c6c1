"""The suites of `policies.py`, and the cells into which its work is divided and stored."""

import hashlib
import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from policies_candidates import Inference, Settings

from thinkworld_episodes.atomic import write_atomically
from thinkworld_simulation import DEMO_TASKS, GRASP_TASKS, MetaWorldConfig, Recording, Shift, SimulationConfig

OURS = "ours"
DEVELOPMENT_SEED = 1000
SHIFTS: tuple[Shift, ...] = ("none", "object", "environment")


@dataclass(frozen=True)
class Simulated:
    """Meta-World tasks, with the number of demonstrations of each. The score is the mean over the shifts."""

    name: str
    counts: dict[str, int]
    shifts: tuple[Shift, ...]

    @property
    def simulation(self) -> SimulationConfig:
        return SimulationConfig(
            world=MetaWorldConfig(cameras=("wrist", "main")),
            demonstrations=Recording(tasks=tuple(self.counts), episodes_by_task=self.counts),
        )

    @property
    def identity(self) -> Any:
        return self.counts


@dataclass(frozen=True)
class Real:
    """A robot's recordings. The score is the action error on the episodes that our recipe holds out."""

    path: str
    identity: Any
    steps: int
    """Of a chunk."""
    validation_fraction: float
    name: str = "real"


_DEMO = dict.fromkeys(DEMO_TASKS, 20) | {"reach": 80, "push": 80, "faucet-close": 25}
SUITES = {
    "demo": Simulated("demo", _DEMO, SHIFTS),
    "few": Simulated("few", dict.fromkeys(DEMO_TASKS, 10), SHIFTS),
    "grasp": Simulated("grasp", dict.fromkeys(GRASP_TASKS, 50), ("none",)),
}
TOY = Simulated("toy", {"reach": 3, "drawer-open": 3}, ("none",))


@dataclass(frozen=True)
class OurTraining:
    recipe: str
    overrides: tuple[str, ...]
    digest: str
    """Of all that the recipe then sets."""
    steps: dict[str, int] = field(default_factory=dict)
    """Each stage's steps, for a shortened run."""


@dataclass(frozen=True)
class PeerTraining:
    candidate: str
    settings: Settings
    seconds: float
    inference: Inference


@dataclass(frozen=True)
class Cell:
    """One training and one evaluation. Cells that differ only in the evaluation share their weights."""

    out: Path
    suite: Simulated | Real
    seed: int
    training: OurTraining | PeerTraining
    device: str
    episodes: int
    max_steps: int

    @property
    def policy(self) -> str:
        return OURS if isinstance(self.training, OurTraining) else self.training.settings.policy

    @property
    def recordings(self) -> Path:
        return self.out / "recordings" / f"{self.suite.name}-{self.seed}"

    @property
    def folder(self) -> Path:
        """Its name changes with everything that decides the weights."""
        training, suite = self.training, self.suite
        if isinstance(training, OurTraining):
            name, key = OURS, [training.digest, training.steps]
        else:
            name = f"{self.policy}-{training.candidate}-{training.seconds:g}s"
            key = [asdict(training.settings), suite.validation_fraction if isinstance(suite, Real) else None]
        return self.out / suite.name / f"{name}-seed{self.seed}-{digest([key, suite.identity, self.device])}"

    @property
    def training_file(self) -> Path:
        return self.folder / "training.json"

    @property
    def score_file(self) -> Path:
        key: list[Any] = [asdict(self.training.inference)] if isinstance(self.training, PeerTraining) else []
        if isinstance(self.suite, Simulated):
            key += [self.suite.shifts, self.episodes, self.max_steps]
        return self.folder / f"score-{digest(key)}.json"

    def result(self) -> dict[str, Any] | None:
        """The figures of the training and of the evaluation, once both are done."""
        training, score = read(self.training_file), read(self.score_file)
        return training | score if training and score else None


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:10]


def read(path: Path) -> dict[str, Any]:
    """Reads a stored result, which is empty if there is none yet."""
    return json.loads(path.read_bytes()) if path.exists() else {}


def write(path: Path, content: dict[str, Any]) -> None:
    write_atomically(path, json.dumps(content, indent=1).encode())
