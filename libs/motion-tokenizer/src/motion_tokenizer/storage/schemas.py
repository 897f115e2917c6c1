"""What a stored tokenizer may hold: our own file, and the parts of FAST's two files that set its ids."""

from dataclasses import asdict
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, model_validator

from motion_tokenizer.budget import ErrorBudget
from motion_tokenizer.coding import alphabet
from motion_tokenizer.coding.codec import BudgetCodec
from motion_tokenizer.coding.fast_codec import FastCodec
from motion_tokenizer.coding.quantiser import Quantiser
from motion_tokenizer.coding.vocabulary import MAX_TOKEN_SYMBOLS, MAX_VOCAB_SIZE

# Version 2 adds the budget's `value_tolerance`. A tokenizer without one is still written as version 1.
VERSION = 2
# The published vocabulary is spelt in 159,000 characters, and FAST's `fit` caps a token at 10,000.
MAX_FAST_CHARACTERS = 1 << 21
FastToken = Annotated[str, Field(min_length=1, max_length=10_000)]

Symbol = Annotated[int, Field(ge=0, lt=alphabet.SIZE)]
MergedToken = Annotated[list[Symbol], Field(min_length=2, max_length=MAX_TOKEN_SYMBOLS)]


class Strict(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)


class Foreign(BaseModel):
    """Part of a file that another library writes: keys that do not bear on the ids are ignored."""

    model_config = ConfigDict(frozen=True, defer_build=True)


class BudgetFile(Strict):
    version: Literal[1, 2]
    budget: ErrorBudget
    step: float = Field(ge=0.01, le=2)
    centres: dict[int, tuple[FiniteFloat, ...]]
    tokens: list[MergedToken] = Field(max_length=MAX_VOCAB_SIZE - alphabet.SIZE)

    @model_validator(mode="after")
    def _centres_have_their_width(self) -> Self:
        if any(width != len(centre) for width, centre in self.centres.items()):
            raise ValueError("a centre's length is not its channel count")
        return self

    def codec(self) -> BudgetCodec:
        return BudgetCodec(Quantiser(self.budget, self.step, self.centres), list(map(bytes, self.tokens)))


class FastProcessor(Foreign):
    scale: FiniteFloat = Field(gt=0)
    min_token: int = Field(gt=-(2**31), lt=2**31)
    time_horizon: int | None = None
    action_dim: int | None = None


class FastModel(Foreign):
    type: Literal["BPE"] = "BPE"
    vocab: dict[FastToken, int] = Field(min_length=1, max_length=MAX_VOCAB_SIZE)
    merges: list[tuple[str, str] | str] = Field(max_length=MAX_VOCAB_SIZE)
    dropout: None = None
    unk_token: None = None
    continuing_subword_prefix: Literal["", None] = None
    end_of_word_suffix: Literal["", None] = None
    byte_fallback: Literal[False] = False
    ignore_merges: Literal[False] = False


class FastPreTokenizer(Foreign):
    type: Literal["ByteLevel"]
    add_prefix_space: Literal[False]
    use_regex: Literal[True] = True


class FastPostProcessor(Foreign):
    type: Literal["ByteLevel", "TemplateProcessing"]
    special_tokens: dict[str, Any] = Field({}, max_length=0)


class FastTokenizer(Foreign):
    """`tokenizer.json`. A setting that FAST's `fit` never writes would change the ids, so it is refused."""

    model: FastModel
    pre_tokenizer: FastPreTokenizer
    post_processor: FastPostProcessor | None = None
    normalizer: None = None
    added_tokens: list[Any] = Field([], max_length=0)


class FastFile(Strict):
    """A FAST vocabulary inside our file, so that saving one never overwrites a model's `tokenizer.json`."""

    version: Literal[1]
    fast_processor: FastProcessor
    fast_model: FastModel

    def codec(self) -> FastCodec:
        config, vocab = self.fast_processor, self.fast_model.vocab
        if sorted(vocab.values()) != list(range(len(vocab))):
            raise ValueError("its ids are not consecutive from 0")
        if sum(map(len, vocab)) > MAX_FAST_CHARACTERS:
            raise ValueError(f"its tokens are longer than {MAX_FAST_CHARACTERS} characters together")
        pairs = [merge.split(" ") if isinstance(merge, str) else merge for merge in self.fast_model.merges]
        made = {token for token in vocab if len(token) == 1}
        for pair in pairs:
            merged = "".join(pair)
            if len(pair) != 2 or not made.issuperset(pair) or merged in made or merged not in vocab:
                raise ValueError("a merge does not make a new token from two earlier ones")
            made.add(merged)
        merges = [(vocab[left], vocab[right], vocab[left + right]) for left, right in pairs]
        tokens = sorted(vocab, key=vocab.__getitem__)
        return FastCodec(
            config.scale, config.min_token, tokens, merges, (config.time_horizon, config.action_dim)
        )


def describe(codec: BudgetCodec | FastCodec) -> dict[str, Any]:
    """The contents of our file for a codec."""
    if isinstance(codec, BudgetCodec):
        stored = {"version": VERSION, **asdict(codec.quantiser), "tokens": list(map(list, codec.merged))}
        if codec.quantiser.budget.value_tolerance is None:
            stored["version"] = 1
            del stored["budget"]["value_tolerance"]
        return stored
    steps, channels = codec.shape
    config = FastProcessor(
        scale=codec.scale, min_token=codec.min_token, time_horizon=steps, action_dim=channels
    )
    model = {
        "vocab": {token: index for index, token in enumerate(codec.tokens)},
        "merges": [(codec.tokens[left], codec.tokens[right]) for left, right, _ in codec.merges],
    }
    return {"version": 1, "fast_processor": config.model_dump(), "fast_model": model}
