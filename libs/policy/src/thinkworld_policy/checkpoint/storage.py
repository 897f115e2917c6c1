"""A checkpoint is a folder of JSON and safetensors that needs no other download."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel, ValidationError
from safetensors import SafetensorError
from tokenizers import Tokenizer

from action_expert import ActionExpert, ExpertConfig
from future_imagination import FutureHead, ImaginationConfig
from motion_tokenizer import MotionTokenizer
from thinkworld_episodes import InputError, Statistics
from thinkworld_episodes.atomic import atomic_folder
from thinkworld_episodes.plugins import reference_name
from thinkworld_policy.backbones import BUILT_IN, Backbone, backbone_class, open_backbone
from thinkworld_policy.backbones.pretrained import CONFIG, write_folder
from thinkworld_policy.checkpoint.folders import (
    LEROBOT_CONFIG,
    LEROBOT_CONTENT,
    MANIFEST,
    TOKENIZER,
    damaged,
    locate_whole,
    own_files,
    read_json,
    read_manifest,
)
from thinkworld_policy.checkpoint.folders import locate as locate
from thinkworld_policy.checkpoint.manifest import Manifest
from thinkworld_policy.model.vla import ThinkWorld
from thinkworld_policy.processing.vocabulary import Vocabulary

_CLASS_KEY = "thinkworld_backbone_class"
"""In the backbone's config, names a class from outside for the reader's sake. It is never imported."""


def save_model(model: ThinkWorld, folder: str | Path) -> None:
    """Writes a checkpoint to a new or empty folder, which appears only once it is whole."""
    folder = Path(folder).expanduser()
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise FileExistsError(f"{folder} is not empty: save to a new folder.")
    config, tensors = model.backbone.stored_form()
    config.pop(_CLASS_KEY, None)
    if type(model.backbone) not in BUILT_IN.values():
        config[_CLASS_KEY] = reference_name(type(model.backbone))
    try:
        with atomic_folder(folder) as partial:
            write_folder(partial / "backbone", config, tensors)
            model.expert.save_pretrained(partial / "expert")
            model.future_head.save_pretrained(partial / "future_head")
            model.processor.motion_tokenizer.save_pretrained(partial / "motion_tokenizer")
            (partial / TOKENIZER).write_text(model.processor.vocabulary.tokenizer.to_str(), encoding="utf-8")
            (partial / MANIFEST).write_text(model.manifest.model_dump_json(indent=1), encoding="utf-8")
            (partial / LEROBOT_CONFIG).write_bytes(LEROBOT_CONTENT)
    except SafetensorError as error:
        raise OSError(f"Cannot write {folder} ({error}): free some disk space.") from error


def foreign_backbone(folder: Path) -> str | None:
    """The name of the backbone class that a checkpoint was written with, or None if it is one of ours."""
    return read_json(folder / "backbone" / CONFIG).get(_CLASS_KEY)


def load_manifest(folder: Path) -> Manifest:
    fields = read_manifest(folder)
    with _blaming(folder / MANIFEST):
        manifest = Manifest.model_validate(fields)
        for name in manifest.acts_for:
            robot, scales = manifest.embodiments.get(name), manifest.statistics.get(name, Statistics())
            widths = [len(scale.low) if scale else 0 for scale in (scales.state, scales.actions)]
            if (
                robot is None
                or widths[0] not in (0, len(robot.state_names))
                or widths[1] != len(robot.action_names)
            ):
                raise InputError(f"the channels and the statistics of {name} do not match")
    return manifest


def load_model(
    source: str | Path,
    *,
    backbone: type[Backbone] | str | None = None,
    future_head: bool = True,
    dtype: torch.dtype = torch.float32,
    weights: bool = True,
) -> ThinkWorld:
    """Opens a checkpoint on the CPU.

    Args:
        source: A checkpoint folder, a run folder or a hub id.
        backbone: The class, or its `module:Name`, for a checkpoint with a backbone from outside ThinkWorld.
            A checkpoint never imports code by itself.
        future_head: False leaves the head out. Acting does not need it.
        dtype: Of the backbone's weights.
        weights: False gives the sizes alone, on the meta device, and fetches no weights.
    """
    folder = locate_whole(source, future_head=future_head, weights=weights)
    manifest = load_manifest(folder)
    if backbone is None and (name := foreign_backbone(folder)):
        raise InputError(
            f"{source} was trained with the backbone class {name!r}, and a checkpoint never imports code: pass"
            " that class as backbone=, or name it in a recipe's model.backbone_class."
        )
    kind = None if backbone is None else backbone_class(backbone)
    motion_tokenizer = MotionTokenizer.from_pretrained(folder / "motion_tokenizer")
    with _blaming(folder / TOKENIZER):
        tokenizer = Tokenizer.from_buffer((folder / TOKENIZER).read_bytes())
        stored = tokenizer.get_vocab_size()
        vocabulary = Vocabulary(tokenizer, motion_tokenizer.vocab_size)
    with nullcontext() if weights else torch.device("meta"):
        # An error in the user's own class is not the checkpoint's fault, and keeps its traceback.
        with _blaming(folder / "backbone") if kind is None else nullcontext():
            vlm = open_backbone(folder.resolve() / "backbone", kind, weights=weights, dtype=dtype, exact=True)
        expert = _network(ActionExpert, ExpertConfig, folder / "expert", weights)
        head = (
            _network(FutureHead, ImaginationConfig, folder / "future_head", weights) if future_head else None
        )

    # Each part opens alone, so one that was copied from another model would go unnoticed.
    sizes = {
        TOKENIZER: (stored, vlm.language.embed_tokens.num_embeddings),
        "motion_tokenizer": (len(vocabulary), stored),
        "expert": (expert.config.context_width, vlm.kv_width),
    }
    if head is not None:
        sizes["future_head"] = head.queries.shape, (manifest.future_queries, vlm.width)
    for part, (found, needed) in sizes.items():
        if found != needed:
            raise damaged(folder / part, "it does not fit the other parts, so one of them is another model's")
    return ThinkWorld(manifest, vocabulary, motion_tokenizer, vlm, expert, head).eval()


def policy_digest(folder: Path) -> str:
    """A short hash of the files that decide an action. It stays the same when the checkpoint is moved."""
    digest, names = hashlib.sha256(), own_files(folder)
    for name in MANIFEST, TOKENIZER, *(name for name in names if name.startswith(("backbone/", "expert/"))):
        with (folder / name).open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:16]


def _network(kind: Any, config: type[BaseModel], folder: Path, weights: bool) -> Any:
    if weights:
        return kind.from_pretrained(folder)
    with _blaming(folder / "config.json"):
        return kind(config.model_validate(read_json(folder / "config.json").get("config")))


@contextmanager
def _blaming(path: Path) -> Iterator[None]:
    """Reports any error as damage to `path`, since transformers and tokenizers raise all types for a wrong file."""
    try:
        yield
    except ValidationError as error:
        first = error.errors()[0]
        raise damaged(path, ": ".join([*map(str, first["loc"][-1:]), first["msg"]])) from error
    except Exception as error:
        if isinstance(error, MemoryError | ImportError) or "can't allocate" in str(error):
            raise
        raise damaged(path, error.__cause__ or error) from error
