import json
import shutil

import huggingface_hub
import pytest
import torch
from safetensors.torch import save_file

from action_expert import ActionExpert
from action_expert.molmoact2 import as_molmoact2


def assert_same(found, expected):
    assert found.config == expected.config
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), atol=0, rtol=0)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture
def sharded(export, weights):
    """Two shards hold the expert among other tensors. The third, the backbone's, is not there to be read."""
    folder = export()
    (folder / "model.safetensors").unlink()
    tensors = {f"model.action_expert.{name}": weight for name, weight in weights.items()}
    tensors["model.action_expert_depth_gate.weight"] = torch.zeros(1)
    tensors["model.action_expert.blocks.0.cross_attn.kv_proj.weight"] = torch.zeros(1)
    index = {name: f"part-{i % 2}.safetensors" for i, name in enumerate(tensors)}
    for shard in set(index.values()):
        save_file({name: tensors[name] for name in tensors if index[name] == shard}, folder / shard)
    index["model.transformer.wte.embedding"] = "backbone.safetensors"
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    return folder


def test_the_default_is_the_released_architecture(export_shapes):
    with torch.device("meta"):
        expert = ActionExpert()
    views = as_molmoact2(expert.state_dict(), expert.config)
    assert {name: view.shape for name, view in views.items()} == export_shapes(768, 36, 3072, 256, 1024)
    assert len(views) == 588
    assert sum(weight.numel() for weight in expert.parameters()) == 577_564_448


def test_lerobots_layout_and_its_pointer_to_the_export(expert, export, tmp_path):
    folder = export(prefix="model.model.action_expert.")
    assert_same(ActionExpert.from_molmoact2(folder), expert)
    saved = shutil.copytree(folder, tmp_path / "lerobot")
    (saved / "config.json").write_text(json.dumps({"type": "molmoact2", "checkpoint_path": str(folder)}))
    assert_same(ActionExpert.from_molmoact2(saved), expert)


def test_only_the_experts_shards_are_fetched_from_the_hub(expert, sharded, monkeypatch):
    fetched = set()
    monkeypatch.setattr(
        huggingface_hub, "hf_hub_download", lambda _, name: fetched.add(name) or sharded / name
    )
    assert_same(ActionExpert.from_molmoact2("owner/model"), expert)
    assert fetched == {path.name for path in sharded.iterdir()}


def test_an_unreachable_hub_model_gets_one_line(monkeypatch):
    def refuse(*_):
        raise huggingface_hub.errors.LocalEntryNotFoundError("many\nlines")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", refuse)
    with pytest.raises(OSError, match=r"^owner/model .* gated or private$"):
        ActionExpert.from_molmoact2("owner/model")


def test_an_index_cannot_name_files_outside_its_folder(sharded):
    edit_json(sharded / "model.safetensors.index.json", weight_map={"model.action_expert.x": "../other"})
    with pytest.raises(ValueError, match="beside it"):
        ActionExpert.from_molmoact2(sharded)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"causal_attn": True}, "causal_attn"),
        ({"rope": False}, "rope"),
        ({"num_layers": 2}, "unexpected tensor blocks.2"),
        ({"num_layers": 4}, "lacks blocks.3"),
        ({"num_heads": 3}, "multiple of 6"),
        ({"prefix": "model.transformer."}, "holds no action expert"),
    ],
)
def test_other_architectures_are_refused(export, changes, message):
    with pytest.raises(ValueError, match=message):
        ActionExpert.from_molmoact2(export(**changes))


def test_the_head_count_is_never_guessed(export):
    folder = export()
    edit_json(folder / "config.json", action_expert_config={"num_layers": 3})
    with pytest.raises(ValueError, match="num_heads"):
        ActionExpert.from_molmoact2(folder)


def test_round_trip(export, tmp_path):
    expert = ActionExpert.from_molmoact2(export(), layer_map=(2, 0, 1), draws=2)
    expert.save_pretrained(tmp_path / "saved")
    state = torch.get_rng_state()
    assert_same(ActionExpert.from_pretrained(tmp_path / "saved"), expert)
    assert torch.equal(torch.get_rng_state(), state)
    assert {path.name for path in (tmp_path / "saved").iterdir()} == {"config.json", "model.safetensors"}


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: edit_json(folder / "config.json", version=4), "upgrade"),
        (lambda folder: edit_json(folder / "config.json", format=None), "use from_molmoact2"),
        (lambda folder: edit_json(folder / "config.json", config={"depth": 1}), "bad depth"),
        (lambda folder: edit_json(folder / "config.json", config={"width": 16, "blocks": 3}), "implies"),
        (lambda folder: (folder / "config.json").write_text("{"), "not valid JSON"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"cut short"), "damaged"),
        (lambda folder: (folder / "model.safetensors").unlink(), "has no model.safetensors"),
        (shutil.rmtree, "not a folder"),
    ],
)
def test_a_bad_folder_gets_one_line(expert, tmp_path, damage, message):
    expert.save_pretrained(tmp_path / "saved")
    damage(tmp_path / "saved")
    with pytest.raises((ValueError, OSError), match=message) as refusal:
        ActionExpert.from_pretrained(tmp_path / "saved")
    assert "\n" not in str(refusal.value)


def test_saving_replaces_an_expert_but_no_other_model(expert, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    for _ in range(2):
        expert.save_pretrained("~/saved")
    assert_same(ActionExpert.from_pretrained("~/saved"), expert)
    (tmp_path / "saved/config.json").write_text('{"model_type": "gpt2"}')
    (tmp_path / "saved/model.safetensors").write_text("the backbone")
    with pytest.raises(FileExistsError, match="folder of its own"):
        expert.save_pretrained("~/saved")
    assert (tmp_path / "saved/model.safetensors").read_text() == "the backbone"
