"""A shop's own files give the right score or a refusal, and lose nothing."""

import csv
import random
import tracemalloc
import unicodedata
from pathlib import Path

import pandas as pd
import pytest
from rouge_score.rouge_scorer import RougeScorer

import benchmarks
from benchmarks import UserError
from benchmarks.config import Request, resolve
from datamodules.formats.title_lists import read_ranking
from datamodules.sources.cleaning import without_markup

LABELS = ["Exact", "Substitute", "Complement", "Irrelevant"]


def pairs(queries=40):
    chance = random.Random(0)
    rows = [[f"café mug {n // 4}", f"Mug no. {n}", chance.choice(LABELS)] for n in range(4 * queries)]
    return pd.DataFrame(rows, columns=["query", "title", "label"])


def products(count=100):
    kinds = [["kettle", "lamp", "rug"][n % 7 % 3] for n in range(count)]
    titles = [f"{kind} number {n}" for n, kind in enumerate(kinds)]
    return pd.DataFrame({"title": titles, "brand": "Norvik", "label": kinds})


def save(rows, name="table.csv"):
    rows.to_csv(name, index=False)
    return name


def declared(*lines, kind="label"):
    prompt = {"instruction": "Say it.", "input": list(lines or ["{title}"])}
    return {"task": "own", "tasks": {"own": {"format": {"kind": kind}, "prompt": prompt}}}


def score(run, metric="micro_f1", row=0):
    return run["results"][row]["metrics"][metric]["value"]


def orders():
    chance = random.Random(1)
    rows = [
        [f"c{order % 30}", f"o{order}", f"p{item}", f"Thing {item}", f"2025-{order // 20 + 1:02}-{order % 20 + 1:02}"]
        for order in range(200)
        for item in chance.sample(range(40), 3)
    ]
    return pd.DataFrame(rows, columns=["customer_id", "order_id", "sku", "title", "date"])


def reviews():
    rows = [[n, f"Kettle {n // 5}", f"Review {n}. Fine.", f"Verdict {n // 5} is good."] for n in range(150)]
    return pd.DataFrame(rows, columns=["id", "product", "review", "verdict"])


