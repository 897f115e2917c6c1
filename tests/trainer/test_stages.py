"""What each stage changes, and what it leaves alone."""

import pytest
import torch

from thinkworld_policy import load_model


def moved(before, after):
    assert before.keys() == after.keys()
    return {name for name in before if not torch.equal(before[name], after[name])}


def part(name):
    return "vision" if ".visual." in name else name.split("/")[0].replace("backbone", "language")


@pytest.mark.parametrize(
    ("stage", "settings", "trained"),
    [
        ("vlm_sft", [], {"language", "future_head"}),
        ("vlm_sft", ["vlm_sft.train_vision=true"], {"language", "vision", "future_head"}),
        ("action_sft", [], {"expert"}),
        ("rl", [], {"language"}),
        ("post_train", [], {"language", "vision", "expert", "future_head"}),
        ("post_train", ["data.sources.1.withhold=[]"], {"language", "vision", "expert"}),
        ("post_train", ["post_train.lora_rank=2"], {"language", "expert", "future_head"}),
        ("post_train", ["post_train.lora_rank=2", "data.sources.1.weight=0"], {"language", "expert"}),
    ],
)
def test_a_stage_moves_its_own_parts_and_no_bit_of_the_others(bench, tmp_path, stage, settings, trained):
    # Weight decay would move a part that is in the optimiser but gets no gradient.
    for decay in [0.1, 0] if not settings else [0.1]:
        out = bench.train(
            "onward", tmp_path / str(decay), *bench.only(stage), *settings, f"optimizer.weight_decay={decay}"
        )
        changed = moved(bench.weights(bench.trained), bench.weights(out / "checkpoint"))
        assert set(map(part, changed)) == trained
    if "post_train.lora_rank=2" in settings:
        assert all(name.endswith("_proj.weight") for name in changed if part(name) == "language")


def test_a_tower_from_scratch_is_trained(bench, tmp_path):
    settings = [*bench.only("vlm_sft"), "optimizer.weight_decay=0"]
    runs = [bench.train("scratch", tmp_path / str(n), *settings, f"vlm_sft.steps={n}") for n in (1, 2)]
    changed = moved(*(bench.weights(run / "checkpoint") for run in runs))
    assert set(map(part, changed)) == {"language", "vision", "future_head"}


def test_merged_adapters_give_what_the_adapters_gave(prepare):
    run = prepare("post_train", "post_train.lora_rank=2")
    prompts = run.batches(0).streams["main"][0].prompts
    with torch.no_grad():
        plain = run.model.prefill(prompts).values[-1]
        for name, weight in run.model.named_parameters():
            if "lora_B" in name:
                weight.normal_()
        adapted = run.model.prefill(prompts).values[-1]
        run.stage.end()
        torch.testing.assert_close(run.model.prefill(prompts).values[-1], adapted, rtol=1e-4, atol=1e-4)
    assert (adapted - plain).abs().max() > 0.1
    assert not any("lora" in name for name in run.model.state_dict())


def test_the_workbench_is_like_the_papers_backbone_and_has_learnt(bench):
    model = load_model(bench.trained)
    assert model.manifest.pretrained and model.manifest.thinks and model.manifest.acts_for == ("metaworld",)
    assert model.backbone.vlm.lm_head.weight is model.backbone.language.embed_tokens.weight
    losses = [line["token_loss"] for line in bench.metrics(bench.trained.parent) if "token_loss" in line]
    assert sum(losses[-5:]) < 0.7 * sum(losses[:5])


def test_action_sft_sees_history_only_in_its_second_phase(prepare):
    batches = prepare("action_sft").batches
    frames = [
        max(pixels.shape[1] for pixels in batches(step).streams["main"][0].prompts.pixels)
        for step in range(4)
    ]
    assert frames == [1, 1, 2, 2]


def test_the_lower_of_two_rate_limits_holds(prepare):
    with pytest.raises(ValueError, match="not enough values"):
        prepare("action_sft", "action_sft.max_fps=30", "data.mixture.max_fps=10")


def test_chunks_too_large_for_the_expert_are_refused_before_any_step(bench, tmp_path):
    with pytest.raises(ValueError, match=r"chunks of 4 steps.*model\.expert\.max_steps"):
        bench.train("scratch", tmp_path, "model.expert.max_steps=3")
    assert not (tmp_path / "metrics.jsonl").exists()
