"""Resolves what a user typed to files on this machine, downloading a hub dataset if that is what it names."""

import os
import re
from pathlib import Path

HUB_ID = re.compile(
    r"(?:hf://datasets/|https://huggingface\.co/datasets/)?(?P<id>\w[\w.-]*/\w[\w.-]*)/?(?:@(?P<revision>[\w./-]+))?"
)
FILE_SUFFIXES = (".json", ".jsonl", ".hdf5", ".h5", ".mp4", ".mov", ".zarr")


def local_path(text: str) -> Path:
    """A path that exists wins; then LeRobot's own folder of recordings; then the hub."""
    path = Path(text).expanduser()
    if path.exists():
        return Path(os.path.abspath(path))  # noqa: PTH100 - `resolve` would leave a hub snapshot for its blobs
    named = HUB_ID.fullmatch(text)
    if not named or text.lower().endswith(FILE_SUFFIXES):
        raise FileNotFoundError(
            f"{text} does not exist: give a folder, a file, or a hub dataset as owner/name."
        )

    import huggingface_hub

    home = os.environ.get("HF_LEROBOT_HOME") or Path(huggingface_hub.constants.HF_HOME) / "lerobot"
    recorded = Path(home).expanduser() / named["id"]
    if not named["revision"] and (recorded / "meta/info.json").exists() and (recorded / "data").exists():
        return recorded.absolute()
    try:
        return Path(
            huggingface_hub.snapshot_download(named["id"], repo_type="dataset", revision=named["revision"])
        )
    except Exception as error:  # The hub's errors share no base class with those of its HTTP client.
        cause = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise FileNotFoundError(
            f"{text} is not a local path, and the hub did not give it ({cause}): "
            "check the name, and run `hf auth login` if it is private or gated."
        ) from error
