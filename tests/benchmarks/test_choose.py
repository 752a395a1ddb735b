"""`lightning choose`, and what its winner can do."""

import json
import re
import shutil
import tempfile
import time
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

import benchmarks
from benchmarks import UserError
from benchmarks.choice import combinations
from benchmarks.choice.budget import seconds_in
from benchmarks.choice.calibration import calibration_error, fit_calibration
from benchmarks.choice.race import OUT_OF_REACH, Contender, Race
from benchmarks.choice.trials import Trial, best_of, cheapest_as_good
from benchmarks.choice.worker import Worker
from benchmarks.config import Request, resolve
from benchmarks.runs.run import Run
from datamodules.examples import Example
from lit_modules.answer import Answer
from lit_modules.ensembles import Rule
from lit_modules.standalone.predictor import Predictor


def noisy_table():
    """The label follows a word of the title in most rows, and the word `maybe` marks those where it does not."""
    draw = np.random.default_rng(0)
    kinds = draw.choice(["kettle", "lamp", "tent"], 900)
    unsure = draw.random(900) < 0.3
    titles = [
        f"{'maybe' if hidden else kind} item{n}" for n, (kind, hidden) in enumerate(zip(kinds, unsure, strict=True))
    ]
    return pd.DataFrame({"title": titles, "category": kinds})


def test_from_a_table_to_predictions(cli):
    table = noisy_table()
    table.to_csv("products.csv", index=False)
    table.assign(prediction="lamp").drop(columns="category").to_csv("ours.csv", index=False)
    settings = {"task": "categories", "data": "products.csv", "profile": "smoke", "method": "linear,t5,zero-shot"}
    run = benchmarks.choose(predictions="ours.csv", out="chosen", **settings)
    choice = run.choice
    assert choice["words"][0].startswith("Replace ours.csv with linear. ")
    assert (choice["rival"]["name"], choice["rival"]["verdict"]) == ("majority", "better")
    assert "unknown" in " ".join(choice["words"])
    assert "gives answers of the kind text" in choice["stopped"]["t5"]
    assert [row["system"] for row in run["results"] if not row["floor"]] == ["linear"]
    assert {trial["system"] for trial in choice["trials"]} == {"majority", "linear", "zero-shot (random:llama)"}
    alone = benchmarks.run(**settings | {"method": "linear"}, train_size="all", limit="all")
    assert alone["results"][0]["metrics"]["micro_f1"] == choice["test"]
    tested = [path.parent.name for path in Path("chosen/race").glob("test-*/results.json")]
    assert sorted(name.split("-")[1] for name in tested) == ["linear", "present"]
    assert choice["words"][0] in Path("chosen/report.html").read_text()
    assert "Replace ours.csv" in (benchmarks.export(run, "model") / "README.md").read_text()

    table.assign(title=table["title"].str.split().str[0] + " new").to_csv("new.csv", index=False)
    words = ("predict", "chosen", "--input", "new.csv", "--out", "out.csv")
    assert cli(*words, "--top", 2, "--set", "min_precision=0.97")[0] == 0
    out = pd.read_csv("out.csv")
    answered = out[out["prediction"].notna()]
    assert 0.6 < len(answered) / len(out) < 0.85
    assert (answered["prediction"] == answered["category"]).mean() > 0.95
    assert all(json.loads(row.top)[0] == row.prediction != json.loads(row.top)[1] for row in answered.itertuples())

    written = {path: path.stat().st_mtime_ns for path in Path("chosen/race").glob("*/results.json")}
    again = benchmarks.choose(out="chosen", budget="20m", **settings)
    assert again.choice["words"][0].startswith("Ship linear. ")
    assert {path: path.stat().st_mtime_ns for path in Path("chosen/race").glob("*/results.json")} == written
    with pytest.raises(UserError, match="holds other work"):
        benchmarks.choose(out="chosen", seed=1, **settings)


