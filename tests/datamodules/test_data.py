import json
import random
import zipfile

import pandas as pd
import pytest

from benchmarks.config import Request, resolve
from benchmarks.runs.assembly import load_data
from datamodules.errors import UserError
from datamodules.prompts import fair_shares
from datamodules.sources.amasum import ARCHIVE
from datamodules.sources.cleaning import without_markup
from datamodules.sources.shopping_queries import EXAMPLES, PRODUCTS

TASKS = ["esci", "queryner", "amasum", "descriptions"]


def load(task="esci", **settings):
    return load_data(resolve(Request.of(task=task, **{"profile": "smoke", **settings})))


def ids(examples):
    return [example.id for example in examples]


def rewrite(path, change):
    change(pd.read_parquet(path)).to_parquet(path)


@pytest.mark.parametrize("name", TASKS)
def test_no_group_lies_in_two_splits(name):
    task = load(name, train_size="all", limit="all", validation_size=999).tasks[name]
    groups = [{example.group for example in split} for split in (task.train, task.validation, task.test)]
    assert all(groups)
    assert sum(map(len, groups)) == len(set().union(*groups))


def test_subsets_are_nested_and_the_test_sample_ignores_the_seed():
    small, large, other = (
        load(train_size=size, limit=size, seed=seed).tasks["esci"] for size, seed in [(10, 0), (40, 0), (40, 1)]
    )
    assert ids(small.train) == ids(large.train)[:10]
    assert set(ids(small.test)) < set(ids(large.test))
    assert ids(other.test) == ids(large.test)
    assert ids(other.train) != ids(large.train)


def test_few_shot_examples_come_from_train_and_show_each_label():
    task = load(method="few-shot", shots_by="seeded").tasks["esci"]
    assert sorted(example.target for example in task.train) == sorted(task.format.labels)
    assert set(ids(task.train)) <= set(task.pools["train"]["id"])
    assert len(task.prompt(task.test.take([0])[0]).messages()) == 9


@pytest.mark.parametrize("settings", [{"task": "esci,descriptions"}, {"task": "esci", "keep_out": "descriptions"}])
def test_one_tasks_test_products_stay_out_of_anothers_training(settings):
    def products(examples):
        return {item for example in examples for item in example.items}

    tested = products(load("descriptions", limit="all").tasks["descriptions"].test)
    assert products(load(train_size="all").tasks["esci"].train) & tested
    task = load(train_size="all", validation_size=999, **settings).tasks["esci"]
    assert not (products(task.train) | products(task.validation)) & tested


def test_a_mix_has_equal_shares_and_an_epoch_shows_each_example_once():
    data = load("esci,amasum", train_size="all")
    assert len(data.tasks["esci"].train) == len(data.tasks["amasum"].train) > 100
    rows = [[row for batch in data.training_batches(epoch) for row in batch.rows] for epoch in (0, 1)]
    assert rows[0] != rows[1]
    assert sorted(rows[0]) == sorted(set(rows[1]))


def test_chunks_hold_whole_groups(monkeypatch):
    monkeypatch.setattr("datamodules.module.CHUNK_ROWS", 20)
    data = load(limit="all")
    steps = list(data.predict_dataloader())
    groups = [{example.group for example in step.examples} for step in steps]
    assert len(steps) > 5
    assert sum(map(len, groups)) == len(set().union(*groups))
    assert [example.id for step in steps for example in step.examples] == ids(data.tasks["esci"].test)


def test_esci_joins_on_locale_and_keeps_only_task_2(shop):
    rewrite(
        shop / PRODUCTS.name, lambda rows: pd.concat([rows.assign(product_locale="es", product_title="otro"), rows])
    )

    def add_rows(rows):
        spanish = rows.assign(product_locale="es", example_id=rows.example_id + 10_000)
        return pd.concat([rows, spanish, rows.assign(large_version=0, example_id=rows.example_id + 20_000)])

    rewrite(shop / EXAMPLES.name, add_rows)
    summary = load(data=shop).tasks["esci"].summary()
    assert summary["account"]["left_out"] == {"of another locale": 1296, "outside task 2": 1296}
    assert summary | {"account": None} == load().tasks["esci"].summary() | {"account": None}
    assert {example.fields["title"] for example in load(data=shop, locale="ES").tasks["esci"].test} == {"otro"}


