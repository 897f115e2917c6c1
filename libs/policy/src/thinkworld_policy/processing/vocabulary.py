"""A backbone's text tokenizer, extended with the state and motion tokens."""

import json
import re
from collections.abc import Iterable, Sequence

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

from thinkworld_episodes import InputError

STATE_BINS = 256
_CACHED_TEXTS = 4096


class Vocabulary:
    """Token ids. Text goes through `encode` and control tokens through `id`, so no text can become one.

    Args:
        tokenizer: The backbone's. It gains the tags and the state and motion tokens that it lacks.
        motion_tokens: The size of the motion tokenizer's vocabulary.
    """

    def __init__(self, tokenizer: Tokenizer, motion_tokens: int) -> None:
        names = ["<think>", "</think>", "<state_start>", "<state_end>"]
        names += [f"<state_{i}>" for i in range(STATE_BINS)]
        names += [f"<motion_{i}>" for i in range(motion_tokens)]
        tokenizer.add_special_tokens([name for name in names if tokenizer.token_to_id(name) is None])
        self.tokenizer = tokenizer
        self._controls: dict[str, int] = {}
        self.think, self.end_think = self.id("<think>"), self.id("</think>")
        self.states = range(self.id("<state_0>"), self.id("<state_0>") + STATE_BINS)
        self.motions = range(self.id("<motion_0>"), self.id("<motion_0>") + motion_tokens)
        self.added = [self.id(name) for name in names]
        """The ids of those tags and tokens, which a pretrained backbone has not learnt."""
        self._plain = Tokenizer.from_str(json.dumps(json.loads(tokenizer.to_str()) | {"added_tokens": []}))
        self._plain.no_truncation()
        self._plain.no_padding()
        self._encoded: dict[str, list[int]] = {}

    def __len__(self) -> int:
        return self.motions.stop

    def id(self, name: str) -> int:
        """Returns the id of a control token such as `<|im_end|>`."""
        found = self._controls.get(name) or self.tokenizer.token_to_id(name)
        if found is None:
            raise InputError(f"The tokenizer has no {name} token: use the one published with the backbone.")
        self._controls[name] = found
        return found

    def encode(self, text: str) -> list[int]:
        """Returns the ids of plain text, in a list that is cached and must not be changed."""
        if text not in self._encoded:
            if len(self._encoded) >= _CACHED_TEXTS:
                self._encoded.clear()
            self._encoded[text] = self._plain.encode(text, add_special_tokens=False).ids
        return self._encoded[text]


def fit_text_tokenizer(
    texts: Iterable[str], phrases: Sequence[str], controls: Sequence[str], size: int
) -> Tokenizer:
    """Fits a byte-level BPE for a backbone trained from scratch, in which each fixed phrase is a single token.

    The prompt's fixed wording tells such a model nothing, and word by word it would be most of the sequence.
    """
    fixed = [re.escape(phrase) for phrase in sorted(phrases, key=lambda phrase: (-len(phrase), phrase))]
    tokenizer = Tokenizer(models.BPE(ignore_merges=True))
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    split = pre_tokenizers.Split(Regex("|".join([*fixed, r" ?\w+", r"[\s\S]"])), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, byte_level])
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    tokenizer.train_from_iterator(
        texts, trainers.BpeTrainer(vocab_size=size, initial_alphabet=alphabet, show_progress=False)
    )

    # With `ignore_merges` a piece found whole in the vocabulary needs no chain of merges leading to it.
    described = json.loads(tokenizer.to_str())
    known = described["model"]["vocab"]
    for phrase in sorted(phrases):
        known.setdefault(byte_level.pre_tokenize_str(phrase)[0][0], len(known))
    tokenizer = Tokenizer.from_str(json.dumps(described))
    tokenizer.add_special_tokens(list(controls))
    return tokenizer
