"""Every stage on a VLM from outside the repository, and on the small model with a frozen DINO."""

from importlib import import_module
from pathlib import Path

import torch
from transformers import PreTrainedTokenizerFast

BRIEFLY = [f"{stage}.steps=2" for stage in ("vlm_sft", "action_sft", "rl", "post_train")]


def changed_after_vlm_sft(bench, out):
    first, last = (bench.weights(out / folder) for folder in ("stages/vlm_sft", "checkpoint"))
    assert {line["stage"] for line in bench.metrics(out)} == {"vlm_sft", "action_sft", "rl", "post_train"}
    return {name: not torch.equal(first[name], last[name]) for name in last}


def test_the_paligemma_example_trains(bench, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    tokenizer, config = import_module("extend_vlm").small_paligemma()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path / "vlm")
    config.save_pretrained(tmp_path / "vlm")
    model = [f"backbone={tmp_path / 'vlm'}", "backbone_class=extend_vlm:PaliGemma", "random_weights=true"]
    out = bench.train("scratch", tmp_path / "run", *BRIEFLY, *(f"model.{setting}" for setting in model))
    assert all(
        changed for name, changed in changed_after_vlm_sft(bench, out).items() if name.startswith("backbone")
    )


def test_no_stage_changes_the_pretrained_tower(bench, tmp_path):
    dino = "{ model_type = 'dinov2', hidden_size = 8, num_hidden_layers = 1, num_attention_heads = 2 }"
    vision = f"model.backbone.vision={{ random_init = {dino}, layers = 1, image_size = 28 }}"
    out = bench.train("scratch", tmp_path, *BRIEFLY, vision, "rl.grpo.kl=0.1")
    changed = changed_after_vlm_sft(bench, out)
    assert {changed[name] for name in changed if name.startswith("backbone/tower.")} == {False}
    assert changed["backbone/views.linear.weight"]
