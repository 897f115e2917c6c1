"""Our loops, pixels, ids and positions against stock transformers."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import (
    AutoProcessor,
    Qwen3VLForConditionalGeneration,
    SmolVLMConfig,
    SmolVLMForConditionalGeneration,
)
from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize
from transformers.video_utils import VideoMetadata

from thinkworld_policy import collate
from thinkworld_policy.backbones.qwen3_vl import Qwen3VL, Qwen3VLFormat
from thinkworld_policy.backbones.smolvlm import SmolVLM
from thinkworld_policy.processing.batch import collate_prompts
from thinkworld_policy.processing.prompt import lay_out
from thinkworld_policy.processing.vocabulary import Vocabulary, fit_text_tokenizer

pytestmark = pytest.mark.usefixtures("no_gradients")


@pytest.fixture
def no_gradients():
    with torch.no_grad():
        yield


def randomise(module):
    torch.manual_seed(0)
    for weight in module.parameters():
        weight.add_(0.1 * torch.randn_like(weight))
    return module.eval()


def flat_patches(pixels, side):
    """Qwen's layout, written out: token by token, then patch by patch, each as channel, time, row, column."""
    frames = (pixels / 127.5 - 1).expand(2, -1, -1, -1).transpose(0, 1)
    return torch.stack(
        [
            frames[:, :, y : y + side, x : x + side].flatten()
            for top in range(0, pixels.shape[2], 2 * side)
            for left in range(0, pixels.shape[3], 2 * side)
            for y in (top, top + side)
            for x in (left, left + side)
        ]
    )


def our_log_probs(backbone, prompts, turn):
    ids = torch.tensor(turn)[None, None]
    embeddings = backbone.language.embed_tokens(ids)
    hidden, _ = backbone.extend(backbone.prefill(prompts), embeddings, torch.ones_like(ids, dtype=torch.bool))
    return backbone.log_probs(hidden[0, 0])


