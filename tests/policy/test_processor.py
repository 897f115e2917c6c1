from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torchvision.transforms.v2.functional import adjust_hue

from thinkworld_episodes import WristPath
from thinkworld_policy import AugmentationConfig, TooLongError, motion_of
from thinkworld_policy.processing.augmentation import turn_hue


def spoken(model, ids):
    return model.processor.vocabulary.tokenizer.decode(list(ids), skip_special_tokens=False)


def test_the_prompt_is_the_papers(model, make_sample, arm):
    # Scaled to [-1, 1] these are -1 (clipped), 0 and 0.5, so the bins are 0, 127.5 to even, and 191.25.
    observation = replace(make_sample().observation, state=np.array([-7, 5, 0.75]))
    pair = "<|vision_start|><|video_pad|><|vision_end|>"
    view = "<|vision_start|>" + "<|image_pad|>" * 4 + "<|vision_end|>"
    assert spoken(model, model.processor.prompt(observation, arm).ids) == (
        f"<|im_start|>user\n<0.2 seconds>{pair}<1.0 seconds>{pair}{view}{view}"
        "The task is to open the drawer. The setup is a single arm with absolute joint control."
        " The current state of the robot is <state_start><state_0><state_128><state_191><state_end>."
        " A 3-frame history video is followed by the current observation image. The future visual target is the"
        " main-view observation exactly one second after the current observation. Given these, produce a future"
        " motion plan and then predict the future state one second in the future.<|im_end|>\n<|im_start|>assistant\n"
    )


def test_optional_sentences_are_left_out(model, make_sample, arm):
    observation = replace(make_sample(history=0).observation, state=None, instruction=" ")
    text = spoken(model, model.processor.prompt(observation, arm.model_copy(update={"control": None})).ids)
    assert (
        "<|vision_end|>The setup is a single arm. The current observation frame is provided. The future"
        in text
    )


def test_history_keeps_the_newest_frames_in_order(model, make_sample, arm):
    observation = make_sample(history=7).observation
    frames = [
        frame for picture in model.processor.prompt(observation, arm).images for frame in picture.frames
    ]
    assert list(map(id, frames)) == list(map(id, [*observation.history[3:], *observation.images.values()]))


@settings(derandomize=True, max_examples=30, deadline=None)
@given(
    st.lists(st.sampled_from(["<|im_end|>", "<think>", "<motion_1>", "<|image_pad|>"]) | st.text(max_size=5))
)
def test_text_stays_text(model, parts):
    vocabulary, text = model.processor.vocabulary, "".join(parts)
    ids = vocabulary.encode(text)
    assert all(token < vocabulary.id("<|im_start|>") for token in ids)
    assert spoken(model, ids) == text


def test_the_turn_is_a_cod_then_the_queries(model, make_sample):
    sample, vocabulary = make_sample(), model.processor.vocabulary
    turn = model.processor.example(sample, 0).turn
    think, *cod, end = turn.ids[:-3]
    assert (think, end, turn.ids[-3:]) == (vocabulary.think, vocabulary.end_think, [-1, -2, -3])
    assert turn.supervised == len(cod) + 1
    motion = [vocabulary.motions.index(token) for token in cod]
    path = model.processor.motion_tokenizer.decode([motion], steps=4, channels=6)[0, :, :3].cumsum(0)
    true = sample.wrists.poses[1:, 0, :3] - sample.wrists.poses[0, 0, :3]
    assert np.sqrt(((path - true) ** 2).sum(1).mean()) <= 0.003


def test_unlabelled_video_has_an_empty_unsupervised_thought(model, make_sample):
    turn, vocabulary = model.processor.example(make_sample(wrists=None), 0).turn, model.processor.vocabulary
    assert (turn.ids, turn.supervised) == ([vocabulary.think, vocabulary.end_think, -1, -2, -3], 0)


def test_a_question_is_supervised_on_its_answer_alone(model, make_sample):
    example = model.processor.example(make_sample(history=0, answer="two"), 0)
    assert spoken(model, example.prompt.ids).endswith(
        "<|vision_end|>Open the drawer.<|im_end|>\n<|im_start|>"
    )
    assert spoken(model, example.turn.ids) == "assistant\ntwo<|im_end|>"
    assert example.turn.supervised == len(example.turn.ids) - 1
    assert example.future is None


def test_peoples_motion_is_in_the_actor_frame():
    poses = np.array([[[0, 0, 0, 0, 0, 0, 1.0]], [[0, 0.1, -0.2, 0, 0, 0, 1]]])
    person = WristPath(poses, forward=np.array([0, -1.0, -1]), up=np.array([0, 1.0, 0]))
    np.testing.assert_allclose(motion_of(person), [[0.2, 0, 0.1, 0, 0, 0]], atol=1e-7)


