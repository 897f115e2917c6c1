import copy
import json
import re
import runpy
import socket
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from torch.nn import functional as F

from future_imagination import (
    CachedTarget,
    DinoTarget,
    FutureHead,
    ImaginationConfig,
    InputError,
    TargetConfig,
)

ROOT = Path(__file__).parents[2]
SMALL = ImaginationConfig(queries=3, input_width=10, width=8, layers=2, heads=2, patches=4, feature_width=6)
VIT = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 8}
DINOV2 = VIT | {"model_type": "dinov2"}
DINOV3 = VIT | {"model_type": "dinov3_vit", "num_register_tokens": 4, "intermediate_size": 32}


def tiny_target(fields=DINOV3):
    return DinoTarget(TargetConfig(image_size=16, random_init=fields))


def frames(*shape):
    return torch.randint(0, 256, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


def test_the_default_head_and_target_have_the_papers_sizes():
    with torch.device("meta"):
        head = FutureHead()
    assert (head.queries.shape, len(head.layers)) == ((64, 2048), 6)
    assert (head.config.patches, head.config.feature_width) == TargetConfig().shape() == (196, 1280)


def test_every_patch_reads_every_query_of_its_own_example():
    head, states = FutureHead(SMALL), torch.randn(2, 3, 10, requires_grad=True)
    imagined = head(states)
    assert imagined.shape == (2, 4, 6)
    assert not torch.allclose(imagined[0, 0], imagined[0, 1])
    (gradient,) = torch.autograd.grad(imagined[0, 2].sum(), states)
    assert gradient[0].any(dim=1).all() and not gradient[1].any()
    torch.testing.assert_close(head.eval()(states), imagined)
    assert head(states.bfloat16()).dtype == torch.float32
    with pytest.raises(ValueError, match="queries' positions"):
        head(torch.randn(2, 7, 10))


@pytest.mark.parametrize(("fields", "leading"), [(DINOV2, 1), (DINOV3, 5)])
def test_target_is_the_models_patch_tokens_of_the_whole_frame(fields, leading):
    target, images = tiny_target(fields), frames(2, 3, 20, 36)
    pixels = F.interpolate(images / 255, (16, 16), mode="bilinear", antialias=True).permute(0, 2, 3, 1)
    pixels = (pixels - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225])
    expected = target.model(pixels.permute(0, 3, 1, 2)).last_hidden_state[:, leading:]
    torch.testing.assert_close(target(images), expected)
    assert target.config.shape() == (target.patches, target.feature_width) == (4, 16)


def test_target_stays_frozen_inside_a_training_parent():
    target, images = tiny_target(), frames(2, 3, 16, 16)
    expected = target(images)
    torch.nn.Sequential(target).train()
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(target(images), expected)
    assert not any(weight.requires_grad for weight in target.model.parameters())


def host_of(target):
    return torch.nn.ModuleDict({"act": torch.nn.Linear(2, 2), "target": target})


def test_a_host_moves_the_target_but_neither_trains_nor_saves_it():
    host, images = host_of(tiny_target()), frames(1, 3, 16, 16)
    expected = host.target(images)
    assert list(host.state_dict()) == list(dict(host.named_parameters())) == ["act.weight", "act.bias"]
    host.requires_grad_().train().to_empty(device="cpu")
    assert torch.equal(host.target(images), expected)
    assert not any(weight.requires_grad for weight in host.target.model.parameters())
    moved = copy.deepcopy(host).to("meta", torch.bfloat16)
    assert (moved.target.model.device.type, moved.target.model.dtype) == ("meta", torch.bfloat16)
    assert (host.target.model.device.type, host.target.model.dtype) == ("cpu", torch.float32)


def test_a_hosts_checkpoint_that_holds_the_target_still_loads():
    old, images = tiny_target(), frames(1, 3, 16, 16)
    torch.nn.init.normal_(old.model.embeddings.cls_token)
    saved = host_of(torch.nn.ModuleDict({"model": old.model})).state_dict()
    host = host_of(tiny_target())
    host.load_state_dict(saved)
    assert torch.equal(host.target(images), old(images))
    assert any(name.startswith("target.model.") for name in saved)
    host.load_state_dict(host.state_dict())


