"""RL on video whose labels are withheld."""

import numpy as np
import pytest
import torch

from thinkworld_episodes import Source, open_sources
from thinkworld_evaluation.metaworld import trained_tasks
from thinkworld_policy import think
from thinkworld_trainer import load_recipe
from thinkworld_trainer.dry_run import dry_run
from thinkworld_trainer.engine import Machine
from thinkworld_trainer.plan import Plan
from thinkworld_trainer.stages.rl import CodPolicy, EncodedBatch, _deranged


def initial_model(recipe, sources):
    return Plan(recipe, open_sources(sources), Machine(recipe.machine, torch.device("cpu"))).initial_model()


def test_a_stage_draws_from_its_own_sources_alone(prepare):
    run = prepare("rl", 'rl.sources=["video"]', 'data.sources.1.withhold=["wrists", "actions", "state"]')
    videos, replay = (stream.mixture for stream in run.stage.streams("train"))
    assert [source.name for source in videos.sources + replay.sources] == ["video", "robot"]
    sample = videos[0]
    assert (sample.wrists, sample.actions, sample.observation.state) == (None, None, None)
    with pytest.raises(ValueError, match="source vidoe, but has only robot, video, questions"):
        prepare("rl", 'rl.sources=["vidoe"]')


@pytest.mark.parametrize(("stage", "cod"), [(s, c) for s in ("vlm_sft", "post_train") for c in (False, True)])
def test_the_cod_is_learned_only_where_it_is_asked_for(prepare, stage, cod):
    run = prepare(stage, f"{stage}.cod={str(cod).lower()}", f'{stage}.sources=["robot", "video"]')
    (share,) = run.stage.losses(run.batches(0))
    assert ("token_loss" in share.metrics) == cod and "future_loss" in share.metrics


def test_a_scorer_that_equals_the_model_imagines_the_same(prepare):
    run = prepare("rl")
    batch, model = run.batches(0).streams["main"][0], run.model
    context = model.prefill(batch.prompts)
    uniforms = torch.rand(len(batch), 6, 3, generator=torch.Generator().manual_seed(0))
    own = think(model, context, batch.windows, uniforms)
    assert own.mask.sum(-1).unique().numel() > 1
    scored = think(model, context, batch.windows, uniforms, (model, context))
    torch.testing.assert_close(scored.imagined, own.imagined, rtol=1e-4, atol=1e-5)


def test_the_policy_cannot_bend_a_frozen_scorer(prepare):
    run = prepare("rl", "rl.frozen_scorer=true", "rl.grpo.kl=0")
    batch = run.batches(0).streams["main"][0]
    seen = EncodedBatch(batch, run.model.encode_images(batch.prompts))

    def imagined(scorer):
        return CodPolicy(run.model, 1, scorer).sample(seen, 2).imagined  # One token leaves every CoD empty.

    before = imagined(None)
    with torch.no_grad():
        for weight in run.optimizer.parameters:
            weight.add_(0.1 * torch.randn_like(weight))
    torch.testing.assert_close(imagined(run.stage._frozen), before, rtol=1e-4, atol=1e-5)
    assert (imagined(None) - before).abs().max() > 0.01


@pytest.mark.parametrize("count", [2, 3, 16])
def test_no_shuffled_future_keeps_its_place(count):
    for seed in range(20):
        order = _deranged(list(range(count)), seed)
        assert sorted(order) == list(range(count)) and all(np.arange(count) != order)


def test_neighbouring_digits_start_alike_in_both_tables(bench):
    recipe = load_recipe("video-rl", overrides=['model.target.random_init={ model_type = "dinov2" }'])
    everything = {name: getattr(load_recipe("tiny"), name) for name in ("vlm_sft", "rl", "report")}
    model = initial_model(recipe.model_copy(update=everything), [bench.folder / "robot"])
    rows = [model.processor.vocabulary.motions[digit] for digit in model.processor.motion_tokenizer.digits]
    for table in model.backbone.vlm.get_input_embeddings(), model.backbone.vlm.get_output_embeddings():
        digits = table.weight[rows].detach()
        assert torch.cosine_similarity(digits[1:], digits[:-1]).min() > 0.8
        assert torch.cosine_similarity(digits[0], digits[-1], dim=0) < 0.4


def test_a_checkpoints_own_tasks_are_not_those_that_play_or_video_names(bench, monkeypatch):
    said = {"robot": ["reach the marker"], "video": ["open the door"], "questions": []}
    monkeypatch.setattr(Source, "instructions", lambda source, episode: said[source.name])
    for settings, expected in ([], ["reach"]), (['simulation.tasks=["skill-open"]'], ["skill-open"]):
        recipe = bench.recipe("onward", *settings)
        model = initial_model(recipe, recipe.data.sources)
        assert trained_tasks(model.manifest) == expected


def test_a_recipe_that_names_its_sources_has_a_dry_run():
    recipe = load_recipe("demo", overrides=['model.target.random_init={ model_type = "dinov2" }'])
    assert "100 steps of 16 samples" in "\n".join(dry_run(recipe))
