"""`thinkworld eval`: which evaluation its options choose. Also the example in the README."""

import json
import re
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

from thinkworld_episodes import InputError
from thinkworld_evaluation.commands import evaluate


def invoke(*arguments):
    app = typer.Typer()
    app.command()(evaluate)
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def test_data_prints_json_alone_and_agrees_with_the_runs_results(bench, concluded, tmp_path):
    done = invoke(
        concluded.path, "--data", bench.folder / "robot", "--json", "--out", tmp_path / "plots.html"
    )
    assert json.loads(done.stdout) == concluded.read("results")["open_loop"]["arm"]
    assert "better than holding still?" in (tmp_path / "plots.html").read_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", "either --data PATH"),
        ("--data . --env metaworld", "either --data PATH"),
        ("--data . --videos 0", "--videos has no effect with --data"),
        ("--env metaworld --max-chunks 3", "--max-chunks has no effect with --env"),
        ("--env metaworld --fps 3", "--fps says how to read a dataset"),
        ("--data . --fps 0", "--fps is 0.0"),
        ("--data . --reader mine", "--reader is 'mine'.*module:Name"),
        ("--env metaworld", "not trained on Meta-World"),
    ],
)
def test_refusals(bench, options, message):
    with pytest.raises(InputError, match=message):
        invoke(bench.run.path, *options.split())


def test_the_readme_runs(bench, run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("runs").mkdir()
    Path("runs/mine").symlink_to(run.path)
    Path("my_robot").symlink_to(bench.folder / "robot")
    readme, names = Path(__file__).parents[2] / "libs/evaluation/README.md", {}
    exec(re.search(r"```python\n(.*?)```", readme.read_text(), re.S)[1], names)
    assert names["better_than_holding_still"] is False
    assert Path("evals/mine/actions.html").is_file()
    assert names["page"].samefile(run.report)
