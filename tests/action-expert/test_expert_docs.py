import re
import runpy
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_the_readme_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for code in re.findall(r"```python\n(.*?)```", (ROOT / "libs/action-expert/README.md").read_text(), re.S):
        exec(code, names)
    assert names["chunk"].shape == (2, 15, 32)
    assert names["following"][:, :2].equal(names["chunk"][:, 7:9])


def test_the_example_learns_each_command():
    assert runpy.run_path(str(ROOT / "examples/expert_on_gpt2.py"))["main"]() < 0.1
