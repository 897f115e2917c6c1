"""docs/robot.md, as far as LeRobot's step, which is in tests/lerobot-policy."""

import json
import re
import runpy
import shlex
from contextlib import chdir
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

from thinkworld_episodes import InputError
from thinkworld_evaluation.commands import training_configs
from thinkworld_policy import Policy
from thinkworld_trainer import load_recipe, run
from thinkworld_trainer.dry_run import dry_run

page = SimpleNamespace(**runpy.run_path(str(Path(__file__).with_name("robot_page.py"))))


@pytest.fixture(scope="module")
def followed(samples, tmp_path_factory):
    briefly = mock.patch.object(
        run, "held_out_action_error", partial(run.held_out_action_error, max_chunks=8)
    )
    with briefly, chdir(folder := tmp_path_factory.mktemp("robot")):
        return folder, page.follow(samples)


def test_the_page_and_its_refusals(followed, samples, monkeypatch):
    folder, (before, after, sized, trained, evaluated, _) = followed
    monkeypatch.chdir(folder)
    assert "lacks wrists" in before and "feeds future, wrists, actions\n" in after
    assert "Skipping rl: it learns from video without wrist poses" in sized
    assert "Best: runs/mine/best" in trained and "Is the policy better than holding still? No." in evaluated
    assert Path("sample.png").exists() and Path("evals/mine/actions.html").exists()

    mine = Path("runs/mine")
    results = json.loads((mine / "results.json").read_text())
    steps = {stage: summary["steps"] for stage, summary in results["stages"].items()}
    assert steps == {"vlm_sft": 2, "action_sft": 2, "post_train": 3, "distil": 2}
    assert results["open_loop"]["g1"]["episodes"] >= 5
    assert json.loads((mine / "config.json").read_text()) == {"type": "thinkworld"}
    model = Policy.from_pretrained(mine).model
    assert model.expert.config.sampling_steps == 2 and model.manifest.relative_actions
    assert not model.manifest.expert_is_stale
    assert Policy.from_pretrained(mine / "best").embodiment == model.manifest.robot()

    train = "train rehearsal.toml --data my_robot --out"
    for command, said, remedy in [
        ("inspect my_robot/meta", "is a part of a LeRobot dataset", r"give \S*my_robot\.$"),
        (f"{train} runs/new --embodiment my.toml", "is neither a TOML file nor a preset", "so101"),
        (f"{train} runs/mine", "holds a run with a different", 'sources.0.embodiment was "my_robot.toml"'),
        ("eval runs/new --data my_robot", "that run is unfinished", "command again"),
        (f"eval runs/mine --data {samples}/lerobot_v30_droid_5hz", "but the checkpoint acts for", "give rec"),
    ]:
        with pytest.raises((InputError, OSError), match=f"{said}.*{remedy}"):
            page.thinkworld(*shlex.split(command))
        assert f"`{said}`" in page.PAGE


def test_options_reach_the_robot_and_not_the_videos_or_people_beside_it(samples, tmp_path):
    (tmp_path / "questions.jsonl").write_text('{"image": "a.png", "question": "red?", "answer": "no"}\n')
    names = ["human_videos", "lerobot_v30_g1_mini", "egodex", "rlds_bridge"]
    paths = [*(str(samples / name) for name in names), str(tmp_path)]
    configs = training_configs(paths, embodiment="mine.toml", fps=15)
    assert [config.path for config in configs] == paths
    assert [config.fps for config in configs] == [None, 15, None, 15, None]
    assert [config.embodiment for config in configs] == [None, "mine.toml", None, "mine.toml", None]
    assert [config.instruction for config in training_configs(paths[::2], instruction="a")] == ["a"] * 3


def test_the_recipe_fits_24_gb_and_the_page_states_its_lengths(samples, tmp_path):
    offline = ["model.target.random_init={model_type='dinov2', hidden_size=384, num_attention_heads=6}"]
    recipe = load_recipe("robot", overrides=[f"model.backbone={samples}/qwen3_vl_2b_config", *offline])
    sized = "\n".join(dry_run(recipe))
    needs = [int(size) for size in re.findall(r"(\d+) GiB on one GPU", sized)]
    assert len(needs) == 5 and max(needs) <= 20
    assert not re.search(r"trains .*(language model|vision tower)", sized)
    for name in ("vlm_sft", "action_sft", "rl", "post_train", "distil"):
        stage = getattr(recipe, name)
        assert re.search(
            rf"`{name}` .* {stage.epochs:g} \| {stage.min_steps:,} to {stage.steps:,} ", page.PAGE
        )

    (tmp_path / "smol.toml").write_text(page.SMOL)
    assert load_recipe(tmp_path / "smol.toml").model.expert_weights is None
