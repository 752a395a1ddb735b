"""Tables as people save them."""

import csv
import io
import json
import random
from datetime import datetime, timedelta
from pathlib import Path

import openpyxl
import pandas as pd
import pytest

from datamodules.errors import UserError
from datamodules.files.tables import Table

SIGNS = "ab ,;|\t\n\"'"
HEADER = ["example_id", "query", "product_title", "product_brand", "esci_label"]
ROWS = [[f"{n:03}", f"tea {n // 3}", f'Kettle; "{n}", café {{x}}\nlarge', "NA", "ESCI"[n % 4]] for n in range(30)]


def delimited(rows, **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows(rows)
    return text.getvalue()


def excel(path):
    book = openpyxl.Workbook()
    book.active.append(["Notes"])
    sheet = book.create_sheet()
    for row in (["Judgements, May"], [], HEADER, *([int(row[0]), *row[1:]] for row in ROWS)):
        sheet.append([None, *row])
    for cell in sheet["B"]:
        cell.number_format = "000"
    book.save(path)


def text(content, encoding="utf-8"):
    return lambda path: path.write_bytes(content.encode(encoding))


WAYS = {
    "semicolons.csv": text("sep=;\r\n" + delimited([HEADER, *ROWS], delimiter=";"), "utf-8-sig"),
    "title.csv": text(
        "Judgements, May; v2\n\n" + delimited([HEADER, [], *ROWS[:9], [""] * 5, *ROWS[9:]], quoting=csv.QUOTE_ALL)
    ),
    "unicode.TXT": text(delimited([HEADER, *ROWS], delimiter="\t"), "utf-16"),
    "spelling.tsv": text(
        delimited(
            [
                [f" {name.replace('_', ' ').title()} " for name in HEADER],
                *([*row[:4], f" {row[4].lower()} "] for row in ROWS),
            ],
            delimiter="\t",
        )
    ),
    "repeats.csv": text(delimited([HEADER, *reversed(ROWS), ROWS[0]])),
    "lines.jsonl": text("\n\n".join(json.dumps(dict(zip(HEADER, row, strict=True))) for row in ROWS), "utf-8-sig"),
    "table.parquet": pd.DataFrame(ROWS, columns=HEADER).to_parquet,
    "book.xlsx": excel,
}


def examples(task):
    return [list(split) for split in (task.train, task.validation, task.test)]


@pytest.mark.parametrize("name", WAYS)
def test_every_way_of_saving_gives_the_clean_result(loaded, name):
    text(delimited([HEADER, *ROWS]))(Path("clean.csv"))
    WAYS[name](Path(name))
    clean, saved = (examples(loaded("esci", data=path, train_size="all")) for path in ("clean.csv", name))
    assert saved == clean
    first = min((own for split in clean for own in split), key=lambda own: own.id)
    assert (first.id, first.fields["brand"], first.fields["title"], first.target) == (
        "000",
        "NA",
        'Kettle; "0", café {x} large',
        "Exact",
    )
    groups = [{own.group for own in split} for split in clean]
    assert (len(groups[2]), sum(map(len, groups))) == (2, 10)


@pytest.mark.parametrize("seed", range(25))
def test_any_cells_in_any_dialect_come_back(seed):
    chance = random.Random(seed)
    rows = [[f"x{''.join(chance.choices(SIGNS, k=6))}y" for _ in range(3)] for _ in range(5)]
    dialect = {"delimiter": chance.choice(",;\t|"), "quoting": chance.choice([csv.QUOTE_ALL, csv.QUOTE_MINIMAL])}
    text(delimited([["a", "Shopper's note", "c"], *rows], **dialect))(Path("t.csv"))
    assert [[row["a"], row["c"]] for _, row in Table(Path("t.csv"), {"a": ["a"], "c": ["c"]}, ["a", "c"])] == [
        row[::2] for row in rows
    ]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "query,title,label\ntea,Kettle,E\ntea,Kettle, red,E\n", "a.csv, row 3: it has more cells"),
        ("a.csv", 'query,title,label\ntea,"Kettle,E\ntea,Pot,S\n', "a.csv, row 2: a quote is not closed"),
        ("a.csv", "May\nquery,title,label\n\ntea,Kettle,Good\n", "a.csv, row 4: 'Good' is not one of"),
        ("a.csv", "query,title,Title,label\ntea,a,b,E\n", "two columns named 'title'"),
        (
            "a.csv",
            "query,thing,label\ntea,a,E\n",
            r"no column 'title'.*It has: query, thing, label.*columns.title=HEADER",
        ),
        ("a.csv", "id,query,title,label\n1,tea,a,E\n1,tea,b,E\n", "row 3: an earlier row has the id '1'"),
        ("a.csv", "query,title,label\ntea,caf\udce9,E\n", "not in UTF-8"),
        ("a.csv", "", "has no column"),
        ("a.jsonl", '{"query": "\\ud83d", "title": null, "label": "E"}', "'title' is empty in every row"),
        ("a.csv", "query,title,label\n" + "x" * 2**22, "row 2 is longer than"),
        ("a.jsonl", '{"query": [["a"]], "title": "b", "label": "E"}', "row 1: 'query' is nested"),
        ("a.jsonl", "[" * 100_000, "row 1: it is not one plain JSON object"),
        ("a.xlsx", "no zip", "is not an Excel file"),
        ("a.xls", "old", "Save it as one of"),
    ],
    ids=lambda value: value[:20],
)
def test_an_unclear_file_is_named_with_row_and_cause(loaded, name, content, message):
    Path(name).write_bytes(content.encode(errors="surrogateescape"))
    with pytest.raises(UserError, match=message):
        loaded("esci", data=name)


