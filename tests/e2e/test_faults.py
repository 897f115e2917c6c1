"""The command under kills, signals and shortages. Each run is a fork, which saves it ten seconds of imports."""

import errno
import gc
import multiprocessing
import os
import random
import runpy
import shutil
import signal
import sys
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from thinkworld_evaluation import RunFolder
from thinkworld_trainer import cli, engine, train
from thinkworld_trainer import run as running
from thinkworld_trainer.engine import Stopped, loop

resource = pytest.importorskip("resource", reason="these faults are staged with fork and resource limits")
pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")

OFTEN = "machine.save_minutes=1e-9"
RUNS = {
    "lora": ("onward", "post_train.lora_rank=2", "machine.feature_cache_mb=1"),
    "muon": ("scratch", "optimizer.muon=true", "augmentation.images=true"),
    "short": ("onward", "vlm_sft.steps=0", "rl.steps=0", "post_train.steps=0"),
}


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("THINKWORLD_CACHE", str(tmp_path_factory.mktemp("cache")))
        workbench = runpy.run_path(str(Path(__file__).parents[1] / "trainer" / "workbench.py"))["Workbench"]
        yield workbench.build(tmp_path_factory.mktemp("bench"))


@pytest.fixture(scope="module")
def unbroken(bench):
    return cache(lambda run: bench.train(RUNS[run][0], bench.folder / run, *RUNS[run][1:]))