def test_other_spellings_repeats_and_row_order_give_the_clean_result(shop):
    words = {"E": "exact", "S": " Substitute", "C": "c", "I": "IRRELEVANT"}
    rewrite(
        shop / EXAMPLES.name,
        lambda rows: (
            pd.concat([rows, rows[:50]])
            .assign(
                esci_label=lambda r: r.esci_label.map(words), split=lambda r: r.split.str.title(), product_locale="US"
            )
            .sample(frac=1, random_state=0)
            .rename(columns=str.upper)
        ),
    )
    summary = load(data=shop).tasks["esci"].summary()
    assert summary["account"]["left_out"] == {"that repeat another row": 50}
    assert summary | {"account": None} == load().tasks["esci"].summary() | {"account": None}


SPOILT = {
    "Git LFS pointer": lambda shop: (shop / PRODUCTS.name).write_text("version https://git-lfs.github.com/spec/v1\n"),
    "cut off": lambda shop: (shop / EXAMPLES.name).write_bytes((shop / EXAMPLES.name).read_bytes()[:-99]),
    "holds no shopping_queries_dataset_products": lambda shop: (shop / PRODUCTS.name).unlink(),
    "no column 'query'": lambda shop: rewrite(shop / EXAMPLES.name, lambda rows: rows.drop(columns="query")),
    "unknown label 'X'": lambda shop: rewrite(
        shop / EXAMPLES.name, lambda rows: rows.replace({"esci_label": {"C": "X"}})
    ),
    "'esci_label' is empty": lambda shop: rewrite(
        shop / EXAMPLES.name, lambda rows: rows.replace({"esci_label": {"C": None}})
    ),
    "different rows with example_id": lambda shop: rewrite(
        shop / EXAMPLES.name, lambda rows: rows.assign(example_id=1)
    ),
    "lacks .* judged products": lambda shop: rewrite(shop / PRODUCTS.name, lambda rows: rows[:100]),
    "no test rows": lambda shop: rewrite(shop / EXAMPLES.name, lambda rows: rows.assign(split="train")),
    "has 0 train rows": lambda shop: rewrite(shop / EXAMPLES.name, lambda rows: rows.assign(split="test")),
    "Its locales are: jp": lambda shop: rewrite(shop / EXAMPLES.name, lambda rows: rows.assign(product_locale="jp")),
}


@pytest.mark.parametrize("cause", SPOILT)
def test_a_spoilt_file_is_named_with_its_cause(shop, cause):
    SPOILT[cause](shop)
    with pytest.raises(UserError, match=cause):
        load(data=shop)


def test_descriptions_are_filtered_and_never_leak(shop):
    clean = load("descriptions", train_size="all", limit="all").tasks["descriptions"]
    tested, (copy, *dropped) = clean.test.take([0])[0], ids(clean.train)[:5]

    def spoil(rows):
        rows = rows.set_index("product_id")
        rows.loc[copy, "product_description"] = f"<p>{tested.target.upper()}</p>"
        rows.loc[dropped[0], "product_description"] = rows.loc[dropped[0], "product_title"]
        rows.loc[dropped[1], "product_description"] = rows.loc[dropped[1], "product_bullet_point"]
        rows.loc[dropped[2], "product_bullet_point"] = None
        rows.loc[dropped[3], "product_title"] = ""
        return rows.reset_index()

    rewrite(shop / PRODUCTS.name, spoil)
    task = load("descriptions", data=shop).tasks["descriptions"]
    assert not {copy, *dropped} & {id_ for pool in task.pools.values() for id_ in pool["id"]}
    assert task.leaks == clean.leaks + 1
    assert "description" not in tested.fields


