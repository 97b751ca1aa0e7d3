import io
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch

import ckptmgr
from ckptmgr import CheckpointError, CheckpointManager, DamagedError, NotFoundError, StorageError
from tests.formats.writers import save_shards
from tests.helpers import files_in

pytestmark = pytest.mark.server


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        status, headers, body = self.server.pages.get(self.path, (404, {}, b""))
        if "ETag" in headers and self.headers["If-None-Match"] == headers["ETag"]:
            status, body = 304, b""
        self.server.seen.append((status, self.headers["Authorization"]))
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def web(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.pages, server.seen = {}, []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def page(value, **headers):
    torch.save(value, file := io.BytesIO())
    return 200, {name.replace("_", "-"): text for name, text in headers.items()}, file.getvalue()


def copies(tmp_path):
    return [path for path in tmp_path.glob("cache/ckptmgr/*") if path.suffix != ".json"]


@pytest.mark.parametrize("validator", ["ETag", "Last_Modified"])
def test_the_cache_serves_until_the_validator_changes(tmp_path, web, validator):
    for value, version, expected in ((1, "one", 1), (2, "one", 1), (3, "two", 3)):
        web.pages["/a.pth"] = page(value, **{validator: version})
        assert ckptmgr.load(f"{web.url}/a.pth") == expected
    assert web.seen[1][0] == (304 if validator == "ETag" else 200)
    assert len(copies(tmp_path)) == 1


def test_without_a_validator_nothing_is_reused(web):
    for value in (1, 2):
        web.pages["/a.pth"] = page(value)
        assert ckptmgr.load(f"{web.url}/a.pth") == value


def test_the_whole_url_is_the_key(web):
    paths = ["/x/a.pth", "/y/a.pth", "/x/a.pth?v=1/2", "/x/a.pth?v=2/"]
    web.pages = {path: page(path, ETag="same") for path in paths}
    assert [ckptmgr.load(web.url + path) for path in paths * 2] == paths * 2


def test_a_redirect_is_followed_each_time_and_gets_no_credentials(web):
    web.pages = {"/1": page(1, ETag="same"), "/2": page(2, ETag="same")}
    logins = {
        1: (web.url.replace("//", "//me:pw@"), None, "Basic bWU6cHc="),
        2: (web.url, {"headers": {"Authorization": "Bearer x"}}, "Bearer x"),
    }
    for value, (url, options, header) in logins.items():
        web.pages["/latest"], web.seen = (302, {"Location": f"/{value}"}, b""), []
        assert ckptmgr.load(f"{url}/latest", storage_options=options) == value
        assert web.seen == [(302, header), (200, None)]
    web.pages["/latest"] = (302, {"Location": "/1"}, b"")
    assert ckptmgr.load(f"{web.url}/latest") == 1


def test_failures_say_what_happened_and_leave_nothing_in_the_cache(tmp_path, web):
    body = page(1)[2]
    web.pages = {
        "/half": (200, {"Content-Length": len(body), "ETag": "x"}, body[:100]),
        "/login": (200, {"ETag": "x"}, b"<html>Sign in</html>"),
        "/denied?token=hunter2": (403, {}, b""),
    }
    for path, kind, message in [
        ("/half", StorageError, "download was cut short at 100 of"),
        ("/login", DamagedError, "/login is damaged: it is an HTML"),
        ("/denied?token=hunter2", StorageError, r"token=\*\*\* .*403"),
        ("/absent", NotFoundError, "does not exist"),
        ("/folder/", CheckpointError, "Give the URL of a file"),
    ]:
        with pytest.raises(kind, match=message):
            ckptmgr.load(web.url + path)
    assert copies(tmp_path) == []
    with pytest.raises(CheckpointError, match="only reads files"):
        ckptmgr.save(1, f"{web.url}/a")


def test_shards_are_found_beside_their_index(tmp_path, web):
    save_shards({"a": torch.ones(1), "b": torch.zeros(1)}, tmp_path / "m")
    web.pages = {f"/m/{name}": (200, {}, data) for name, data in files_in(tmp_path / "m").items()}
    tensors, _ = ckptmgr.load_safetensors(f"{web.url}/m/model.safetensors.index.json")
    assert tensors == {"a": 1, "b": 0}


def test_a_requeue_does_not_need_the_server(tmp_path, web):
    web.pages["/a"] = page({"epoch": 3, "box": {"n": 1}})
    for start in (4, 5):
        manager = CheckpointManager(tmp_path / "run", state={"box": {}})
        assert manager.resume(f"{web.url}/a") == start
        manager.save(start)
    assert len(web.seen) == 1
