"""Hub ids, through the real client and a small hub on this machine."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

import pytest

from thinkworld_episodes import inspect_source, open_source

COMMIT = "c" * 40


@pytest.fixture
def no_hub():
    """Replaces the fixture that refuses every request."""


@pytest.fixture
def hub(make, tmp_path, monkeypatch):
    """Serves one dataset. `extra` lists more files by size, and paths with `refused` in them get a 429."""
    remote = make.lerobot(tmp_path / "remote")
    files = {p.relative_to(remote).as_posix(): p.read_bytes() for p in remote.rglob("*.*") if p.is_file()}
    state = SimpleNamespace(requests=[], extra={}, refused=None)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path = unquote(urlsplit(self.path).path)
            state.requests.append(path)
            status, headers, content = 200, {"X-Repo-Commit": COMMIT}, b"{}"
            if state.refused and state.refused in path:
                status = 429
            elif "/tree/" in path:
                sizes = {name: len(content) for name, content in files.items()} | state.extra
                entries = [{"type": "file", "path": name, "size": n, "oid": "0"} for name, n in sizes.items()]
                content = json.dumps(entries).encode()
            elif path.startswith("/api/"):
                siblings = [{"rfilename": name} for name in files]
                content = json.dumps({"id": "lab/cups", "sha": COMMIT, "siblings": siblings}).encode()
            elif (name := path.split("/", 6)[-1]) in files:
                content = files[name]
                headers["ETag"] = hashlib.sha1(content).hexdigest()
            else:
                status, headers["X-Error-Code"] = 404, "EntryNotFound"
            self.send_response(status)
            for header in (headers | {"Content-Length": len(content)}).items():
                self.send_header(*header)
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(content)

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        constants = {"ENDPOINT": address, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_OFFLINE": False}
        constants |= {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_DISABLE_TELEMETRY": True}
        for name, value in (constants | {"HF_HUB_DISABLE_IMPLICIT_TOKEN": True}).items():
            monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
        monkeypatch.setenv("HF_LEROBOT_HOME", str(tmp_path / "lerobot"))
        yield state
        server.shutdown()


def downloaded(tmp_path):
    return sorted(
        path.name for path in (tmp_path / "hub").glob("*/snapshots/**/*.*") if ".partial" not in path.name
    )


def test_a_hub_id(make, hub, tmp_path):
    source = open_source("lab/cups@v3.0")
    assert (source.name, hub.requests[0]) == ("lab/cups", "/api/datasets/lab/cups/revision/v3.0")
    make.check_lerobot(source)
    make.lerobot(tmp_path / "lerobot/lab/cups", lengths=[12])
    assert open_source("lab/cups").episodes == 1


@pytest.mark.parametrize(
    ("files", "size", "missing"),
    [(200, 4 * 10**9, "800.0 GB"), (1500, 1, "1,506 files"), (9000, 10**6, "At least 3.0 GB in 3,000 files")],
)
def test_a_large_dataset_is_inspected_in_a_few_requests(hub, tmp_path, files, size, missing):
    hub.extra = {f"meta/episodes/more/{number}.parquet": size for number in range(files)}
    report = inspect_source("lab/cups")
    assert (report.episodes, report.frames, report.cameras) == (3, 75, ["top", "wrist"])
    assert report.problems[0].startswith(f"{missing} of lab/cups are not on this machine")
    assert downloaded(tmp_path) == ["info.json"]
    assert len(hub.requests) <= 5


@pytest.mark.parametrize("refused", ["/api/", "/tree/"])
def test_a_429_never_starts_a_download_but_a_cached_copy_serves(hub, tmp_path, monkeypatch, refused):
    monkeypatch.setattr("time.sleep", lambda _: None)  # The client waits, and tries a listing again.
    hub.refused = refused
    with pytest.raises(OSError, match=r"429.*wait a few minutes"):
        inspect_source("lab/cups")
    assert not any("/resolve/" in request for request in hub.requests)
    hub.refused = None
    assert inspect_source("lab/cups").usable_episodes == 3
    hub.refused = refused
    assert inspect_source("lab/cups").usable_episodes == 3
