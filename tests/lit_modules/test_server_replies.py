"""The shapes of replies and errors that providers document, sent by a local server."""

import json
import math
import re
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import pytest
from sklearn.metrics import ndcg_score

import benchmarks
from benchmarks import UserError
from datamodules.files.cache import write_checked
from lit_modules.backends.chat_client import ChatClient
from lit_modules.backends.logprobs import option_scores
from lit_modules.settings import Endpoint, RequestSettings

REQUEST = {"model": "big", "messages": [{"role": "user", "content": "Judge it."}]}
LABELS = ["Exact", "Substitute", "Complement", "Irrelevant"]


def completion(content, reason="stop", logprobs=None, **more):
    message = {"role": "assistant", "content": content, **more}
    return 200, {"choices": [{"message": message, "finish_reason": reason, "logprobs": logprobs}]}


def error(status, message, /, **more):
    return status, {"error": {"message": message, **more}}


def listing(*positions):
    """Each position maps tokens to probabilities, with the written token first."""
    listed = [[{"token": token, "logprob": math.log(p)} for token, p in position.items()] for position in positions]
    return {"content": [tokens[0] | {"top_logprobs": tokens} for tokens in listed]}


@pytest.fixture
def server(serve, monkeypatch, tmp_path):
    class Handler(BaseHTTPRequestHandler):
        requests = []

        def do_POST(self):
            self.requests.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            status, body = Handler.answer(self.requests[-1])
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

    monkeypatch.setenv("AISLEBENCH_CACHE", str(tmp_path / "cache"))
    Handler.url = f"{serve(Handler)}/v1"
    return Handler


@pytest.fixture
def client(server):
    return ChatClient(Endpoint(url=server.url), RequestSettings(retries=0))


@pytest.fixture
def reply_to(server, client):
    def ask(response):
        server.answer = lambda request: response
        return client.reply(REQUEST, with_logprobs=True)

    return ask


@pytest.fixture
def run(server, smoke):
    """One query with five products. `answer` gets a product's number and the request."""

    def start(answer, **settings):
        rows = [{"query": "kettle", "title": f"item{n}", "label": LABELS[n % 4], "split": "test"} for n in range(5)]
        rows += [{"query": f"lamp {n}", "title": f"lamp {n}", "label": "Exact", "split": "train"} for n in range(3)]
        Path("pairs.jsonl").write_text("\n".join(map(json.dumps, rows)))
        server.answer = lambda request: answer(int(re.search(r"item(\d)", str(request))[1]), request)
        given = {"method": "zero-shot", "model": "big", "floors": [], "requests": {"concurrency": 1, "retries": 0}}
        return smoke(api=server.url, data="pairs.jsonl", **given | settings)

    return start


THINKING_PART = {"type": "thinking", "thinking": [{"type": "text", "text": "Irrelevant?"}]}


@pytest.mark.parametrize(
    "response",
    [
        completion("Irrelevant?\n</think>\n\nExact"),
        completion("<think>Irrelevant?</think><think>No.</think>Exact"),
        completion("<thought>Irrelevant?</thought>Exact"),
        completion("<think>Irrelevant?</think>\n<answer>\nExact\n</answer>"),
        completion("[THINK]Irrelevant?[/THINK]Exact"),
        completion("<|channel>thought\nIrrelevant?<channel|>Exact"),
        completion("<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Exact"),
        completion("analysisWe need to judge.assistantfinalExact"),
        completion("Here is my thought process: Irrelevant? Here is my response: Exact"),
        completion("Exact", reasoning="Irrelevant?"),
        completion("Exact", reasoning_content="Irrelevant?", logprobs={"content": [{"id": 4}]}),
        completion([THINKING_PART, {"type": "text", "text": "Ex"}, {"type": "text", "text": "act"}]),
    ],
)
def test_reasoning_is_never_the_answer(reply_to, response):
    assert reply_to(response)["text"].strip() == "Exact"


def test_an_ordinary_text_is_left_alone(reply_to):
    text = " I think <b>this</b> analysis answers it. Here is my response: yes."
    assert reply_to(completion(text))["text"] == text


@pytest.mark.parametrize(
    "response",
    [
        completion(None, "length", reasoning="Let me see"),
        completion([THINKING_PART], "model_length"),
        completion("[THINK]Let me see", "length"),
        completion("analysisWe need to", "length"),
    ],
)
def test_a_reply_that_is_cut_off_in_its_thought_stops_the_run(reply_to, response):
    with pytest.raises(UserError, match="before any answer"):
        reply_to(response)


def test_an_unmarked_thought_is_known_by_the_other_replies(run):
    with pytest.raises(UserError, match="before any answer"):
        run(lambda number, _: completion("Let me see", "length") if number == 3 else completion("Hm.</think>Exact"))


@pytest.mark.parametrize(
    "response",
    [
        error(400, "The response was filtered", code="content_filter", param="prompt"),
        error(400, "Invalid prompt: your prompt was flagged", code="invalid_prompt"),
        error(400, "Output blocked by content filtering policy", type="invalid_request_error"),
        completion("Exact", "content_filter"),
        completion(None, "SAFETY"),
        completion(None, refusal="I cannot help with that."),
        (200, {"choices": [{"finish_reason": "content_filter: PROHIBITED_CONTENT", "index": 0}]}),
    ],
)
def test_a_filter_blocks_one_reply(reply_to, server, response):
    reply = reply_to(response)
    assert (reply["blocked"], reply["text"], len(server.requests)) == (True, "", 1)


