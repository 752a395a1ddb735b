"""From a spreadsheet to a deployed model."""

import csv
import json
import os
import re
import shlex
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

import benchmarks
from benchmarks import UserError
from benchmarks.config import Request
from benchmarks.runs.study_plan import plan
from datamodules.demo import demo_shop
from datamodules.sources.shopping_queries import EXAMPLES, PRODUCTS

PAGE = (Path(__file__).parents[2] / "docs/own-data.md").read_text()


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)


@pytest.fixture
def pairs():
    products = pd.read_parquet(demo_shop() / PRODUCTS.name)
    rows = pd.read_parquet(demo_shop() / EXAMPLES.name).merge(products, on="product_id")[:300]
    rows = rows[["query", "product_title", "esci_label"]].set_axis(["query", "title", "label"], axis=1)
    rows.to_csv("pairs.csv", index=False)
    rows[["query", "title"]][:5].to_csv("new.csv", index=False)
    kinds = np.where(products["product_title"].str.contains(" for "), "Accessory", "Main")
    pd.DataFrame({"title": products["product_title"], "category": kinds})[:300].to_csv("products.csv", index=False)
    Path("shop.yaml").write_text("".join(blocks("yaml")))
    return rows


def answers(run, decoding):
    return [own for own in run.samples() if own["decoding"] == decoding and own["system"] == run.settings.method]


def test_the_walk_through(cli, pairs):
    """With AISLEBENCH_PROGRAM set, its commands go to that installed program."""
    pd.read_csv("products.csv")[["title"]].assign(prediction="main").to_csv("ours.csv", index=False)
    outputs = []
    for line in "".join(blocks("sh")).splitlines():
        words = shlex.split(line)[1:] + ["--profile", "smoke"] * (line.split()[1] in ("run", "data", "choose"))
        if program := os.environ.get("AISLEBENCH_PROGRAM"):
            done = subprocess.run([program, *words], capture_output=True, text=True)
            status, output, error = done.returncode, done.stdout, done.stderr
        else:
            status, output, error = cli(*words)
        assert status == 0, error
        outputs.append(output.strip())
    assert outputs[0].startswith("Ship linear. ")
    assert outputs[3].startswith("Replace ours.csv with linear. ")
    assert "bert" in outputs[-1]
    rows = list(csv.DictReader(Path("sorted.csv").read_text().splitlines()))
    assert [row["title"] for row in rows] == list(pairs["title"][:5])
    assert all((row["prediction"] == "Accessory") == (" for " in row["title"]) for row in rows)
    assert all(0.5 <= float(row["confidence"]) <= 1 for row in rows)
    assert "micro_f1" in Path("model/README.md").read_text()
    assert str(Path.cwd()) not in Path("model/README.md").read_text()


def test_the_shortlist_picks_on_validation(cli, pairs):
    words = ("--task", "esci", "--data", "pairs.csv", "--profile", "smoke", "--out", "runs/shortlist")
    output = cli("run", "study", "shortlist", *words)[1]
    cells = json.loads(Path("runs/shortlist/study.json").read_text())["cells"]
    runs = [json.loads(Path("runs/shortlist", cell["run"], "results.json").read_text()) for cell in cells]
    scores = [run["results"][0]["metrics"]["micro_f1"]["value"] for run in runs[:2]]
    best = scores.index(max(scores))
    assert cells[2]["label"] == f"winner: {cells[best]['label']}"
    assert runs[2]["results"][0]["checkpoint"] == runs[best]["results"][0]["checkpoint"]
    assert cells[2]["run"] in output
    groups = [
        {
            json.loads(line)["group"]
            for line in Path("runs/shortlist", cell["run"], "samples.jsonl").read_text().splitlines()
        }
        for cell in cells
    ]
    assert groups[0] == groups[1] and not groups[0] & groups[2]


def test_a_task_of_ones_own_joins_mixes_and_merges(pairs):
    def cells(study):
        request = Request.of(config="shop.yaml", task="esci,queryner,department", profile="smoke")
        return {(cell.merge, *cell.settings.task) for cell in plan(study, request, 1)}

    assert {("mean", "esci", "department"), ("mean", "queryner", "department"), (None, "department")} <= cells(
        "merge-pairs"
    )
    assert ("tuned", "esci", "queryner", "department") in cells("merge-all")
    table = benchmarks.study("merge-pairs", config="shop.yaml", task="esci,department", profile="smoke", limit=2)
    assert [entry.label for entry in table["merge-pairs"].headlines("department")][:2] == [
        "specialist",
        "mean of esci+department",
    ]


@pytest.mark.parametrize(
    ("task", "method"),
    [
        ("esci", "lora"),
        ("esci", "few-shot"),
        ("esci", "bert"),
        ("esci", "floors"),
        ("queryner", "lora"),
        ("amasum", "t5"),
        ("descriptions", "zero-shot"),
        ("bundles", "bundle-llm"),
        ("bundles", "bilstm"),
        ("rerank", "per-candidate"),
        ("rerank", "vst"),
    ],
)
def test_predict_repeats_the_runs_constrained_answers(smoke, task, method):
    run = smoke(task, method=method, limit=3, **({"floors": ["majority"]} if method == "floors" else {}))
    expected = {own["id"]: own for own in run.samples() if own["system"] == run["results"][0]["system"]}
    Path("in.jsonl").write_text(
        "".join(json.dumps({"id": id_, **own["inputs"]}) + "\n" for id_, own in expected.items())
    )
    rows = list(map(json.loads, benchmarks.predict(run, "in.jsonl", "out.jsonl").read_text().splitlines()))
    assert [(row["id"], row["prediction"]) for row in rows] == [
        (id_, own["prediction"] or None) for id_, own in expected.items()
    ]
    for row, own in zip(rows, expected.values(), strict=True):
        assert row["confidence"] == (
            own["scores"] and pytest.approx(torch.tensor([*own["scores"].values()]).softmax(0).max().item(), abs=1e-4)
        )


