"""`thinkworld eval`: what it takes from the checkpoint, prints and refuses."""

import json
import shutil

import pytest
from typer.testing import CliRunner

from thinkworld_episodes import Embodiment, Scale, Statistics
from thinkworld_policy import load_model, save_model
from thinkworld_simulation import MetaWorldConfig
from thinkworld_trainer.cli import app
from thinkworld_trainer.simulate import SimulationConfig, with_metaworld


@pytest.fixture(scope="module")
def checkpoint(bench, tmp_path_factory):
    world = MetaWorldConfig(image_size=16, cameras=("main",), max_steps=1, video_size=16)
    names = {"state_names": world.state_names, "action_names": world.action_names}
    body = Embodiment(name="metaworld", setup="an arm", cameras=("main",), fps=20, horizon=0.2, **names)
    model, scale = load_model(bench.trained), Scale(low=(-1,) * 4, high=(1,) * 4)
    model.adopt({"metaworld": body}, {"metaworld": Statistics(state=scale, actions=scale)})
    manifest = with_metaworld(
        model.manifest, SimulationConfig(world=world), ["turn the dial", "reach the marker"]
    )
    model.manifest = manifest.model_copy(update={"acts_for": ("metaworld",)})
    save_model(model, folder := tmp_path_factory.mktemp("eval") / "checkpoint")
    return folder


def run(checkpoint, options):
    return CliRunner().invoke(app, ["eval", str(checkpoint), *options.split()], catch_exceptions=False)


def test_the_trained_tasks_under_shifts_and_a_resumed_table(checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = "--env metaworld --shift task,lan --episodes 1 --videos 0 --out out"
    first = run(checkpoint, f"{options} --json")
    scores = json.loads(first.stdout)
    assert (scores["episodes"], list(scores["tasks"])) == (3, ["dial-turn", "reach"])
    assert scores["shifts"]["task"]["tasks"]["reach"]["instruction"] == "reach the puck"
    assert "The task shift leaves out dial-turn" in first.stderr

    moved = shutil.copytree(checkpoint, tmp_path / "moved")
    again = run(moved, options)
    assert "3 of 3 episodes are already" in again.stderr
    assert again.stdout.splitlines()[-4].split() == ["|", "Semantic", "Task", "Avg."]

    (weights,) = moved.glob("expert/*.safetensors")
    content = weights.read_bytes()
    weights.write_bytes(content[:-4] + bytes([content[-4] ^ 1]) + content[-3:])
    with pytest.raises(ValueError, match=r"different evaluation \(policy was"):
        run(moved, options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--env simpler", "use metaworld, libero, libero-pro"),
        ("--env libero", "metaworld does not fit LIBERO"),
        ("--env libero --shift object", "use --env libero-pro"),
        ("--env libero --embodiment arm", "acts for metaworld"),
        ("--env metaworld --shift colour", "no shift 'colour'"),
        ("--env metaworld --shift task --tasks dial-turn", "no second goal"),
        ("--env metaworld --videos 1", "--out"),
        ("--env metaworld --max-steps 126", "125 steps"),
        ("--env metaworld --image-size 128", "for LIBERO"),
    ],
)
def test_refusals(checkpoint, options, message):
    with pytest.raises(ValueError, match=message):
        run(checkpoint, options)
