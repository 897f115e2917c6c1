import json
import shutil

import numpy as np
import pytest
import torch

from thinkworld_policy import Policy, load_model, save_model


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


def test_saving_never_overwrites(model, saved):
    with pytest.raises(FileExistsError, match="not empty"):
        save_model(model, saved)


@pytest.mark.parametrize(
    "name", ["thinkworld.json", "tokenizer.json", "backbone/model.safetensors", "expert/model.safetensors"]
)
def test_a_truncated_file_is_refused(saved, tmp_path, name):
    copy = shutil.copytree(saved, tmp_path / "copy")
    (copy / name).write_bytes((copy / name).read_bytes()[:-40])
    with pytest.raises(ValueError, match=r"damaged.*again"):
        Policy.from_pretrained(copy)


def test_foreign_and_newer_folders_are_refused(saved, tmp_path):
    with pytest.raises(FileNotFoundError, match=r"holds no thinkworld\.json"):
        Policy.from_pretrained(saved / "backbone")
    (tmp_path / "thinkworld.json").write_text(json.dumps({"version": 2}))
    with pytest.raises(ValueError, match=r"version 2.*upgrade"):
        Policy.from_pretrained(tmp_path)
