"""Each command meets bad input with one line and a failing status, and leaves its files as they were."""

import errno
import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import huggingface_hub.constants
import pytest

from thinkworld_policy.serving.cli import main as serve
from thinkworld_trainer.cli import main

RELEASED = Path(__file__).parents[1] / "released" / "99bbcf8"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = shutil.copytree(RELEASED, tmp_path_factory.mktemp("bad") / "input")
    (folder / "finished").rename(folder / "run")
    os.truncate(shutil.copytree(folder / "run/checkpoint", folder / "cut") / "expert/model.safetensors", 900)
    info = json.loads((folder / "dataset/meta/info.json").read_text()) | {
        "total_episodes": 0,
        "total_frames": 0,
    }
    files = {"empty/meta/info.json": json.dumps(info), "act/config.json": '{"type": "act"}', "model.pt": ""}
    for name, text in (files | {"arm.toml": "camras = []"}).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture
def refusal(folder, monkeypatch, capsys):
    monkeypatch.chdir(folder)
    monkeypatch.delenv("THINKWORLD_TRACEBACK", raising=False)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(folder / "no-models"))
    monkeypatch.setattr("signal.signal", lambda *_: None)

    def run(command):
        words, before = shlex.split(command), contents(folder)
        monkeypatch.setattr(sys, "argv", ["thinkworld", *words])
        with pytest.raises(SystemExit) as stopped:
            serve(words[1:]) if words[0] == "serve" else main()
        assert stopped.value.code and contents(folder) == before
        said = capsys.readouterr().err + (stopped.value.code if isinstance(stopped.value.code, str) else "")
        (line,) = said.splitlines()
        assert line.startswith("Error: ")
        return line

    return run


@pytest.mark.parametrize("command", ["eval {} --env metaworld", "push {} lab/arm", "serve {}"])
@pytest.mark.parametrize(
    ("checkpoint", "message"),
    [
        ("absent", "does not exist, so give"),
        ("cut", "expert/model.safetensors is damaged"),
        ("act", "another library's model"),
        ("run/checkpoint/backbone", "a part of a checkpoint"),
        ("model.pt", "it is a file"),
    ],
)
def test_what_is_not_a_whole_checkpoint(refusal, command, checkpoint, message):
    assert message in refusal(command.format(checkpoint))


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("inspct dataset", "`thinkworld --help`"),
        ("inspect dataset --jsn", "`thinkworld inspect --help`"),
        ("inspect ''", "path is ''"),
        ("inspect empty", "lists no episodes"),
        ("inspect dataset --embodiment arm.toml", "the nearest is cameras"),
        ("inspect dataset --sheet act", "Cannot use act (Is a directory)"),
        ("train recipe.toml --data absent", "absent does not exist"),
        ("train recipe.toml --set sed=1", "did you mean seed"),
        ("train recipe.toml --data dataset --out model.pt", "use an --out that you can write to"),
        ("eval run", "Give either --data PATH"),
        ("eval run --env metaworld --out model.pt", "Cannot use model.pt"),
        ("serve run --prt 1", "`thinkworld-serve --help`"),
        ("serve run --token-file absent", "Cannot use absent"),
    ],
)
def test_mistakes(refusal, command, message):
    assert message in refusal(command)


@pytest.mark.parametrize(
    "command",
    [
        "demo",
        "inspect lab/set",
        "train finetune --dry-run --set init=lab/arm",
        "train paper --dry-run",
        "eval lab/arm --env metaworld",
        "serve lab/arm",
    ],
)
def test_no_network(refusal, command):
    assert "the network" in refusal(command)


@pytest.mark.parametrize("command", ["demo --smoke --out new", "eval run --env metaworld --out new"])
def test_a_read_only_folder(refusal, monkeypatch, command):
    mkdir = os.mkdir

    def refuse(path, *mode):
        if Path(path).name == "new":
            raise PermissionError(errno.EACCES, "Permission denied", str(path))
        mkdir(path, *mode)

    monkeypatch.setattr(os, "mkdir", refuse)
    assert "new (Permission denied): " in refusal(command)


def test_a_wrong_path_does_not_wait_for_torch(tmp_path):
    code = """
import contextlib, sys
from thinkworld_policy.serving.cli import main as serve
from thinkworld_trainer.cli import main
for command, *sys.argv[1:] in (
    (serve, "absent"), (main, "eval", "absent", "--env", "libero"), (main, "push", "absent", "a/b"),
    (main, "train", "tiny", "--data", "absent"),
):
    with contextlib.suppress(SystemExit):
        command()
print("torch" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True).strip() == "False"


def test_a_bug_keeps_its_traceback(folder, monkeypatch):
    monkeypatch.setattr("thinkworld_episodes.inspect_source", lambda _: int("a bug"))
    monkeypatch.setattr(sys, "argv", ["thinkworld", "inspect", str(folder / "dataset")])
    with pytest.raises(ValueError, match="a bug"):
        main()