def test_well_supported_descriptions_are_trained_on_first_and_the_test_set_is_untouched(shop):
    clean = load("descriptions", train_size="all").tasks["descriptions"]
    last = ids(clean.train)[-3:]

    def echo_bullets(rows):
        echo = rows.product_bullet_point + " " + rows.product_id
        return rows.assign(product_description=rows.product_description.mask(rows.product_id.isin(last), echo))

    rewrite(shop / PRODUCTS.name, echo_bullets)
    plain, picky = (load("descriptions", data=shop, prefer_support=least).tasks["descriptions"] for least in (0, 0.5))
    echoes = [id_ for id_ in last if id_ in set(plain.pools["train"]["id"])]
    assert echoes
    assert ids(picky.train) == (echoes + ids(plain.train))[:16]
    assert ids(picky.test) == ids(plain.test)


def test_amasum_takes_the_four_most_helpful_reviews_zipped_or_not(shop, tmp_path):
    zipfile.ZipFile(shop / ARCHIVE.name).extractall(tmp_path / "unpacked")
    assert (
        load("amasum", data=tmp_path / "unpacked").tasks["amasum"].summary() == load("amasum").tasks["amasum"].summary()
    )

    votes = ["9", 10, None, "1,200", 9, 9]
    product = {
        "website_summaries": [{"verdict": ""}, {"verdict": "Good."}],
        "customer_reviews": [{"text": f"review {n}", "helpful_votes": count} for n, count in enumerate(votes)],
    }
    (path := tmp_path / "one" / "test" / "A.json").parent.mkdir(parents=True)
    path.write_text(json.dumps(product))
    (example,) = load("amasum", data=tmp_path / "one", method="zero-shot").tasks["amasum"].test
    assert (example.fields["reviews"], example.target) == ([f"review {n}" for n in (3, 1, 0, 4)], "Good.")
    path.write_text("{}")
    with pytest.raises(UserError, match=r"A\.json is not an AmaSum product: it has no 'website_summaries'"):
        load("amasum", data=tmp_path / "one", method="zero-shot")


@pytest.mark.parametrize(
    ("tags", "cause"), [(["B-size"], "unknown tag 'B-size'"), ([99], "unknown tag '99'"), (["O", "O"], "one tag")]
)
def test_queryner_names_a_bad_row(shop, tags, cause):
    pd.DataFrame({"tokens": [["xl"]], "ner_tags": [tags]}).to_parquet(shop / "test-00000-of-00001.parquet")
    with pytest.raises(UserError, match=f"row 1: .*{cause}"):
        load("queryner", data=shop)


def test_markup_goes_and_text_stays():
    assert without_markup('<p class="x">Tea &amp; <B>cake</b< br>for <5 <Large>\n') == "Tea & cake for <5 <Large>"


@pytest.mark.parametrize("seed", range(20))
def test_fair_shares_spend_the_budget_and_cut_only_the_longest(seed):
    draw = random.Random(seed)
    lengths, budget = [draw.randrange(60) for _ in range(draw.randint(1, 6))], draw.randrange(150)
    shares = fair_shares(lengths, budget)
    assert sum(shares) == min(budget, sum(lengths))
    assert all(
        share == length or max(shares) - 1 <= share < length for share, length in zip(shares, lengths, strict=True)
    )


@pytest.mark.parametrize(
    ("task", "rows", "metric", "floor"),
    [
        ("esci", 1297, "micro_f1", 0.443),
        ("esci", 1297, "macro_f1", 0.154),
        ("queryner", 993, "f1", 0.391),
        ("descriptions", 578, "rouge1", 0.355),
    ],
)
def test_floors_on_the_real_samples(smoke, shared, task, rows, metric, floor):
    result = smoke(task, data=shared, method="floors", limit="all")["results"][0]
    assert (result["n"], result["metrics"][metric]["value"]) == (rows, pytest.approx(floor, abs=0.002))


def test_every_real_query_parses_back(shared):
    task = load("queryner", data=shared, train_size="all").tasks["queryner"]
    assert len(task.train) == 7841
    assert all(
        task.format.parse(example.fields, task.answer(example)) == (example.target, True) for example in task.train
    )
