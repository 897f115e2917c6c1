"""The VLMs that can serve as a backbone, and how each is opened.

transformers takes seconds to import, so it waits until a model is opened: a bad recipe or path is refused first.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from tokenizers import Tokenizer

from thinkworld_episodes import InputError
from thinkworld_policy.backbones.base import Backbone
from thinkworld_policy.backbones.qwen3_vl import Qwen3VL
from thinkworld_policy.backbones.smolvlm import SmolVLM
from thinkworld_policy.checkpoint.folders import first_line, require_hub

_BACKBONES: dict[str, type[Qwen3VL | SmolVLM]] = {"qwen3_vl": Qwen3VL, "smolvlm": SmolVLM}


def open_backbone(
    name: str | Path, *, weights: bool = True, dtype: torch.dtype = torch.float32, exact: bool = False
) -> Backbone:
    """From a hub id or a folder. Without `weights` it is initialised at random and none are fetched.

    `exact` refuses tensors that the config has no place for, which a published model may carry.
    """
    require_hub(name)
    from transformers import AutoConfig, AutoModelForImageTextToText

    config = _fetch(AutoConfig, name)
    if config.model_type not in _BACKBONES:
        raise InputError(f"{name} is a {config.model_type} model: use one of type {' or '.join(_BACKBONES)}.")
    if not weights:
        return _BACKBONES[config.model_type](AutoModelForImageTextToText.from_config(config, dtype=dtype))
    vlm, report = _fetch(
        AutoModelForImageTextToText,
        name,
        dtype=dtype,
        use_safetensors=True,
        output_loading_info=True,
        ignore_mismatched_sizes=True,
    )
    wrong = [*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])]
    if wrong := wrong + list(report["unexpected_keys"] if exact else ()):
        cause = ValueError(f"{len(wrong)} tensors, such as {min(wrong)}, do not fit config.json")
        raise InputError(f"Cannot open the backbone {name} ({cause}): copy or download it again.") from cause
    return _BACKBONES[config.model_type](vlm)


def open_text_tokenizer(name: str | Path) -> Tokenizer:
    from transformers import AutoTokenizer

    tokenizer = _fetch(AutoTokenizer, name).backend_tokenizer
    if tokenizer.get_vocab_size() < 16:  # Where the files are missing, transformers makes up an empty one.
        raise InputError(
            f"The backbone {name} has no tokenizer: add the published one, or start from a checkpoint with `init`."
        )
    return tokenizer


@contextmanager
def without_progress_bars() -> Iterator[None]:
    """transformers draws one for every save and load, however brief."""
    from transformers.utils import logging

    shown = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if shown:
            logging.enable_progress_bar()


def _fetch(kind: Any, name: str | Path, **options: Any) -> Any:
    try:
        with without_progress_bars() if Path(name).exists() else nullcontext():
            return kind.from_pretrained(name, trust_remote_code=False, **options)
    except (OSError, ValueError, SafetensorError) as error:
        remedy = "give the folder or the hub id of a Qwen3-VL or a SmolVLM2"
        if not Path(name).exists():
            remedy = "check the name and the network, and run `hf auth login` if it is gated"
        raise OSError(f"Cannot open the backbone {name} ({first_line(error)}): {remedy}.") from error
