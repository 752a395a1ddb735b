"""`lightning choose`, and what its winner can do."""

import json
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

import benchmarks
from benchmarks import UserError
from benchmarks.choice.calibration import calibration_error, fit_calibration
from benchmarks.choice.race import seconds_in
from benchmarks.choice.worker import Worker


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
    assert pd.read_csv(benchmarks.predict(run, "products.csv", "out.csv"))["prediction"].nunique() == 1
    assert benchmarks.compare([run]).headlines("categories")[0].label == "majority"


def test_a_late_worker_is_killed():
    worker = Worker()
    with pytest.raises(TimeoutError):
        worker.call(time.sleep, 600, timeout=0.1)


def test_calibration_is_a_logistic_regression_and_mends_overconfidence():
    draw = np.random.default_rng(0)
    logits = draw.uniform(0, 8, 4000)
    right = draw.random(4000) < expit(0.4 * logits - 0.5)
    samples = [
        {"scores": {"a": logit, "b": 0}, "prediction": "a", "target": "ba"[int(hit)], "valid": True, "decoding": None}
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
