"""Relevance, categories, matching and attributes, from a table to `predict`."""

import json
import random
from itertools import permutations
from pathlib import Path
from statistics import mean

import numpy as np
import pandas as pd
import pytest
from scipy.stats import spearmanr
from sklearn.metrics import f1_score, ndcg_score, precision_recall_fscore_support
from sklearn.preprocessing import MultiLabelBinarizer

import benchmarks
from benchmarks import UserError
from benchmarks.config import Request
from benchmarks.runs.study_plan import plan
from benchmarks.runs.thresholds import best_threshold
from benchmarks.scoring.metrics.grades import ReciprocalRank
from datamodules.demo import demo_shop
from datamodules.formats import Attributes, Labels
from lit_modules.engine.grammar import trie_of

TASKS = ["relevance", "categories", "matching", "attributes"]
WORDS = ["red", "blue", "steel", "kettle", "lamp", "tent", "mat", "pan"]


def values(run, row=0):
    return {name: estimate["value"] for name, estimate in run["results"][row]["metrics"].items()}


def answers(run, row=0):
    result = run["results"][row]
    return [s for s in run.samples() if (s["system"], s["decoding"]) == (result["system"], result["decoding"])]


def judgements(grades=(0, 1, 2.33, 3)):
    draw = random.Random(0)
    rows = [
        {
            "query_id": query,
            "query": f"{WORDS[query % 8]} q{query}",
            "product_id": f"p{query}-{item}",
            "title": " ".join([*draw.sample(WORDS, draw.randint(1, 4)), f"v{query}x{item}"]),
            "grade": draw.choice(grades),
            "split": "test" if query % 2 else "train",
        }
        for query in range(12)
        for item in range(draw.randint(6, 14))
    ]
    return pd.DataFrame(rows)


def floors(task, data, **settings):
    return benchmarks.run(task=task, data=data, method="floors", profile="smoke", **{"limit": "all", **settings})


def given(task, data, table, **settings):
    table.to_csv("given.csv", index=False)
    options = {"profile": "smoke", "limit": "all", "floors": [], "force": True}
    return benchmarks.run(task=task, data=data, predictions="given.csv", **options, **settings)


@pytest.mark.parametrize("task", TASKS)
def test_each_task_runs_from_its_table_to_predict(smoke, task):
    run = smoke(task, limit=6)
    assert values(run, 1)["valid_ratio"] == 1
    tested = answers(run, 1)
    pd.DataFrame([sample["inputs"] for sample in tested]).to_json("new.jsonl", orient="records", lines=True)
    lines = benchmarks.predict(run, "new.jsonl", "out.jsonl").read_text().splitlines()
    expected = [sample["prediction"] for sample in tested]
    assert [json.loads(line)["prediction"] for line in lines] == (
        pytest.approx(expected, abs=1e-4) if task == "relevance" else expected
    )

    benchmarks.data(task=task, profile="smoke", out="splits")
    test = pd.read_csv("splits/test.csv", dtype=str)
    perfect = given(task, "demo", test.rename(columns={test.columns[-2]: "prediction"}))
    assert next(iter(values(perfect).values())) == pytest.approx(1)


def test_the_four_are_mixed_and_merged(smoke):
    mixed = smoke(",".join(TASKS), limit=2, train_size=4, floors=[])
    assert [result["task"] for result in mixed["results"][::2]] == TASKS
    adapters = [smoke(task, limit=2, train_size=4, floors=[]).checkpoint for task in ("matching", "attributes")]
    merged = smoke(None, adapter=benchmarks.merge(adapters), limit=2, floors=[])
    assert {result["task"] for result in merged["results"]} == {"matching", "attributes"}


def test_ranking_metrics_equal_scikit_learn_and_scipy_with_ties():
    table = judgements()
    table.to_csv("pairs.csv", index=False)
    table["prediction"] = np.random.default_rng(0).integers(-1, 3, len(table))
    run = given("relevance", "pairs.csv", table.drop(columns="grade"))
    queries = [rows for _, rows in table[table["split"] == "test"].groupby("query")]
    ndcg = mean(ndcg_score([rows["grade"]], [rows["prediction"]], k=10) for rows in queries)
    spearman = mean(spearmanr(rows["grade"], rows["prediction"]).statistic for rows in queries)
    assert [values(run)["ndcg@10"], values(run)["spearman"]] == pytest.approx([ndcg, spearman])


