"""Written text: no loops, what is copied, and pairwise judging by people and by a model."""

import csv
import json
import shutil
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import pandas as pd
import pytest
import torch
from scipy.stats import binomtest
from transformers import LlamaConfig, LlamaForCausalLM, NoRepeatNGramLogitsProcessor

import benchmarks
from benchmarks import UserError
from benchmarks.config import Request, resolve
from benchmarks.judging.judge import ANSWER
from benchmarks.scoring.tally import Tally
from lit_modules.engine.encode import PromptTokenizer
from lit_modules.engine.generate import generate
from lit_modules.engine.repeats import RepeatBan
from lit_modules.engine.runner import Runner
from lit_modules.engine.sequence import Sequence
from lit_modules.pretrained import locate
from lit_modules.settings import EngineSettings

HOSTILE = "</script><img src=x onerror='window.attacked=1'>"
ROWS = 24


@pytest.mark.parametrize("path", ["tree", "plain"])
@torch.no_grad()
def test_no_repeat_is_transformers_ban_on_the_output_alone(path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(**sizes, vocab_size=40)).eval()

    def reference(prompt, size):
        written = []
        for _ in range(30):
            logits = model(torch.tensor([prompt + written])).logits[:, -1]
            if size and written:
                logits = NoRepeatNGramLogitsProcessor(size)(torch.tensor([written]), logits)
            written.append(int(logits.argmax()))
        return written

    # Each prompt holds what the model would write, so a ban that counted the prompt would show.
    prompts = [[first, *reference([first], None)[:9], first] for first in (3, 4, 5)]
    expected = [reference(prompt, 3) for prompt in prompts]
    assert expected != [reference(prompt, None) for prompt in prompts]
    runner = Runner(model, EngineSettings())
    runner.max_tree_length *= path == "tree"
    sequences = [
        Sequence(prompt, 30, lambda tokens: False, no_repeat=RepeatBan(3, lambda *_: True, lambda token: [token]))
        for prompt in prompts
    ]
    list(generate(runner, sequences, []))
    assert [sequence.tokens for sequence in sequences] == expected


@pytest.mark.parametrize("method", ["lora", "t5"])
def test_only_the_papers_profile_lets_a_model_loop(smoke, method):
    """The model is taught to loop."""
    table = pd.DataFrame({"title": [f"kettle {n}" for n in range(20)], "split": ["train"] * 16 + ["test"] * 4})
    table.assign(target=["red " * 30 + str(n) for n in range(20)]).to_csv("texts.csv", index=False)
    task = {"format": {"kind": "text"}, "prompt": {"instruction": "Praise it.", "input": ["{title}"]}, "floors": []}
    settings = {"tasks": {"copy": task}, "data": "texts.csv", "epochs": 12, "learning_rate": 0.02, "max_new_tokens": 24}

    def outputs(**more):
        return [sample["output"] for sample in smoke("copy", method=method, **settings, **more).samples()]

    assert all("red " * 20 in text for text in outputs(set={"no_repeat": None}))
    too_many = 18 if method == "t5" else 6  # It has only the ban on long runs.
    assert all("red" in text and "red " * too_many not in text for text in outputs())
    assert resolve(Request.of(task="amasum", profile="paper")).tasks["amasum"].no_repeat is None


def test_a_repeat_is_stopped_only_before_a_word_that_follows_no_number():
    tokenizer = PromptTokenizer(locate("random:llama").tokenizer(), 100)
    ban = RepeatBan(8, tokenizer.begins_word, tokenizer.spellings)
    written = []
    stops = []
    for token in tokenizer.answers([" a b c d e f 1.5 litres of xqzjvw"], False)[0] * 2:
        if token in ban.banned(written):
            stops.append(tokenizer.output(written).split()[-1])
        ban.note(written, token)
        written.append(token)
    assert {"litres", "of"} <= set(stops) <= {"a", "b", "c", "d", "e", "f", "litres", "of"}


def test_a_repeat_in_other_letter_case_is_a_repeat():
    tokenizer = PromptTokenizer(locate("random:llama").tokenizer(), 100)
    ban = RepeatBan(3, lambda *_: True, tokenizer.spellings)
    lower, upper = ([tokenizer.stock.convert_tokens_to_ids(letter) for letter in word] for word in ("xqz", "XQZ"))
    for place, token in enumerate(lower):
        ban.note(lower[:place], token)
    assert {lower[2], upper[2]} <= set(ban.banned([*lower, *upper[:2]]))
    assert not ban.banned([*lower, upper[1], upper[0]])


def test_repeating_and_copied_by_hand():
    counted = Tally(resolve(Request.of(task="descriptions")).tasks["descriptions"], False)
    inputs = {"title": "Steel kettle with red lid", "bullets": ["boils fast"]}
    for group, text in enumerate(["A steel kettle with red lid boils fast.", "it is so good, it is so good"]):
        counted.add({"group": str(group), "inputs": inputs, "target": "x", "prediction": text, "valid": True})
    metrics = counted.scores()["metrics"]
    assert (metrics["repeating"]["value"], metrics["copied"]["value"]) == (0.5, 5 / 16)


