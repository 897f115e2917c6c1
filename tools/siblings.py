"""The build hook that tells pip where a package's siblings are.

A package pins each sibling to a version with a local label, such as `0.3.0+tw`. Public indexes refuse such
versions, so no stranger's package can match. Wheels keep those pins, and uv finds the sources through the
workspace. pip knows nothing of workspaces, so when it builds from source the pins become URLs.
"""

import os
import subprocess
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from packaging.requirements import Requirement

CHECKOUT = Path(__file__).resolve().parents[1]
PREFIX = "thinkworld-"


class Siblings(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        # hatchling itself knows pip by this variable, which names one of pip's temporary folders.
        if "PIP_BUILD_TRACKER" not in os.environ:
            return
        commit = _cloned_commit(Path(os.environ["PIP_BUILD_TRACKER"]).resolve().parent)
        dependencies = self.metadata.core.dependencies
        for index, needed in enumerate(map(Requirement, dependencies)):
            if needed.name.startswith(PREFIX):
                folder = f"libs/{needed.name.removeprefix(PREFIX)}"
                url = f"{commit}#subdirectory={folder}" if commit else (CHECKOUT / folder).as_uri()
                extras = f"[{','.join(sorted(needed.extras))}]" if needed.extras else ""
                dependencies[index] = f"{needed.name}{extras} @ {url}"


def _cloned_commit(temporary: Path) -> str | None:
    """The URL of this commit, if the checkout is pip's own clone: pip deletes that, but caches the wheel."""
    ours = any(
        folder.parent == temporary and folder.match("pip-*") for folder in (CHECKOUT, *CHECKOUT.parents)
    )
    if not ours or not (CHECKOUT / ".git").is_dir():
        return None
    origin = urlsplit(_git("config", "remote.origin.url"))
    # A token in the URL must not be written into the wheel.
    if not origin.scheme or origin.password or (origin.username and origin.scheme != "ssh"):
        return None
    # Before 24.1, pip refuses a requirement's URL that has no host.
    return f"git+{origin.scheme}://{origin.netloc or 'localhost'}{origin.path}@{_git('rev-parse', 'HEAD')}"


def _git(*arguments: str) -> str:
    return subprocess.check_output(["git", *arguments], cwd=CHECKOUT, text=True).strip()