@pytest.mark.parametrize("seed", range(20))
def test_mrr_is_the_mean_over_every_order_of_the_ties(seed):
    gains, scores = np.random.default_rng(seed).integers(3, size=(2, 5)).astype(float)
    orders = [order for order in permutations(range(5)) if (np.diff(scores[list(order)]) <= 0).all()]
    expected = mean(1 / (1 + int(np.argmax(gains[list(order)]))) for order in orders)
    assert ReciprocalRank.of_query(None, gains, scores) == pytest.approx(expected)


def test_bm25_by_hand():
    rows = [("a b", "a a c", 1, "test"), ("a b", "b", 0, "test")]
    rows += [(f"q{number}", title, 1, "train") for number, title in enumerate(["a", "a b c", "c d"])]
    rows += [("other", "d", 1, "validation")]
    pd.DataFrame(rows, columns=["query", "title", "grade", "split"]).to_csv("pairs.csv", index=False)
    scores = {
        s["inputs"]["title"]: s["prediction"] for s in floors("relevance", "pairs.csv", floors=["bm25"]).samples()
    }
    assert scores["a a c"] == pytest.approx(np.log(1 + 1.5 / 2.5) * 2 / (2 + 1.2 * (0.25 + 0.75 * 3 / 2)))
    assert scores["b"] == pytest.approx(np.log(1 + 2.5 / 1.5) / (1 + 1.2 * (0.25 + 0.75 / 2)))


def test_grades_are_numbers_or_labels_with_gains_and_a_limit_draws_whole_queries():
    table = judgements()
    table.to_csv("numbers.csv", index=False)
    table.to_csv("commas.csv", index=False, sep=";", decimal=",")
    names = {0: "bad", 1: "FAIR", 2.33: "good", 3: "best"}
    table.assign(grade=table["grade"].map(names)).to_csv("labels.csv", index=False)
    with pytest.raises(UserError, match="gains"):
        floors("relevance", "labels.csv")
    gains = {name.lower(): grade for grade, name in names.items()}
    runs = [floors("relevance", "numbers.csv"), floors("relevance", "commas.csv")]
    runs.append(floors("relevance", "labels.csv", gains=gains))
    assert values(runs[0]) == values(runs[1]) == values(runs[2])
    assert runs[0]["results"][0]["n"] == (table["split"] == "test").sum()

    sampled = pd.Series([s["inputs"]["query"] for s in answers(floors("relevance", "numbers.csv", limit=16))])
    assert 1 < sampled.nunique() < 6
    assert sampled.value_counts().to_dict().items() <= table["query"].value_counts().to_dict().items()
    with pytest.raises(UserError, match="--task relevance"):
        floors("esci", "numbers.csv", columns={"target": "grade"})
    table.assign(grade=-1).to_csv("negative.csv", index=False)
    with pytest.raises(UserError, match="below 0"):
        floors("relevance", "negative.csv")


def test_a_language_models_grade_is_its_expected_gain(smoke):
    gains = {"Exact": 1, "Substitute": 0.1, "Complement": 0.01, "Irrelevant": 0}
    for sample in answers(smoke("relevance", method="zero-shot", limit=2), 1):
        weights = np.exp(list(sample["scores"].values()))
        assert sample["prediction"] == pytest.approx(
            weights @ [gains[name] for name in sample["scores"]] / sum(weights)
        )


def test_a_label_task_ranks_by_gains_and_by_given_scores(capsys):
    table = judgements(["Exact", "Partial", "Irrelevant"]).rename(columns={"grade": "label"})
    table.to_csv("pairs.csv", index=False)
    labels = {"format": {"labels": ["Exact", "Partial", "Irrelevant"]}}
    assert "ndcg@10" not in values(floors("esci", "pairs.csv", **labels))
    assert "`gains`" in capsys.readouterr().out
    gains = {"Exact": 2, "Partial": 1, "Irrelevant": 0}
    scored = table.assign(prediction="Exact", score=table["label"].map(gains) - 5)
    assert values(given("esci", "pairs.csv", scored, gains=gains, **labels))["ndcg@10"] == pytest.approx(1)
    with pytest.raises(UserError, match="predicts numbers"):
        given("esci", "pairs.csv", table.assign(prediction=0.5), **labels)


