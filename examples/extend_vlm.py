"""Adds PaliGemma as a backbone, and checks it against stock transformers. The weights are small and random.

To train with it, run from this folder with these lines in a recipe:

    [model]
    backbone = "google/paligemma-3b-pt-224"
    backbone_class = "extend_vlm:PaliGemma"

Open the checkpoint with `Policy.from_pretrained(folder, backbone=PaliGemma)`.
"""

from dataclasses import dataclass

import numpy as np
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PaliGemmaConfig, PaliGemmaForConditionalGeneration

from thinkworld_policy.backbones import Backbone, ChatFormat, Grid, VisionInput
from thinkworld_policy.processing.batch import collate_prompts
from thinkworld_policy.processing.prompt import lay_out
from thinkworld_policy.processing.vocabulary import Vocabulary


@dataclass(frozen=True)
class PaliGemmaFormat(ChatFormat):
    side: int

    def size(self, frame, min_pixels, max_pixels):
        return self.side, self.side  # SigLIP takes one size.

    def image(self, frame, size):
        tokens = (self.side // self.cell) ** 2
        return [Grid(VisionInput((frame,), size), self.vocabulary.id("<image>"), rows=1, columns=tokens)]

    def user_turn(self, content):
        images = [piece for piece in content if isinstance(piece, Grid)]
        return [*images, self.vocabulary.id("<bos>"), *content[len(images) :], "\n"]

    def answer(self, text):
        return [text, self.vocabulary.id("<eos>")]


class PaliGemma(Backbone):
    causal_prefix = False

    def __init__(self, vlm):
        super().__init__(
            vlm, vlm.model.language_model, [vlm.model.vision_tower, vlm.model.multi_modal_projector]
        )

    def chat_format(self, vocabulary):
        vision = self.vlm.config.vision_config
        return PaliGemmaFormat(vocabulary, cell=vision.patch_size, side=vision.image_size)

    def encode_images(self, pixels):
        tower, projector = self.vision
        hidden = tower((pixels[:, 0] / 127.5 - 1).to(tower.dtype)).last_hidden_state
        return projector(hidden).flatten(0, 1)[None]

    def angles(self, positions):
        return super().angles(positions + 1)  # PaliGemma counts from 1.


def small_paligemma():
    """A tokenizer of single bytes and a config to match, in place of the published ones."""
    tokens = ["<pad>", "<eos>", "<bos>", "<image>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    text = sizes | {"model_type": "gemma", "head_dim": 16, "num_key_value_heads": 1, "vocab_size": 1024}
    vision = sizes | {"image_size": 28, "patch_size": 14, "vision_use_head": False}
    return tokenizer, PaliGemmaConfig(
        text_config=text, vision_config=vision, image_token_index=3, projection_dim=32
    )


@torch.no_grad()
def main():
    torch.manual_seed(0)
    tokenizer, config = small_paligemma()
    stock = PaliGemmaForConditionalGeneration(config).eval()
    for weight in stock.parameters():
        weight.normal_(std=0.2)  # Large enough for a wrong mask or norm to show.
    backbone = PaliGemma(stock)

    chat = backbone.chat_format(Vocabulary(tokenizer, motion_tokens=4))
    frame = np.random.default_rng(0).integers(0, 256, (28, 28, 3), dtype=np.uint8)
    prompt = lay_out(chat.user_turn([*chat.image(frame, (28, 28)), "What is this?"]), chat.vocabulary)
    pixels, answer = prompt.images[0].pixels(), torch.tensor([[chat.vocabulary.encode("a cup")]])
    cache = backbone.prefill(collate_prompts([prompt], [[pixels]]))
    hidden, _ = backbone.extend(cache, backbone.language.embed_tokens(answer), answer >= 0)

    ids = torch.cat([torch.from_numpy(prompt.ids), answer[0, 0]])[None]
    is_suffix = torch.arange(ids.shape[1])[None] >= len(prompt.ids)
    logits = stock(input_ids=ids, pixel_values=pixels / 127.5 - 1, token_type_ids=is_suffix.long()).logits
    gap = (backbone.log_probs(hidden[0, 0]) - logits[is_suffix].log_softmax(-1)).abs().max()
    print(f"Largest difference from stock transformers' log-probabilities: {gap:.1e}")
    assert gap < 1e-4


if __name__ == "__main__":
    main()
