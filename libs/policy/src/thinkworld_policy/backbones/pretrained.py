"""Reading and writing transformers' models, with no remote code and with errors of one line.

transformers takes seconds to import, so it waits until a model is opened: a bad recipe or path is refused first.
"""

import copy
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from tokenizers import Tokenizer
from torch import Tensor

from thinkworld_episodes import InputError
from thinkworld_policy.checkpoint.folders import first_line

CONFIG, WEIGHTS = "config.json", "model.safetensors"


def load_config(name: str | Path) -> Any:
    """The transformers config in a folder or on the hub."""
    from transformers import AutoConfig

    with _opening(name):
        return AutoConfig.from_pretrained(name, trust_remote_code=False)


def load_config_fields(name: str | Path) -> dict[str, Any]:
    """The same as a plain dictionary, also for a type of model that transformers does not know."""
    from transformers import PreTrainedConfig

    with _opening(name):
        return PreTrainedConfig.get_config_dict(name)[0]


def load_weights(kind: Any, name: str | Path, dtype: torch.dtype, *, exact: bool, **options: Any) -> Any:
    """`kind.from_pretrained(name)`, which refuses missing or misshapen tensors and, if `exact`, unused ones."""
    given = "state_dict" in options
    with _opening(name):
        model, report = kind.from_pretrained(
            None if given else name,
            dtype=dtype,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            **options,
        )
    wrong = [*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])]
    if exact:
        wrong += report["unexpected_keys"]
    if wrong:
        cause = ValueError(f"{len(wrong)} tensors, such as {min(wrong)}, do not fit {CONFIG}")
        raise InputError(f"Cannot open the backbone {name} ({cause}): copy or download it again.") from cause
    return model


def load_tokenizer(name: str | Path) -> Tokenizer:
    """The text tokenizer published with a backbone."""
    from transformers import AutoTokenizer

    with _opening(name):
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False).backend_tokenizer
    if tokenizer.get_vocab_size() < 16:  # Where the files are missing, transformers makes up an empty one.
        raise InputError(
            f"The backbone {name} has no tokenizer: add the published one, or start from a checkpoint with `init`."
        )
    return tokenizer


def published_form(model: Any) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The config and the tensors that `model.save_pretrained` would write.

    That method imports an installed DeepSpeed, which takes seconds and prints warnings.
    """
    from transformers.core_model_loading import revert_weight_conversion

    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__], model.dtype
    tied = dict(model.named_parameters(remove_duplicate=False)).keys() - dict(model.named_parameters()).keys()
    tensors = {name: tensor for name, tensor in model.state_dict().items() if name not in tied}
    # Modules get renamed between versions of transformers. Every version reads the published names.
    return json.loads(config.to_json_string()), revert_weight_conversion(model, tensors)


def write_folder(folder: Path, config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / CONFIG).write_text(json.dumps(config, indent=2, sort_keys=True), encoding="utf-8")
    save_file(
        {name: tensor.contiguous() for name, tensor in tensors.items()}, folder / WEIGHTS, {"format": "pt"}
    )


@contextmanager
def without_progress_bars() -> Iterator[None]:
    """Hides the bar that transformers draws for every load, however brief."""
    from transformers.utils import logging

    shown = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if shown:
            logging.enable_progress_bar()


@contextmanager
def _opening(name: str | Path) -> Iterator[None]:
    """Names the remedy for an error, and hides transformers' report of the tensors, which we check ourselves."""
    from transformers.utils import logging

    local, verbosity = Path(name).exists(), logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        with without_progress_bars() if local else nullcontext():
            yield
    except (OSError, ValueError, SafetensorError) as error:
        remedy = "check the name and the network, and run `hf auth login` if it is gated"
        if local:
            remedy = "give the folder or the hub id of a model in transformers' format, such as a Qwen3-VL"
        raise OSError(f"Cannot open the backbone {name} ({first_line(error)}): {remedy}.") from error
    finally:
        logging.set_verbosity(verbosity)