def test_with_no_time_a_floor_wins_and_ships():
    noisy_table().to_csv("products.csv", index=False)
    run = benchmarks.choose(task="categories", data="products.csv", profile="smoke", budget="1s")
    assert run.choice["winner"] == run.method_results[0]["system"] == "majority"
    assert "A larger --budget would go on with linear" in run.choice["words"][-1]
    (answer,) = set(pd.read_csv(benchmarks.predict(run, "products.csv", "out.csv"))["prediction"])
    assert json.loads((benchmarks.export(run, "model") / "rule.json").read_text()) == {"answer": answer}
    assert benchmarks.compare([run]).headlines("categories")[0].label == "majority"


def test_a_late_worker_is_killed_and_leaves_no_temporary_file():
    worker = Worker()
    left = Path(worker.call(tempfile.mkdtemp))
    assert left.exists()
    with pytest.raises(TimeoutError):
        worker.call(time.sleep, 600, timeout=0.1)
    assert not left.exists()


@pytest.mark.parametrize(
    ("seconds", "cheapest"),
    [
        ({"boosted": 0.01, "linear": 0.6}, "linear"),
        ({"linear": 9, "boosted": 3}, "boosted"),
        ({"lora": 0.1, "boosted": 0.2}, "boosted"),
    ],
)
def test_only_a_time_that_can_be_measured_decides_between_equal_systems(seconds, cheapest, accuracy_task):
    trials = []
    for method, taken in seconds.items():
        trial = simulated(0.9, 60, np.random.default_rng(0), accuracy_task)
        trial.run.settings = resolve(Request.of(task="esci", method=method, metrics=["micro_f1"]))
        trial.result |= {
            "floor": False,
            "n": 60,
            "cost": {"predict_seconds": taken, "prompt_tokens": 0, "output_tokens": 0},
        }
        trials.append(trial)
    assert cheapest_as_good(trials).run.settings.method == cheapest


def test_calibration_is_a_logistic_regression_and_mends_overconfidence():
    draw = np.random.default_rng(0)
    logits = draw.uniform(0, 8, 4000)
    right = draw.random(4000) < expit(0.4 * logits - 0.5)
    samples = [
        Answer(Example("", "", "", {}, [], "ba"[int(hit)]), "a", scores={"a": logit, "b": 0})
        for logit, hit in zip(logits, right, strict=True)
    ]
    calibration = fit_calibration(samples[:2000])
    reference = LogisticRegression(C=1e9).fit(logits[:2000, None], right[:2000])
    line = [calibration["slope"], calibration["intercept"]]
    assert line == pytest.approx([reference.coef_[0, 0], reference.intercept_[0]], abs=0.01)
    assert calibration_error(calibration, samples[2000:]) < 0.04
    assert calibration_error({"slope": 1, "intercept": 0}, samples[2000:]) > 0.15


def test_a_budget_has_a_unit():
    assert [seconds_in(text) for text in ("90s", "10m", " 1.5 H")] == [90, 600, 5400]
    for text in (10, "0s", "ten minutes"):
        with pytest.raises(UserError, match="90s, 10m or 2h"):
            seconds_in(text)


