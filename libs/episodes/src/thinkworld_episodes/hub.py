"""Resolves what a user typed to files on this machine, downloading a hub dataset if that is what it names."""

import math
import os
import re
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
"""A plain `owner/name` on the Hugging Face hub. Use it with `fullmatch`."""
HUB_DATASET = re.compile(
    r"(?:hf://datasets/|https://huggingface\.co/datasets/)?"
    rf"(?P<id>{HUB_ID.pattern})/?(?:@(?P<revision>[\w./-]+))?",
    re.ASCII,
)
FILE_SUFFIXES = (".json", ".jsonl", ".hdf5", ".h5", ".mp4", ".mov", ".zarr")


class TooLargeToFetch(OSError):
    """More than the limit is still to download. `metadata` is the folder with its `meta` files alone."""

    def __init__(self, text: str, size: int, metadata: Path) -> None:
        super().__init__(
            f"{size / 1e9:,.1f} GB of {text} are not on this machine, so its episodes are not checked: "
            f"training downloads them, as does `hf download --repo-type dataset {text}`."
        )
        self.metadata = metadata


def hub_dataset(text: str) -> re.Match[str] | None:
    """The `id` and `revision` that `text` names, or None for a path that exists. Anything else is refused."""
    if Path(text).expanduser().exists():
        return None
    if not (named := HUB_DATASET.fullmatch(text)) or text.lower().endswith(FILE_SUFFIXES):
        raise FileNotFoundError(
            f"{text} does not exist: give a folder, a file, or a hub dataset as owner/name."
        )
    return named


def local_path(text: str, download_limit: float = math.inf) -> Path:
    """A path that exists wins; then LeRobot's own folder of recordings; then the hub."""
    if (named := hub_dataset(text)) is None:
        # `resolve` would leave a hub snapshot for its blobs.
        return Path(os.path.abspath(Path(text).expanduser()))  # noqa: PTH100

    from huggingface_hub import constants, snapshot_download

    home = os.environ.get("HF_LEROBOT_HOME") or Path(constants.HF_HOME) / "lerobot"
    recorded = Path(home).expanduser() / named["id"]
    if not named["revision"] and (recorded / "meta/info.json").exists() and (recorded / "data").exists():
        return recorded.absolute()
    fetch: Any = partial(snapshot_download, named["id"], repo_type="dataset", revision=named["revision"])
    size = 0
    if download_limit < math.inf:
        with suppress(Exception):  # Offline, the download below finds the cached copy or names the fault.
            size = sum(file.file_size for file in fetch(dry_run=True) if file.will_download)
    try:
        folder = Path(fetch(allow_patterns="meta/*" if size > download_limit else None))
    except Exception as error:  # The hub's errors share no base class with those of its HTTP client.
        cause = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise FileNotFoundError(
            f"{text} is not a local path, and the hub did not give it ({cause}): "
            "check the name and the network, and run `hf auth login` if it is private or gated."
        ) from error
    if size > download_limit:
        raise TooLargeToFetch(text, size, folder)
    return folder
