"""A stand-in for LIBERO, laid out and misleading in the ways that the real one is."""

import io
import pickle
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

TASKS = {
    "libero_spatial": ["pick_up_the_black_bowl"],
    "libero_object": ["pick_up_the_milk"],
    "libero_goal": ["turn_on_the_stove", "open_the_drawer"],
    "libero_10": ["KITCHEN_SCENE10_close_the_oven"],
}
OFFSETS = {"": 0, "_object": 100, "_swap": 200, "_lan": 300, "_task": 400}
WORDS = {"_lan": "Kindly do the\n  cook\u2019s job", "_task": "Do the opposite"}


def save_states(path, states, protocol=2):
    path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps(states, protocol))
        archive.writestr("archive/version", "3\n")


@pytest.fixture(name="save_states")
def save_states_fixture():
    return save_states


@pytest.fixture
def fake_libero(tmp_path, monkeypatch):
    """Start state `i` of a task begins with `i` plus its shift's offset. The `_env` suites have no states."""
    root = tmp_path / "site/libero/libero"
    (root / "benchmark").mkdir(parents=True)
    (root / "benchmark/libero_suite_task_map.py").write_text(f"libero_task_map = {TASKS}")
    (root.parent / "__init__.py").touch()
    (root / "__init__.py").write_text("print('welcome'); input('Where do datasets go?')")
    (root / "envs.py").write_text(Path(__file__).with_name("fake_libero_envs.py").read_text())
    for suite, names in TASKS.items():
        for suffix in [*OFFSETS, "_env"]:
            (root / "bddl_files" / f"{suite}{suffix}").mkdir(parents=True)
            for name in names:
                text = f"(define (:language {WORDS.get(suffix, 'Use the akita thing')})\n (:goal (On a b)))"
                (root / "bddl_files" / f"{suite}{suffix}/{name}.bddl").write_text(text, encoding="utf-8")
                if suffix in OFFSETS:
                    states = np.stack([np.arange(50.0) + OFFSETS[suffix], np.zeros(50)], axis=1)
                    save_states(root / "init_files" / f"{suite}{suffix}/{name}.pruned_init", states)

    def ours():
        return [name for name in sys.modules if name.partition(".")[0] == "libero"]

    for name in ours():
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.syspath_prepend(tmp_path / "site")
    monkeypatch.setattr("sys.stdin", io.StringIO())
    monkeypatch.setattr("importlib.metadata.version", lambda name: "3.3.0")
    yield root
    for name in ours():
        del sys.modules[name]