TABLES = {
    "esci": (lambda: pairs().assign(id=range(160), group=lambda rows: rows.index // 4), {"task": "esci"}),
    "esci without ids": (pairs, {"task": "esci"}),
    "own": (lambda: products().assign(id=range(100)), declared()),
    "amasum": (reviews, {"task": "amasum"}),
    "bundles": (lambda: orders().drop(columns="date"), {"task": "bundles"}),
    "bundles by time": (orders, {"task": "bundles"}),
    "rerank": (orders, {"task": "rerank"}),
}


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("name", TABLES)
def test_shuffling_renaming_ids_and_an_unused_column_change_no_question_and_no_score(smoke, name, seed):
    make, settings = TABLES[name]
    changed = make().sample(frac=1, random_state=seed)
    for column in {"id", "group", "customer_id", "order_id", "sku"} & set(changed):
        old = sorted(set(changed[column]))
        changed[column] = changed[column].map(
            dict(zip(old, random.Random(seed).sample(range(9999), len(old)), strict=True))
        )
    changed.insert(0, "note", [f"some note {n}" for n in range(len(changed))])

    def outcome(rows, out):
        run = smoke(**settings, data=save(rows, f"{out}.csv"), method="floors", limit=12, out=out)
        inputs = [
            {key: value for key, value in sample["inputs"].items() if "_ids" not in key} for sample in run.samples()
        ]
        values = [{name: value["value"] for name, value in result["metrics"].items()} for result in run["results"]]
        return sorted(map(str, inputs)), values

    questions, values = outcome(make(), "clean")
    assert outcome(changed, "changed") == (questions, [pytest.approx(row) for row in values])


@pytest.mark.parametrize(
    "twin",
    [lambda text: unicodedata.normalize("NFD", text), lambda text: f"{text[:2]}\u200b{text[2:]}\u00ad", "«{}»!".format],
)
@pytest.mark.parametrize("settings", [{"task": "esci"}, declared("{query}", "{title}")])
def test_twins_are_one_group(loaded, twin, settings):
    rows = pd.concat([pairs(), pairs().assign(query=lambda rows: rows["query"].map(twin))])
    task = loaded(**settings, data=save(rows), train_size="all", limit="all", validation_size=999)
    titles = [{example.fields["title"] for example in split} for split in (task.train, task.validation, task.test)]
    assert sum(map(len, titles)) == len(set().union(*titles)) == 160


def test_rows_with_one_written_target_are_one_group(loaded):
    task = loaded("amasum", data=save(reviews()), train_size="all", limit="all")
    assert sum(map(len, task.pools.values())) == 30
    rows = products().assign(answer=[f"Text {n // 5}{'!' * (n % 2)}" for n in range(100)]).drop(columns="label")
    task = loaded(**declared(kind="text"), data=save(rows), train_size="all", limit="all")
    trained, tested = ({example.target.rstrip("!") for example in split} for split in (task.train, task.test))
    assert (len(tested), trained & tested) == (4, set())


@pytest.mark.parametrize("columns", [("title", "description"), ("headline", "body")])
def test_two_prompts_on_one_table_are_compared(smoke, columns):
    rows = products().assign(brand=[f"Made in town {n}" for n in range(100)]).set_axis([*columns, "label"], axis=1)
    save(rows)
    first, second = (f"{{{column}}}" for column in columns)
    prompts = [[first], [second, first], [second]]
    runs = [smoke(**declared(*lines), data="table.csv", method="zero-shot", limit=8) for lines in prompts]
    assert len(benchmarks.compare(runs, html="page.html").pairs) == 6


def test_a_checkpoint_is_never_tested_on_its_training_rows(smoke, loaded):
    run = smoke(data=save(pairs()), train_size=20)
    adapter = run["results"][0]["checkpoint"]
    trained = {example.fields["title"] for example in loaded("esci", data="table.csv", train_size=20).train}
    everything = save(pairs().assign(split="test", query=lambda rows: rows["query"].str.upper()), "all.csv")
    again = smoke(adapter=adapter, data=everything, limit="all")
    assert {sample["inputs"]["title"] for sample in again.samples()} == set(pairs().title) - trained
    assert again["rows"]["esci"]["counts"]["test rows left out because the checkpoint was trained on them"] == 20
    merged = benchmarks.merge([adapter, smoke("amasum")["results"][0]["checkpoint"]])
    assert smoke(adapter=merged, data=everything, limit="all")["results"][0]["n"] == 140

    bundler = smoke("bundles", method="multivae", search={"learning_rate": []})["results"][0]["checkpoint"]
    with pytest.raises(UserError, match=r"was trained on \d+ of these \d+ test rows"):
        smoke(
            adapter=smoke(data="table.csv", train_size="all")["results"][0]["checkpoint"],
            data="table.csv",
            split_seed=3,
        )
    assert smoke("bundles", adapter=bundler)["results"][0]["n"] == 16
    random_split = smoke("bundles", method="multivae", split="random", search={"learning_rate": []})
    with pytest.raises(UserError, match="was trained on"):
        smoke("bundles", adapter=random_split["results"][0]["checkpoint"], split_seed=3)


def test_every_row_is_used_or_counted_and_the_headers_are_shown(cli):
    rows = pairs().assign(locale=["us", "", "en-US", "de"] * 40, name="Judge Anna").rename(columns={"title": "Product"})
    rows.loc[0, "label"] = ""
    rows.loc[1, ["query", "Product"]] = ""
    status, output, _ = cli("data", "--task", "esci", "--data", save(rows), "--out", "splits")
    assert (status, "title from 'Product'" in output, "Anna" in output) == (0, True, False)
    assert "160 rows read = 118 used + 42 left out: 40 of another locale" in output
    assert "1 without a query; 1 without a target" in output
    written = pd.concat(pd.read_csv(f"splits/{name}.csv") for name in ("train", "validation", "test"))
    assert sorted(written.title) == sorted(rows.Product[2:][rows.locale != "de"])
    save(rows.assign(locale=["us", "de", "fr", "de"] * 40))
    assert "120 of another locale" in cli("data", "--task", "esci", "--data", "table.csv")[2]
    assert cli("data", "--task", "esci", "--data", "table.csv", "--set", "locale=fr")[0] == 0


def test_stray_quotes_swallow_no_rows(loaded):
    lines = [list(row) for row in pairs().to_numpy()]
    lines[3][1], lines[60][1] = '"Best ever', 'Pan 12"'
    for name, separator in (("a.tsv", "\t"), ("a.csv", ",")):
        Path(name).write_text("".join(separator.join(line) + "\n" for line in [["query", "title", "label"], *lines]))
    titles = {fields["title"] for pool in loaded("esci", data="a.tsv").pools.values() for fields in pool["fields"]}
    assert titles == {line[1] for line in lines}
    with pytest.raises(UserError, match=r"a.csv, row 5: a quote opens here"):
        loaded("esci", data="a.csv")


def test_a_legacy_encoding_is_named_and_not_guessed(loaded):
    pairs().to_csv("old.csv", index=False, encoding="cp1252")
    with pytest.raises(UserError, match="--set encoding=cp1252"):
        loaded("esci", data="old.csv")
    assert list(loaded("esci", data="old.csv", encoding="cp1252").test) == list(loaded("esci", data=save(pairs())).test)


def test_a_field_that_the_prompt_names_must_be_there(smoke):
    prompt = {"input": ["{query}", "{title}", "{brand}"]}
    with pytest.raises(UserError, match="no column 'brand'"):
        smoke(data=save(pairs()), prompt=prompt, method="floors")
    pages = products().assign(description=[f"Text {n}" for n in range(100)])
    run = smoke("descriptions", data=save(pages), method="floors")
    with pytest.raises(UserError, match="no column 'brand'"):
        benchmarks.predict(run, save(pages[["title"]], "new.csv"), "out.csv")


@pytest.mark.parametrize(
    ("markup", "text"),
    [
        ('<meta charset="utf-8"><p>By Cr<span data-x="a>b">ê</span>pe</p><p>Works</p>', "By Crêpe Works"),
        ("<style>p {color: red}</style><!-- a > b -->A<o:p></o:p><script>x < 1</script>pot", "A pot"),
        ("<section><h2>Size</h2><5 kg, <Large> &amp; light</section>", "Size <5 kg, <Large> & light"),
    ],
)
def test_markup_goes_and_words_stay_whole(markup, text):
    assert without_markup(markup) == text


def test_tags_need_their_prefix(smoke):
    save(pd.DataFrame({"title": ["acme red mug"] * 9, "tags": "BRAND COLOUR PRODUCT"}))
    with pytest.raises(UserError, match="row 2: 'BRAND' is no BIO tag"):
        smoke(**declared(kind="tags"), data="table.csv", method="floors")


def test_answers_are_matched_by_content_or_by_id_and_never_by_position(smoke):
    perfect = pairs().rename(columns={"label": "prediction"}).assign(id=range(160))
    data = save(pairs().sort_values("label"))
    assert score(smoke(data=data, predictions=save(perfect, "ours.csv"), limit="all", out="a")) == 1
    with pytest.raises(UserError, match="never by their position"):
        smoke(data=data, predictions=save(perfect[["id", "prediction"]], "ours.csv"))
    by_id = [{"id": sample["id"], "prediction": sample["target"]} for sample in benchmarks.score("a").samples()]
    assert score(smoke(data=save(pairs()), predictions=save(pd.DataFrame(by_id), "ours.csv"), limit="all")) == 1


@pytest.mark.parametrize("name", TABLES)
def test_the_written_test_split_takes_a_shops_answers(smoke, name):
    make, settings = TABLES[name]
    benchmarks.data(**settings, data=save(make()), out="splits", profile="smoke")
    test = pd.read_csv("splits/test.csv", dtype=str).rename(columns={"label": "prediction", "target": "prediction"})
    for number, rows in enumerate([test[["id", "prediction"]], test.drop(columns="id")]):
        run = smoke(
            **settings, data="table.csv", predictions=save(rows[::-1], "ours.csv"), limit="all", out=str(number)
        )
        assert (run["results"][0]["n"], next(iter(run["results"][0]["metrics"].values()))["value"]) == (len(test), 1)


@pytest.mark.parametrize("labels", [["-1", "0", "+1"], ["=A", "@b", "'-c"]])
def test_what_predict_writes_is_read_back(smoke, labels):
    rows = products().assign(
        label=lambda rows: rows.label.map(dict(zip(["kettle", "lamp", "rug"], labels, strict=True)))
    )
    rows.to_json("table.jsonl", orient="records", lines=True)
    settings = {**declared(), "data": "table.jsonl", "floors": ["random"], "limit": "all"}
    run = smoke(**settings, method="floors")
    benchmarks.predict(run, "table.jsonl", "out.csv")
    again = smoke(**settings, predictions="out.csv")
    assert (score(again), score(again, "valid_ratio")) == (score(run), 1)
    assert not any(
        cell.startswith(("=", "@")) for row in csv.reader(Path("out.csv").read_text().splitlines()) for cell in row
    )


def test_predict_gives_back_every_row_and_column(smoke, cli):
    run = smoke(**declared(), data=save(products()), method="floors", floors=["majority"])
    Path("new.csv").write_text("SKU,Product name,price,price,prediction\n007,lamp,9,1,old\n008,,5,2,\n009,rug,,3,\n")
    status, output, _ = cli("predict", run.folder, "--input", "new.csv", "--out", "out.csv")
    assert (status, "Left empty: 1 without text" in output) == (0, True)
    assert Path("out.csv").read_text().splitlines() == [
        "SKU,Product name,price,price,prediction,id,prediction_2,confidence",
        "007,lamp,9,1,old,1,kettle,",
        "008,,5,2,,,,",
        "009,rug,,3,,3,kettle,",
    ]
    run = smoke("amasum", data=save(reviews()), method="floors", floors=["lead"])
    written = pd.read_csv(benchmarks.predict(run, "table.csv", "verdicts.csv"))
    assert (written.groupby("product").prediction.nunique() == 1).all()
    assert written[reviews().columns].equals(reviews())


def test_predict_keeps_a_valid_free_answer_and_the_table_shows_its_score(smoke):
    """Each token of the long label is likely, and yet all of them together are less so than a short label."""
    labels = ["Shoe", "Shoes", "Home / Kitchen / Small Appliances / Electric Kettles and Water Boilers"]
    rows = pd.DataFrame({"title": [f"{'abc'[n % 3] * 3} {n}" for n in range(90)], "label": labels * 30})
    run = smoke(**declared(), data=save(rows), train_size="all", limit="all", epochs=12, learning_rate=0.01)
    free = {sample["inputs"]["title"]: sample for sample in run.samples() if sample["decoding"] == "free"}
    assert any(
        sample["valid"] and max(sample["scores"], key=sample["scores"].get) != sample["prediction"]
        for sample in free.values()
    )
    written = pd.read_csv(benchmarks.predict(run, "table.csv", "out.csv")).set_index("title").loc[list(free)]
    assert all(written.prediction[title] == sample["prediction"] for title, sample in free.items() if sample["valid"])
    assert (written.prediction == written.label).mean() == pytest.approx(score(run, row=1))


def test_no_command_replaces_a_file_that_it_did_not_write(smoke, cli):
    run = smoke(data=save(pairs()), method="zero-shot", limit=2)
    floors = ["--task", "esci", "--profile", "smoke", "--method", "floors"]
    commands = {
        "mine.csv": ["predict", run.folder, "--input", "table.csv", "--out", "mine.csv"],
        "a.html": ["compare", run.folder, "--html", "a.html"],
        "b.html": ["run", "benchmark", *floors, "--html", "b.html"],
        "splits/test.csv": ["data", *floors, "--out", "splits"],
        "folder/samples.jsonl": ["run", "benchmark", *floors, "--out", "folder"],
        "model/README.md": ["export", run.folder, "--out", "model"],
        "study/study.json": ["run", "study", "shortlist", *floors, "--out", "study"],
    }
    for name, words in commands.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text("precious")
        Path(name).with_name("other.txt").write_text("precious")
        status, _, error = cli(*words)
        assert (status, "--force" in error, Path(name).read_text()) == (2, True, "precious"), name
        assert (cli(*words, "--force")[0], Path(name).read_text() == "precious") == (0, False), name
        assert Path(name).with_name("other.txt").read_text() == "precious"
        assert cli(*words)[0] == (2 if "export" in words else 0), name
    Path("mine.csv").write_text(Path("mine.csv").read_text() + "edited by hand\n")
    assert cli(*commands["mine.csv"])[0] == 2


def test_perfect_answers_score_one_whichever_labels_the_test_lacks(smoke):
    rows = products().assign(label=[f"c{n % 60}" for n in range(100)])
    run = smoke(**declared(), data=save(rows), predictions=save(rows.assign(prediction=rows.label), "ours.csv"))
    assert run["results"][0]["metrics"]["macro_f1"]["value"] == 1


def test_the_order_of_arguments_changes_no_verdict(smoke):
    test = pairs().assign(label=["Exact"] * 128 + ["Irrelevant"] * 32, split="test")
    save(test.assign(prediction=["Exact", "Exact", "Complement", "Exact"] * 40), "ours.csv")
    for label in ("Exact", "Irrelevant"):
        train = pairs(5).assign(query="other", label=label, split="train")
        smoke(data=save(pd.concat([test, train]), f"{label}.csv"), predictions="ours.csv", limit="all", out=label)
    verdicts = [
        {(pair.system, pair.against, pair.verdict, pair.p_holm) for pair in comparison.pairs if "floor" in pair.against}
        for comparison in map(benchmarks.compare, (["Exact", "Irrelevant"], ["Irrelevant", "Exact"]))
    ]
    assert verdicts[0] == verdicts[1]
    assert {verdict for _, _, verdict, _ in verdicts[0]} == {"worse"}


def test_a_ranking_metric_needs_whole_queries_and_a_setting_acts_or_is_refused(smoke):
    settings = {"data": save(pairs()), "method": "zero-shot"}
    thinned = smoke(**settings, limit=10)
    assert "ndcg@10" not in thinned["results"][0]["metrics"]
    with pytest.raises(UserError, match="only some products of each query"):
        benchmarks.compare([thinned], metrics=["ndcg@10"])
    whole = smoke(**settings, limit=10, metrics=["micro_f1", "ndcg@10"])
    assert (whole["results"][0]["n"], whole["results"][0]["groups"]) == (12, 3)
    assert {pair.metric for pair in benchmarks.compare([whole], metrics=["ndcg@10"]).pairs} == {"ndcg@10"}
    for command in (lambda: benchmarks.compare([whole], limit=3), lambda: benchmarks.score(whole, seed=1)):
        with pytest.raises(UserError, match="cannot change"):
            command()
    for task, asked in [("esci", {"split": "cold"}), ("rerank", {"split": "time"}), ("esci", {"encoding": "cp1252"})]:
        with pytest.raises(UserError, match=r"cannot be split|is for a table"):
            smoke(task, method="floors", **asked)


def test_where_less_is_better_the_lowest_is_chosen(smoke):
    rows = products().assign(answer=[f"1999 in town {n}" for n in range(100)]).drop(columns="label")
    settings = {**declared(kind="text"), "data": save(rows), "metrics": ["invented_numbers", "rouge1"]}
    floors = smoke(**settings, method="floors")
    assert [score(floors, "invented_numbers", row) for row in (0, 1)] == [0, 1]
    assert pd.read_csv(benchmarks.predict(floors, "table.csv", "out.csv")).prediction.equals(rows.title)

    run = smoke(**settings, keep_epoch="best", epochs=6, batch_size=16, learning_rate=0.003, max_new_tokens=1)
    by_epoch = [row["validation/own/invented_numbers"] for row in run["card"]["history"] if "validation/loss" in row]
    assert -run["card"]["validation_score"] == min(by_epoch) < max(by_epoch)
    assert benchmarks.compare([run]).pairs[0].against == "copy-input (floor)"


def test_the_constant_floor_is_the_best_training_target_and_an_empty_floor_is_not_shown(smoke, loaded):
    chance = random.Random(0)
    texts = [" ".join(chance.choices("abcdefgh", k=chance.randint(4, 12))) for _ in range(40)]
    save(products(40).assign(description=texts))
    run = smoke("descriptions", data="table.csv", method="floors")
    assert [result["system"] for result in run["results"]] == ["constant"]
    trained = list(loaded("descriptions", data="table.csv").pools["train"]["target"])
    rouge = RougeScorer(["rouge1"])
    best = max(trained, key=lambda text: sum(rouge.score(other, text)["rouge1"].fmeasure for other in trained))
    assert {sample["prediction"] for sample in run.samples()} == {best}


@pytest.mark.parametrize(
    ("answer", "title"),
    [
        ("e.l.f. Studio Blush", "e.l.f. Eye Primer"),
        ("Norvik Outdoor - Blue Tent", "Norvik Outdoor - Red Kettle"),
        (
            "Norvik Perfume Oil, Alcohol Free Roll-On, Roses, 6 ml",
            "Norvik Perfume Oil, Alcohol Free Roll-On, Jasmin, 6 ml",
        ),
        ("Norvik Waterproof Trail Running Shoe for Men", "Norvik Waterproof Trail Running Shoe for Women"),
        ("Trail Shoe 2", "Trail Shoe 20"),
    ],
)
def test_a_title_does_not_match_another_product(answer, title):
    assert read_ranking(f"1. Blue Rug\n2. {answer}", [title, "Blue Rug"]) == [1, None]


def test_memory_follows_the_rows_and_not_the_labels(smoke):
    rows = products(2000).assign(label=[f"c{n % 200}" for n in range(2000)], split=["test"] * 1500 + ["train"] * 500)
    run = smoke(**declared(), data=save(rows), predictions=save(rows.assign(prediction="c1"), "ours.csv"), limit="all")
    tracemalloc.start()
    benchmarks.compare([run])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100 * 2**20  # A confusion matrix for each group would take 480 MB.


def test_quick_caps_training_on_any_task():
    assert resolve(Request.of(**declared(), data=save(products()))).tasks["own"].train_size == 1000
