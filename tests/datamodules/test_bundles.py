import json
import os
import re
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from benchmarks.config import Request, resolve
from datamodules.bundle_splits import cold_split
from datamodules.catalogue import Catalogue, incidence_of, terms
from datamodules.errors import UserError
from datamodules.examples import Example
from datamodules.files.media import MediaFiles
from datamodules.formats.items import Choice
from datamodules.sources import bundle_files
from datamodules.sources.questions import item_fields
from lit_modules.baselines.item_floors import TfIdf
from lit_modules.settings import FloorSettings


def lines(folder, *names):
    rows = {}
    for line in (line for name in names for line in (folder / name).read_text().splitlines()):
        owner, *items = line.split(", ")
        rows.setdefault(owner, []).extend(items)
    return rows


@pytest.mark.parametrize("negatives", ["uniform", "popularity", "hard"])
def test_questions_follow_the_published_split_and_are_the_same_for_every_system(loaded, demo, negatives):
    folder = demo("bundles")
    info = json.loads((folder / "item_info.json").read_text())
    for number, item in info.items():
        item["title"] = item["title"].split(" ", 1)[1].swapcase() if int(number) % 2 else item["title"].split(" ", 1)[1]
    (folder / "item_info.json").write_text(json.dumps(info))
    given, truth = lines(folder, "bi_test_input.txt"), lines(folder, "bi_test_gt.txt")
    settings = {"data": folder, "limit": "all", "candidates": 20, "negatives": negatives}
    test = list(loaded("bundles", **settings).test)
    assert sorted((q.group, q.target) for q in test) == sorted((b, i) for b, own in truth.items() for i in own)
    for question in test:
        fields = question.fields
        assert sorted(fields["context_ids"]) == sorted(given[question.group])
        assert set(fields["candidate_ids"]) & {*given[question.group], *truth[question.group]} == {question.target}
        assert len({title.lower() for title in fields["candidates"]}) == 20
    assert len({question.fields["candidate_ids"].index(question.target) for question in test}) > 15
    assert list(loaded("bundles", **settings, seed=5, method="zero-shot").test) == test


def test_harder_negatives_take_a_floors_advantage_away(smoke, shared):
    def floor(folder, name, negatives):
        run = smoke(
            "bundles",
            method="floors",
            data=shared / "bundles" / folder,
            limit="all",
            floors=[name],
            negatives=negatives,
        )
        return run["results"][0]["metrics"]["hit_rate"]["value"]

    assert floor("bundlerec_clothing", "tf-idf", "uniform") == pytest.approx(0.61, abs=0.05)
    assert floor("bundlerec_clothing", "tf-idf", "hard") < 0.35
    assert floor("mango_outfits", "popularity", "uniform") == pytest.approx(0.36, abs=0.04)
    assert floor("mango_outfits", "popularity", "popularity") < 0.16


def test_the_papers_split_is_eight_to_one_to_one(loaded):
    task = loaded("bundles", split="random")
    assert [task.pools[split]["group"].nunique() for split in ("train", "validation", "test")] == [256, 32, 32]


def test_a_cold_split_shares_no_item_not_even_a_negative(loaded):
    task = loaded("bundles", split="cold", train_size="all", limit="all")
    train, test = (
        {id_ for q in split for key in ("context_ids", "candidate_ids") for id_ in q.fields[key]}
        for split in (task.train, task.test)
    )
    assert train and test and not train & test


@pytest.mark.parametrize("seed", range(12))
def test_a_cold_split_of_any_graph_is_cold_and_drops_nothing_where_components_allow(seed):
    random, items = np.random.default_rng(seed), (2000, 150)[seed % 2]
    bundles = {str(n): random.choice(items, random.integers(2, 4), replace=False) for n in range(120)}
    split_of = cold_split(bundles, items, seed)
    own = {
        split: {i for name in split_of if split_of[name] == split for i in bundles[name]}
        for split in set(split_of.values())
    }
    assert not own["train"] & (own["test"] | own["validation"])
    assert list(split_of.values()).count("train") >= 48
    assert (len(split_of) == 120) == (items == 2000)