@pytest.fixture
def out(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def command(bench, out):
    """Runs `thinkworld train` after `prelude`, and gives its exit code and the last line that it printed."""

    def child(run, settings, prelude, pipe):
        os.setsid()
        sys.stderr = sys.stdout = os.fdopen(pipe, "w", buffering=1)
        sys.argv = ["thinkworld", "train", str(bench.folder / f"{RUNS[run][0]}.toml"), "--out", str(out)]
        sys.argv += [f"--set={setting}" for setting in (*RUNS[run][1:], *settings)]
        running.conclude_run = lambda *_, **__: None
        prelude()
        cli.main()

    def start(run, *settings, prelude=lambda: None):
        reading, writing = os.pipe()
        process = multiprocessing.get_context("fork").Process(
            target=child, args=(run, settings, prelude, writing)
        )
        gc.freeze()  # Or the collector would make the child copy every page.
        process.start()
        gc.unfreeze()
        os.close(writing)
        with os.fdopen(reading) as pipe:
            printed = pipe.read()
        process.join()
        assert "Traceback" not in printed, printed
        return process.exitcode, printed.strip().rpartition("\n")[2]

    return start


def at_step(count, action):
    """A patch that calls `action` with the model, ahead of the process's `count`-th step."""
    take_step, taken = loop.take_step, []

    def step(stage, *rest):
        taken.append(1)
        if len(taken) == count:
            action(stage.model)
        return take_step(stage, *rest)

    return mock.patch.object(loop, "take_step", step)


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def die_at_file_operation(folder, count):
    """Counts from the first step on, so that most runs get somewhere."""
    left = [count]

    def audit(event, details):
        if event in ("open", "os.rename", "os.remove", "os.rmdir", "os.mkdir") and not isinstance(
            details[0], int
        ):
            # `rmtree` names files relative to an open folder.
            left[0] -= str(details[0]).startswith(str(folder)) or event == "os.remove"
            if left[0] == 0:
                die()

    at_step(1, lambda _: sys.addaudithook(audit)).start()


def stop_after(bench, out, steps, *settings):
    with at_step(steps, lambda _: signal.raise_signal(signal.SIGTERM)), pytest.raises(Stopped):
        bench.train("onward", out, *RUNS["short"][1:], *settings)


def saved(out):
    return sorted(path.relative_to(out / "snapshots").as_posix() for path in out.glob("snapshots/*/*"))


@pytest.mark.parametrize("run", ["lora", "muon"])
def test_a_run_killed_again_and_again_ends_as_an_unbroken_one(bench, unbroken, command, out, run):
    expected, chance, resumed = unbroken(run), random.Random(run), set()
    for _ in range(60):
        # A snapshot takes about ten operations, and a stage's checkpoint about forty.
        ending = any(name.endswith(("rl/2", "/3")) for name in saved(out))
        count = chance.randint(1, 60 if ending else 24)
        code, _ = command(run, OFTEN, prelude=lambda count=count: die_at_file_operation(out, count))
        if code != -signal.SIGKILL:
            break
        resumed |= {name.split("/")[0] for name in saved(out) if "partial" not in name}
        assert len(saved(out)) <= 2
    assert code == 0 and resumed == {"vlm_sft", "action_sft", "rl", "post_train"}
    bench.assert_same_run(out, expected)
    assert not (out / "snapshots").exists() and not list(out.rglob("*.partial"))


@pytest.mark.parametrize(
    ("number", "workers"), [(signal.SIGTERM, 0), (signal.SIGTERM, 2), (signal.SIGINT, 2)]
)
def test_a_signal_to_the_whole_group_saves_first(bench, unbroken, command, out, number, workers):
    prelude = at_step(2, lambda _: os.killpg(0, number)).start
    code, line = command("short", f"machine.workers={workers}", prelude=prelude)
    assert (code, line) == (130, "Stopped and saved at action_sft step 2. Run the same command to go on.")
    assert saved(out) == ["action_sft/2"] and command("short")[0] == 0
    bench.assert_same_run(out, unbroken("short"))


def test_a_signal_while_a_stage_is_saved_lets_it_finish(bench, unbroken, command, out):
    save = running.save_model
    patch = mock.patch.object(
        running, "save_model", lambda *given: (os.killpg(0, signal.SIGTERM), save(*given))
    )
    assert command("short", prelude=patch.start)[0] == 130
    bench.assert_same_run(out, unbroken("short"))


def test_the_workers_of_a_killed_run_do_not_hold_its_folder(bench, out):
    # Like a loader worker, the child is forked while the folder is held and outlives the holder.
    fork = multiprocessing.get_context("fork")
    started, release = fork.Event(), fork.Event()

    def hold():
        with RunFolder(out).claim():
            fork.Process(target=lambda: (started.set(), release.wait(60))).start()
            started.wait(60)
            die()

    holder = fork.Process(target=hold)
    holder.start()
    holder.join()
    try:
        with RunFolder(out).claim():
            assert holder.exitcode == -signal.SIGKILL
    finally:
        release.set()


@pytest.mark.parametrize(
    ("step", "room"), [(3, 200), (3, 4000), (4, 20_000)], ids=["log", "snapshot", "checkpoint"]
)
def test_a_full_disk_leaves_the_last_snapshot(bench, unbroken, command, out, step, room):
    fill = at_step(step, lambda _: resource.setrlimit(resource.RLIMIT_FSIZE, (room, room)))

    code, line = command("short", OFTEN, prelude=fill.start)
    assert code == 1 and line.startswith("Error: Cannot ") and "File too large" in line
    assert saved(out) == [f"action_sft/{step - 1}"] and not (out / "checkpoint").exists()
    assert command("short")[0] == 0
    bench.assert_same_run(out, unbroken("short"))


@pytest.mark.parametrize("broken", ["loss", "largest weight"])
def test_numbers_that_are_not_finite_are_never_saved(bench, unbroken, out, broken):
    hooks = ExitStack()

    def poison(model):
        bias = model.expert.output.bias.data
        if broken == "loss":
            bias[0] = torch.nan
        else:
            hooks.enter_context(register_optimizer_step_post_hook(lambda *_: bias.fill_(torch.inf)))

    with (
        hooks,
        at_step(3, poison),
        pytest.raises(ValueError, match=f"The {broken} is not finite at action_sft step 3"),
    ):
        bench.train("onward", out, *RUNS["short"][1:], OFTEN)
    assert saved(out) == ["action_sft/2"]
    bench.assert_same_run(bench.train("onward", out, *RUNS["short"][1:]), unbroken("short"))


@pytest.mark.parametrize(
    "exhaust",
    [lambda _: torch.empty(2**60, dtype=torch.uint8), mock.Mock(side_effect=torch.OutOfMemoryError)],
)
def test_running_out_of_memory_names_the_micro_batch(command, exhaust):
    code, line = command("short", prelude=at_step(1, exhaust).start)
    assert code == 1 and line.startswith("Error: Out of memory") and "machine.micro_batch=4" in line


def test_a_killed_loader_worker_names_the_workers(command):
    def kill_workers(_):
        for worker in multiprocessing.active_children():
            worker.kill()
            worker.join()

    code, line = command(
        "short", "machine.workers=1", "action_sft.steps=50", prelude=at_step(1, kill_workers).start
    )
    assert code == 1 and "machine.workers" in line


def test_other_data_at_the_same_path_is_refused(bench, out, tmp_path):
    data = shutil.copytree(bench.folder / "robot", tmp_path / "data")
    stop_after(bench, out, 1, f"data.sources.0.path={data}")
    shutil.copytree(bench.folder / "video", data, dirs_exist_ok=True)
    with pytest.raises(ValueError, match="different data"):
        bench.train("onward", out, *RUNS["short"][1:], f"data.sources.0.path={data}")


def test_whatever_would_change_the_result_is_refused_and_the_run_is_kept(bench, unbroken, out, tmp_path):
    init = shutil.copytree(bench.trained, tmp_path / "init")
    settings = [*RUNS["short"][1:], f"init={init}"]
    stop_after(bench, out, 2, *settings)
    changes = {
        "action_sft.batch=6": r"different recipe \(action_sft.batch was 5, now 6\)",
        "machine.precision=bf16": 'precision was "fp32", now "bf16"',
    }
    for change, said in changes.items():
        with pytest.raises(ValueError, match=said):
            bench.train("onward", out, *settings, change)
    shutil.copytree(unbroken("short") / "checkpoint", init, dirs_exist_ok=True)
    with pytest.raises(ValueError, match=r"different init \(expert/"):
        bench.train("onward", out, *settings)
    shutil.copytree(bench.trained, init, dirs_exist_ok=True)
    bench.train("onward", out, *settings, "machine.activation_checkpointing=true", OFTEN)
    bench.assert_same_run(out, unbroken("short"))


def test_auto_precision_stays_what_it_was_on_other_hardware(bench, out, monkeypatch):
    monkeypatch.setattr(running, "has_bf16", lambda device: False)
    stop_after(bench, out, 1, "machine.precision=auto")
    monkeypatch.setattr(running, "has_bf16", lambda device: True)
    with mock.patch.object(loop, "take_step", wraps=loop.take_step) as step:
        bench.train("onward", out, *RUNS["short"][1:], "machine.precision=auto")
    assert [call.args[0].machine.bf16 for call in step.call_args_list] == [False] * 3


def test_a_second_process_is_refused(command, out):
    with RunFolder(out).claim():
        code, line = command("short")
    assert (code, line) == (1, f"Error: Another process is using {out}: wait for it, or use another --out.")
    assert [path.name for path in out.glob("[!.]*")] == []


def test_a_folder_that_cannot_be_written_gets_one_line(command, out):
    def as_an_ordinary_user():
        if os.getuid() == 0:
            claim = RunFolder.claim
            RunFolder.claim = lambda run: (os.seteuid(65534), claim(run))[1]

    out.mkdir(mode=0o555)
    code, line = command("short", prelude=as_an_ordinary_user)
    assert code == 1 and line.startswith(f"Error: Cannot write to {out} ({os.strerror(errno.EACCES)})")


def test_someone_elses_folder_is_left_alone(command, out):
    (out / "checkpoint").mkdir(parents=True)
    assert command("short") == (1, f"Error: {out} is not a run, yet holds checkpoint: use another --out.")


def test_a_damaged_snapshot_gets_one_line(bench, command, out):
    stop_after(bench, out, 1)
    os.truncate(out / "snapshots/action_sft/1/optimizer-0.safetensors", 100)
    code, line = command("short")
    assert code == 1 and "action_sft/1 is damaged" in line and "delete it" in line


@pytest.mark.parametrize("setting", ["model.target.model", "model.backbone", "model.expert_weights"])
def test_a_missing_model_is_refused_before_any_step(bench, out, tmp_path, setting):
    recipe = bench.recipe("scratch", "vlm_sft.steps=0")
    model, missing = recipe.model, tmp_path / "missing"
    change = {setting.split(".")[1]: str(missing)}
    if "target" in change:
        # Its config is there, as a gated model's may be. Only the last stage needs its weights.
        missing.mkdir()
        (missing / "config.json").write_text('{"model_type": "dinov2"}')
        change = {"target": model.target.model_copy(update={"model": str(missing), "random_init": None})}
    with pytest.raises((OSError, ValueError), match="missing") as raised:
        train(recipe.model_copy(update={"model": model.model_copy(update=change)}), out)
    assert "\n" not in str(raised.value) and not (out / "metrics.jsonl").exists()


def test_one_process_never_imports_deepspeed(command, tmp_path):
    def install_a_broken_one():
        for name, text in {
            "deepspeed/__init__.py": "1 / 0",
            "deepspeed-1.dist-info/METADATA": "Name: deepspeed",
        }.items():
            (tmp_path / name).parent.mkdir()
            (tmp_path / name).write_text(text)
        sys.path.insert(0, str(tmp_path))
        sys.modules.pop("deepspeed", None)

    assert command("short", prelude=install_a_broken_one)[0] == 0


def test_several_ranks_without_deepspeed_get_one_line(bench, monkeypatch):
    monkeypatch.setitem(sys.modules, "deepspeed", None)
    recipe = bench.recipe("onward")
    with pytest.raises(ValueError, match=r"needs DeepSpeed.*--extra distributed"):
        engine.uses_zero(recipe.optimizer, engine.Machine(recipe.machine, torch.device("cpu"), 0, 2))
