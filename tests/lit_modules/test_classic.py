"""`linear` and `boosted` agree with scikit-learn and with brute force, and work from a table to an export."""

import csv
import itertools
import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from scipy import sparse
from seqeval.metrics.sequence_labeling import get_entities
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import Ridge
from sklearn.svm import LinearSVC

from datamodules.errors import UserError
from datamodules.examples import Example
from datamodules.formats.tags import Tags
from lit_modules.classic import features, scorer, svm, tfidf
from lit_modules.classic.boosted import Boosted
from lit_modules.classic.crf import Crf, Span
from lit_modules.classic.linear import Linear
from lit_modules.classic.schema import Schema, Sides
from lit_modules.classic.spans import spans_of
from lit_modules.classic.trees import PairTrees
from lit_modules.standalone.predictor import Predictor

TITLES = ["red steel kettle", "red red lamp", "oak desk with a lamp", "steel pan", "kettle descaler"]


def example(target=None, group="", **fields):
    return Example("task", "", group, fields, [], target)


def invented_words(count, seed=0):
    chance = random.Random(seed)
    return ["".join(chance.choices("abcdefghijklmnopqrstuvwxyz", k=7)) for _ in range(count)]


def offers(count, seed):
    """Two offers match if they have one model number, which the right one spells with a hyphen in its title."""
    chance = random.Random(seed)
    for row in range(count):
        number = chance.randrange(1000, 9999)
        other = number if row % 3 == 0 else chance.randrange(1000, 9999)
        title = chance.choice(TITLES)
        fields = {"left_title": title, "left_model": f"wh{number}", "right_title": f"{title} WH-{other}"}
        yield example("same" if other == number else "different", str(row), **fields, right_model="")