@pytest.mark.parametrize(
    "respell",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n\r\n"),
        lambda text: text.replace(", ", "\t"),
        lambda text: text.replace(", ", ";").replace("\n", ";;\n"),
        lambda text: "\n".join(reversed(text.splitlines())),
    ],
)
def test_files_as_people_save_them_give_the_same_questions(loaded, demo, respell):
    folder = demo("bundles")
    for path in folder.glob("*.txt"):
        path.write_bytes(respell(path.read_text()).encode())
    clean, saved = loaded("bundles"), loaded("bundles", data=folder)
    assert list(saved.test) == list(clean.test)
    assert list(saved.train) == list(clean.train)


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


def append(path, text):
    path.write_text(path.read_text() + text)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda f: append(f / "bi_train.txt", "900, 1, 288\n"), r"bi_train.txt: the line of 900 names item 288"),
        (lambda f: append(f / "ui_full.txt", "900\n901, -1\n"), r"ui_full.txt: the line of 901 names item -1"),
        (lambda f: append(f / "bi_test_gt.txt", "900, x\n"), r"bi_test_gt.txt must hold lines of whole numbers"),
        (lambda f: append(f / "bi_test_gt.txt", "900, 1\n"), r"Bundle 900 is in only one of"),
        (lambda f: (f / "bi_valid_gt.txt").unlink(), r"has no bi_valid_gt.txt"),
        (lambda f: (f / "count.json").write_text('{"#I": 3}'), r"item_info.json has 288 items"),
        (lambda f: torch.save(torch.ones(3, 4), f / "content_feature.pt"), r"content_feature.pt has 3 rows"),
        (lambda f: torch.save(Trap(), f / "item_cf_feature.pt"), r"item_cf_feature.pt is damaged, or holds more"),
    ],
)
def test_a_spoilt_folder_is_named_with_its_cause(cli, demo, spoil, message):
    spoil(folder := demo("bundles"))
    for words in (("data",), ("run", "benchmark")):
        status, _, error = cli(*words, "--task", "bundles", "--profile", "smoke", "--data", folder)
        assert (status, bool(re.search(message, error))) == (2, True), error
    assert not Path("sprung").exists()
    assert not list(Path().glob("checkpoints/*/card.json"))


def test_too_many_candidates_are_refused(smoke):
    with pytest.raises(UserError, match=r"item_info.json has too few items for 290 candidates"):
        smoke("bundles", method="floors", candidates=290)
    with pytest.raises(UserError, match="20 candidates at most"):
        smoke("bundles", candidates=21)


def test_table_1(cli, demo):
    folder = demo("bundles")
    pairs = sum(map(len, lines(folder, *(path.name for path in folder.glob("bi_*"))).values()))
    append(folder / "ui_full.txt", "200, 7, 7, 7, 7, 7\n")
    _, output, _ = cli("data", "--task", "pog", "--data", folder)
    row = output.split("#Avg.U/I")[1].splitlines()[2].split()
    assert row == ["201", "288", "320", str(pairs), "1,005", f"{pairs / 320:.2f}", f"{pairs / 288:.2f}", "5.00", "3.49"]


def test_the_official_download_lists_the_repository_and_names_what_is_missing(loaded, demo, serve, monkeypatch):
    folder, asked = demo("bundles"), []
    torch.save(torch.ones(288, 2), folder / "pog_LightGCN_bi_feature.pt")

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            if "BundleConstruction" not in self.path:
                return self.send_error(404)
            asked.append(self.path)
            names = [f"data/pog/{path.name}" for path in folder.iterdir() if path.is_file()]
            listing = [{"type": "file", "path": name, "size": 1, "oid": "0"} for name in names]
            body = (
                json.dumps(listing).encode() if "/tree/" in self.path else (folder / Path(self.path).name).read_bytes()
            )
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    monkeypatch.setenv("AISLEBENCH_CACHE", str(Path("cache").resolve()))
    monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", serve(Hub))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    assert list(loaded("pog", data="official").test) == list(loaded("pog", data=folder).test)
    assert all(bundle_files.REVISION in path for path in asked)
    assert not any("LightGCN" in path for path in asked)
    count = len(asked)
    loaded("pog", data="official")
    assert len(asked) == count
    with pytest.raises(UserError, match=r"has no item_info.json, bi_train.txt.* for spotify"):
        loaded("spotify", data="official")


