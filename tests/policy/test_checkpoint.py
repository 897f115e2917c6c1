import json
import pickle
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from huggingface_hub.utils import filter_repo_objects
from safetensors.torch import save_file

from motion_tokenizer import MotionTokenizer
from thinkworld_policy import Policy, load_model, save_model
from thinkworld_policy.checkpoint.folders import own_files


@pytest.fixture(scope="module")
def saved(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run") / "checkpoint"
    save_model(model, folder)
    return folder


def test_a_checkpoint_is_plain_data_and_reloads_exactly(model, saved, make_sample):
    assert {path.suffix for path in saved.rglob("*") if path.is_file()} <= {".json", ".safetensors", ".md"}
    loaded = load_model(saved)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), atol=0, rtol=0)
    assert loaded.manifest == model.manifest
    ours, theirs = (m.processor.example(make_sample(), 0) for m in (model, loaded))
    assert (ours.prompt.ids.tolist(), ours.turn) == (theirs.prompt.ids.tolist(), theirs.turn)


def test_a_policy_needs_no_future_head(model, saved, tmp_path, make_sample):
    shutil.copytree(saved, tmp_path / "checkpoint", ignore=shutil.ignore_patterns("future_head"))
    observation = make_sample().observation
    actions = Policy.from_pretrained(tmp_path).infer(observation)
    np.testing.assert_allclose(actions, Policy(model).infer(observation), rtol=0.02, atol=0.02)


def test_saving_imports_no_deepspeed_and_prints_nothing(model, tmp_path, monkeypatch, capfd):
    monkeypatch.setitem(sys.modules, "deepspeed", None)  # Importing it would raise.
    monkeypatch.setattr("accelerate.utils.other.is_deepspeed_available", lambda: True)
    save_model(model, tmp_path / "checkpoint")
    assert capfd.readouterr() == ("", "")
    assert json.loads((tmp_path / "checkpoint/config.json").read_text()) == {"type": "thinkworld"}


def test_saving_never_overwrites(model, saved):
    with pytest.raises(FileExistsError, match="not empty"):
        save_model(model, saved)


@pytest.fixture
def copy(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "copy")


def test_a_users_own_config_is_not_the_checkpoints(copy):
    assert "config.json" in own_files(copy)
    (copy / "config.json").write_text('{"password": "mine"}')
    assert "config.json" not in own_files(copy)


def test_whoever_may_read_the_folder_may_read_every_file(saved):
    assert len({path.stat().st_mode for path in saved.rglob("*") if path.is_file()}) == 1


def test_sizes_load_without_weights(model, copy):
    for path in copy.glob("*/*.safetensors"):
        path.unlink()
    hollow = load_model(copy, weights=False)
    assert {name: (weight.shape, True) for name, weight in model.named_parameters()} == {
        name: (weight.shape, weight.is_meta) for name, weight in hollow.named_parameters()
    }


DAMAGE = {
    "cut short": lambda path: path.write_bytes(path.read_bytes()[:-40]),
    "empty": lambda path: path.write_bytes(b""),
    "missing": lambda path: path.unlink(),
    "a pickle": lambda path: path.write_bytes(pickle.dumps({"weight": [0.0]})),
    "other JSON": lambda path: path.write_text('{"model_type": "bert", "version": 1}'),
    "other tensors": lambda path: save_file({"weight": torch.zeros(1)}, path),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_each_damaged_file_gets_one_line_that_names_it(saved, tmp_path, damage):
    names = [name for name in own_files(saved) if name != "config.json"]  # Only LeRobot reads that one.
    assert len(names) == 9
    for number, name in enumerate(names):
        copy = shutil.copytree(saved, tmp_path / str(number))
        DAMAGE[damage](copy / name)
        with pytest.raises((ValueError, OSError), match=rf"^[^\n]*{name.split('/')[0]}[^\n]*[:;] [^\n]+$"):
            load_model(copy)


@pytest.fixture(scope="module")
def other(make_model, tmp_path_factory):
    sizes = {"width": 16, "layers": 1, "heads": 2, "kv_heads": 2, "mlp_width": 8, "vision_width": 8}
    model = make_model(backbone=sizes, prompt={"history_frames": 1})
    save_model(model, folder := tmp_path_factory.mktemp("other") / "checkpoint")
    MotionTokenizer.default().save_pretrained(folder / "motion_tokenizer")
    return folder


@pytest.mark.parametrize(
    "part",
    ["tokenizer.json", "motion_tokenizer/*", "expert/*", "future_head/*", "backbone/*", "backbone/model.*"],
)
def test_a_part_of_another_model_is_refused(other, copy, part):
    for path in other.glob(part):
        shutil.copy(path, copy / path.relative_to(other))
    with pytest.raises(ValueError, match=r"not fit.*again"):
        load_model(copy)


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("thinkworld.json", '"version": 2', '"version": 3', r"version 3.*upgrade ThinkWorld\.$"),
        ("expert/config.json", '"version": ', '"version": 9', r"version 9.*upgrade [\w-]+$"),
        ("thinkworld.json", '"grip"\n', '"grip", "more"\n', "channels and the statistics of arm"),
        ("thinkworld.json", '"max_tokens"', '"max_token"', "max_token"),
        (
            "backbone/config.json",
            '"num_hidden_layers": 2',
            '"num_hidden_layers": 1',
            "do not fit config.json",
        ),
    ],
)
def test_a_newer_or_edited_file_is_refused(copy, name, old, new, message):
    (copy / name).write_text((copy / name).read_text().replace(old, new))
    with pytest.raises(ValueError, match=message):
        load_model(copy)


@pytest.mark.parametrize(
    ("file", "given", "message"),
    [
        ("model/config.json", "model", "another library's model"),  # transformers and LeRobot alike.
        ("model.pt", "model.pt", "it is a file"),
        ("run/recipe.json", "run", "unfinished"),
        ("whole/thinkworld.json", "whole/expert", "a part of a checkpoint"),
        ("runs/one/recipe.json", "runs/other", "does not exist"),
    ],
)
def test_what_is_not_a_checkpoint_is_named(tmp_path, monkeypatch, file, given, message):
    monkeypatch.chdir(tmp_path)
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    Path(file).touch()
    with pytest.raises(FileNotFoundError, match=rf"holds no thinkworld\.json: .*{message}.*give"):
        Policy.from_pretrained(given)


def test_only_what_is_needed_is_fetched_from_the_hub(saved, tmp_path, monkeypatch):
    def download(name, allow_patterns, ignore_patterns):
        remote = saved if name == "lab/ours" else saved / "backbone"
        names = [path.relative_to(remote).as_posix() for path in remote.rglob("*.*")]
        for file in filter_repo_objects(
            names, allow_patterns=allow_patterns, ignore_patterns=ignore_patterns
        ):
            (tmp_path / name / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(remote / file, tmp_path / name / file)
        return tmp_path / name

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    with pytest.raises(FileNotFoundError, match=r"lab/foreign on the hub .* another library's"):
        Policy.from_pretrained("lab/foreign")
    load_model("lab/ours", weights=False)
    assert not list(tmp_path.rglob("*.safetensors"))
    Policy.from_pretrained("lab/ours")
    assert {path.parent.name for path in tmp_path.rglob("*.safetensors")} == {"backbone", "expert"}


@pytest.mark.parametrize("device", ["gpu", "cuda:99", "meta"])
def test_a_device_that_is_not_there_is_refused(saved, device):
    with pytest.raises(ValueError, match=rf"^torch cannot use the device {device} .*: use cpu.*$"):
        Policy.from_pretrained(saved, device=device)
