"""Models behind a server: a small one of our own for faults, and `transformers serve` for the real protocol."""

import json
import socket
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import pytest

from benchmarks import UserError
from lit_modules.pretrained import locate

KEY = "sk-a-key-that-must-not-be-stored"


def completion(content, reason="stop"):
    choice = {"index": 0, "message": {"role": "assistant", "content": content}, "finish_reason": reason}
    return 200, {"choices": [choice], "usage": {"prompt_tokens": 100, "completion_tokens": 2}}


@pytest.fixture
def server(serve, monkeypatch, tmp_path):
    """Answers `Exact`, except for the requests whose number is in `script`."""

    class Handler(BaseHTTPRequestHandler):
        requests, times, script, lock, together = [], [], {}, threading.Lock(), None

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            with self.lock:
                self.requests.append(body | {"key": self.headers["Authorization"]})
                self.times.append(time.monotonic())
                reply = self.script.get(len(self.requests), completion("Exact"))
            if self.together:
                self.together.wait(20)
            if reply == "hang":
                time.sleep(1.5)
                return
            self.send_response(reply[0])
            self.send_header("Content-Type", "application/json")
            self.send_header("Retry-After", "1" if reply[0] == 429 else "0.01")
            self.end_headers()
            self.wfile.write(b"" if reply[1] is None else json.dumps(reply[1]).encode())

    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("AISLEBENCH_CACHE", str(tmp_path / "cache"))
    Handler.url = f"{serve(Handler)}/v1"
    return Handler


@pytest.fixture
def ask(smoke, server):
    defaults = {"method": "zero-shot", "api": server.url, "model": "big", "limit": 6, "requests": {"concurrency": 1}}
    return lambda **settings: smoke(**defaults | settings)


def test_requests_run_together_are_paid_once_and_store_no_key(ask, server, capsys):
    ask(dry_run=True)
    assert "6 requests" in capsys.readouterr().out
    assert not server.requests
    server.together = threading.Barrier(3)
    result = ask(requests={"concurrency": 3}, prices={"million_prompt_tokens": 10, "million_output_tokens": 50})[
        "results"
    ][0]
    assert "1.1 per 1,000 predictions" in capsys.readouterr().out
    assert (result["decoding"], result["metrics"]["valid_ratio"]["value"], result["cost"]["prompt_tokens"]) == (
        "free",
        1,
        600,
    )
    assert {(request["key"], request["model"], request["temperature"]) for request in server.requests} == {
        (f"Bearer {KEY}", "big", 0)
    }

    assert ask(out="again")["results"][0]["metrics"] == result["metrics"]
    ask(dry_run=True, limit=8)
    assert "2 requests" in capsys.readouterr().out
    assert len(server.requests) == 6
    ask(model="bigger", requests={"concurrency": 3})
    assert len(server.requests) == 12
    assert not [path for path in Path().rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()]


def test_passing_faults_are_retried_and_retry_after_is_honoured(ask, server):
    server.script |= {1: (429, {}), 3: (500, {}), 5: "hang"}
    result = ask(requests={"concurrency": 1, "timeout": 1})["results"][0]
    assert (result["n"], result["metrics"]["valid_ratio"]["value"]) == (6, 1)
    assert server.times[1] - server.times[0] >= 1


def test_requests_per_minute(ask, server):
    start = time.monotonic()
    ask(requests={"per_minute": 300})
    assert server.times[-1] - start >= 5 * 0.2


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        ((500, {}), "500"),
        ((429, {}), "per_minute"),
        ((401, {"error": {"message": f"bad key {KEY}"}}), "OPENAI_API_KEY"),
        ("hang", "timed out"),
        ((200, None), "failed"),
        ((200, {"choices": []}), "no answer"),
        (completion(None), "no answer"),
        (completion("", "length"), "before any answer"),
        (completion("<think>Let me see", "length"), "before any answer"),
    ],
)
def test_a_failure_stops_the_run_which_can_go_on(ask, server, reply, cause):
    server.script[3] = reply
    settings = {"out": "run", "requests": {"concurrency": 1, "retries": 0, "timeout": 1}}
    with pytest.raises(UserError, match=cause) as failure:
        ask(**settings)
    assert KEY not in str(failure.value)
    assert not Path("run/results.json").exists()
    assert ask(**settings)["results"][0]["metrics"]["valid_ratio"]["value"] == 1
    assert len(server.requests) == 7


def test_a_model_that_chooses_to_say_nothing_is_wrong(ask, server):
    server.script |= {1: completion(""), 2: completion("<think>Hm.</think>\nExact")}
    assert [sample["valid"] for sample in ask().samples()][:3] == [False, True, True]


def test_a_named_endpoint_has_its_own_model_key_and_parameters(smoke, server, monkeypatch):
    monkeypatch.setenv("OTHER_KEY", "other")
    params = {"temperature": None, "max_completion_tokens": 900, "reasoning_effort": "low"}
    endpoints = {"thinker": {"url": server.url, "model": "o", "key_env": "OTHER_KEY", "params": params}}
    smoke(method="few-shot", api="thinker", endpoints=endpoints, limit=1)
    (request,) = server.requests
    assert len(request.pop("messages")) == 9
    assert request == {"model": "o", "key": "Bearer other", "max_completion_tokens": 900, "reasoning_effort": "low"}


def test_transformers_serve_gives_the_local_answers(smoke):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    folder = str(locate("random:llama").folder)
    words = ["serve", folder, "--host", "127.0.0.1", "--port", str(port), "--device", "cpu", "--dtype", "float32"]
    with subprocess.Popen([Path(sys.executable).with_name("transformers"), *words]) as process:
        try:
            for _ in range(600):
                with socket.socket() as probe:
                    if process.poll() is not None or probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.2)
            settings = {"task": "descriptions", "method": "zero-shot", "model": folder, "limit": 4, "floors": []}
            served = smoke(api=f"http://127.0.0.1:{port}/v1", requests={"concurrency": 1}, **settings)
        finally:
            process.kill()
    pairs = list(zip(served.samples(), smoke(**settings).samples(), strict=True))
    assert all(theirs["prompt_tokens"] == ours["prompt_tokens"] for theirs, ours in pairs)
    assert all(theirs["prediction"] == ours["prediction"] for theirs, ours in pairs)
