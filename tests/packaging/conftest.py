import tomllib
from dataclasses import dataclass
from importlib.metadata import Distribution, PathDistribution
from pathlib import Path
from zipfile import Path as ZipPath

import pytest
from hatchling.builders.wheel import WheelBuilder

ROOT = Path(__file__).parents[2]
FOLDERS = sorted(path.parent for kind in ("libs", "apps") for path in ROOT.glob(f"{kind}/*/pyproject.toml"))


@dataclass
class Package:
    folder: Path
    source: Path
    wheel: Distribution


@pytest.fixture(scope="session")
def build(tmp_path_factory):
    def wheel(folder):
        path = next(WheelBuilder(str(folder)).build(directory=str(tmp_path_factory.mktemp("dist"))))
        return PathDistribution(next(p for p in ZipPath(path).iterdir() if p.name.endswith(".dist-info")))

    return wheel


@pytest.fixture(scope="session")
def packages(build):
    """Every package of the workspace, by the name of its distribution."""
    return {
        tomllib.loads((folder / "pyproject.toml").read_text())["project"]["name"]: Package(
            folder, next(folder.glob("src/*/__init__.py")).parent, build(folder)
        )
        for folder in FOLDERS
    }


@pytest.fixture(params=[folder.name for folder in FOLDERS])
def package(request, packages):
    return next(package for package in packages.values() if package.folder.name == request.param)