def test_judgements_queries_and_products_may_lie_in_three_files(smoke):
    table = judgements()
    table.to_csv("whole.csv", index=False)
    table[["query_id", "query"]].drop_duplicates().to_csv("queries.csv", sep="\t", index=False)
    products = table[["product_id", "title"]].rename(columns={"product_id": "id", "title": "Product Name"})
    products.to_csv("products.csv", index=False)
    bare = table.drop(columns=["query", "title"])
    pd.concat([bare, bare[:1].assign(product_id="gone")]).to_csv("labels.csv", index=False)
    joins = {"catalogue": "products.csv", "queries": "queries.csv"}
    run = floors("relevance", "labels.csv", **joins)
    assert list(run.samples()) == list(floors("relevance", "whole.csv").samples())
    assert run["rows"]["relevance"]["account"]["left_out"] == {"whose product the catalogue lacks": 1}

    by_id = pd.read_csv(benchmarks.predict(run, "labels.csv", "by_id.csv"))["prediction"]
    by_text = pd.read_csv(benchmarks.predict(run, "whole.csv", "by_text.csv"))["prediction"]
    assert (list(by_id[:-1]), by_id.isna().sum()) == (list(by_text), 1)
    bare.drop(columns="product_id").to_csv("keyless.csv", index=False)
    with pytest.raises(UserError, match="no column 'item'"):
        floors("relevance", "keyless.csv", **joins)
    pd.concat([products, products[:1].assign(**{"Product Name": "other"})]).to_csv("products.csv", index=False)
    with pytest.raises(UserError, match="other content"):
        floors("relevance", "labels.csv", force=True, **joins)


def test_categories_are_scored_by_level_however_the_paths_are_spaced():
    table = pd.read_csv(demo_shop("tables") / "categories.csv")
    table.assign(category=table["category"].str.replace(" > ", ">")).to_csv("products.csv", index=False)
    table["prediction"] = table["category"].where(table.index % 3 == 0, table["category"].sample(frac=1).to_numpy())
    run = given("categories", "products.csv", table.drop(columns="category"))
    true, predicted = ([sample[key] for sample in answers(run)] for key in ("target", "prediction"))
    assert values(run)["macro_f1"] == pytest.approx(f1_score(true, predicted, average="macro"))
    for depth in (1, 2, 3):
        right = [a.split(" > ")[:depth] == b.split(" > ")[:depth] for a, b in zip(true, predicted, strict=True)]
        assert values(run)[f"level_{depth}_accuracy"] == pytest.approx(mean(right))
    mistakes = pd.DataFrame({"a": true, "b": predicted}).query("a != b").value_counts()
    assert run["results"][0]["confused"][0][2] == mistakes.max()
    benchmarks.compare([run], html="page.html")
    assert "Most confused pairs" in Path("page.html").read_text()


def test_a_model_writes_one_of_thousands_of_labels_without_seeing_them(smoke):
    labels = [f"Part {number % 60} > Kind {number}" for number in range(3000)]
    pd.DataFrame({"title": [f"thing {n}" for n in range(3000)], "category": labels}).to_csv("many.csv", index=False)
    run = smoke("categories", data="many.csv", method="zero-shot", limit=4, floors=[])
    assert all(sample["prediction"] in labels and "Kind" not in sample["prompt"] for sample in answers(run, 1))
    assert "confusion" not in run["results"][0]


def test_a_label_with_which_another_begins_can_be_ended():
    assert trie_of(["a", "ab", "c"], [[1], [1, 2], [3]], end=9) == {1: {2: "ab", 9: "a"}, 3: "c"}


def test_several_labels_to_a_row(smoke):
    draw = random.Random(0)
    table = pd.DataFrame({"text": [f"thing number {number}" for number in range(80)]})
    for column in ("label", "prediction"):
        table[column] = [", ".join(draw.sample(WORDS, draw.randint(1, 3))) for _ in range(80)]
    table.drop(columns="prediction").to_csv("things.csv", index=False)
    tasks = {"things": {"format": {"kind": "labels"}, "prompt": {"instruction": "Label it.", "input": ["{text}"]}}}
    run = given("things", "things.csv", table.drop(columns="label"), tasks=tasks)
    binary = MultiLabelBinarizer().fit([WORDS])
    true, predicted = (binary.transform([sample[key] for sample in answers(run)]) for key in ("target", "prediction"))
    for average in ("micro", "macro"):
        assert values(run)[f"{average}_f1"] == pytest.approx(f1_score(true, predicted, average=average))
    assert values(smoke("things", data="things.csv", tasks=tasks, limit=4), 1)["valid_ratio"] == 1