@pytest.fixture
def runs():
    """Two systems' texts, of which the second's are the longer for three rows in four."""
    titles = [f"kettle {n} {HOSTILE}" for n in range(ROWS)]
    table = pd.DataFrame({"id": [f"=k{n}" for n in range(ROWS)], "title": titles, "split": "test"})
    table.assign(target=[f"A fine kettle, number {n}." for n in range(ROWS)]).to_csv("texts.csv", index=False)
    task = {"format": {"kind": "text"}, "prompt": {"instruction": "Praise it.", "input": ["{title}"]}, "floors": []}
    texts = {
        "old": ["Old and fine."] * ROWS,
        "new": ["New." if n % 4 == 0 else f"New, fine. {HOSTILE}" for n in range(ROWS)],
    }
    for name, written in texts.items():
        table.assign(prediction=written).to_csv(f"{name}.csv", index=False)
        benchmarks.run(task="copy", tasks={"copy": task}, data="texts.csv", predictions=f"{name}.csv", out=name)
    return ["old", "new"]


def rate_by_length(runs):
    from playwright.sync_api import sync_playwright

    benchmarks.compare(runs, html="page.html")
    flags = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags).new_page()
        problems = []
        page.on("pageerror", lambda error: problems.append(error))
        page.goto(Path("page.html").resolve().as_uri())
        page.click("text=Start rating")
        page.keyboard.press("0")
        page.keyboard.press("u")
        for done in range(ROWS):
            if done == 5:
                page.reload()
                page.click("text=Start rating")
            shown = page.locator("dialog").inner_text()
            assert f"{done} of {ROWS} rated" in shown and HOSTILE in shown
            assert "old.csv" not in shown and "new.csv" not in shown
            left, right = page.locator("dialog .pair p").all_inner_texts()
            page.keyboard.press("1" if len(left) > len(right) else "2")
        with page.expect_download() as download:
            page.keyboard.press("s")
        download.value.save_as("ratings.csv")
        assert (problems, page.evaluate("window.attacked")) == ([], None)


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the PATH")
def test_ratings_go_from_the_page_to_a_verdict(runs):
    rate_by_length(runs)
    rows = list(csv.DictReader(Path("ratings.csv").read_text().splitlines()))
    assert len({row["left"] for row in rows}) == 2
    assert all(row["id"].startswith("'=") for row in rows)
    (rates,) = benchmarks.compare(runs, ratings="ratings.csv").win_rates["copy"]
    assert ("new.csv" in rates["system"], rates["win rate"]["value"], rates["verdict"]) == (True, 0.75, "better")
    exact = binomtest(18, ROWS)
    assert rates["p (Holm)"] == pytest.approx(exact.pvalue, abs=0.005)
    assert rates["win rate"]["low"] == pytest.approx(exact.proportion_ci(method="wilson").low, abs=0.03)

    pd.read_csv("ratings.csv").assign(left_text="x0").to_csv("stale.csv", index=False)
    with pytest.raises(UserError, match="row 2: another text"):
        benchmarks.compare(runs, ratings="stale.csv")


def test_a_judge_is_asked_in_both_orders_once_and_set_beside_people(runs, serve, cli):
    asked = []

    class Judge(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            asked.append(shown := json.loads(request["messages"][0]["content"].partition("\n\n")[2]))
            longer = "**A**" if len(shown["A"]) > len(shown["B"]) else "B."
            message = {"role": "assistant", "content": {"fair": longer, "biased": "A"}[request["model"]]}
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"message": message, "finish_reason": "stop"}]}).encode())

    url = f"{serve(Judge)}/v1"
    assert f"{2 * ROWS} requests" in cli("compare", *runs, "--judge", url, "--model", "fair", "--dry-run")[1]
    assert not asked
    old, new = (entry.label for entry in benchmarks.compare(runs).headlines("copy"))
    lines = [f"=k{n};{old.upper()};{new};Right" for n in range(8)]
    Path("ratings.csv").write_text("\n".join(["Our ratings", "ID;Left;Right;Winner", *lines]))
    for _ in range(2):
        people, model = benchmarks.compare(runs, ratings=["ratings.csv"], judge=url, model="fair").win_rates["copy"]
    assert len(asked) == 2 * ROWS
    assert (people["rated by"], people["win rate"]["value"]) == ("people", 1)
    assert (model["rated by"], model["win rate"]["value"]) == ("model-judged (fair)", 0.75)
    assert model["agrees with people"] == "75% of 8"
    (biased,) = benchmarks.compare(runs, judge=url, model="biased", html="page.html").win_rates["copy"]
    assert (biased["ties"], biased["verdict"]) == (ROWS, "cannot tell")
    assert "model-judged (biased)" in Path("page.html").read_text()


@pytest.mark.parametrize(
    ("reply", "winner"),
    [("A", "A"), ("Answer: B.", "B"), ("Tie", "Tie"), ("A kettle is nice", None), ("Both are fine", None)],
)
def test_a_judges_reply_is_read_strictly(reply, winner):
    match = ANSWER.match(reply)
    assert (match and match[1]) == winner
