"""Reads and writes a tokenizer's JSON, in a folder or on the Hugging Face hub."""

import json
import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from motion_tokenizer.coding.codec import BudgetCodec
from motion_tokenizer.coding.fast_codec import FastCodec
from motion_tokenizer.errors import InputError
from motion_tokenizer.storage.schemas import (
    VERSION,
    BudgetFile,
    FastFile,
    FastProcessor,
    FastTokenizer,
    describe,
)

FILE = "motion_tokenizer.json"
FAST_PROCESSOR = "processor_config.json"
# Newer transformers save a processor's tokenizer in a folder named after its attribute.
FAST_TOKENIZERS = ("bpe_tokenizer/tokenizer.json", "tokenizer.json")
MAX_FILE_BYTES = 32 << 20


def save(codec: BudgetCodec | FastCodec, folder: Path) -> None:
    """Write the one file, whole or not at all."""
    partial = folder / f".{FILE}.{uuid.uuid4().hex}"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        try:
            partial.write_text(json.dumps(describe(codec), separators=(",", ":")) + "\n", encoding="ascii")
            partial.replace(folder / FILE)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise type(error)(f"cannot write to {folder} ({error.strerror}); choose a writable folder") from None


def load(name: str | os.PathLike[str], revision: str | None) -> BudgetCodec | FastCodec:
    folder = _locate(name, revision)
    if (folder / FILE).is_file():
        with _contents(folder / FILE) as stored:
            if isinstance(version := stored.get("version"), int) and version > VERSION:
                raise _NewerVersion(
                    f"{folder / FILE} has format version {version} and this release reads up to {VERSION}; "
                    "upgrade thinkworld-motion-tokenizer"
                )
            return (FastFile if "fast_model" in stored else BudgetFile).model_validate(stored).codec()
    for tokenizer in FAST_TOKENIZERS:
        if (folder / tokenizer).is_file() and (folder / FAST_PROCESSOR).is_file():
            with _contents(folder / FAST_PROCESSOR) as stored:
                processor = FastProcessor.model_validate(stored)
            with _contents(folder / tokenizer) as stored:
                model = FastTokenizer.model_validate(stored).model
                return FastFile(version=1, fast_processor=processor, fast_model=model).codec()
    raise FileNotFoundError(
        f"{name} holds neither {FILE} nor FAST's {FAST_PROCESSOR} and tokenizer.json; "
        "give the folder that save_pretrained wrote"
    )


class _NewerVersion(InputError):
    """Not damage, so it keeps its own message."""


@contextmanager
def _contents(path: Path) -> Iterator[dict[str, Any]]:
    """A file's JSON object. Whatever is found wrong with it becomes one line that names the file."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise ValueError(f"it is larger than {MAX_FILE_BYTES >> 20} MB")
        stored = json.loads(path.read_bytes())
        if not isinstance(stored, dict):
            raise ValueError("it holds no JSON object")
        yield stored
    except _NewerVersion:
        raise
    except (ValueError, RecursionError) as error:
        cause = str(error)
        if isinstance(error, ValidationError):
            first = error.errors()[0]
            cause = f"{'.'.join(map(str, first['loc'])) or 'file'}: {first['msg']}"
        raise InputError(f"{path} is not a usable tokenizer ({cause}); copy or save it again") from None


def _locate(name: str | os.PathLike[str], revision: str | None) -> Path:
    folder = Path(name).expanduser()
    if folder.is_dir():
        return folder
    if folder.exists():
        raise NotADirectoryError(f"{name} is a file; give the folder that holds it")
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name):
        raise FileNotFoundError(f"{name} is not a folder; give a tokenizer's folder or a hub id (owner/name)")

    from huggingface_hub import snapshot_download

    try:
        wanted = [FILE, FAST_PROCESSOR, *FAST_TOKENIZERS]
        return Path(snapshot_download(name, revision=revision, allow_patterns=wanted))
    except Exception as error:  # The hub's errors and its HTTP client's share no narrower base.
        raise FileNotFoundError(
            f"{name} is not a folder, and the hub did not serve it ({type(error).__name__}); "
            "check the name, the network and your login"
        ) from error
