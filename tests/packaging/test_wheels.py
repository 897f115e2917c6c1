import ast
import re
import sys
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

ROOT = Path(__file__).parents[2]
# Modules of extras that the tests' environment lacks, under another name than their distribution's.
ABSENT = {"libero": "hf-libero"}
# What a package needs although no import statement of its own names it.
INDIRECT = {
    "thinkworld-cod-rl": {"numpy"},  # torch warns without it.
    "thinkworld-episodes": {"lxml"},  # pytransform3d reads URDF with it.
    "thinkworld-motion-tokenizer": {"scipy"},  # Imported by name, on first use.
    "thinkworld-policy": {"jinja2"},  # transformers renders chat templates with it.
    "thinkworld-trainer": {"ninja", "tensorboard"},  # DeepSpeed and torch's SummaryWriter need them.
}


def requirements(package):
    return [Requirement(line) for line in package.wheel.requires]


def imported_modules(source):
    for file in source.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield node.module.partition(".")[0]


@pytest.fixture(scope="module")
def providers(packages):
    """The distribution of each module."""
    installed = {module: names[0] for module, names in packages_distributions().items()}
    return ABSENT | installed | {package.source.name: name for name, package in packages.items()}


def test_a_package_declares_exactly_what_it_imports(package, providers):
    modules = set(imported_modules(package.source)) - sys.stdlib_module_names - {package.source.name}
    imported = {canonicalize_name(providers.get(module, module)) for module in modules}
    declared = {canonicalize_name(needed.name) for needed in requirements(package)}
    assert declared == imported | INDIRECT.get(package.wheel.name, set())


def test_a_sibling_is_pinned_to_a_version_that_no_public_index_accepts(package, packages):
    assert Version(package.wheel.version).local
    for needed in requirements(package):
        assert needed.url is None
        if needed.name.startswith("thinkworld"):
            sibling = packages[needed.name].wheel
            assert str(needed.specifier) == f"=={sibling.version}"
            assert needed.extras <= set(sibling.metadata.get_all("Provides-Extra", []))
            assert needed.marker is None, "tools/siblings.py does not locate the siblings of an extra"


@pytest.mark.parametrize(
    "name", ["motion-tokenizer", "future-imagination", "action-expert", "cod-rl", "episodes"]
)
def test_the_base_libraries_need_no_sibling(name, packages):
    assert not [line for line in packages[f"thinkworld-{name}"].wheel.requires if "thinkworld" in line]


def test_a_wheel_holds_its_source_folder_and_the_licence(package):
    files = {str(file): file for file in package.wheel.files}
    sources = [
        path for path in package.source.rglob("*") if path.is_file() and "__pycache__" not in path.parts
    ]
    assert {name for name in files if ".dist-info/" not in name} == {
        path.relative_to(package.source.parent).as_posix() for path in sources
    }
    assert f"{package.source.name}/py.typed" in files
    assert package.wheel.metadata["License-Expression"] == "Apache-2.0"
    assert package.wheel.read_text("licenses/LICENSE") == (ROOT / "LICENSE").read_text()


def test_the_changelog_begins_with_this_version(package):
    newest = re.search(r"^## (\S+)", (package.folder / "CHANGELOG.md").read_text(), re.M)[1]
    assert newest == Version(package.wheel.version).public
