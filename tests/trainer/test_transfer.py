"""Video that is retargeted to the robot: with its own poses, or with the model's CoDs in their place."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from thinkworld_episodes import InputError, LeRobotWriter, open_sources
from thinkworld_evaluation.reports.tables import print_results
from thinkworld_policy import labelling
from thinkworld_policy.checkpoint.storage import load_manifest
from thinkworld_trainer import load_recipe, train
from thinkworld_trainer.engine import Machine
from thinkworld_trainer.plan import Plan

NEW_TASKS = {"drawer-open", "button-press-topdown", "window-open", "faucet-close"}


@pytest.fixture(scope="module")
def sources(bench):
    """A robot whose commands are 300 times its steps, and the bench's video for it to follow."""
    rng, folder = np.random.default_rng(0), bench.folder / "follower"
    names = {"state_names": list("xyzg"), "action_names": list("xyzg"), "pose_names": list("xyzijkw")}
    with LeRobotWriter(folder, fps=20, robot_type="metaworld", cameras=["main", "wrist"], **names) as writer:
        for _ in range(4):
            steps = rng.uniform(-0.06, 0.06, (40, 3))
            way, images = steps.cumsum(axis=0) - steps, rng.integers(0, 256, (40, 32, 32, 3), dtype=np.uint8)
            writer.add_episode(
                images={"main": images, "wrist": images},
                state=np.c_[way, np.ones(40)],
                actions=np.c_[300 * steps, np.full(40, 15)],
                pose=np.c_[way, np.tile((0, 0, 0, 1), (40, 1))],
                task="reach",
            )
    robot, video = (json.dumps(str(path)) for path in (folder, bench.folder / "video"))
    return (
        f'data.sources=[{{ path = {robot} }}, {{ path = {video}, retarget = true, withhold = ["wrists"] }}]'
    )


def plan_of(recipe):
    return Plan(recipe, open_sources(recipe.data.sources), Machine(recipe.machine, torch.device("cpu")))


def test_labels_are_made_once_after_rl_and_train_the_expert(bench, sources, tmp_path, monkeypatch):
    settings = (
        sources,
        "vlm_sft.steps=0",
        "action_sft.steps=0",
        "rl.steps=1",
        "post_train.labels.candidates=4",
    )
    whole = bench.train("onward", tmp_path / "whole", *settings)
    labels = [np.load(path) for path in sorted((whole / "labels/1").iterdir())]
    assert [own.shape for own in labels] == [(12, 6)] * 5 and np.nanmax(np.abs(labels)) > 0.01
    assert load_manifest(whole / "checkpoint").history[-1].losses == ("flow",)

    resumed = shutil.copytree(
        whole, tmp_path / "resumed", ignore=shutil.ignore_patterns("checkpoint", "3.npy")
    )
    labelled, deltas = [], labelling.Labeller.deltas
    monkeypatch.setattr(
        labelling.Labeller, "deltas", lambda *given: labelled.append(given[2]) or deltas(*given)
    )
    bench.train("onward", resumed, *settings)
    assert labelled == [3]
    torch.testing.assert_close(
        *(bench.weights(run / "checkpoint") for run in (whole, resumed)), rtol=0, atol=0
    )


def test_the_label_is_the_well_formed_cod_with_the_highest_reward(bench, sources, monkeypatch):
    plan = plan_of(bench.recipe("onward", sources))
    model = plan.initial_model()
    moves = [np.tile([x, y, 0, 0, 0, 0], (4, 1)) for x, y in ((0.05, 0), (0, -0.05))]
    cods = [None, *(model.processor.motion_tokenizer.encode(move)[0] for move in moves)]

    def think(model, cache, windows, *_):
        return SimpleNamespace(cods=[cods] * len(windows), imagined=torch.zeros(len(windows), 3))

    monkeypatch.setattr(labelling, "think", think)
    config = labelling.LabelConfig(candidates=3, keep=1)
    for rewards, move in ([9, 2, 1], moves[0]), ([9, 1, 2], moves[1]):
        labeller = labelling.Labeller(
            config,
            lambda: (model, None),
            len,
            lambda imagined, *_, r=rewards: imagined + torch.tensor(r),
            8,
            0,
        )
        deltas = labeller.deltas(plan.data.sources[1], 0, plan.data)
        np.testing.assert_allclose(deltas[:-1], np.tile(move[0], (11, 1)), atol=0.02)


def test_unlabelled_video_needs_a_model_that_writes_cods(bench, sources):
    with pytest.raises(InputError, match="video has no wrist poses, and no CoD"):
        plan_of(bench.recipe("scratch", sources, "vlm_sft.steps=0"))


@pytest.mark.parametrize(
    ("name", "unseen"),
    [
        ("other-body", NEW_TASKS),
        ("other-body-rl", NEW_TASKS),
        ("composition", {"press-red-green", "press-green-red"}),
    ],
)
def test_no_robot_data_shows_the_tasks_that_are_scored(name, unseen):
    recipe = load_recipe(name)
    assert recipe.comparison.seeds == 3
    for variant in recipe.variants().values():
        assert set(variant.simulation.tasks) == unseen and variant.post_train.steps
        for recording in variant.simulation.planned(".").values():
            if unseen & set(recording.tasks):
                assert recording.body == "hand" and recording.retarget
                assert name != "other-body-rl" or recording.play or "wrists" in recording.withhold


def test_a_task_that_only_the_hand_shows_is_scored_apart_and_filmed_beside_it(tmp_path, capsys):
    hand = {"body": "hand", "hand_view": "robot", "retarget": True, "episodes": 2}
    settings = {
        "simulation.demonstrations": {"tasks": ["reach"], "episodes": 3},
        "simulation.recordings.hand": hand | {"tasks": ["reach", "button-press"]},
        "report.samples": 0,
    } | {f"{stage}.steps": 0 for stage in ("vlm_sft", "action_sft", "rl")}
    train(load_recipe("smoke", overrides=settings), tmp_path)
    results = json.loads((tmp_path / "results.json").read_text())
    assert (list(results["per_task"]), results["episodes"]) == (["reach"], 1)
    assert {task: own["episodes"] for task, own in results["from_video"].items()} == {"button-press": 1}
    print_results(results)
    assert "Learned from the hand alone" in capsys.readouterr().out
    robots, hands = (tmp_path / "report.html").read_text().split("Learned from the hand alone")
    assert (robots.count("<video"), hands.count("<video")) == (1, 2)


def test_the_demos_robot_never_demonstrates_its_ninth_task():
    simulation = load_recipe("demo").simulation
    assert simulation.hand_tasks == {"button-press": "hand"}
    assert len(simulation.scored_tasks) == 8 and "button-press" not in simulation.scored_tasks
