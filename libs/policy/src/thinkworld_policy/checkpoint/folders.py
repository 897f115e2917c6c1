"""Finding a checkpoint's folder and checking its files. It imports no torch, so a wrong path is refused at once."""

import json
import re
from pathlib import Path

from safetensors import SafetensorError, safe_open

from thinkworld_episodes import InputError
from thinkworld_episodes.hub import HUB_ID

MANIFEST, TOKENIZER = "thinkworld.json", "tokenizer.json"
LEROBOT_CONFIG, LEROBOT_CONTENT = "config.json", b'{"type": "thinkworld"}\n'
"""It lets LeRobot's `--policy.path` find our plugin. Nothing of ours reads it."""
VERSIONS = 1, 2
_NETWORKS = ("backbone", "expert", "future_head")
_OURS = re.compile(
    rf"{re.escape(MANIFEST)}|{re.escape(TOKENIZER)}|{re.escape(LEROBOT_CONFIG)}"
    rf"|({'|'.join(_NETWORKS)}|motion_tokenizer)/[^./][^/]*\.(json|safetensors)"
)


def locate(source: str | Path, *, future_head: bool = True, weights: bool = True) -> Path:
    """Finds a checkpoint's folder from a folder, a run folder or a hub id, and fetches only the parts asked for."""
    path = Path(source).expanduser()
    for folder in (path, path / "checkpoint"):
        if (folder / MANIFEST).is_file():
            return folder
    # A hub id is `owner/name`, but so is a mistyped `runs/name`.
    if not HUB_ID.fullmatch(str(source)) or path.parent.exists():
        raise FileNotFoundError(f"{source} holds no {MANIFEST}: {_what_to_give(path)}.")
    # The small files come first, so that another kind of model is refused before its weights are fetched.
    folder = _download(str(source), ["*.json"], future_head)
    if not (folder / MANIFEST).is_file():
        raise FileNotFoundError(f"{source} on the hub holds no {MANIFEST}: {_what_to_give(folder)}.")
    return _download(str(source), ["*.json", "*.safetensors"], future_head) if weights else folder


def locate_whole(source: str | Path, *, future_head: bool = True, weights: bool = True) -> Path:
    """As `locate`, but also refuses a newer format and files that are missing or cut short."""
    folder = locate(source, future_head=future_head, weights=weights)
    read_manifest(folder)
    networks = _NETWORKS if future_head else _NETWORKS[:-1]
    needed = [TOKENIZER, "motion_tokenizer/*.json", *(f"{network}/config.json" for network in networks)]
    needed += [f"{network}/*.safetensors" for network in networks if weights]
    for pattern in needed:
        if not (paths := list(folder.glob(pattern))):
            raise InputError(f"The checkpoint {folder} has no {pattern}: copy or download it again.")
        for path in paths:
            (read_json if path.suffix == ".json" else _check_tensors)(path)
    return folder


def require_hub(name: str | Path) -> None:
    """Raises at once if a model needs the hub and it is out of reach. A download would retry for half a minute."""
    if Path(name).exists() or not HUB_ID.fullmatch(str(name)):
        return
    from huggingface_hub import errors, get_hf_file_metadata, hf_hub_url, try_to_load_from_cache

    try:
        if not try_to_load_from_cache(str(name), "config.json"):
            get_hf_file_metadata(hf_hub_url(str(name), "config.json"))
    except (errors.HfHubHTTPError, errors.HFValidationError):
        return  # The download will say what is wrong.
    except Exception as error:
        raise OSError(
            f"{name} is not a folder, and the hub is out of reach ({first_line(error)}):"
            " connect to the network, or give a folder that holds it."
        ) from error


def own_files(folder: Path) -> list[str]:
    """The names of the checkpoint's files, among whatever else lies in its folder."""
    found = (path.relative_to(folder).as_posix() for path in [*folder.glob("*"), *folder.glob("*/*")])
    names = sorted(filter(is_own, found))
    # An older checkpoint has none, so a file of this common name may be the user's.
    if LEROBOT_CONFIG in names and (folder / LEROBOT_CONFIG).read_bytes() != LEROBOT_CONTENT:
        names.remove(LEROBOT_CONFIG)
    return names


def is_own(name: str) -> bool:
    return bool(_OURS.fullmatch(name))


def read_manifest(folder: Path) -> dict:
    fields = read_json(folder / MANIFEST)
    if not isinstance(version := fields.get("version"), int):
        raise damaged(folder / MANIFEST, "it has no version")
    if version not in VERSIONS:
        raise InputError(f"{folder} has format version {version}, not {VERSIONS[-1]}: upgrade ThinkWorld.")
    return fields


def read_json(path: Path) -> dict:
    try:
        fields = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise damaged(path, error) from error
    if not isinstance(fields, dict):
        raise damaged(path, "it holds no JSON object")
    return fields


def damaged(path: Path, cause: object) -> InputError:
    return InputError(f"{path} is damaged ({first_line(cause)}): copy or download the checkpoint again.")


def first_line(cause: object) -> str:
    """The first line of another library's error, whose message may be a page long or empty."""
    return next(iter(str(cause).strip().splitlines()), type(cause).__name__)


def _check_tensors(path: Path) -> None:
    path.open("rb").close()  # safetensors reports a file that it may not read as missing.
    try:
        with safe_open(path, "numpy"):
            pass
    except SafetensorError as error:
        raise damaged(path, error) from error


def _what_to_give(path: Path) -> str:
    if path.is_file():
        return "it is a file, and a checkpoint is a folder, so give one that `thinkworld train` wrote"
    if (path / "recipe.json").exists():
        return "that run is unfinished, so run its `thinkworld train` command again, or give a folder in its stages/"
    if (path.parent / MANIFEST).exists():
        return f"it is a part of a checkpoint, so give {path.parent}"
    if (path / "config.json").exists():
        return "it is another library's model, so give a checkpoint that `thinkworld train` wrote"
    return f"{'' if path.exists() else 'it does not exist, so '}give the folder of a checkpoint or of a finished run"


def _download(repo_id: str, patterns: list[str], future_head: bool) -> Path:
    from huggingface_hub import snapshot_download

    skipped = [] if future_head else ["future_head/*"]
    try:
        return Path(snapshot_download(repo_id, allow_patterns=patterns, ignore_patterns=skipped))
    except Exception as error:  # The hub's errors share no base class with those of its HTTP client.
        raise OSError(
            f"{repo_id} is not a folder, and the hub did not give it ({first_line(error)}):"
            " check the name and the network, and run `hf auth login` if it is private."
        ) from error
