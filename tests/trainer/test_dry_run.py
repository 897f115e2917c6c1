import re
import shutil

import pytest
from typer.testing import CliRunner

from thinkworld_episodes import InputError
from thinkworld_policy.processing.loading import StepBatches
from thinkworld_trainer import dry_run as planning
from thinkworld_trainer import load_recipe
from thinkworld_trainer.cli import app


def described(recipe):
    """The lines of each stage, by their first word."""
    blocks = "\n".join(planning.dry_run(recipe)).split("\n\n")
    return {block.split()[0].rstrip(":"): block for block in blocks}


def test_the_command_needs_no_weights_and_writes_nothing(bench, tmp_path, monkeypatch):
    shutil.copytree(
        bench.folder / "backbone", tmp_path / "sizes", ignore=shutil.ignore_patterns("*.safetensors")
    )
    monkeypatch.chdir(tmp_path)
    settings = ["--set", "model.backbone=sizes", "--set", "model.expert_weights=nowhere"]
    result = CliRunner().invoke(app, ["train", str(bench.folder / "scratch.toml"), "--dry-run", *settings])
    assert result.exit_code == 0, result.exception
    assert re.findall(r"^(\w+) +\d+ steps", result.stdout, re.M) == [
        "vlm_sft",
        "action_sft",
        "rl",
        "post_train",
    ]
    assert [path.name for path in tmp_path.iterdir()] == ["sizes"]


def test_it_refuses_molmoact2s_expert_for_a_backbone_of_another_width(bench):
    with pytest.raises(InputError, match=r"reads keys of width 1024.*expert_weights=none"):
        described(bench.recipe("scratch", "model.expert_weights=allenai/MolmoAct2"))


def test_sizes_and_tokens_are_those_of_the_real_run(bench, prepare, tmp_path, monkeypatch):
    shutil.copytree(bench.trained, tmp_path / "c", ignore=shutil.ignore_patterns("*.safetensors"))
    monkeypatch.setattr(planning.memory, "_millions", str)
    stages = described(bench.recipe("onward", f"init={tmp_path / 'c'}", "post_train.lora_rank=2"))
    for name in ("vlm_sft", "action_sft", "rl", "post_train"):
        run = prepare(name, "post_train.lora_rank=2")
        assert f"trains      {sum(weight.numel() for weight in run.optimizer.parameters)}:" in stages[name]
    batch = run.batches(0).streams["main"][0]
    mean, most = map(int, re.search(r"tokens +(\d+) on average and (\d+) at most", stages[name]).groups())
    lengths = batch.prompts.mask.sum(1) + batch.turns.mask.sum((1, 2))
    assert lengths.max() <= most and mean == pytest.approx(lengths.float().mean().item(), rel=0.3)
    assert (
        f"Parameters    {sum(weight.numel() for weight in bench.weights(bench.trained).values())}:"
        in stages["robot"]
    )


@pytest.mark.parametrize("muon", ["false", "true"])
def test_the_optimisers_memory_is_what_a_step_allocates(prepare, muon):
    run = prepare("vlm_sft", f"optimizer.muon={muon}")
    run.step()
    example = run.stage.batches.example(run.streams[0], 0, StepBatches())
    held = [*dict(run.optimizer.moments()).values(), *run.optimizer.parameters]
    assert planning.estimate_memory(run.recipe, run.stage, example).optimizer(1) == sum(
        t.nbytes for t in held
    )


def test_the_papers_sizes(samples):
    backbone = [f"model.backbone={samples / 'qwen3_vl_2b_config'}"]
    paper = described(load_recipe("paper", overrides=backbone))
    assert "three 480 x 640 cameras and 16 history frames" in paper["No"]
    assert re.search(
        r"language model 1,72\d\.\dM, vision tower 407\.0M, .* action expert 577\.6M", paper["No"]
    )
    trains = {
        name: re.findall(r"[:,] ([a-z ]+) [\d,.]+M", paper[name]) for name in ("vlm_sft", "action_sft", "rl")
    }
    assert list(trains.values()) == [["language model", "future head"], ["action expert"], ["language model"]]
    # Three views of 192 tokens and eight pairs of history frames of 48, then the text.
    assert 960 < int(re.search(r"tokens +([\d,]+)", paper["action_sft"])[1].replace(",", "")) < 1200


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_weights_memory_is_what_a_stage_holds(prepare, precision):
    run = prepare("action_sft", f"machine.precision={precision}")
    example = run.stage.batches.example(run.streams[0], 0, StepBatches())
    held = sum(weight.nbytes for weight in run.model.parameters())
    assert planning.estimate_memory(run.recipe, run.stage, example).weights() == held
