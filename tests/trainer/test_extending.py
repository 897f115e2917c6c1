"""A reward and a loss term from outside the repository."""

import re
import runpy
from pathlib import Path

import pytest
import torch

from thinkworld_trainer import train

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(autouse=True)
def examples_are_importable(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)


def run_example(name, bench, out, monkeypatch):
    monkeypatch.setattr(
        "thinkworld_trainer.run.conclude_run", lambda *_, **__: {"stages": {"rl": {"steps": 3}}}
    )
    names = runpy.run_path(str(EXAMPLES / name))
    names["main"](out, bench.folder / "robot")
    return names


def test_the_reward_example_trains_and_has_known_answers(bench, tmp_path, monkeypatch):
    reward = run_example("extend_reward.py", bench, tmp_path, monkeypatch)["change_direction"]
    assert [line["stage"] for line in bench.metrics(tmp_path)].count("rl") == 3
    current, future = torch.eye(2)[:, None, None]
    assert reward(torch.stack([future, current], dim=1), future, current)[0].tolist() == pytest.approx([1, 0])


def constant_reward(imagined, future, current):
    return torch.full(imagined.shape[:2], 7.0)


def test_a_reward_replaces_the_world_reward_and_flat_groups_are_reported(bench, tmp_path, capsys):
    recipe = bench.recipe("onward", *bench.only("rl"), "report.samples=0", "rl.max_cod_tokens=64")
    rl = recipe.rl.model_copy(
        update={"reward": constant_reward, "grpo": recipe.rl.grpo.model_copy(update={"malformed_margin": 0})}
    )
    results = train(recipe.model_copy(update={"rl": rl}), tmp_path)
    assert [(line["reward"], line["flat_share"]) for line in bench.metrics(tmp_path)] == [(7, 1)] * 3
    (note,) = results["notes"]
    assert note.startswith("rl had almost nothing to learn from")
    assert (
        note in capsys.readouterr().err and "nothing to learn from" in (tmp_path / "report.html").read_text()
    )


def test_the_loss_example_adds_its_weighted_term(bench, tmp_path, monkeypatch):
    run_example("extend_loss.py", bench, tmp_path, monkeypatch)
    for line in bench.metrics(tmp_path):
        expected = line["token_loss"] + 3 * line["future_loss"] + 0.1 * line["sharp_loss"]
        assert line["loss"] == pytest.approx(expected, rel=1e-5) and line["sharp_loss"] > 0


def test_a_term_named_in_a_recipe_does_not_depend_on_the_micro_batch(prepare):
    term = "vlm_sft.losses.sharp.function=extend_loss:low_entropy"
    whole, split = (prepare("vlm_sft", term, f"machine.micro_batch={size}").step() for size in (8, 3))
    assert whole["sharp_loss"] == pytest.approx(split["sharp_loss"], rel=1e-5)
    assert whole["gradient_norm"] != pytest.approx(prepare("vlm_sft").step()["gradient_norm"], rel=1e-3)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("rl.reward=absent:reward", "no module absent"),
        ("post_train.losses.mine.function=extend_loss:absent", "has no absent"),
        ("post_train.losses.flow.function=extend_loss:low_entropy", "The name flow is taken"),
    ],
)
def test_a_wrong_name_is_refused_before_any_step(bench, tmp_path, setting, message):
    with pytest.raises(ValueError, match=message):
        bench.train("onward", tmp_path, setting)
    assert not (tmp_path / "metrics.jsonl").exists()


def test_the_manuals_own_loop_runs(bench, tmp_path, monkeypatch):
    (tmp_path / "runs").mkdir()
    (tmp_path / "runs/mine").symlink_to(bench.trained)
    (tmp_path / "my_robot").symlink_to(bench.folder / "robot")
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(
        re.search(r"```python\n(.*?)```", (EXAMPLES.parent / "docs/extending.md").read_text(), re.S)[1], names
    )
    assert list(names["losses"]) == ["token_loss", "future_loss", "flow_loss"]
