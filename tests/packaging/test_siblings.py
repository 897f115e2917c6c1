"""Where a package built by pip, or from a source archive, says that its siblings are."""

import shutil
import subprocess
from pathlib import Path

import pytest
from hatchling.builders.sdist import SdistBuilder

ROOT = Path(__file__).parents[2]


def git(folder, *arguments):
    who = ["-c", "user.name=Test", "-c", "user.email=test@example.org", "-c", "commit.gpgsign=false"]
    return subprocess.check_output(["git", *who, *arguments], cwd=folder, text=True).strip()


def checkout(folder, origin):
    for part in ("tools", "libs/simulation"):
        shutil.copytree(ROOT / part, folder / part)
    git(folder, "init", "--quiet")
    git(folder, "remote", "add", "origin", origin)
    git(folder, "commit", "--quiet", "--allow-empty", "--message=Begin")
    return folder


def sibling(wheel):
    (line,) = (line for line in wheel.requires if line.startswith("thinkworld"))
    return line.removeprefix("thinkworld-episodes[writer]")


@pytest.fixture
def under_pip(tmp_path, monkeypatch, packages):
    monkeypatch.setenv("PIP_BUILD_TRACKER", str(tmp_path / "pip-build-tracker-a"))


@pytest.mark.parametrize(
    ("origin", "url"),
    [
        ("https://example.org/lab/thinkworld.git", "git+https://example.org/lab/thinkworld.git"),
        ("ssh://git@example.org/lab/thinkworld", "git+ssh://git@example.org/lab/thinkworld"),
        ("file:///srv/thinkworld", "git+file://localhost/srv/thinkworld"),
    ],
)
@pytest.mark.parametrize("place", ["pip-req-build-b", "pip-install-b/thinkworld-simulation_c"])
def test_pips_clone_names_its_own_commit(place, origin, url, tmp_path, build, under_pip):
    clone = checkout(tmp_path / place, origin)
    commit = git(clone, "rev-parse", "HEAD")
    assert sibling(build(clone / "libs/simulation")) == f" @ {url}@{commit}#subdirectory=libs/episodes"


@pytest.mark.parametrize(
    ("place", "origin"),
    [
        ("my projects/thinkworld", "https://example.org/lab/thinkworld.git"),
        ("pip-req-build-b", "https://token@example.org/lab/thinkworld.git"),
        ("pip-req-build-b", "https://me:token@example.org/lab/thinkworld.git"),
    ],
)
def test_a_users_checkout_or_a_url_with_a_token_gives_paths(place, origin, tmp_path, build, under_pip):
    folder = checkout(tmp_path / place, origin)
    assert sibling(build(folder / "libs/simulation")) == f" @ {(folder / 'libs/episodes').as_uri()}"


def test_a_source_archive_keeps_its_pins(tmp_path, build, packages, under_pip):
    archive = next(SdistBuilder(str(ROOT / "libs/simulation")).build(directory=str(tmp_path)))
    subprocess.run(["tar", "-xzf", archive], cwd=tmp_path, check=True)
    wheel = build(Path(archive.removesuffix(".tar.gz")))
    assert wheel.requires == packages["thinkworld-simulation"].wheel.requires
    assert "thinkworld_simulation/py.typed" in map(str, wheel.files)