def test_predict_needs_no_training_data_and_keeps_text_as_text(smoke, pairs):
    run = smoke(data="pairs.csv")
    Path("pairs.csv").unlink()
    Path("new.csv").write_text('query;title\n{title};"=HYPERLINK(""x"") </s>"\n')
    (row,) = csv.DictReader(benchmarks.predict(run, "new.csv", "out.csv").read_text().splitlines())
    assert (row["query"], row["title"]) == ("{title}", '\'=HYPERLINK("x") </s>')
    with pytest.raises(UserError, match="would overwrite"):
        benchmarks.predict(run, "new.csv", "new.csv")
    Path("new.csv").write_text("query,title\n" + "a,b\n" * 600 + "a,b,c\n")
    with pytest.raises(UserError, match="row 602"):
        benchmarks.predict(run, "new.csv", "half.csv")
    assert not list(Path().glob("*half*"))


def test_predict_finds_candidates_where_none_are_given(smoke):
    Path("in.csv").write_text('items\n"0, 2"\n')
    (row,) = map(
        json.loads,
        benchmarks.predict(smoke("bundles", method="floors"), "in.csv", "out.jsonl").read_text().splitlines(),
    )
    assert row["context_ids"] == ["0", "2"]
    assert len({*row["candidate_ids"]} - {"0", "2"}) == 10
    assert row["title"] == row["candidates"][row["candidate_ids"].index(row["prediction"])]


@pytest.mark.parametrize("settings", [{}, {"load_in_8bit": True}])
def test_an_export_is_base_plus_adapter_in_plain_transformers(smoke, settings):
    from peft import PeftModel

    from lit_modules.pretrained import locate

    run = smoke("amasum", limit=2, learning_rate=0.01, **settings)
    folder = benchmarks.export(run, "model")
    example = json.loads((folder / "prompt.json").read_text())["amasum"]["example"]
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    ids = tokenizer(example["prompt"], add_special_tokens=False, return_tensors="pt")
    tuned = PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(locate("random:llama").folder), run["results"][0]["checkpoint"]
    )
    torch.testing.assert_close(model(**ids).logits, tuned(**ids).logits, atol=1e-4, rtol=1e-4)
    assert not (folder / "adapter_config.json").exists()
    if not settings:
        assert (
            tokenizer.decode(model.generate(**ids, max_new_tokens=8)[0, ids["input_ids"].shape[1] :])
            == example["output"]
        )


def test_what_can_and_cannot_be_exported(smoke):
    folder = benchmarks.export(smoke(method="bert"), "bert")
    assert AutoModelForSequenceClassification.from_pretrained(folder).config.id2label[0] == "Exact"
    with pytest.raises(UserError, match="already holds"):
        benchmarks.export(smoke(method="bert"), "bert")
    with pytest.raises(UserError, match="needs its items' features"):
        benchmarks.export(smoke("bundles", limit=1), "hybrid")


def test_given_answers_are_scored_by_id(smoke):
    floors = [own for own in smoke("rerank", method="floors").samples() if own["system"] == "tf-idf"]
    rows = [{"id": own["id"], "prediction": " ".join(["other", *own["prediction"]])} for own in floors]
    pd.DataFrame(rows[::-1]).to_csv("ours.csv", index=False)
    run = smoke("rerank", predictions="ours.csv")
    assert [own["prediction"] for own in answers(run, None)] == [[None, *own["prediction"]] for own in floors]
    pd.DataFrame(rows[1:]).to_csv("ours.csv", index=False)
    with pytest.raises(UserError, match="lacks 1 of the 4 test examples"):
        smoke("rerank", predictions="ours.csv")


def test_ndcg_per_query_equals_scikit_learns(smoke):
    from sklearn.metrics import ndcg_score

    run = smoke(limit=120, method="zero-shot", metrics=["micro_f1", "ndcg@10"])
    gains = {"Exact": 1, "Substitute": 0.1, "Complement": 0.01, "Irrelevant": 0}
    for result in run["results"][1:]:
        rows = pd.DataFrame(
            own for own in run.samples() if (own["system"], own["decoding"]) == (result["system"], result["decoding"])
        )
        rows["gain"] = rows["target"].map(gains)
        rows["score"] = [
            float(
                torch.tensor([scores[label] for label in gains]).double().softmax(0)
                @ torch.tensor([*gains.values()]).double()
            )
            if scores
            else gains[label]
            for scores, label in zip(rows["scores"], rows["prediction"], strict=True)
        ]
        each = [
            ndcg_score([own["gain"]], [own["score"]], k=10)
            for _, own in rows.groupby("group")
            if len(own) > 1 and own["gain"].any()
        ]
        assert result["metrics"]["ndcg@10"]["value"] == pytest.approx(np.mean(each))


def test_control_characters_in_a_table_never_reach_the_terminal(cli):
    rows = [{"title": f"lamp \x1b[2J {n}", "category": f"{'ab'[n % 2]}\x1b]0;x"} for n in range(40)]
    pd.DataFrame(rows).to_csv("products.csv", index=False)
    for words in (["data"], ["run", "benchmark", "--method", "linear"]):
        status, output, error = cli(*words, "--task", "categories", "--data", "products.csv")
        assert status == 0
        assert "a\ufffd]0;x" in output
        assert "\x1b" not in output + error