def test_columns_can_be_mapped_and_leaks_are_counted(loaded):
    rows = [[f"q{n}", "Kettle", "E", "test" if n < 2 else "Train", f"g{n}"] for n in range(9)]
    rows += [["q0", "kettle", "S", "train", "other"], ["new", "Pot", "S", "train", "g1"]]
    Path("a.csv").write_text(delimited([["Suche", "Name", "Urteil", "split", "group"], *rows]))
    task = loaded("esci", data="a.csv", columns={"query": "Suche", "esci_label": "Urteil"})
    assert (task.leaks, len(task.test), task.summary()["counts"]) == (2, 2, {"rows with the same input as another": 1})
    for columns, message in [
        ({"qeury": "Suche"}, "Did you mean 'query'"),
        ({"query": "Suche", "label": "Urteil", "brand": "Marke"}, "no column 'Marke'"),
    ]:
        with pytest.raises(UserError, match=message):
            loaded("esci", data="a.csv", columns=columns)


def test_the_other_text_tasks_as_tables(loaded):
    def first(task, rows):
        Path("a.csv").write_text(delimited(rows))
        (example,) = loaded(task, data="a.csv", method="zero-shot").test
        return example.fields, example.target

    tagged = {"query": 'red 12"', "tokens": ["red", '12"']}, ["B-color", "O"]
    assert first("queryner", [["query", "tags"], ['red 12"', "b-color  o"]]) == tagged
    assert first("queryner", [["tokens", "ner_tags"], [str(tagged[0]["tokens"]), "[3, 0]"]]) == tagged
    reviews = [
        ["007", text, votes, "Good." * (text == "b")]
        for text, votes in zip("abcde", [1, "1,200", "", 7, 1], strict=True)
    ]
    assert first("amasum", [["asin", "text", "helpful_votes", "verdict"], *reviews]) == (
        {"reviews": list("bdae"), "title": ""},
        "Good.",
    )
    fields, target = first(
        "descriptions",
        [["title", "bullet points", "description"], ["Pot", "Red\nBig", "A <b>pot</b>"], ["Pan", "", ""]],
    )
    assert (fields["bullets"], target, "description" in fields) == (["Red", "Big"], "A pot", False)


def orders(spell):
    chance = random.Random(0)
    return [
        [f"u{user}", f"{item:03}", spell(datetime(2024, 1, 25, 9) + timedelta(days=4 * day))]
        for user in range(20)
        for day, item in enumerate(chance.sample(range(40), 4))
    ]


@pytest.mark.parametrize(
    "spelling",
    [
        "%Y-%m-%d",
        "%d/%m/%Y",
        "%m/%d/%y %I:%M %p",
        "%d.%m.%Y",
        "%b %d, %Y",
        "%d-%b-%y",
        "%Y-%m-%dT%H:%M:%SZ",
        "%s",
        "%Y%m%d",
    ],
)
def test_orders_with_a_catalogue_and_any_spelling_of_dates(loaded, spelling):
    rows = orders(lambda day: day.strftime(spelling))
    Path("orders.csv").write_text(delimited([["Customer ID", "SKU", "Date"], *reversed(rows)]))
    Path("products.csv").write_text(delimited([["id", "name"], *([f"{n:03}", f"Thing {n}"] for n in range(40))]))
    task = loaded("rerank", data="orders.csv", catalogue="products.csv", limit="all")
    assert {own.id: [*own.fields["context_ids"], own.target] for own in task.test} == {
        rows[start][0]: [row[1] for row in rows[start : start + 4]] for start in range(0, 80, 4)
    }


def test_dates_that_could_be_read_two_ways_are_refused(loaded):
    rows = [[*row, f"Thing {row[1]}"] for row in orders(lambda day: f"{day.month}/{day.day % 12 + 1}/2024")]
    Path("orders.csv").write_text(delimited([["user", "item", "time", "title"], *rows]))
    with pytest.raises(UserError, match=r"orders.csv, row 2: '1/2/2024' could have the day or the month first"):
        loaded("rerank", data="orders.csv")
    assert len(loaded("rerank", data="orders.csv", date_format="%m/%d/%Y").test) == 4


def test_orders_as_bundles(loaded):
    rows = [[*row[:2], f"Thing {row[1]}"] for row in orders(str)]
    Path("orders.csv").write_text(
        delimited([["order_id", "product_id", "title"], *rows, ["alone", "000", "Thing 000"]])
    )
    task = loaded("bundles", data="orders.csv")
    assert [task.pools[split]["group"].nunique() for split in ("train", "validation", "test")] == [16, 2, 2]
    assert task.summary()["account"]["left_out"] == {"of orders with a single item": 1}
    for own in task.test:
        assert {*own.fields["context_ids"], own.target} < {row[1] for row in rows if row[0] == own.group}
    Path("products.csv").write_text("sku,title\n7,Thing\n")
    with pytest.raises(UserError, match=r"81 without a title in products.csv.*leading zeros"):
        loaded("bundles", data="orders.csv", catalogue="products.csv")