@pytest.mark.parametrize(
    ("output", "item"),
    [
        ("B", "y"),
        (" (C) ", "z"),
        ("A.", "x"),
        ("B. Red kettle", "y"),
        ("D", None),
        ("b", None),
        ("A fine pick", None),
        ("", None),
    ],
)
def test_only_an_offered_letter_is_valid(output, item):
    assert Choice([]).parse({"candidates": "123", "candidate_ids": list("xyz")}, output) == (item, item is not None)


def test_equal_scores_give_chance_wherever_the_target_stands():
    questions = [
        {"context": [str(n)], "candidates": list("ABCDE"), "candidate_ids": list("abcde")} for n in range(2000)
    ]
    picks = [Choice([]).from_scores(fields, [0] * 5) for fields in questions]
    assert all(picks.count(id_) / 2000 == pytest.approx(0.2, abs=0.03) for id_ in "abcde")


def test_floors_by_hand(smoke, demo):
    from sklearn.feature_extraction.text import TfidfVectorizer

    folder = demo("bundles")
    train = [set(items) for items in lines(folder, "bi_train.txt").values()]
    titles = [item["title"] for item in json.loads((folder / "item_info.json").read_text()).values()]
    cosines = ((vectors := TfidfVectorizer().fit_transform([*titles, "x"])) @ vectors.T).toarray()
    formulas = {
        "popularity": lambda seeds, item: sum(item in bundle for bundle in train),
        "co-occurrence": lambda seeds, item: sum(len(bundle & set(seeds)) for bundle in train if item in bundle),
        "tf-idf": lambda seeds, item: sum(cosines[int(seed), int(item)] for seed in seeds),
    }
    for sample in smoke("bundles", method="floors", floors=list(formulas)).samples():
        scores = {
            item: int(score) if sample["system"] == "co-occurrence" else score
            for item, score in sample["scores"].items()
        }
        expected = {item: formulas[sample["system"]](sample["inputs"]["context_ids"], item) for item in scores}
        assert scores == pytest.approx(expected, abs=1e-4)
        assert scores[sample["prediction"]] == max(scores.values())


def test_chinese_titles_share_terms():
    assert terms("黑色高跟鞋 8CM") == ["黑", "色", "高", "跟", "鞋", "黑色", "色高", "高跟", "跟鞋", "8cm"]


def test_repeats_in_a_basket_count_once():
    assert incidence_of([np.array([1, 1, 0]), np.array([], dtype=int)], 3).toarray().tolist() == [[1, 1, 0], [0, 0, 0]]


@pytest.mark.parametrize(("name", "documented"), [("pog", 0.12), ("spotify", 0.31)])
def test_tf_idf_on_real_questions(shared, name, documented):
    questions = list(
        map(json.loads, (shared / f"bundles/questions/{name}.jsonl").read_text(encoding="utf-8").splitlines())
    )
    titles = sorted({title for own in questions for title in own["seeds"] + own["candidates"]})
    nothing = MediaFiles([], [], Path())
    catalogue = Catalogue(titles, titles, nothing, nothing, incidence_of([], len(titles)), [], histories=False)
    task = SimpleNamespace(
        name=name,
        catalogue=catalogue,
        format=Choice([]),
        settings=resolve(Request.of(task="bundles")).tasks["bundles"],
    )
    floor = TfIdf("tf-idf", FloorSettings(method="floors", module=""), {name: task})
    hits = 0
    for question in questions:
        fields = item_fields(catalogue, catalogue.rows(question["seeds"]), catalogue.rows(question["candidates"]))
        (answer,) = floor.answer(task, [Example(task=name, id="", group="", fields=fields, items=[], target=None)])
        hits += answer.prediction == question["candidates"][question["answer"]]
    assert hits / len(questions) == pytest.approx(documented, abs=0.01)
