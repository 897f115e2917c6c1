"""Qwen3-VL-2B's architecture with a tokenizer of single bytes, so that `--toy` needs no network."""

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import (
    PreTrainedTokenizerFast,
    Qwen2VLImageProcessor,
    Qwen3VLConfig,
    Qwen3VLProcessor,
    Qwen3VLVideoProcessor,
)

from thinkworld_policy.backbones.qwen3_vl import CONTROL_TOKENS

TOY = "toy"
_CHAT = (
    "{% for message in messages %}<|im_start|>{{ message.role }}{{ '\\n' }}{% for part in message.content %}"
    "{% if part.type == 'text' %}{{ part.text }}"
    "{% else %}<|vision_start|><|{{ part.type }}_pad|><|vision_end|>{% endif %}"
    "{% endfor %}<|im_end|>{{ '\\n' }}{% endfor %}<|im_start|>assistant{{ '\\n' }}"
)


def toy_backbone() -> tuple[Qwen3VLConfig, Qwen3VLProcessor]:
    """The config has the full sizes, for `write_backbone` to divide."""
    rope = {
        "rope_type": "default",
        "rope_theta": 5e6,
        "mrope_interleaved": True,
        "mrope_section": [24, 20, 20],
    }
    text = {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 28, "vocab_size": 151_936}
    text |= {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128, "rope_parameters": rope}
    vision = {"hidden_size": 1024, "intermediate_size": 4096, "depth": 24, "num_heads": 16}
    vision |= {"out_hidden_size": 2048, "deepstack_visual_indexes": [5, 11, 17]}
    config = Qwen3VLConfig(text_config=text, vision_config=vision, tie_word_embeddings=True)

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokens = Tokenizer(models.BPE({token: index for index, token in enumerate(alphabet)}, merges=[]))
    tokens.pre_tokenizer, tokens.decoder = (
        pre_tokenizers.ByteLevel(add_prefix_space=False),
        decoders.ByteLevel(),
    )
    tokens.add_special_tokens(["<|endoftext|>", *CONTROL_TOKENS, "<think>", "</think>"])
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=tokens, eos_token="<|im_end|>", pad_token="<|endoftext|>"
    )
    pixels = {"patch_size": 16, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    return config, Qwen3VLProcessor(
        Qwen2VLImageProcessor(**pixels), tokenizer, Qwen3VLVideoProcessor(**pixels), chat_template=_CHAT
    )