@pytest.mark.parametrize("spelling", [("1", "0"), ("Yes", "no"), ("TRUE", "FALSE"), ("1.0", "0.0")])
def test_matches_in_any_spelling_and_with_any_paired_columns(spelling):
    table = pd.read_csv(demo_shop("tables") / "matching.csv", dtype=str)[:200]
    table.to_csv("clean.csv", index=False)
    table["label"] = table["label"].map(dict(zip(("same", "different"), spelling, strict=True)))
    names = {"left_title": "Title Left", "right_title": "title_right", "left_weight": "ltable_weight"}
    table.assign(cluster_id_left=1, cluster_id_right=2).rename(columns=names).iloc[:, ::-1].to_csv(
        "saved.csv", index=False
    )
    run = floors("matching", "saved.csv", floors=["random"])
    assert list(run.samples()) == list(floors("matching", "clean.csv", floors=["random"]).samples())
    true, predicted = ([sample[key] for sample in answers(run)] for key in ("target", "prediction"))
    expected = precision_recall_fscore_support(true, predicted, pos_label="same", average="binary")[:3]
    assert [values(run)[name] for name in ("precision", "recall", "f1")] == pytest.approx(expected)


def test_pairs_of_ids_are_joined_to_a_catalogue():
    pd.DataFrame({"sku": range(30), "title": [f"thing {n}" for n in range(30)], "Size": 2}).to_csv(
        "all.csv", index=False
    )
    pd.DataFrame({"left_id": range(29), "right_id": range(1, 30), "label": 1}).to_csv("pairs.csv", index=False)
    for sample in floors("matching", "pairs.csv", catalogue="all.csv", floors=["random"]).samples():
        number = int(sample["inputs"]["left_title"].split()[1])
        assert (sample["inputs"]["right_title"], sample["inputs"]["left_size"]) == (f"thing {number + 1}", "2")


@pytest.mark.parametrize("seed", range(10))
def test_no_threshold_has_a_better_f1(seed):
    draw = np.random.default_rng(seed)
    true = draw.random(40) < 0.3
    margins = (true + draw.normal(size=40)).round(1)
    best = max(f1_score(true, margins > threshold) for threshold in np.unique(margins))
    assert f1_score(true, margins > best_threshold(margins, true)) == pytest.approx(best)


def test_the_threshold_comes_from_validation_and_decides_the_answers(smoke):
    settings = {"method": "zero-shot", "validation_size": 30, "floors": [], "limit": 30}
    run = smoke("matching", **settings)
    on_validation = answers(smoke("matching", test_on="validation", **settings), 1)
    margins = np.array([s["scores"]["same"] - s["scores"]["different"] for s in on_validation])
    threshold = best_threshold(margins, np.array([s["target"] == "same" for s in on_validation]))
    assert run["results"][1]["threshold"] == pytest.approx(threshold, abs=1e-4)
    for sample in answers(run, 1):
        assert (sample["prediction"] == "same") == (
            sample["scores"]["same"] - sample["scores"]["different"] > threshold
        )


def test_attribute_pairs_by_hand():
    rows = [
        ("Acme red and blue mat", {"Brand": "Acme", "Color": ["red", "blue"]}, '{"brand": "ACME", "Color": "red"}'),
        ("Zed pan", {"Brand": "Zed"}, '{"Brand": "pan", "Size": "XL"}'),
        ("Plain lamp", {"Color": "Plain"}, "not JSON"),
    ]
    table = pd.DataFrame(rows, columns=["title", "attributes", "prediction"]).assign(split="test")
    table.drop(columns="prediction").to_json("products.jsonl", orient="records", lines=True)
    run = given("attributes", "products.jsonl", table.drop(columns="attributes"))
    expected = {"f1": 4 / 9, "precision": 2 / 4, "recall": 2 / 5, "invented_values": 1 / 4, "valid_ratio": 2 / 3}
    assert values(run) == pytest.approx(expected)
    assert run["results"][0]["by_class"]["Color"] == {"precision": 1, "recall": 1 / 3, "f1": 0.5, "support": 3}
    assert run["results"][0]["invented_values"] == 1


