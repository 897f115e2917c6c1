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


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("changed", ["lora_B", "lora_tokens"])
def test_merged_adapters_give_what_the_adapters_gave(bench, prepare, tied, changed):
    model = load_model(bench.trained)
    batch, names = prepare("vlm_sft").batches(0).streams["main"][0], list(model.state_dict())
    if not tied:
        model.backbone.vlm.lm_head.weight = torch.nn.Parameter(model.backbone.vlm.lm_head.weight.clone())
    reference = model.frozen_copy(share_weights=True)
    with torch.no_grad():
        plain = model(batch).log_probs
        model.add_lora(2, tokens=True)
        for name, weight in model.named_parameters():
            if changed in name:
                weight.normal_(std=0.3)
        adapted = model(batch).log_probs
        assert torch.equal(reference(batch).log_probs, plain)
        assert set(reference.parameters()) < set(model.parameters())
        model.finish_training()
        torch.testing.assert_close(model(batch).log_probs, adapted, rtol=1e-4, atol=1e-4)
    assert (adapted - plain).abs().max() > 0.1
    assert list(model.state_dict()) == names


@pytest.mark.parametrize("stage", ["vlm_sft", "rl"])
def test_lora_trains_the_rows_of_the_new_tokens_and_no_others(bench, tmp_path, stage):
    out = bench.train("onward", tmp_path, *bench.only(stage), f"{stage}.lora_rank=2")
    before, after = bench.weights(bench.trained), bench.weights(out / "checkpoint")
    (table,) = [
        name for name in moved(before, after) if part(name) == "language" and "_proj.weight" not in name
    ]
    rows = (before[table] != after[table]).any(1).nonzero().flatten().tolist()
    vocabulary = load_model(out, weights=False).processor.vocabulary
    tags = [vocabulary.think, vocabulary.end_think, *map(vocabulary.id, ("<state_start>", "<state_end>"))]
    assert set(rows) == {*tags, *vocabulary.states, *vocabulary.motions}


def test_distil_trains_a_student_that_comes_closer_to_the_expert_and_that_finetuning_keeps(bench, tmp_path):
    settings = ["distil.steps=12", "distil.batch=4", "distil.learning_rate=1e-3", "distil.sampling_steps=1"]
    lesson = ["action_sft.learning_rate=0.1", "distil.validate_every=1", "distil.validation_batches=1"]
    out = bench.train("onward", tmp_path / "a", *bench.only("action_sft"), *settings, *lesson)
    before, after = bench.weights(out / "stages/action_sft"), bench.weights(out / "checkpoint")
    assert not moved(before, {name: after[name] for name in after if "student" not in name})
    losses = [line["validation_distillation_loss"] for line in bench.metrics(out)[4:]]
    assert losses[-1] < 0.9 * losses[0]

    tuned = bench.train("onward", tmp_path / "b", *bench.only("post_train"), f"init={out}")
    assert load_model(tuned).expert.config.sampling_steps == 1
    assert any("student" in name for name in moved(after, bench.weights(tuned / "checkpoint")))


def test_distil_does_not_mend_a_stale_expert_and_refuses_to_save_nothing(bench, tmp_path):
    settings = [*bench.only("rl"), "rl.steps=1", "distil.steps=1", "distil.batch=2"]
    assert load_model(
        bench.train("onward", tmp_path / "a", *settings), weights=False
    ).manifest.expert_is_stale
    with pytest.raises(ValueError, match=r"samples in 10 steps: set distil\.sampling_steps"):
        bench.train("onward", tmp_path / "b", *settings, "distil.sampling_steps=10")
    assert not bench.metrics(tmp_path / "a")[2:] and not (tmp_path / "b/metrics.jsonl").exists()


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
