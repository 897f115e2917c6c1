"""Resolves what a user typed to files on this machine, downloading a hub dataset if that is what it names."""

import math
import os
import re
from contextlib import suppress
from pathlib import Path

HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
"""A plain `owner/name` on the Hugging Face hub. Use it with `fullmatch`."""
HUB_DATASET = re.compile(
    r"(?:hf://datasets/|https://huggingface\.co/datasets/)?"
    rf"(?P<id>{HUB_ID.pattern})/?(?:@(?P<revision>[\w./-]+))?",
    re.ASCII,
)
FILE_SUFFIXES = (".json", ".jsonl", ".hdf5", ".h5", ".mp4", ".mov", ".zarr", ".zip", ".bag", ".mcap")
# Each file costs the hub a request or two, so a limited download is limited in files as well as in bytes.
FILE_LIMIT = 1000
# The hub lists a thousand files in a request. A dataset that is already past a limit is not listed further.
LISTING_LIMIT = 3000


class TooLargeToFetch(OSError):
    """More than the limit is still to download. `metadata` is a folder with its `meta/info.json`, if any."""

    def __init__(self, text: str, missing: str, metadata: Path | None) -> None:
        super().__init__(
            f"{missing} of {text} are not on this machine, so its episodes are not checked: "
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
    """Finds a dataset: a path that exists wins, then LeRobot's own folder of recordings, then the hub.

    Args:
        text: A path, or a hub dataset as `owner/name` or `owner/name@revision`.
        download_limit: Bytes. With a limit, nothing is downloaded until the hub has told the size.

    Raises:
        TooLargeToFetch: If more than the limit is missing.
        FileNotFoundError: If neither this machine nor the hub has it.
    """
    if (named := hub_dataset(text)) is None:
        # `resolve` would leave a hub snapshot for its blobs.
        return Path(os.path.abspath(Path(text).expanduser()))  # noqa: PTH100

    from huggingface_hub import constants, snapshot_download

    home = os.environ.get("HF_LEROBOT_HOME") or Path(constants.HF_HOME) / "lerobot"
    recorded = Path(home).expanduser() / named["id"]
    if not named["revision"] and (recorded / "meta/info.json").exists() and (recorded / "data").exists():
        return recorded.absolute()
    name, revision = named["id"], named["revision"]
    # The hub's errors share no base class with those of its HTTP client, so these handlers are broad.
    if download_limit < math.inf:
        try:
            commit, missing = _past_the_limit(name, revision, download_limit)
        except Exception as error:
            with suppress(Exception):
                return Path(
                    snapshot_download(name, repo_type="dataset", revision=revision, local_files_only=True)
                )
            raise _not_given(text, error) from error
        if missing:
            raise TooLargeToFetch(text, missing, _metadata(text, name, commit))
    try:
        return Path(snapshot_download(name, repo_type="dataset", revision=revision))
    except Exception as error:
        raise _not_given(text, error) from error


def _past_the_limit(name: str, revision: str | None, limit: float) -> tuple[str, str]:
    """The dataset's commit, and how much of it is missing here, in words, or "" if that is within the limits."""
    from huggingface_hub import HfApi, try_to_load_from_cache
    from huggingface_hub.hf_api import RepoFile

    api = HfApi()
    commit = str(api.repo_info(name, repo_type="dataset", revision=revision).sha)
    size = files = 0
    for listed, entry in enumerate(
        api.list_repo_tree(name, recursive=True, revision=commit, repo_type="dataset"), 1
    ):
        if isinstance(entry, RepoFile):
            cached = try_to_load_from_cache(name, entry.path, revision=commit, repo_type="dataset")
            if not isinstance(cached, str):
                size, files = size + entry.size, files + 1
        if listed >= LISTING_LIMIT and (size > limit or files > FILE_LIMIT):
            return commit, f"At least {size / 1e9:,.1f} GB in {files:,} files"
    if size > limit:
        return commit, f"{size / 1e9:,.1f} GB"
    return commit, f"{files:,} files" if files > FILE_LIMIT else ""


def _metadata(text: str, name: str, commit: str) -> Path | None:
    """Fetches the two small files that describe a LeRobot dataset. Its tables can be gigabytes."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import RemoteEntryNotFoundError

    folder = None
    try:
        for file in ("meta/info.json", "meta/modality.json"):
            # By commit, so that an offline run never takes these few files for the branch's dataset.
            folder = Path(hf_hub_download(name, file, repo_type="dataset", revision=commit)).parents[1]
    except RemoteEntryNotFoundError:
        pass
    except Exception as error:
        raise _not_given(text, error) from error
    return folder


def _not_given(text: str, error: BaseException) -> FileNotFoundError:
    cause = next(iter(str(error).strip().splitlines()), type(error).__name__)
    remedy = "check the name and the network, and run `hf auth login` if it is private or gated"
    responses = (getattr(each, "response", None) for each in (error, error.__cause__))
    if any(getattr(response, "status_code", None) == 429 for response in responses):
        cause, remedy = (
            "429, too many requests",
            "wait a few minutes, or run `hf auth login` for a higher limit",
        )
    return FileNotFoundError(f"{text} is not a local path, and the hub did not give it ({cause}): {remedy}.")