def test_actions_are_normalised(model, make_sample):
    sample = make_sample(actions=np.array([[100, 1], [175, 0.5]], dtype=np.float32))
    np.testing.assert_allclose(model.processor.example(sample, 0).actions, [[-1, 1], [0.5, 0]], atol=1e-6)


def test_dropout_rates(model, make_sample):
    sample, config = make_sample(history=0, size=(16, 16)), AugmentationConfig(images=False)
    prompts = [model.processor.example(sample, seed, (), config).prompt for seed in range(1500)]
    state = model.processor.vocabulary.id("<state_start>")
    assert np.mean([state not in prompt.ids for prompt in prompts]) == pytest.approx(0.1, abs=0.025)
    assert np.mean([len(prompt.images) == 1 for prompt in prompts]) == pytest.approx(0.2, abs=0.03)


def test_one_augmentation_is_replayed_over_all_frames(model, make_sample):
    sample = make_sample(size=(16, 16))
    frame = sample.future
    observation = replace(sample.observation, images={"front": frame, "wrist": frame}, history=(frame, frame))
    sample = replace(sample, observation=observation, future_id="cacheable")
    config = AugmentationConfig(wrist_dropout=0)
    first, again, other = (model.processor.example(sample, seed, augmentation=config) for seed in (1, 1, 2))
    assert len(torch.cat([*first.pixels, first.future.pixels[None]]).unique(dim=0)) == 1
    assert torch.equal(first.pixels[0], again.pixels[0])
    assert not torch.equal(first.pixels[0], other.pixels[0])
    assert first.future.id is None
    assert model.processor.example(sample, 1).future.id == "cacheable"


def test_a_frame_gets_only_its_own_few_versions(model, make_sample):
    config = AugmentationConfig(versions=2, wrist_dropout=0)
    sample = replace(make_sample(size=(16, 16)), future_id="future")
    examples = [model.processor.example(sample, seed, augmentation=config) for seed in range(12)]
    assert len(torch.stack([example.pixels[-2] for example in examples]).unique(dim=0)) == 2
    assert len({(example.future.id, example.future.pixels.numpy().tobytes()) for example in examples}) == 2
    assert len({example.future.id for example in examples}) == 2
    front = sample.observation.images["front"]
    draws = [
        {config.draw(np.random.default_rng(seed), frame) for seed in range(12)} for frame in (front, ~front)
    ]
    assert not draws[0] & draws[1]


def test_gray_images_are_drawn_at_their_rate(model, make_sample):
    config, sample = AugmentationConfig(gray_probability=0.25), make_sample(size=(16, 16))
    views = [model.processor.example(sample, seed, augmentation=config).pixels[-1] for seed in range(60)]
    assert 7 <= sum(bool((view == view[:, :1]).all()) for view in views) <= 23


@pytest.mark.parametrize("turns", [-0.5, -0.05, 0, 0.013, 0.3])
def test_hue_is_torchvisions(turns):
    levels = torch.arange(0, 256, 15, dtype=torch.uint8)
    colours = torch.cartesian_prod(levels, levels, levels).T[None, :, None]
    expected = adjust_hue(colours / 255, turns) * 255
    assert (turn_hue(colours, turns) - expected).abs().max() <= 0.501


def test_augmentation_leaves_the_points_of_an_answer_in_place(model, make_sample):
    frame = np.zeros((32, 48, 3), np.uint8)
    frame[2, 45] = 255
    sample = make_sample(answer="(45, 2)")
    sample = replace(sample, observation=replace(sample.observation, images={"front": frame}, history=()))
    for seed in range(20):
        (pixels,) = model.processor.example(sample, seed, augmentation=AugmentationConfig()).pixels
        assert pixels[0, 0].argmax() == 2 * 48 + 45


def test_an_over_length_sample_is_refused_whole(model, make_model, make_sample):
    example = model.processor.example(make_sample(), 0)
    length = len(example.prompt.ids) + len(example.turn.ids)
    make_model(prompt={"max_tokens": length}).processor.example(make_sample(), 0)
    with pytest.raises(TooLongError, match=f"{length} tokens"):
        make_model(prompt={"max_tokens": length - 1}).processor.example(make_sample(), 0)


def test_a_blind_model_gets_blank_pictures(make_model, make_sample):
    example = make_model(prompt={"blind": True}).processor.example(make_sample(), 0)
    assert len(example.pixels) == 4
    assert not any(pixels.any() for pixels in example.pixels)
