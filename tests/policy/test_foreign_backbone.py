"""A VLM from outside: `examples/extend_vlm.py`, with Gemma's norm and a prefix that is not causal."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoModelForImageTextToText, PreTrainedTokenizerFast

from thinkworld_episodes import InputError
from thinkworld_episodes.plugins import resolve
from thinkworld_policy import ModelConfig, Policy, collate, load_model, probes, save_model


@pytest.fixture(scope="module")
def example():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).parents[2] / "examples")
        yield sys.modules[resolve("extend_vlm:main").__module__]


@pytest.fixture(scope="module")
def published(example, tmp_path_factory):
    folder, (tokenizer, config) = tmp_path_factory.mktemp("paligemma"), example.small_paligemma()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    config.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def pali(make_model, published):
    model = make_model(backbone=published, backbone_class="extend_vlm:PaliGemma", random_weights=True)
    with torch.no_grad():
        for weight in model.backbone.parameters():
            weight.normal_(std=0.2)
    return model


def test_the_example_matches_stock_transformers_and_would_notice_a_causal_prefix(example, monkeypatch):
    example.main()
    monkeypatch.setattr(example.PaliGemma, "causal_prefix", True)
    with pytest.raises(AssertionError):
        example.main()


def test_every_loss_reaches_every_weight(pali, make_sample):
    batch = collate([pali.processor.example(s, 0) for s in (make_sample(), make_sample(answer="a cup"))], 32)
    losses = pali.compute_losses(batch, pali(batch), target=lambda frames: torch.ones(len(frames), 4, 8))
    assert list(losses) == ["token_loss", "future_loss", "flow_loss"]
    assert all(g.isfinite().all() for g in torch.autograd.grad(sum(losses.values()), pali.vlm_parameters()))


def test_padding_is_unseen_in_training_and_in_deployment(pali, make_sample):
    short, long = make_sample(0, history=0), make_sample(1, history=4)
    with torch.no_grad():
        alone, padded = (
            pali(collate([pali.processor.example(s, 0) for s in group], 32))
            for group in ([short], [short, long])
        )
    torch.testing.assert_close(padded.imagined[:1], alone.imagined, atol=1e-5, rtol=0)
    together = Policy(pali).infer_batch([short.observation, long.observation])
    np.testing.assert_allclose(together[0], Policy(pali).infer(short.observation), atol=1e-4)


@torch.no_grad()
def test_attention_maps_equal_stock_transformers(pali, make_sample):
    sample, vlm, words = make_sample(history=0), pali.backbone.vlm, pali.processor.vocabulary
    (maps,) = probes.attention_maps(pali, [sample], layers=[1])
    example = pali.processor.example(sample, 0, ())
    ids = torch.tensor([[*example.prompt.ids, words.think, words.end_think]])
    is_suffix = torch.arange(ids.shape[1])[None] >= len(example.prompt.ids)
    vlm.set_attn_implementation("eager")
    pixels = torch.cat(example.pixels) / 127.5 - 1
    stock = vlm(input_ids=ids, pixel_values=pixels, token_type_ids=is_suffix.long(), output_attentions=True)
    np.testing.assert_allclose(
        maps.cod["wrist"].ravel(), stock.attentions[1][0, :, -2:, 4:8].mean((0, 1)), atol=1e-6
    )


def test_a_checkpoint_opens_only_with_its_class_and_imports_nothing(pali, example, tmp_path, monkeypatch):
    save_model(pali, folder := tmp_path / "checkpoint")
    for loaded in (
        load_model(folder, backbone=example.PaliGemma),
        load_model(folder, backbone="extend_vlm:PaliGemma"),
    ):
        torch.testing.assert_close(loaded.state_dict(), pali.state_dict(), atol=0, rtol=0)
    stock = AutoModelForImageTextToText.from_pretrained(folder / "backbone")
    torch.testing.assert_close(stock.state_dict(), pali.backbone.vlm.state_dict(), atol=0, rtol=0)

    monkeypatch.chdir(tmp_path)
    Path("planted.py").write_text("open('ran', 'w').close()")
    config = folder / "backbone/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"thinkworld_backbone_class": "planted:X"}))
    with pytest.raises(InputError, match=r"'planted:X'.*pass that class as backbone="):
        load_model(folder)
    assert not Path("ran").exists()


def test_a_missing_or_wrong_class_is_named(make_model, published):
    with pytest.raises(InputError, match=r"is a paligemma model.*backbone_class"):
        make_model(backbone=published, random_weights=True)
    with pytest.raises(InputError, match="builtins:dict is no backbone"):
        make_model(backbone=published, backbone_class=dict)
    with pytest.raises(ValueError, match="not a table of sizes"):
        ModelConfig(backbone={}, backbone_class="extend_vlm:PaliGemma")
