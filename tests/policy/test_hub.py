"""huggingface_hub's real client against a hub in memory. No socket is opened."""

import base64
import json
import shutil

import huggingface_hub
import numpy as np
import pytest
from huggingface_hub.utils import _http, httpx
from typer.testing import CliRunner

from thinkworld_policy import Policy, save_model
from thinkworld_policy.hub import model_card, push_to_hub

REPO = "lab/arm"


class Hub:
    def __init__(self):
        self.files, self.private, self.commits, self.status = {}, None, 0, 200

    def __call__(self, request):
        path = request.url.path
        if self.status != 200:
            return httpx.Response(self.status, json={"error": "No."})
        return httpx.Response(200, json=self.answer(path, request.read()))

    def answer(self, path, body):
        url = f"{huggingface_hub.constants.ENDPOINT}/{REPO}"
        if path == "/api/repos/create":
            fields = json.loads(body)
            if self.private is None:
                self.private = fields.get("private", fields.get("visibility") == "private")
            return {"url": url}
        if path == f"/api/models/{REPO}":
            files = [{"rfilename": name} for name in self.files]
            return {"id": REPO, "private": self.private, "sha": "a" * 40, "siblings": files}
        if path.endswith("/preupload/main"):
            modes = {"uploadMode": "regular", "shouldIgnore": False}
            return {"files": [{"path": file["path"]} | modes for file in json.loads(body)["files"]]}
        if path.endswith("/commit/main"):
            self.commits += 1
            for line in map(json.loads, body.splitlines()):
                if line["key"] == "file":
                    self.files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
                elif line["key"] == "deletedFile":
                    del self.files[line["value"]["path"]]
            return {"commitUrl": f"{url}/commit/{'b' * 40}", "commitOid": "b" * 40}
        return {}


@pytest.fixture
def hub(monkeypatch):
    hub = Hub()
    monkeypatch.setenv("HF_TOKEN", "hf_made_up")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    huggingface_hub.set_client_factory(lambda: httpx.Client(transport=httpx.MockTransport(hub)))
    yield hub
    huggingface_hub.set_client_factory(_http.default_client_factory)


@pytest.fixture(scope="module")
def saved(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved") / "checkpoint"
    save_model(model, folder)
    return folder


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "run" / "checkpoint")


def test_what_is_pushed_is_private_whole_and_nothing_else(hub, folder, saved, tmp_path, make_sample):
    ours = {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}
    for stray in ("keys.json", ".env", "backbone/optimizer.pt", "../metrics.jsonl"):
        (folder / stray).write_text("private")
    assert push_to_hub(folder.parent, REPO).endswith(REPO)
    assert (hub.private, hub.commits, set(hub.files)) == (True, 1, ours | {"README.md"})

    for name, content in hub.files.items():
        (tmp_path / "back" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "back" / name).write_bytes(content)
    actions = [Policy.from_pretrained(f).infer(make_sample().observation) for f in (saved, tmp_path / "back")]
    np.testing.assert_array_equal(*actions)
    card = huggingface_hub.ModelCard(hub.files["README.md"].decode())
    assert card.data.pipeline_tag == "robotics"
    assert "| Actions | shoulder, grip |" in card.text and f'from_pretrained("{REPO}")' in card.text
    assert str(tmp_path) not in card.text


def test_a_second_push_removes_stale_weights_and_keeps_the_owners_files(hub, folder):
    hub.files = dict.fromkeys(["thinkworld.json", "backbone/model-1-of-2.safetensors", "LICENSE"], b"old")
    (folder / "README.md").write_text("Mine.")
    push_to_hub(folder, REPO)
    assert "backbone/model-1-of-2.safetensors" not in hub.files
    assert (hub.files["LICENSE"], hub.files["README.md"]) == (b"old", b"Mine.")


def test_nothing_is_uploaded_to_a_public_or_foreign_repository_by_mistake(hub, folder):
    hub.private = False
    with pytest.raises(ValueError, match="is public"):
        push_to_hub(folder, REPO)
    hub.files = {"model.safetensors": b"another model"}
    with pytest.raises(ValueError, match="something other"):
        push_to_hub(folder, REPO, private=False)
    assert hub.commits == 0


def test_bad_input_is_refused_before_a_repository_is_made(hub, folder):
    with pytest.raises(ValueError, match="owner/name"):
        push_to_hub(folder, "arm")
    with pytest.raises(FileNotFoundError):
        push_to_hub("no-such/run", REPO)
    weights = folder / "expert/model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1])
    with pytest.raises(ValueError, match="damaged"):
        push_to_hub(folder, REPO)
    weights.unlink()
    with pytest.raises(ValueError, match="has no expert"):
        push_to_hub(folder, REPO)
    assert hub.private is None


def test_a_refusal_by_the_hub_is_one_line(hub, folder):
    hub.status = 401
    with pytest.raises(OSError, match=r"^Cannot push .*401.*hf auth login.*$"):
        push_to_hub(folder, REPO)


def test_names_stay_text_in_the_card(model, arm):
    body = arm.model_copy(update={"setup": "a | b\n# <img src=x> [c](d)"})
    card = model_card(model.manifest.model_copy(update={"embodiments": {"arm": body}}), REPO)
    assert r"| Setup | a \| b \# \<img src=x\> \[c\](d) |" in card
    assert "untrained" in model_card(model.manifest.model_copy(update={"acts_for": ()}), REPO)


def test_the_command_pushes(hub, folder):
    app = pytest.importorskip("thinkworld_trainer.cli").app
    result = CliRunner().invoke(app, ["push", str(folder), REPO, "--public"])
    assert (result.exit_code, hub.private, hub.commits) == (0, False, 1)


@pytest.mark.parametrize("setting", ["backbone", "expert_weights"])
def test_a_hub_out_of_reach_is_refused_after_one_try(hub, make_model, setting, monkeypatch):
    tries = []

    def refuse(_, request):
        tries.append(request.url.path)
        raise httpx.ConnectError("No route.")

    monkeypatch.setattr(Hub, "__call__", refuse)
    with pytest.raises(
        OSError, match=r"^lab/absent is not a folder, and the hub is out of reach .*network.*$"
    ):
        make_model(**{setting: "lab/absent"})
    assert sum("lab/absent" in path for path in tries) == 1


def test_a_checkpoints_backbone_is_not_taken_for_a_published_one(saved, make_model):
    with pytest.raises(ValueError, match=r"has no tokenizer.*`init`"):
        make_model(backbone=str(saved / "backbone"))
