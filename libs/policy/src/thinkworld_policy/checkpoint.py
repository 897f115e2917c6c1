"""A checkpoint is a folder of JSON and safetensors that needs no other download."""

import json
import os
import shutil
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from pydantic import ValidationError
from safetensors import SafetensorError
from tokenizers import Tokenizer

from action_expert import ActionExpert
from future_imagination import FutureHead
from motion_tokenizer import MotionTokenizer
from thinkworld_policy.backbones import open_backbone, without_progress_bars
from thinkworld_policy.model import Manifest, ThinkWorld
from thinkworld_policy.vocabulary import Vocabulary

MANIFEST = "thinkworld.json"
_TOKENIZER = "tokenizer.json"


def save_model(model: ThinkWorld, folder: str | Path) -> None:
    """Writes a new folder, which appears only once it is whole."""
    folder = Path(folder)
    if folder.exists() and any(folder.iterdir()):
        raise FileExistsError(f"{folder} is not empty: save to a new folder.")
    partial = folder.with_name(f".{folder.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    try:
        with without_progress_bars():
            model.backbone.vlm.save_pretrained(partial / "backbone")
        model.expert.save_pretrained(partial / "expert")
        model.future_head.save_pretrained(partial / "future_head")
        model.processor.motion_tokenizer.save_pretrained(partial / "motion_tokenizer")
        (partial / _TOKENIZER).write_text(model.processor.vocabulary.tokenizer.to_str(), encoding="utf-8")
        (partial / MANIFEST).write_text(model.manifest.model_dump_json(indent=1), encoding="utf-8")
        publish(partial, folder)
    except SafetensorError as error:
        raise OSError(f"Cannot write {folder} ({error}): free some disk space.") from error
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def publish(partial: Path, folder: Path) -> None:
    """Renames a finished folder into place, once its files would survive a power cut."""
    for path in partial.rglob("*"):
        if path.is_file():
            with path.open("rb+") as file:
                os.fsync(file.fileno())
    partial.replace(folder)


def locate(source: str | Path, *, future_head: bool = True) -> Path:
    """The folder of a checkpoint given as a folder, a run folder or a hub id."""
    path = Path(source).expanduser()
    for folder in (path, path / "checkpoint"):
        if (folder / MANIFEST).is_file():
            return folder
    # A hub id is `owner/name`, but so is a mistyped `runs/name`.
    if path.is_absolute() or len(path.parts) != 2 or path.parent.exists():
        raise FileNotFoundError(
            f"{source} holds no {MANIFEST}: give the checkpoint folder of a finished run."
        )
    try:
        skipped = [] if future_head else ["future_head/*"]
        folder = Path(
            snapshot_download(
                str(source), allow_patterns=["*.json", "*.safetensors", "motion_*/*"], ignore_patterns=skipped
            )
        )
    except Exception as error:
        raise OSError(
            f"{source} is not a folder, and the hub did not give it ({str(error).strip().splitlines()[0]}):"
            " check the name and the network, and run `hf auth login` if it is private."
        ) from error
    return locate(folder)


def load_manifest(folder: Path) -> Manifest:
    try:
        fields = json.loads((folder / MANIFEST).read_bytes())
        if isinstance(fields, dict) and fields.get("version") != 1:
            raise ValueError(
                f"{folder} has format version {fields.get('version')}, not 1: upgrade ThinkWorld."
            )
        return Manifest.model_validate(fields)
    except (json.JSONDecodeError, UnicodeDecodeError, ValidationError) as error:
        raise ValueError(f"{folder / MANIFEST} is damaged: copy or download the checkpoint again.") from error


def load_model(
    source: str | Path, *, future_head: bool = True, dtype: torch.dtype = torch.float32
) -> ThinkWorld:
    """On the CPU. `dtype` is the backbone's."""
    folder = locate(source, future_head=future_head)
    manifest = load_manifest(folder)
    try:
        motion_tokenizer = MotionTokenizer.from_pretrained(folder / "motion_tokenizer")
        vocabulary = Vocabulary(
            Tokenizer.from_buffer((folder / _TOKENIZER).read_bytes()), motion_tokenizer.vocab_size
        )
        backbone = open_backbone(folder.resolve(strict=True) / "backbone", dtype=dtype)
        expert = ActionExpert.from_pretrained(folder / "expert")
        head = FutureHead.from_pretrained(folder / "future_head") if future_head else None
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        cause = str(error.__cause__ or error).strip().splitlines()[0]
        raise ValueError(
            f"The checkpoint {folder} is damaged ({cause}): copy or download it again."
        ) from error
    return ThinkWorld(manifest, vocabulary, motion_tokenizer, backbone, expert, head).eval()
