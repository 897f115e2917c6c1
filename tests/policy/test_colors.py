"""Colour noise on a frozen DINO's features."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from thinkworld_policy import AugmentationConfig, collate, load_model, save_model
from thinkworld_policy.colors import measure_color_changes

DINO = {
    "model_type": "dinov2",
    "hidden_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "patch_size": 4,
}
SIZES = {"width": 24, "layers": 1, "heads": 2, "kv_heads": 1, "mlp_width": 16}
PLAIN = AugmentationConfig(images=False, state_dropout=0, wrist_dropout=0, patch_dropout=0.25)
NOISY = PLAIN.model_copy(update={"color_noise": 1.5})


@pytest.fixture
def model(make_model, make_sample):
    model = make_model(backbone=SIZES | {"vision": {"random_init": DINO, "layers": 1, "image_size": 16}})
    measure_color_changes(model, [make_sample(seed, size=(16, 16)) for seed in range(4)] * 64)
    return model


@torch.no_grad()
def inputs(model, *examples):
    prompts = collate(examples, 32).prompts
    return model.backbone.embed(prompts.ids[prompts.mask], model.encode_images(prompts), prompts.slots)[0]


def test_each_view_gets_its_own_change_patch_by_patch_and_the_history_none(model, make_sample):
    # The two samples share their images, which the tower sees once.
    examples = [model.processor.example(make_sample(history=2), seed, (), NOISY) for seed in (0, 1)]
    expected = []
    for example in examples:
        prompt = example.prompt
        clean = inputs(model, replace(example, prompt=replace(prompt, color_noise=None)))
        for span, kept, (change, gain) in list(
            zip(prompt.spans, prompt.kept, prompt.color_noise, strict=True)
        )[1:]:
            assert 0 < abs(gain) <= 1.5
            noise = gain * model.backbone.color_changes[change, kept].float()
            clean[span] += noise @ model.backbone.views.linear.weight.detach().T
        expected.append(clean)
    assert examples[0].prompt.color_noise != examples[1].prompt.color_noise
    torch.testing.assert_close(inputs(model, *examples), torch.cat(expected))


def test_gray_views_have_no_colour_to_change(model, make_sample):
    colored, sample = model.backbone.color_changes.std(), make_sample()
    images = {"front": np.full((16, 16, 3), 100, np.uint8), "wrist": np.zeros((8, 12, 3), np.uint8)}
    measure_color_changes(
        model, [replace(sample, observation=replace(sample.observation, images=images))] * 256
    )
    assert model.backbone.color_changes.std() < 0.1 * colored  # Saturation rounds gray by one level.


def test_only_augmented_samples_get_noise_and_no_checkpoint_holds_it(model, make_sample, tmp_path):
    save_model(model, tmp_path / "checkpoint")
    loaded, example = (
        load_model(tmp_path / "checkpoint"),
        model.processor.example(make_sample(), 0, (), PLAIN),
    )
    assert loaded.backbone.color_changes is None
    torch.testing.assert_close(inputs(model, example), inputs(loaded, example))