def test_a_server_takes_part_only_within_max_cost(serve):
    asked = []

    class Oracle(BaseHTTPRequestHandler):
        def do_POST(self):
            text = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"][-1]["content"]
            asked.append(text)
            message = {"role": "assistant", "content": table["category"][int(re.search(r"item(\d+)", text)[1])]}
            usage = {"prompt_tokens": len(text) // 4, "completion_tokens": 1}
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            reply = {"choices": [{"message": message, "finish_reason": "stop"}], "usage": usage}
            self.wfile.write(json.dumps(reply).encode())

    table = noisy_table()
    table.assign(split=["train", "validation", "test"] * 300).to_csv("products.csv", index=False)
    prices = {"million_prompt_tokens": 1000, "million_output_tokens": 1000}
    settings = {"task": "categories", "data": "products.csv", "profile": "smoke", "method": "linear,zero-shot"}
    settings |= {"api": f"{serve(Oracle)}/v1", "model": "big", "prices": prices, "out": "chosen"}
    poor = benchmarks.choose(max_cost=5, **settings).choice
    assert (poor["winner"], asked) == ("linear", [])
    assert any("max_cost" in reason for reason in poor["stopped"].values())

    rich = benchmarks.choose(max_cost=100, **settings).choice
    assert rich["winner"] == "cascade of linear and zero-shot (big)"
    assert rich["test"]["value"] > 0.95 > poor["test"]["value"]
    assert len(asked) - 200 < 0.5 * rich["test_rows"]
    assert sum(len(text) // 4 + 1 for text in asked) / 1000 < 100
    assert 0 < rich["cost"]["price_per_million_rows"] < 0.5 * 1000 * (len(asked[0]) // 4 + 1)


def test_a_blend_beats_members_that_each_see_half_and_ships_alone(exported_answers):
    """The label is `yes` where either field says so, and each member's prompt has one of them."""
    draw = np.random.default_rng(0)
    first, second = draw.choice(["red", "blue", "green", "grey"], (2, 1500))
    table = pd.DataFrame({"title": [f"{word} n{n}" for n, word in enumerate(first)], "brand": second})
    table["brand"] += [f" m{n}" for n in range(1500)]
    table["category"] = np.where((first == "red") | (second == "blue"), "yes", "no")
    table.assign(split=["train", "validation", "test"] * 500, id=range(1500)).to_csv("products.csv", index=False)
    settings = {"task": "categories", "data": "products.csv", "profile": "smoke", "method": "linear", "floors": []}
    settings |= {"train_size": "all", "limit": "all", "test_on": "validation"}
    members = []
    for name in ("title", "brand"):
        own = settings | {"prompt": {"input": [f"{{{name}}}"]}}
        members.append(Trial.of_method(benchmarks.run(out=f"chosen/race/{name}", **own), Request.of(**settings)))
    blend = next(combinations.combinations(members, Path("chosen/race").resolve()))
    assert blend.name == "blend of linear and linear"
    assert blend.score["value"] > 0.95 > 0.9 > max(member.score["value"] for member in members)

    live = Run(resolve(blend.request), "chosen").carry_out()
    assert [row["prediction"] for row in live.samples()] == [row["prediction"] for row in blend.samples.values()]
    shutil.move("chosen", "moved")
    benchmarks.export("moved", "model")
    samples = list(blend.samples.values())
    assert exported_answers([row["inputs"] for row in samples]) == [row["prediction"] for row in samples]


def test_a_cascade_asks_its_second_member_only_where_the_first_is_unsure():
    examples = [Example("", str(n), "", {}, [], None) for n in range(3)]
    margins = [3.0, 0.2, 1.0]

    def first(rows):
        return [Answer(row, "a", scores={"a": margins[int(row.id)], "b": 0}) for row in rows]

    def second(rows):
        assert [row.id for row in rows] == ["1"]
        return [Answer(row, "b", prompt_tokens=9) for row in rows]

    answers = Rule([2, 1], unsure_below=0.7).answer([first, second], examples)
    assert [(answer.prediction, answer.prompt_tokens) for answer in answers] == [("a", 0), ("b", 9), ("a", 0)]
    assert answers[2].confidence == pytest.approx(expit(2))


@pytest.mark.parametrize("task", ["esci", "queryner"])
def test_an_encoders_export_answers_alike_by_its_own_code_and_in_onnx_runtime(smoke, task):
    run = smoke(task, method="encoder", floors=[])
    samples = list(run.samples())
    benchmarks.export(run, "model", format="onnx" if task == "esci" else "native")
    assert Predictor("model").predict([row["inputs"] for row in samples]) == [row["prediction"] for row in samples]
    if task == "esci":
        exec(re.findall(r"```python\n(.*?)```", Path("model/README.md").read_text(), re.DOTALL)[-1], card := {})
        logits = card["logits"]([tuple(row["prompt"].split("\n")) for row in samples])
        expected = [list(row["scores"].values()) for row in samples]
        assert logits - np.logaddexp.reduce(logits, 1, keepdims=True) == pytest.approx(np.array(expected), abs=1e-5)
        with pytest.raises(UserError, match="onnx is for"):
            benchmarks.export(smoke(method="floors"), "other", format="onnx")


def simulated(accuracy, rows, draw, task):
    """Gives a trial whose every answer is right with this probability."""
    run = SimpleNamespace(settings=SimpleNamespace(tasks={"esci": task}))
    trial = Trial(run, {"task": "esci"}, None)
    trial.samples = {
        str(n): {"group": str(n), "inputs": {}, "target": "Exact", "valid": True, "prediction": label}
        for n, label in enumerate(draw.choice(["Exact", "Irrelevant"], rows, p=[accuracy, 1 - accuracy]).tolist())
    }
    return trial


@pytest.fixture
def accuracy_task():
    return resolve(Request.of(task="esci", metrics=["micro_f1"])).tasks["esci"]


def test_the_winners_test_interval_covers_its_true_score(accuracy_task):
    """Its interval on validation, where it won partly by luck, is too high."""
    draw = np.random.default_rng(0)
    truths = [0.6, 0.6, 0.6, 0.59, 0.58, 0.6]
    covered = {"test": [], "validation": []}
    for _ in range(300):
        trials = [simulated(truth, 40, draw, accuracy_task) for truth in truths]
        truth = truths[trials.index(winner := best_of(trials))]
        for split, trial in (("validation", winner), ("test", simulated(truth, 40, draw, accuracy_task))):
            interval = trial.tally(trial).scores()["metrics"]["micro_f1"]
            covered[split].append(interval["low"] <= truth <= interval["high"])
    print({split: np.mean(hits) for split, hits in covered.items()})
    assert 0.93 <= np.mean(covered["test"]) <= 0.98
    assert np.mean(covered["validation"]) < 0.93


def test_a_contender_that_is_out_of_reach_gets_no_more_rows(accuracy_task):
    curves = {"leader": [0.9, 0.9, 0.9], "flat": [0.5, 0.5, 0.5], "steep": [0.3, 0.7, 0.95]}
    draw = np.random.default_rng(0)

    class Simulated(Race):
        def sizes(self, contender):
            return [0, 1, 2]

        def trial(self, contender, size):
            return simulated(curves[contender.name][size], 300, draw, accuracy_task)

    race = Simulated()
    race.run([Contender(name, None) for name in curves])
    assert {name: len(curve) for name, curve in race.curves.items()} == {"leader": 3, "flat": 2, "steep": 3}
    assert race.stopped == {"flat": OUT_OF_REACH}


def test_the_shortlist_stops_a_model_early(monkeypatch):
    monkeypatch.setattr("benchmarks.choice.race.FIRST_ROWS", 20)
    noisy_table().to_csv("products.csv", index=False)
    settings = {"task": "categories", "data": "products.csv", "profile": "smoke", "train_size": 400, "limit": "all"}
    benchmarks.study("shortlist", out="study", method="linear,bert", learning_rate=1e-9, shortlist=["a"], **settings)
    labels = [cell["label"] for cell in json.loads(Path("study/study.json").read_text())["cells"]]
    assert labels == ["linear", "bert on 100 rows", "winner: linear"]


def test_on_two_devices_it_ships_a_ranker_of_the_whole_catalogue(cli):
    words = ("choose", "--task", "bundles", "--profile", "smoke", "--method", "linear,boosted", "--out", "chosen")
    assert cli(*words, "--devices", 2, "--set", "prefer=score")[0] == 0
    assert {"linear", "boosted"} <= {
        row["system"] for row in json.loads(Path("chosen/choice.json").read_text())["trials"]
    }
    Path("new.csv").write_text('items\n"1,2"\n')
    assert cli("predict", "chosen", "--input", "new.csv", "--out", "out.csv", "--top", 15)[0] == 0
    assert len(set(json.loads(pd.read_csv("out.csv")["top"][0])) - {"1", "2"}) == 15
    assert len(pd.read_csv(benchmarks.export("chosen", "model") / "related.csv")) > 100


def test_no_race_starts_on_a_table_without_test_rows():
    noisy_table().assign(split=["train", "train", "validation"] * 300).to_csv("products.csv", index=False)
    settings = {"task": "categories", "data": "products.csv", "profile": "smoke", "method": "linear"}
    with pytest.raises(UserError, match=r"no test rows .* split=random"):
        benchmarks.choose(**settings)
    with pytest.raises(UserError, match="no test rows"):
        benchmarks.study("shortlist", **settings)
    assert not list(Path().rglob("results.json"))