def test_lerobots_float_images_give_the_same_features():
    target, images = tiny_target(), frames(2, 3, 20, 36)
    assert torch.equal(target(images / 255), target(images))
    assert torch.equal(target([images[0].double() / 255, images[1]]), target(list(images)))
    torch.testing.assert_close(target((images / 255).half()), target(images), atol=0.01, rtol=0)


@pytest.mark.parametrize(("gain", "offset"), [(255, 0), (2, -1), (4.4, -2), (1, torch.nan)])
def test_floats_in_another_range_are_refused(gain, offset):
    with pytest.raises(InputError, match="from 0 to 1"):
        tiny_target()(frames(1, 3, 16, 16) / 255 * gain + offset)


def test_the_cache_encodes_a_frame_once_until_it_is_full():
    config = TargetConfig(image_size=16, random_init=DINOV3)
    cached, images, seen = CachedTarget(config, megabytes=2 * 4 * 16 * 4 / 2**20), frames(4, 3, 16, 16), []
    assert cached([]).shape == (0, 4, 16) and "encoder" not in vars(cached)
    cached.encoder.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs[0]))
    batch = [SimpleNamespace(pixels=x, id=key) for x, key in zip(images, (None, "a", "b", "c"), strict=True)]
    first = cached(batch)
    torch.testing.assert_close(first, DinoTarget(config)(images))
    seen.clear()
    assert torch.equal(cached(batch[::-1]), first.flip(0))
    # There is room for two. The frame with no id and the one that came too late are encoded again.
    assert [any(image.equal(other) for other in seen) for image in images] == [True, False, False, True]


def test_a_cached_model_loads_without_asking_the_hub(tmp_path, monkeypatch):
    original, images = tiny_target(DINOV2), frames(1, 3, 16, 16)
    repository = tmp_path / "models--lab--dino"
    original.model.save_pretrained(repository / "snapshots" / ("a" * 40))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("a" * 40)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: pytest.fail("the network was used"))
    target = DinoTarget(TargetConfig(model="lab/dino", image_size=16))
    assert torch.equal(target(images), original(images))
    target.save_pretrained(tmp_path / "saved")
    assert "snapshots" not in (tmp_path / "saved/config.json").read_text()


def test_random_weights_are_fixed_and_leave_the_global_generator_alone():
    first = tiny_target()
    torch.manual_seed(123)
    state = torch.get_rng_state()
    torch.testing.assert_close(tiny_target().model.state_dict(), first.model.state_dict(), atol=0, rtol=0)
    assert torch.equal(torch.get_rng_state(), state)


def test_mixed_sizes_no_images_and_bf16():
    target, images = tiny_target(), [frames(3, 16, 16), frames(3, 30, 9)]
    expected = torch.cat([target(image[None]) for image in images])
    torch.testing.assert_close(target(images), expected)
    assert target([]).shape == (0, 4, 16)
    torch.testing.assert_close(target.bfloat16()(images), expected, atol=0.1, rtol=0)


def test_a_batch_of_large_frames_gives_each_frames_own_features():
    target, images = tiny_target(), frames(5, 3, 900, 1200)
    torch.testing.assert_close(target(images), target(list(images)))


@pytest.mark.parametrize(
    "images",
    [
        frames(1, 3, 16, 16).long(),
        frames(1, 16, 16, 3) / 255,
        frames(1, 16, 16, 3),
        frames(3, 16, 16),
        frames(1, 3, 0, 16),
        frames(1, 3, 16, 16).numpy(),
        [Image.new("RGB", (16, 16))],
    ],
)
def test_frames_in_another_form_are_refused(images):
    with pytest.raises(ValueError, match="uint8 RGB"):
        tiny_target()(images)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (VIT, "model_type None"),
        (VIT | {"model_type": "vit"}, "use one of"),
        (DINOV2 | {"hiden_size": 8}, "no setting hiden_size"),
        (DINOV2 | {"patch_size": 14}, "multiple of 14"),
    ],
)
def test_bad_targets_are_refused(fields, message):
    with pytest.raises(ValueError, match=message):
        tiny_target(fields)