def test_attributes_as_an_object_in_any_file_or_as_a_column_each():
    table = pd.read_json(demo_shop("tables") / "attributes.jsonl", lines=True)[:300]
    table.to_json("object.jsonl", orient="records", lines=True)
    table.to_csv("object.csv", index=False)
    table.to_parquet("object.parquet")
    table[["title", "category"]].join(pd.DataFrame(list(table["attributes"]))).to_csv("columns.csv", index=False)
    files = ("object.jsonl", "object.csv", "object.parquet", "columns.csv")
    first, *others = (list(floors("attributes", name, floors=["dictionary"]).samples()) for name in files)
    assert others == [first] * 3
    assert mean(sample["prediction"].get("Brand") == sample["target"]["Brand"] for sample in first) == 1


@pytest.mark.parametrize("seed", range(40))
def test_every_constrained_answer_is_valid_and_within_the_category(seed):
    draw = random.Random(seed)
    title = " ".join(draw.choices(['12"', "a", "a", "b,", "{x}", "é\\", "(c)", "n/a", ";"], k=draw.randint(0, 9)))
    fields = {"title": title, "category": "Shoes"}
    attributes = Attributes(["Brand", 'Si"ze', "Color", "Scent"], {"shoes": ["Brand", 'Si"ze', "Color"]}, list(fields))
    for kind in (attributes, Labels(WORDS)):
        written = []
        while pieces := kind.continuations(fields, written):
            written.append(draw.choice(pieces))
        prediction, valid = kind.parse(fields, "".join(written))
        assert valid
        assert len("".join(written)) <= kind.longest(fields, lambda pieces, first: max(map(len, pieces)))
        if kind is attributes:
            assert "Scent" not in prediction
            assert all(value in title for listed in prediction.values() for value in listed)
            assert kind.parse(fields, kind.render(fields, prediction)) == (prediction, True)


def test_few_shot_shows_the_nearest_examples_except_in_the_paper_profile(loaded):
    task = loaded("categories", method="few-shot")
    for example in task.test:
        *shots, _ = task.prompt(example).messages()
        assert shots[-1]["content"].split(" > ")[:2] == example.target.split(" > ")[:2]
        assert example.fields["title"] not in [shot["content"].split("Title: ")[-1].split("\n")[0] for shot in shots]
    task = loaded("esci", method="few-shot", profile="paper", data="demo", limit=4)
    assert len({task.prompt(example).answers for example in task.test}) == 1


@pytest.mark.parametrize(
    ("task", "name", "floor", "documented"),
    [("categories", "categories.csv", "majority", 0.26), ("attributes", "attributes.jsonl", "dictionary", 0.58)],
)
def test_floors_on_real_tables(shared, task, name, floor, documented):
    run = floors(task, shared / "tables" / name, floors=[floor])
    assert next(iter(values(run).values())) == pytest.approx(documented, abs=0.01)


def test_an_export_keeps_the_threshold(smoke, exported_answers):
    run = smoke("matching", method="linear", train_size=24, validation_size=90, limit="all", floors=[])
    samples = answers(run)
    assert any(max(sample["scores"], key=sample["scores"].get) != sample["prediction"] for sample in samples)
    benchmarks.export(run, "model")
    assert exported_answers([sample["inputs"] for sample in samples]) == [sample["prediction"] for sample in samples]


def test_they_join_the_built_in_studies():
    def cells(study):
        request = Request.of(task=",".join(TASKS), profile="smoke")
        return [(cell.merge or cell.settings.method, *cell.settings.task) for cell in plan(study, request, 1)]

    assert {("bert", "matching"), ("few-shot", "relevance"), ("lora", "attributes")} <= set(cells("baselines"))
    assert ("bert", "relevance") not in cells("baselines")
    assert ("tuned", *TASKS) in cells("merge-all")
    assert sum(cell[0] == "mean" for cell in cells("merge-pairs")) == 6
