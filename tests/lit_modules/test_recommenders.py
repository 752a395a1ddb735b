"""The item rankers that need no language model, and the language models that start from them."""

import csv
import json
import random
from collections import Counter, defaultdict
from dataclasses import replace
from datetime import datetime, timedelta
from itertools import permutations
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.sparse import random_array
from torch.nn import functional

import benchmarks
from benchmarks.runs.reopen import reopened
from benchmarks.settings import RunSettings
from datamodules.errors import UserError
from datamodules.purchases import Purchases
from lit_modules.recommenders import graphs, pair_features
from lit_modules.recommenders.evidence import Evidence
from lit_modules.recommenders.linear import LinearRecommender
from lit_modules.recommenders.questions import folds, questions_of
from lit_modules.recommenders.sasrec import next_purchases
from lit_modules.recommenders.sasrec_network import CatalogueCrossEntropy, SasRecNetwork
from lit_modules.recommenders.settings import BoostedFloorSettings, NetworkSettings
from lit_modules.recommenders.softmax import CandidateSoftmax
from lit_modules.settings import SystemSettings

ITEMS = 80
EVERYTHING = {"train_size": "all", "validation_size": 200, "limit": "all"}


def write_orders(next_order, customers=120, rounds=5):
    """Writes a shop in which titles say nothing. `next_order` gets a customer's orders so far. Gives its lines."""
    chance = random.Random(0)
    history = defaultdict(list)
    lines = []
    for order in range(customers * rounds):
        customer = f"c{chance.randrange(customers)}"
        history[customer].append(next_order(history[customer], chance))
        placed = (datetime(2025, 1, 1) + timedelta(hours=order)).isoformat(" ")
        lines += [[customer, f"o{order}", f"p{item}", chr(0x4E00 + item), placed] for item in history[customer][-1]]
    with Path("orders.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([["customer_id", "order_id", "sku", "title", "date"], *lines])
    return lines


def successor(history, chance):
    return [(history[-1][0] + 1) % ITEMS if history else chance.randrange(ITEMS)]


def noise(history, chance):
    return chance.sample(range(ITEMS), 4)


def habit(history, chance):
    return list({*noise(history, chance)[:2], *(chance.sample(history[0], 2) if history else noise(history, chance))})


def scores(results, metric):
    return {result["system"]: result["metrics"][metric]["value"] for result in results["results"]}


def samples(results, system):
    return [sample for sample in results.samples() if sample["system"] == system]


def test_the_softmax_has_the_loss_and_the_derivatives_that_autograd_finds():
    labels = np.array([0, 1, 0, 0.5, 0.5, 0, 0])
    offsets = np.array([1.0, 0, 1, 0, 0, 2, 2])
    values = torch.randn(7, dtype=torch.float64)

    def loss(values):
        parts = (values + torch.tensor(offsets)).split([3, 4])
        return -torch.cat([part.log_softmax(0) for part in parts]) @ torch.tensor(labels)

    value, gradient, curvature = CandidateSoftmax(labels, np.array([3, 4]), offsets)(values.numpy())
    assert value == pytest.approx(loss(values).item())
    assert gradient == pytest.approx(torch.autograd.functional.jacobian(loss, values).numpy())
    assert curvature == pytest.approx(torch.autograd.functional.hessian(loss, values).diag().numpy())


def test_the_blockwise_cross_entropy_is_torchs():
    states = torch.randn(150, 8, requires_grad=True)
    items = torch.randn(40, 8, requires_grad=True)
    targets = torch.randint(40, (150,))
    ours = CatalogueCrossEntropy.apply(states, items, targets) / 150
    theirs = functional.cross_entropy(states @ items.T, targets)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(torch.autograd.grad(ours, [states, items]), torch.autograd.grad(theirs, [states, items]))


def test_a_state_of_sasrec_sees_neither_later_purchases_nor_other_users():
    network = SasRecNetwork(20, NetworkSettings()).eval()
    together = network(torch.tensor([1, 2, 3, 4, 5, 6, 7]), torch.tensor([2, 5]))
    torch.testing.assert_close(together[:2], network(torch.tensor([1, 2]), torch.tensor([2])))
    torch.testing.assert_close(together[2:5], network(torch.tensor([3, 4, 5]), torch.tensor([3])))


def test_sasrec_learns_to_follow_a_purchase_with_any_item_of_the_next_order():
    history = Purchases(np.zeros(6, int), np.arange(6), np.array([2, 2, 1, 0, 0, 0]), np.zeros(6))
    pairs = {pair for _ in range(100) for pair in zip(*next_purchases(history, 50), strict=True)}
    assert pairs == {(0, 2), (1, 2), (2, 3), (2, 4), (2, 5)}


def test_the_graphs_have_the_edges_that_loops_find():
    histories = [np.random.default_rng(user).permutation(12)[: 2 + user % 7] for user in range(20)]
    counts = Counter(np.concatenate(histories).tolist())
    together = np.zeros((12, 12))
    follows = np.zeros((12, 12))
    for history in histories:
        for (place, item), (later, other) in permutations(enumerate(history), 2):
            weight = (counts[item] * counts[other]) ** -0.5
            together[item, other] += weight / len(history)
            follows[item, other] += weight * 0.6 ** (later - place - 1) if 0 < later - place <= 5 else 0
    purchases = Purchases.of_histories(histories)
    assert graphs.co_occurrence(purchases, 12).toarray() == pytest.approx(together, abs=1e-6)
    assert graphs.transitions(purchases, 12).toarray() == pytest.approx(follows, abs=1e-6)


def test_a_pruned_product_keeps_each_rows_largest_entries_off_the_diagonal():
    matrix = random_array((600, 30), density=0.3, rng=0, format="csr")
    whole = (matrix @ matrix.T).toarray()
    np.fill_diagonal(whole, 0)
    whole[whole < np.sort(whole)[:, [-5]]] = 0
    assert np.allclose(graphs.pruned_product(matrix, matrix.T.tocsr(), 5).toarray(), whole)


def test_a_large_catalogue_finds_near_twins_within_its_cells(monkeypatch):
    monkeypatch.setattr(pair_features, "MAX_CELL", 64)
    chance = np.random.default_rng(0)
    vectors = pair_features.unit_rows(
        np.repeat(chance.normal(size=(100, 32)), 2, 0) + chance.normal(0, 1e-3, (200, 32))
    )
    found = pair_features.nearest(vectors).toarray()
    assert np.mean(found[np.arange(200), np.arange(200) ^ 1] > 0.2) > 0.95


@pytest.mark.parametrize("name", ["bundles", "rerank"])
def test_no_fold_holds_the_order_that_its_questions_ask_about(loaded, name):
    lines = write_orders(habit)
    task = loaded(name, data="orders.csv", method="linear", **EVERYTHING)
    catalogue = task.catalogue
    questions = questions_of(catalogue, task.train)
    covered = []
    for places, known in folds(catalogue.purchases, questions, 10):
        covered += places.tolist()
        for question in (questions[place] for place in places):
            given = dict(zip(question.context, question.counts, strict=True)) if name == "rerank" else {}
            assert Counter(known.of_basket(question.basket).items) == given
    assert sorted(covered) == list(range(len(questions)))
    assert len(catalogue.purchases) < len(lines)


@pytest.mark.parametrize("method", ["linear", "boosted"])
def test_random_baskets_teach_nothing_even_on_the_training_questions(planned, method):
    """A feature that had seen its question's answer would be trusted, and give that answer away afterwards."""
    write_orders(noise)
    system = planned("bundles", data="orders.csv", method=method, **EVERYTHING).system
    system.learn()
    examples = list(system.task.train)[:400]
    hits = [answer.prediction == answer.example.target for answer in system.answer(system.task, examples)]
    assert np.mean(hits) < 0.3


def test_the_linear_score_of_the_whole_catalogue_is_that_of_each_pair(loaded):
    write_orders(habit)
    task = loaded("rerank", data="orders.csv", method="linear", candidates="all", **EVERYTHING)
    model = LinearRecommender.fitted(task, task.train, 0).model
    evidence = Evidence(task.catalogue, task.catalogue.purchases)
    questions = [
        replace(question, candidates=np.arange(ITEMS)) for question in questions_of(task.catalogue, task.train)
    ]
    pairs = model.of_columns(evidence.columns(questions))
    assert np.allclose(model.of_catalogue(evidence, questions).ravel(), pairs, atol=1e-4)


@pytest.mark.parametrize(
    ("method", "settings"), [("linear", {}), ("boosted", {}), ("sasrec", {"epochs": 25, "learning_rate": 0.01})]
)
def test_a_ranker_learns_what_follows_what_and_predicts_and_exports_it(smoke, method, settings):
    write_orders(successor)
    run = {"data": "orders.csv", "candidates": "all", "floors": ["popularity"], **EVERYTHING}
    results = smoke("rerank", method=method, **run, **settings)
    found = scores(results, "ndcg@10")
    assert found[method] > 0.8 > 0.2 > found["popularity"]
    assert {path.suffix for path in Path(results.checkpoint).iterdir()} <= {".json", ".safetensors"}
    assert benchmarks.compare([results]).pairs[0].verdict == "better"

    tested = samples(results, method)
    assert {len(sample["prediction"]) for sample in tested} == {len(sample["scores"]) for sample in tested} == {20}
    asked = [{key: value for key, value in row["inputs"].items() if key.startswith("context_")} for row in tested]
    Path("asked.jsonl").write_text("\n".join(map(json.dumps, asked)))
    answers = map(json.loads, benchmarks.predict(results, "asked.jsonl", "answers.jsonl").read_text().splitlines())
    assert [answer["prediction"] for answer in answers] == [sample["prediction"] for sample in tested]

    with (benchmarks.export(results, "exported") / "related.csv").open(encoding="utf-8") as file:
        firsts = [row for row in csv.DictReader(file) if row["rank"] == "1"]
    assert np.mean([int(row["related_item"][1:]) == (int(row["item"][1:]) + 1) % ITEMS for row in firsts]) > 0.7


def test_buy_again_ranks_by_orders_and_then_by_time(smoke):
    lines = write_orders(habit)
    results = smoke("rerank", data="orders.csv", method="floors", candidates="all", limit=30)
    test_start = min(line[4] for line in lines[int(0.89 * len(lines)) :])
    for sample in samples(results, "buy-again"):
        history = [line for line in lines if line[0] == sample["group"]]
        history = history[: sum(sample["inputs"]["context_counts"])]
        assert history[0][4] < test_start
        merit = {line[2]: (sum(other[2] == line[2] for other in history), line[4]) for line in history}
        ranked = [merit.get(id_, (0, "")) for id_ in sample["prediction"]]
        assert ranked[: len(merit)] == sorted(merit.values(), reverse=True)[:20]
    found = scores(results, "ndcg@10")
    assert min(found["buy-again"], found["linear"]) > 2 * found["random"]


def test_every_floor_ranks_the_whole_catalogue_as_it_ranks_a_list_of_all_items(planned):
    run = planned("rerank", method="linear", candidates="all")
    task = run.data.tasks["rerank"]
    example = task.test.take([0])[0]
    others = [id_ for id_ in task.catalogue.ids if id_ not in example.fields["context_ids"]]
    listed = replace(example, fields=example.fields | {"candidate_ids": others, "candidates": others})
    assert "buy-again" not in [floor.name for floor in run.floors]
    for floor in run.floors:
        floor.load(None)
        whole, by_list = floor.answer(task, [example, listed])
        assert set(whole.prediction) <= set(others)
        if floor.name != "random":
            best = sorted(by_list.scores.values(), reverse=True)[:20]
            assert [by_list.scores[id_] for id_ in whole.prediction] == pytest.approx(best)


def test_the_linear_floor_is_the_method_on_the_runs_own_rows(smoke):
    method = smoke("bundles", method="linear", floors=[], train_size=40)
    beside = smoke("bundles", method="boosted", floors=["linear"], train_size=40)
    assert [row["scores"] for row in samples(beside, "linear")] == [row["scores"] for row in samples(method, "linear")]

    stored = Path(beside.checkpoint, "ranker_config.json")
    stored.write_text(stored.read_text().replace("leaf_value=", "leaf_value=1", 1))
    with pytest.raises(UserError, match="changed"):
        reopened(beside)


def test_per_candidate_starts_from_boosted_and_is_tested_against_it(smoke):
    shared = {"floors": ["tf-idf"], "limit": 8}
    alone = smoke("bundles", method="boosted", train_size="all", validation_size=2000, **shared)
    results = smoke("bundles", method="per-candidate", stages=["text"], **shared)
    start = samples(results, "boosted")
    assert [sample["scores"] for sample in start] == [sample["scores"] for sample in samples(alone, "boosted")]
    assert "boosted (floor)" in [pair.against for pair in benchmarks.compare([results]).pairs]

    system = reopened(results)
    system.has_start = False
    added = system.answer(system.task, list(system.task.test))
    for total, first, second in zip(samples(results, "per-candidate"), start, added, strict=True):
        summed = torch.tensor([first["scores"][id_] + second.scores[id_] for id_ in total["scores"]])
        assert list(total["scores"].values()) == pytest.approx(summed.log_softmax(0).tolist(), abs=1e-4)
    with pytest.raises(UserError, match="needs its items' features"):
        benchmarks.export(results, "exported")


def test_the_boosted_floor_takes_no_setting_of_the_run_by_accident():
    assert BoostedFloorSettings.model_fields.keys() & RunSettings.model_fields.keys() <= set(
        SystemSettings.model_fields
    )


def test_the_start_of_a_training_question_has_not_seen_its_answer(planned):
    write_orders(noise, rounds=3)
    system = planned("bundles", data="orders.csv", method="per-candidate", train_size=300).system
    started = system.shortlisted(system.task, list(system.task.train))
    firsts = [example.fields["candidate_ids"][np.argmax(example.fields["start_scores"])] for example in started]
    assert np.mean([first == example.target for first, example in zip(firsts, started, strict=True)]) < 0.17


@pytest.mark.parametrize(("name", "method"), [("bundles", "lora"), ("rerank", "per-candidate")])
def test_a_language_model_reranks_the_top_of_boosted(smoke, name, method):
    write_orders(habit, rounds=3)
    settings = {"model": "random:llama", "stages": ["text"], "floors": [], "limit": 4, "test_on": "validation"}
    results = smoke(name, data="orders.csv", method=method, candidates="all", **settings)
    shortlists = {row["id"]: row["inputs"]["candidate_ids"][:8] for row in samples(results, "boosted")}
    assert {row["id"]: row["inputs"]["candidate_ids"] for row in samples(results, method)} == shortlists
    assert benchmarks.compare([results], html="report.html").pairs[0].against == "boosted (floor)"
