import json
import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

from motion_tokenizer import MotionTokenizer, cli, path_errors

ROOT = Path(__file__).parents[2]


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    """Runs the command in an empty folder, and gives its exit status or error line, and its output."""
    monkeypatch.chdir(tmp_path)

    def run(line):
        monkeypatch.setattr(sys, "argv", ["motion-tokenizer", *line.split()])
        with pytest.raises(SystemExit) as caught:
            cli.main()
        return caught.value.code, capsys.readouterr().out

    return run


def test_fit_saves_a_tokenizer_and_reports_its_true_figures(command, make_motion):
    windows = make_motion(20, 15, 6)
    np.save("a.npy", windows)
    status, output = command("fit a.npy --out saved --tolerance 0.002 --vocab-size 200 --fps 30 --json")
    tokenizer = MotionTokenizer.from_pretrained("saved")
    ids = tokenizer.encode(windows)
    metres, radians = path_errors(windows, tokenizer.decode(ids, steps=15, channels=6))
    [figures] = json.loads(output)
    assert (status, tokenizer.vocab_size, tokenizer.budget.tolerance) == (0, 200, 0.002)
    assert figures["tokens_per_second"] == pytest.approx(sum(map(len, ids)) / 10)
    assert figures["rms_mm"] == pytest.approx(1000 * np.sqrt(np.mean(metres**2)))
    assert figures["worst_degrees"] == pytest.approx(np.degrees(radians.max()))
    assert "tokens per second" in command("report a.npy --tokenizer saved")[1]


def test_poses_are_cut_into_windows_that_never_span_episodes(command):
    poses = np.tile([0, 0, 0, 0, 0, 0, 1.0], (23, 2, 1))
    poses[12:, :, 0] = 5
    np.savez("poses.npz", pose=poses, offsets=[0, 12, 20, 23], fps=5)
    [figures] = json.loads(command("report poses.npz --json")[1])
    assert (figures["windows"], figures["tokens_per_second"]) == (7 + 3, 0)


def test_a_recording_of_six_joints_is_reported_in_its_own_units(command):
    np.save("joints.npy", np.sin(np.arange(30)[:, None] / 9 + np.arange(6)))
    _, output = command(
        "fit joints.npy --out saved --values --tolerance 0.01 --vocab-size 128 --fps 10 --json"
    )
    [figures] = json.loads(output)
    assert figures["windows"] == 21
    assert 0 < figures["rms_error"] <= figures["worst_error"] <= 0.01


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("report missing.npy", "missing.npy is not a file"),
        ("report text.npy", "text.npy is not a whole"),
        ("report cut.npz", "cut.npz is not a whole"),
        ("report objects.npy", "objects.npy is not a whole"),
        ("report frames.npy", "pass --fps"),
        ("report frames.npy --fps 0", "frame rate"),
        ("report frames.npy --fps 30", "no window of 1 s"),
        ("report offsets.npz", "offsets do not split"),
        ("report nan.npy", "nan.npy.* NaN"),
        ("report rates.npz", "fps is .* store one number"),
        ("report empty.npy --fps 5", "0 channels"),
        ("report stepless.npy", "0 steps"),
        ("fit joints.npy --out saved", "--values"),
        ("fit joints.npy --out saved --values --wrist", "not both"),
        ("fit nan.npy --out saved", "nan.npy.* NaN"),
        ("fit frames.npy --fps 5 --vocab-size 100 --out frames.npy", "writable folder"),
        ("report frames.npy --fps 5 --tokenizer ./nowhere", "not a folder"),
    ],
)
def test_bad_input_gets_one_line(command, line, message):
    Path("text.npy").write_text("1,2,3")
    np.save("objects.npy", np.array([{}]))
    np.save("frames.npy", np.zeros((10, 6)))
    np.save("nan.npy", np.full((2, 5, 6), np.nan))
    np.savez("offsets.npz", deltas=np.zeros((10, 6)), offsets=[0, 20], fps=5)
    np.savez("rates.npz", deltas=np.zeros((10, 6)), fps=[5, 10])
    np.save("empty.npy", np.zeros((10, 0)))
    np.save("stepless.npy", np.zeros((10, 0, 6)))
    np.save("joints.npy", np.ones((2, 5, 6)))
    Path("cut.npz").write_bytes(Path("offsets.npz").read_bytes()[:300])
    status, _ = command(line)
    assert re.fullmatch(f"error: .*{message}.*", status)
    assert not Path("saved").exists()


def test_a_bug_keeps_its_traceback(command, monkeypatch):
    np.save("a.npy", np.zeros((2, 5, 6)))
    monkeypatch.setattr(MotionTokenizer, "encode", lambda *_: int("a bug"))
    with pytest.raises(ValueError, match="a bug"):
        command("report a.npy")


def test_poses_are_known_to_be_wrists(command):
    poses = np.tile([0, 0, 0, 0, 0, 0, 1.0], (6, 1, 1))
    poses[:, 0, 0] = 0.5 * np.arange(6)
    np.save("fast.npy", poses)
    assert command("fit fast.npy --fps 2 --out saved --vocab-size 90")[0] == 0
    budget = MotionTokenizer.from_pretrained("saved").budget
    assert (budget.kind, budget.value_tolerance) == ("wrist", None)


def test_the_readmes_code_runs(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    names = {}
    for code in re.findall(
        r"```python\n(.*?)```", (ROOT / "libs/motion-tokenizer/README.md").read_text(), re.S
    ):
        exec(code, names)
    assert path_errors(names["windows"], names["decoded"])[0].max() <= 0.003
    assert names["tokenizer"].is_valid(names["sampled"], steps=15, channels=6)


def test_the_example_teaches_a_language_model_its_motions():
    assert runpy.run_path(str(ROOT / "examples/tokenizer_language_model.py"))["main"]() <= 0.003