def test_a_published_folder_loads_and_is_never_completed_with_random_weights(tmp_path):
    original, images = tiny_target(DINOV2), frames(1, 3, 16, 16)
    original.model.save_pretrained(tmp_path)
    config = TargetConfig(model=str(tmp_path), image_size=16)
    assert torch.equal(DinoTarget(config)(images), original(images))
    weights = load_file(tmp_path / "model.safetensors")
    save_file(
        {k: v.clone() for k, v in weights.items() if k != "layernorm.bias"}, tmp_path / "model.safetensors"
    )
    with pytest.raises(ValueError, match="lacks the weight"):
        DinoTarget(config)
    (tmp_path / "model.safetensors").unlink()
    assert config.shape() == (4, 16)
    with pytest.raises(OSError, match="needs a whole"):
        DinoTarget(config)


def test_a_gated_model_gets_one_line(monkeypatch):
    def refuse(*_):
        raise OSError("You are trying to access a gated repo.\nMany more lines.")

    monkeypatch.setattr(transformers.PreTrainedConfig, "get_config_dict", refuse)
    with pytest.raises(OSError, match=r"^cannot fetch facebook/dinov3.*hf auth login.*small$"):
        DinoTarget()


@pytest.mark.parametrize(
    ("build", "inputs"),
    [
        (lambda: FutureHead(SMALL), torch.ones(1, 3, 10).cumsum(2)),
        (lambda: tiny_target(DINOV2), frames(1, 3, 16, 16)),
        (tiny_target, frames(1, 3, 16, 16)),
    ],
)
def test_round_trip(build, inputs, tmp_path):
    module = build().eval()
    for weight in getattr(module, "model", module).parameters():
        torch.nn.init.normal_(weight)
    module.save_pretrained(tmp_path)
    loaded = type(module).from_pretrained(tmp_path)
    assert loaded.config == module.config
    assert torch.equal(loaded(inputs), module(inputs))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": 2}, "upgrade"),
        ({"format": "dino-target"}, "describes a dino-target"),
        ({"config": {"depth": 1}}, "depth"),
        ({"config": SMALL.model_dump() | {"layers": 3}}, "does not fit"),
    ],
)
def test_a_foreign_config_gets_one_line(tmp_path, changes, message):
    FutureHead(SMALL).save_pretrained(tmp_path)
    path = tmp_path / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(ValueError, match=rf"^.*{message}.*$"):
        FutureHead.from_pretrained(tmp_path)


def test_missing_and_truncated_files_get_one_line(tmp_path):
    for folder in (tmp_path, tmp_path / "absent"):
        with pytest.raises(OSError, match=r"^.*no config\.json.*$"):
            FutureHead.from_pretrained(folder)
    FutureHead(SMALL).save_pretrained(tmp_path)
    path = tmp_path / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-8])
    with pytest.raises(ValueError, match="damaged"):
        FutureHead.from_pretrained(tmp_path)


def test_saving_replaces_its_own_kind_but_no_other_model(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    head, target = FutureHead(SMALL), tiny_target()
    target.model.save_pretrained(tmp_path / "dino")
    for _ in range(2):
        head.save_pretrained("~/head")
    for module, name in ((target, "head"), (head, "dino")):
        before = (tmp_path / name / "model.safetensors").read_bytes()
        with pytest.raises(FileExistsError, match="folder of its own"):
            module.save_pretrained(f"~/{name}")
        assert (tmp_path / name / "model.safetensors").read_bytes() == before
    assert FutureHead.from_pretrained("~/head").config == SMALL


def test_a_hub_id_loads_or_gets_one_line(tmp_path, monkeypatch):
    FutureHead(SMALL).save_pretrained(tmp_path)

    def download(repository, name):
        if repository != "owner/head":
            raise huggingface_hub.errors.LocalEntryNotFoundError("many\nlines")
        return tmp_path / name

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert FutureHead.from_pretrained("owner/head").config == SMALL
    with pytest.raises(OSError, match=r"^owner/other .* gated or private$"):
        FutureHead.from_pretrained("owner/other")


def test_the_readme_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    readme, names = (ROOT / "libs/future-imagination/README.md").read_text(), {}
    for code in re.findall(r"```python\n(.*?)```", readme, re.S):
        exec(code, names)
    assert names["head"].queries.grad.any()


def test_the_example_imagines_better_than_its_baselines():
    results = runpy.run_path(str(ROOT / "examples/imagination_cnn_policy.py"))["main"]()
    assert results["action error"] < 0.2
    assert results["imagined"] > max(results["shuffled"], results["no change"]) + 0.2
