"""Follows docs/robot.md, for the tests here and in tests/lerobot-policy."""

import re
import shlex
from pathlib import Path

from typer.testing import CliRunner

from thinkworld_trainer.cli import app

PAGE = (Path(__file__).parents[2] / "docs" / "robot.md").read_text(encoding="utf-8")
SMOL, REHEARSAL = re.findall(r"```toml\n(.*?)```", PAGE, re.S)
*THINKWORLD, ROLLOUT = [
    shlex.split(line)[1:]
    for block in re.findall(r"```sh\n(.*?)```", PAGE, re.S)
    for line in block.replace("\\\n", "").splitlines()
]


def thinkworld(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def follow(samples):
    """Runs the page's `thinkworld` commands in the working directory, and gives what each printed."""
    Path("my_robot").symlink_to(samples / "lerobot_v21_g1_small")
    Path("rehearsal.toml").write_text(REHEARSAL)
    printed = [thinkworld(*THINKWORLD[0])]
    # What an SO-101 gets from its unit, a G1 gets from its URDF.
    embodiment = Path("my_robot.toml")
    urdf = samples / "urdf/g1/g1_body29_hand14.urdf"
    embodiment.write_text(embodiment.read_text().replace('# urdf = "robot.urdf"', f"urdf = '{urdf}'"))
    smaller = {"robot": "rehearsal.toml", "post_train.steps=6000": "post_train.steps=3"}
    for words in THINKWORLD[1:]:
        fewer = ["--max-chunks", 16] if words[0] == "eval" else []
        printed.append(thinkworld(*(smaller.get(word, word) for word in words), *fewer))
    return printed
