"""Pushing a checkpoint to the Hugging Face hub, with a model card."""

import re
from pathlib import Path
from typing import TYPE_CHECKING

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, ModelCardData

from thinkworld_episodes import InputError
from thinkworld_episodes.hub import HUB_ID
from thinkworld_policy.checkpoint.folders import MANIFEST, first_line, is_own, locate_whole, own_files

if TYPE_CHECKING:
    from thinkworld_policy.checkpoint.manifest import Manifest

_CARD = "README.md"


def push_to_hub(checkpoint: str | Path, repo_id: str, private: bool = True) -> str:
    """Uploads a checkpoint or run folder in one commit, and returns the repository's URL.

    The card is the checkpoint's own `README.md` if it has one, and otherwise `model_card`.
    """
    if not HUB_ID.fullmatch(repo_id):
        raise InputError(f"{repo_id!r} is not a hub id: write it as owner/name.")
    folder = locate_whole(Path(checkpoint).expanduser().absolute())
    from thinkworld_policy.checkpoint.storage import (  # Slow to import.
        foreign_backbone,
        load_manifest,
        load_model,
    )

    if not foreign_backbone(folder):
        load_model(folder, weights=False)  # Refuses parts that do not fit each other.
    # Whatever else lies in the folder, such as notes or credentials, stays on this machine.
    manifest, files = load_manifest(folder), own_files(folder)
    card = (
        (folder / _CARD).read_bytes()
        if (folder / _CARD).is_file()
        else model_card(manifest, repo_id).encode()
    )
    api = HfApi()
    try:
        url = api.create_repo(repo_id, private=private, exist_ok=True)
        info = api.model_info(repo_id)
    except Exception as error:
        raise _refused(repo_id, error) from error

    there = {file.rfilename for file in info.siblings or ()}
    # `create_repo` leaves an existing repository's visibility as it is.
    if bool(info.private) != private:
        now, remedy = ("private", "leave out --public") if info.private else ("public", "add --public")
        raise InputError(f"{repo_id} exists and is {now}: {remedy}, or change that in its settings.")
    if MANIFEST not in there and there - {".gitattributes", _CARD}:
        raise InputError(
            f"{repo_id} holds something other than a ThinkWorld checkpoint: choose another name."
        )
    changes: list[CommitOperationAdd | CommitOperationDelete] = [CommitOperationAdd(_CARD, card)]
    changes += [CommitOperationAdd(name, folder / name) for name in files]
    # An earlier checkpoint's weights, sharded differently, would be loaded in place of these.
    changes += [CommitOperationDelete(name) for name in sorted(there - set(files)) if is_own(name)]
    try:
        api.create_commit(repo_id, changes, commit_message="Upload the checkpoint", parent_commit=info.sha)
    except Exception as error:
        raise _refused(repo_id, error) from error
    return str(url)


def model_card(manifest: "Manifest", repo_id: str) -> str:
    """What a robot must match to use the checkpoint. It names no licence, which is the owner's to choose."""
    header = ModelCardData(library_name="thinkworld", pipeline_tag="robotics", tags=["robotics", "vla"])
    backbone = "pretrained weights" if manifest.pretrained else "random weights"
    lines = [
        f"---\n{header.to_yaml()}\n---\n",
        f"# {_text(repo_id.split('/')[1])}\n",
        f"A ThinkWorld vision-language-action model. Its backbone was trained from {backbone}.\n",
    ]
    if manifest.acts_for:
        choice = "" if len(manifest.acts_for) == 1 else ', embodiment="NAME"'
        lines += [
            "```python\nfrom thinkworld_policy import Observation, Policy\n",
            f'policy = Policy.from_pretrained("{repo_id}"{choice})\npolicy.reset()',
            "actions = policy.infer(Observation(images=images, instruction=text, state=state))\n```\n",
            f"`thinkworld-serve {repo_id}` serves it over openpi's protocol.\n",
        ]
    else:
        lines.append("Its action expert is untrained: post-train it on robot data before deploying it.\n")
    for name in manifest.acts_for:
        robot = manifest.embodiments[name]
        rows = {
            "Setup": robot.setup,
            "Control": robot.control or "not stated",
            "Cameras": ", ".join(robot.cameras),
            "Optional wrist cameras": ", ".join(robot.wrist_cameras),
            "State": ", ".join(robot.state_names),
            "Actions": ", ".join(robot.action_names),
            "Chunk": f"{robot.steps} steps at {robot.fps:g} Hz",
            "History": f"up to {manifest.prompt.history_frames} main views at {robot.history_rate:g} Hz",
        }
        lines.append(f"## {_text(name)}\n\n| | |\n|---|---|")
        lines += [f"| {label} | {_text(value) or 'none'} |" for label, value in rows.items()]
        lines.append("")
    lines.append(
        "## Limits\n\nThe model expects the cameras, units and control mode of its training data."
        " It enforces no joint, speed or force limit. This card reports no evaluation.\n"
    )
    return "\n".join(lines)


def _text(value: str) -> str:
    """Names come from datasets, and must not become Markdown or HTML."""
    return re.sub(r"([\\`*_\[\]<>|&#~$!:@])", r"\\\1", " ".join(value.split()))


def _refused(repo_id: str, error: Exception) -> OSError:
    return OSError(
        f"Cannot push to {repo_id} ({first_line(error)}):"
        " check the network, and `hf auth login` with a token that may write."
    )