def test_qwen_forward_equals_stock_on_video_and_images(make_model, make_sample):
    model = make_model()
    config = model.backbone.vlm.config
    config.vision_config.depth, config.vision_config.deepstack_visual_indexes = 3, [0, 1]
    config.text_config.num_hidden_layers = 3
    stock = randomise(Qwen3VLForConditionalGeneration(config))
    example = model.processor.example(make_sample(), 0, {"wrists"})
    pairs, stills = example.pixels[:2], example.pixels[2:]
    ids = torch.tensor([[*example.prompt.ids, *example.turn.ids]])

    expected = stock(
        input_ids=ids,
        mm_token_type_ids=(ids == config.image_token_id) + 2 * (ids == config.video_token_id),
        pixel_values=torch.cat([flat_patches(still, 8) for still in stills]),
        image_grid_thw=torch.tensor([[1, still.shape[2] // 8, still.shape[3] // 8] for still in stills]),
        pixel_values_videos=torch.cat([flat_patches(pair, 8) for pair in pairs]),
        video_grid_thw=torch.tensor([[2, pairs[0].shape[2] // 8, pairs[0].shape[3] // 8]]),
    ).logits[0, len(example.prompt.ids) :]

    ours = our_log_probs(Qwen3VL(stock), collate([example], 32).prompts, example.turn.ids)
    torch.testing.assert_close(ours, expected.log_softmax(-1), atol=2e-4, rtol=0)


def test_smolvlm_forward_equals_stock():
    controls = ["<|im_start|>", "<end_of_utterance>", "<image>", "<fake_token_around_image>", "<global-img>"]
    vocabulary = Vocabulary(fit_text_tokenizer(["look"], [], controls, 256), motion_tokens=4)
    text = {"hidden_size": 24, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 3}
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = SmolVLMConfig(
        text_config=text | {"model_type": "llama", "num_key_value_heads": 1, "vocab_size": len(vocabulary)},
        vision_config=vision | {"image_size": 32, "patch_size": 8},
        image_token_id=vocabulary.id("<image>"),
        pad_token_id=0,
        scale_factor=2,
    )
    stock = randomise(SmolVLMForConditionalGeneration(config))
    backbone = SmolVLM(stock)
    chat = backbone.chat_format(vocabulary)
    frames = list(np.random.default_rng(0).integers(0, 256, (3, 32, 32, 3), dtype=np.uint8))
    media = [*chat.video(frames[:2], (32, 32), 2.0), *chat.image(frames[2], (32, 32))]
    prompt, turn = lay_out(chat.user_turn([*media, "look"]), vocabulary), [5, 6, 7]
    pixels = [image.pixels() for image in prompt.images]

    ids = torch.tensor([[*prompt.ids, *turn]])
    expected = stock(input_ids=ids, pixel_values=torch.cat(pixels)[None] / 127.5 - 1).logits[0, -3:]
    ours = our_log_probs(backbone, collate_prompts([prompt], [pixels]), turn)
    torch.testing.assert_close(ours, expected.log_softmax(-1), atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    "shape", [(256, 256), (360, 640), (1080, 1920), (480, 640), (171, 213), (30, 50), (48, 80)]
)
@pytest.mark.parametrize("limit", [200_704, 50_176])
def test_sizes_equal_qwens(model, shape, limit):
    chat = Qwen3VLFormat(model.processor.vocabulary, cell=32)
    assert chat.size(np.empty((*shape, 3)), 4096, limit) == smart_resize(*shape, 32, 4096, limit)


def test_prompt_equals_the_real_processors(samples, tmp_path, make_model, make_sample, arm):
    folder = shutil.copytree(samples / "qwen3_vl_2b_config", tmp_path / "qwen", copy_function=shutil.copyfile)
    config = json.loads((folder / "config.json").read_text())
    config["text_config"] |= {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    config["vision_config"] |= {
        "depth": 1,
        "hidden_size": 64,
        "out_hidden_size": 16,
        "deepstack_visual_indexes": [],
    }
    (folder / "config.json").write_text(json.dumps(config))
    paper = {"min_pixels": 4096, "image_pixels": 200_704, "history_pixels": 50_176, "history_frames": 16}
    model = make_model(backbone=str(folder), random_weights=True, prompt=paper)
    observation = replace(make_sample(history=6, size=(360, 640)).observation, state=None)
    prompt = model.processor.prompt(observation, arm)

    text = (
        "The task is to open the drawer. The setup is a single arm with absolute joint control. A 6-frame history"
        " video is followed by the current observation image. The future visual target is the main-view"
        " observation exactly one second after the current observation. Given these, produce a future motion plan"
        " and then predict the future state one second in the future."
    )
    stock = AutoProcessor.from_pretrained(folder)
    content = [{"type": "video"}, {"type": "image"}, {"type": "image"}, {"type": "text", "text": text}]
    chat = stock.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    expected = stock(
        # transformers 5.17, unlike the versions before and after it, would leave this wrapper around the video.
        text=chat.replace("<|vision_start|><|video_pad|><|vision_end|>", "<|video_pad|>"),
        images=list(observation.images.values()),
        videos=[np.stack(observation.history)],
        images_kwargs={"size": {"shortest_edge": 4096, "longest_edge": 200_704}},
        videos_kwargs={
            "size": {"shortest_edge": 4096 * 6, "longest_edge": 50_176 * 6},
            "do_sample_frames": False,
            "video_metadata": [VideoMetadata(total_num_frames=6, fps=2, frames_indices=list(range(6)))],
        },
        return_tensors="pt",
    )
    assert prompt.ids.tolist() == expected["input_ids"][0].tolist()
    grids = {name: expected[name] for name in ("image_grid_thw", "video_grid_thw")}
    positions, _ = model.backbone.vlm.model.get_rope_index(
        expected["input_ids"], expected["mm_token_type_ids"], **grids
    )
    assert prompt.positions.tolist() == positions[:, 0].tolist()
    patches = [flat_patches(image.pixels(), 16) for image in prompt.images]
    torch.testing.assert_close(torch.cat(patches[:3]), expected["pixel_values_videos"], atol=1e-6, rtol=0)
    torch.testing.assert_close(torch.cat(patches[3:]), expected["pixel_values"], atol=1e-6, rtol=0)

    vocabulary = model.processor.vocabulary
    assert (vocabulary.think, vocabulary.end_think) == (151_667, 151_668)
    assert max(vocabulary.encode("<think></think><|im_end|><motion_3>")) < 151_643
