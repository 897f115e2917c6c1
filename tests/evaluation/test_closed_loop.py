"""Closed-loop evaluation: what it takes from the checkpoint, prints and refuses."""

import json
import shutil
from dataclasses import dataclass

import numpy as np
import pytest

from thinkworld_episodes import Embodiment, InputError, Scale, Statistics
from thinkworld_evaluation import evaluate_closed_loop, print_benchmark, with_metaworld
from thinkworld_policy import Policy
from thinkworld_simulation import Environment, MetaWorldConfig, World


@pytest.fixture(scope="module")
def checkpoint(bench, tmp_path_factory):
    world = MetaWorldConfig(image_size=16, cameras=("main",), max_steps=1, video_size=16)
    names = {"state_names": world.state_names, "action_names": world.action_names}
    robot = Embodiment(name="metaworld", setup="an arm", cameras=("main",), fps=20, horizon=0.2, **names)
    scale = Scale(low=(-1,) * 4, high=(1,) * 4)
    manifest = with_metaworld(bench.model.manifest, world, instructions=["turn the dial", "reach the marker"])
    changes = {
        "embodiments": {"metaworld": robot},
        "statistics": {"metaworld": Statistics(state=scale, actions=scale)},
    }
    manifest = manifest.model_copy(update=changes | {"acts_for": ("metaworld",)})
    folder = shutil.copytree(bench.run.checkpoint, tmp_path_factory.mktemp("eval") / "checkpoint")
    (folder / "thinkworld.json").write_text(manifest.model_dump_json())
    return folder


def test_the_trained_tasks_under_shifts_and_a_resumed_table(checkpoint, tmp_path, capsys):
    options = {"shifts": ["task", "lan"], "episodes": 1, "videos": 0, "out": str(tmp_path / "out")}
    print_benchmark(evaluate_closed_loop(str(checkpoint), "metaworld", **options), as_json=True)
    first = capsys.readouterr()
    scores = json.loads(first.out)
    assert (scores["episodes"], list(scores["tasks"])) == (3, ["dial-turn", "reach"])
    assert scores["shifts"]["task"]["tasks"]["reach"]["instruction"] == "reach the puck"
    assert "The task shift leaves out dial-turn" in first.err

    moved = shutil.copytree(checkpoint, tmp_path / "moved")
    print_benchmark(evaluate_closed_loop(moved, "metaworld", **options))
    again = capsys.readouterr()
    assert "3 of 3 episodes are already" in again.err
    assert again.out.splitlines()[1].split() == ["task", "success", "95%", "interval", "episodes"]
    assert again.out.splitlines()[-4].split() == ["|", "Semantic", "Task", "Avg."]

    (weights,) = moved.glob("expert/*.safetensors")
    content = weights.read_bytes()
    weights.write_bytes(content[:-4] + bytes([content[-4] ^ 1]) + content[-3:])
    with pytest.raises(InputError, match=r"different evaluation \(policy was"):
        evaluate_closed_loop(moved, "metaworld", **options)


class Waiting(Environment):
    """Succeeds at the sixth action, whatever it is."""

    instruction = "reach"

    def reset(self, scene, episode):
        self.steps = 0

    def step(self, action):
        self.steps += 1
        return self.steps == 6

    def images(self):
        return {"front": np.zeros((32, 32, 3), np.uint8)}

    def state(self):
        return np.array([1.5, 0], np.float32)


@dataclass(frozen=True)
class Room(World):
    max_steps: int = 8
    fps: float = 10
    action_names: tuple = ("elbow", "base_velocity", "suction")
    tasks = ("wait",)
    episodes = 1

    def step_cap(self, task):
        return self.max_steps

    def make(self, task):
        return Waiting()


def test_a_users_world_and_the_steps_executed(bench, monkeypatch):
    times, infer = [], Policy.infer
    monkeypatch.setattr(Policy, "infer", lambda policy, seen: times.append(seen.time) or infer(policy, seen))
    assert evaluate_closed_loop(bench.run.path, Room(), execute_steps=3).success == 1
    assert times == pytest.approx([0, 0.3])
    assert evaluate_closed_loop(bench.run.path, Room, max_steps=5).success == 0
    for world in Room(fps=30), Room(action_names=("suction", "elbow", "base_velocity")):
        with pytest.raises(InputError, match="Room takes the actions"):
            evaluate_closed_loop(bench.run.path, world)


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        ("simpler", {}, "use metaworld, libero, libero-pro"),
        ("nowhere:World", {}, "no module nowhere"),
        (Room(), {"max_steps": 3}, "already built"),
        ("libero", {}, "metaworld does not fit LIBERO"),
        ("libero", {"shifts": ["object"]}, "use --env libero-pro"),
        ("libero", {"embodiment": "arm"}, "acts for metaworld"),
        ("metaworld", {"shifts": ["colour"]}, "no shift 'colour'"),
        ("metaworld", {"shifts": ["task"], "tasks": ["dial-turn"]}, "no second goal"),
        ("metaworld", {"tasks": "reach"}, "in a list"),
        ("metaworld", {"videos": 1}, "--out"),
        ("metaworld", {"episodes": 0}, "episodes"),
        ("metaworld", {"max_steps": 126}, "125 steps"),
        ("metaworld", {"image_size": 128}, "for LIBERO"),
    ],
)
def test_refusals(checkpoint, env, options, message):
    with pytest.raises(InputError, match=message):
        evaluate_closed_loop(checkpoint, env, **options)
