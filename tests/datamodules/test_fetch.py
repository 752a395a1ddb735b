import hashlib
from http.server import BaseHTTPRequestHandler

import pytest

from datamodules.errors import UserError
from datamodules.files.fetch import Remote, fetch
from datamodules.sources import shopping_queries


@pytest.fixture
def mirror(serve, shop, monkeypatch, tmp_path):
    """Serves the demo shop in the publishers' stead. `faults` spoil the next replies."""

    class Handler(BaseHTTPRequestHandler):
        asked, faults = [], []

        def do_GET(self):
            self.asked.append(self.path)
            body, fault = (shop / self.path[1:]).read_bytes(), self.faults.pop() if self.faults else None
            self.send_response(503 if fault == "down" else 200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write({"cut": body[:100], "altered": body[::-1]}.get(fault, body))

    monkeypatch.setenv("AISLEBENCH_MIRROR", serve(Handler))
    monkeypatch.setenv("AISLEBENCH_CACHE", str(tmp_path / "cache"))
    for name in ("EXAMPLES", "PRODUCTS"):
        remote = getattr(shopping_queries, name)
        checksum = hashlib.sha256((shop / remote.name).read_bytes()).hexdigest()
        monkeypatch.setattr(shopping_queries, name, Remote(remote.url, checksum))
    return Handler


@pytest.mark.parametrize(("task", "files"), [("esci", 2), ("descriptions", 2), ("queryner", 3), ("amasum", 1)])
def test_official_data_is_downloaded_once(mirror, cli, task, files):
    status, output, progress = cli("data", "--task", task, "--data", "official")
    assert (status, f"{task} on official" in output, "100%" in progress) == (0, True, True)
    assert cli("data", "--task", task, "--data", "official") == (0, output, "")
    assert len(mirror.asked) == files


@pytest.mark.parametrize(("fault", "cause"), [("cut", "cut off"), ("altered", "checksum is wrong"), ("down", "503")])
def test_a_bad_download_is_not_kept(mirror, shop, tmp_path, fault, cause):
    remote = shopping_queries.EXAMPLES
    mirror.faults.append(fault)
    with pytest.raises(UserError, match=cause):
        fetch("esci", [remote])
    assert not list((tmp_path / "cache").rglob("*.parquet"))
    assert (fetch("esci", [remote]) / remote.name).read_bytes() == (shop / remote.name).read_bytes()