def shop_task(rows):
    """Writes the rows as a table, and gives the settings of a run on it."""
    with Path("rows.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    lines = [f"{{{name}}}" for name in rows[0] if name != "target"]
    task = {"data": "rows.csv", "format": {"kind": "label"}, "prompt": {"instruction": "Judge.", "input": lines}}
    Path("shop.yaml").write_text(yaml.safe_dump({"tasks": {"shop": task}}))
    return {"task": "shop", "config": "shop.yaml"}


def samples_of(run, system):
    return [sample for sample in run.samples() if sample["system"] == system]


@pytest.mark.parametrize(
    ("view", "options"),
    [
        ("words", {"token_pattern": r"\w+"}),
        ("bigrams", {"token_pattern": r"\w+", "ngram_range": (2, 2)}),
        ("characters", {"analyzer": "char_wb", "ngram_range": (3, 4)}),
    ],
)
def test_tfidf_has_the_cosines_of_scikit_learn(view, options):
    titles = [title.replace(" a ", " ") for title in TITLES] + ["", "red steel pan"]
    counts = tfidf.Terms.counted(titles)
    ours = getattr(tfidf.weighted(counts, tfidf.inverse_frequencies(counts)), view)
    theirs = TfidfVectorizer(sublinear_tf=True, **options).fit_transform(titles)
    np.testing.assert_allclose((ours @ ours.T).toarray(), (theirs @ theirs.T).toarray(), atol=1e-6)


@pytest.mark.parametrize("labels", [2, 5])
def test_the_machines_are_those_of_scikit_learn(labels, monkeypatch):
    monkeypatch.setattr(svm, "SOLVER", {"dual": True, "tol": 1e-6, "max_iter": 10_000})
    rows = sparse.random_array((200, 80), density=0.1, format="csr", dtype=np.float32, rng=0)
    targets = np.arange(200) % labels
    ours = svm.fit_labels(rows, targets, labels, 0).scores(rows)
    theirs = LinearSVC(dual=False, tol=1e-8).fit(rows, targets).decision_function(rows)
    np.testing.assert_allclose(ours[:, 1] if labels == 2 else ours, theirs, atol=5e-3)
    ridge = Ridge(alpha=0.5).fit(rows.toarray(), targets).predict(rows.toarray())
    np.testing.assert_allclose(svm.fit_grades(rows, targets.astype(float), 0).scores(rows)[:, 0], ridge, atol=0.02)


def test_the_crf_agrees_with_a_sum_over_every_sequence_of_tags():
    torch.manual_seed(0)
    names = Tags(["a", "b"]).tags
    crf = Crf(2).requires_grad_(False)
    crf.transitions.normal_()
    lengths = [4, 1, 3]
    emissions = torch.randn(sum(lengths), 5)
    gold = [[1, 2, 0, 3], [3], [3, 3, 4]]
    expected_loss = 0
    expected = {}
    for row, scores in enumerate(emissions.split(lengths)):
        weights = {}
        for tags in itertools.product(range(5), repeat=len(scores)):
            spelt = ["O", *(names[tag] for tag in tags)]
            if all(tag[0] != "I" or before[2:] == tag[2:] for before, tag in itertools.pairwise(spelt)):
                moves = sum(crf.transitions[pair] for pair in itertools.pairwise([5, *tags, 5]))
                weights[tags] = float((moves + scores[range(len(tags)), tags].sum()).exp())
        total = sum(weights.values())
        expected_loss -= np.log(weights[tuple(gold[row])] / total)
        for tags, weight in weights.items():
            for kind, first, last in get_entities([names[tag] for tag in tags]):
                key = (row, Span("ab".index(kind), first, last + 1))
                expected[key] = expected.get(key, 0) + weight / total
    assert float(crf.loss(emissions, lengths, gold)) == pytest.approx(expected_loss, abs=1e-4)
    for threshold in (1e-9, 0.1):
        found = {(row, span): share for share, row, span in crf.span_probabilities(emissions, lengths, threshold)}
        assert found == pytest.approx({key: share for key, share in expected.items() if share > threshold}, abs=1e-5)
    for spans in crf.decode(emissions, lengths, 0.01):
        assert all(first.end <= second.start for first, second in itertools.pairwise(spans))


def test_tags_are_read_as_seqeval_reads_them():
    tags = ["I-a", "I-a", "I-b", "O", "I-b", "B-b", "I-b"]
    spans = spans_of(Schema("tags", ["a", "b"], ["query"])).spans(example(tags))
    assert [("ab"[kind], start, end - 1) for kind, start, end in spans] == get_entities(tags)


def test_attribute_values_come_back_as_the_title_spells_them():
    reader = spans_of(Schema("attributes", ["Brand", "Color", "Size"], ["category", "title"]))
    target = {"Color": ["red", "mauve"], "Brand": ["Red Wing"], "Size": ["9.5 M"]}
    row = example(target, title="Red Wing boot,Red (9.5 M)", category="Shoes")
    found = reader.answer(row, reader.spans(row)).prediction
    assert found == {"Brand": ["Red Wing"], "Color": ["Red"], "Size": ["9.5 M"]}


def test_fields_pair_up_by_name():
    assert Sides.of(["left_a", "left_b", "right_b", "right_c"]).pairs == [("left_b", "right_b")]
    assert Sides.of(["brand", "search_term", "title"]).pairs == [("search_term", "brand"), ("search_term", "title")]
    assert Sides.named(["title", "description"]) is None
    assert Sides.of(["title"]) is None


def test_many_labels_are_learnt_over_blocks_within_a_budget_of_weights(monkeypatch):
    monkeypatch.setattr(features, "MAX_SHARD_ROWS", 100)
    monkeypatch.setattr(scorer, "MAX_BLOCK_TERMS", 5000)
    monkeypatch.setattr(svm, "MAX_WEIGHTS", 60 * 30)
    labels = invented_words(60)
    filler = invented_words(40, seed=1)
    chance = random.Random(0)
    # The rows are sorted, so each block lacks half the labels. The last label has only its name.
    rows = [example(label, title=f"{label} {chance.choice(filler)}") for label in labels[:-1] for _ in range(6)]
    model = Linear.new_model(Schema("label", labels, ["title"]))
    model.fit(rows, 0)
    answers = model.answer([example(title=f"{filler[0]} {label}") for label in labels])
    assert [answer.prediction for answer in answers] == labels
    assert model.model.weights.nnz <= 60 * 30
    assert all(len(answer.scores) == 20 and answer.prediction in answer.scores for answer in answers)


@pytest.mark.parametrize("method", [Linear, Boosted])
def test_model_numbers_that_training_never_saw_are_matched(method):
    model = method.new_model(Schema("label", ["different", "same"], list(next(offers(1, 0)).fields)))
    model.fit(offers(120, 0), *([[], 30, 7, 0] if method is Boosted else [0]))
    answers = model.answer(list(offers(30, 1)))
    assert [answer.prediction for answer in answers] == [answer.example.target for answer in answers]
    assert np.exp(list(answers[0].scores.values())).sum() == pytest.approx(1)


def test_trees_find_nothing_in_labels_that_only_a_group_explains():
    """The linear model can learn each query's label by heart. The trees must not see that as skill."""
    chance = random.Random(0)
    queries = {query: chance.choice("ab") for query in invented_words(60)}
    rows = [example(label, query, query=query, title="lamp") for query, label in queries.items() for _ in range(4)]
    table, numbers = PairTrees(Schema("label", ["a", "b"], ["query", "title"]))._labelled(rows, 0)
    assert np.mean(table[:, -2:].argmax(1) == numbers) < 0.7


@pytest.mark.parametrize("method", [Linear, Boosted])
@pytest.mark.parametrize(
    ("kind", "labels", "rows"),
    [
        ("label", ["a"], [("x", "y", "a")] * 2),
        ("label", ["a", "b", "c"], [("x", "y", "b")]),
        ("label", ["a", "b"], [("", "", "b"), ("", "", "b"), ("", "", "a")]),
        ("grade", [], [("x", "y", 2.0), ("z", "", 2.0)]),
    ],
)
def test_a_degenerate_table_gives_its_most_common_target(method, kind, labels, rows):
    model = method.new_model(Schema(kind, labels, ["query", "title"]))
    examples = [example(target, query=query, title=title) for query, title, target in rows]
    model.fit(examples, *([[], 5, 7, 0] if method is Boosted else [0]))
    assert model.answer([example(query="🙂", title="電気ケトル 1.7")])[0].prediction == rows[0][2]


@pytest.mark.parametrize(
    ("task", "method"), [("esci", Linear), ("queryner", Linear), ("attributes", Linear), ("relevance", Boosted)]
)
def test_a_run_predicts_and_exports_with_the_answers_that_were_scored(smoke, cli, task, method):
    name = method.__name__.lower()
    run = smoke(task, method=name, train_size=120, floors=[], out="run")
    assert next(iter(run.method_results[0]["metrics"].values()))["value"] > 0.6
    assert {path.suffix for path in Path(run.method_results[0]["checkpoint"]).iterdir()} == {".json", ".safetensors"}
    samples = samples_of(run, name)
    expected = [sample["prediction"] for sample in samples]
    rows = [{key: sample["inputs"][key] for key in run.settings.tasks[task].prompt.fields} for sample in samples]
    Path("new.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    assert cli("predict", "run", "--input", "new.jsonl", "--out", "answers.jsonl")[0] == 0
    assert [json.loads(line)["prediction"] for line in Path("answers.jsonl").read_text().splitlines()] == expected
    assert cli("export", "run", "--out", "model")[0] == 0
    assert Predictor("model").predict(rows) == expected


def test_the_floor_learns_from_the_rows_of_the_run(smoke):
    floor = "lit_modules.classic.linear:LinearFloor"
    run = smoke(method="linear", train_size=12, floors=[floor])
    pairs = zip(samples_of(run, "linear"), samples_of(run, "LinearFloor"), strict=True)
    assert all(ours["scores"] == floors["scores"] for ours, floors in pairs)


def test_boosted_refuses_a_single_text(smoke):
    rows = [{"title": f"{word} lamp", "target": "ab"[number % 2]} for number, word in enumerate(invented_words(20))]
    with pytest.raises(UserError, match="needs two fields"):
        smoke(**shop_task(rows), method="boosted")