def test_a_blocked_row_is_invalid_and_stays_in_the_denominator(run):
    blocked = error(400, "The response was filtered", code="content_filter")
    results = run(lambda number, _: completion(LABELS[number % 4]) if number else blocked)
    (result,) = results["results"]
    assert (result["n"], result["metrics"]["valid_ratio"]["value"]) == (5, 0.8)
    assert result["blocked"] == 1
    assert [sample["inputs"]["title"] for sample in results.samples() if sample["blocked"]] == ["item0"]


@pytest.mark.parametrize(
    ("response", "cure"),
    [
        (error(429, "You exceeded your current quota", code="insufficient_quota"), "Add credit"),
        (error(400, "Your credit balance is too low to access the API"), "Add credit"),
        (error(402, "Payment required"), "Add credit"),
        (
            error(429, "You exceeded your current quota, check billing details", status="RESOURCE_EXHAUSTED"),
            "per_minute",
        ),
        (error(403, "Country, region, or territory not supported"), "Access is denied"),
        ((400, [{"error": {"message": "API key not valid.", "status": "INVALID_ARGUMENT"}}]), "valid key"),
        (error(400, "Please reduce the length of the messages", code="context_length_exceeded"), "Lower text_tokens"),
        ((400, {"object": "error", "message": "This model's maximum context length is 512"}), "Lower text_tokens"),
        (error(400, "prompt is too long: 210000 tokens > 200000 maximum"), "Lower text_tokens"),
        (error(403, "Input tokens + max_tokens must be less than the context length"), "Lower text_tokens"),
        (error(400, "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens'"), "Set max_completion_tokens"),
        ((422, {"detail": [{"type": "extra_forbidden", "loc": ["body", "seed"]}]}), "`params`"),
        (error(200, "Provider returned error"), "Provider returned error"),
        (completion("Exa", "error"), "no answer"),
    ],
)
def test_an_error_names_its_own_cause(reply_to, response, cure):
    with pytest.raises(UserError, match=cure):
        reply_to(response)


@pytest.mark.parametrize(
    ("most", "rejection"),
    [
        (5, error(400, "Invalid value for 'top_logprobs': must be less than or equal to 5.")),
        (0, error(403, "You are not allowed to request logprobs from this model")),
        (0, error(400, "Logprobs are not enabled for this model", code="3051")),
        (0, error(400, "Request contains an invalid argument.")),
    ],
)
def test_a_server_is_asked_for_no_more_logprobs_than_it_gives(server, client, most, rejection):
    server.answer = lambda request: rejection if request.get("top_logprobs", 0) > most else completion("Exact")
    assert client.reply(REQUEST, with_logprobs=True)["text"] == "Exact"
    server.requests.clear()
    client.reply(REQUEST | {"model": "bigger"}, with_logprobs=True)
    assert [request.get("top_logprobs", 0) for request in server.requests] == [most]


def test_a_reply_that_was_cached_without_logprobs_is_not_paid_for_again(server, client):
    stored = {"text": "Exact", "hit_limit": False, "prompt_tokens": 9, "output_tokens": 1}
    write_checked(client.cache_path(REQUEST), stored)
    assert (client.reply(REQUEST, with_logprobs=True), server.requests) == (stored, [])


def test_logprobs_give_a_ranking_and_a_confidence(run):
    exact = [0.9, 0.6, 0.55, 0.8, 0.7]

    def answer(number, request):
        rest = 1 - exact[number]
        first = {"Ex": exact[number], "Sub": rest / 2, " Comp": rest / 4, "Ir": rest / 4}
        return completion("Exact", logprobs=listing(first, {"act": 1.0}) if request.get("logprobs") else None)

    results = run(answer)
    free, constrained = results["results"]
    gains = [[1, 0.1, 0.01, 0, 1]]
    assert free["metrics"]["ndcg@10"]["value"] == pytest.approx(ndcg_score(gains, [[1] * 5]))
    assert constrained["metrics"]["ndcg@10"]["value"] == pytest.approx(ndcg_score(gains, [exact]))
    Path("new.csv").write_text("query,title\nlamp,item1\n")
    benchmarks.predict(results.folder, input="new.csv", out="answers.jsonl")
    assert json.loads(Path("answers.jsonl").read_text())["confidence"] == pytest.approx(0.6)


@pytest.mark.parametrize(
    ("text", "positions", "expected"),
    [
        # The thought's tokens are listed too, and name another option.
        ("Tea", [{"Teapots": 0.9}, {"</think>": 1.0}, {"Tea": 0.6, "Mugs": 0.3}, {"<|end|>": 1.0}], [0.6, 0.1, 0.3]),
        ("Teapots", [{"Tea": 0.8, "M": 0.2}, {"pots": 0.75, "<|end|>": 0.25}], [0.2, 0.6, 0.2]),
        ("Mugs", [{"Mugs": 0.5, "Te": 0.4, " Mugs": 0.1}], [0.2, 0.2, 0.6]),
        ("**Mugs**", [{"**": 0.5, "Teapots": 0.3}, {"Mugs": 0.8, "Teapots": 0.2}, {"**": 1.0}], [0.15, 0.4, 0.4]),
    ],
)
def test_an_options_score_follows_the_tokens_that_spell_it(reply_to, text, positions, expected):
    reply = reply_to(completion(text, logprobs=listing(*positions)))
    scores = option_scores(reply["logprobs"], ["Tea", "Teapots", "Mugs"])
    assert list(map(math.exp, scores.values())) == pytest.approx(expected)


def test_tokens_that_lead_to_no_option_give_no_scores(reply_to):
    reply = reply_to(completion("I think", logprobs=listing({"I": 0.9, "The": 0.1}, {" think": 1.0})))
    assert option_scores(reply["logprobs"], LABELS) is None
