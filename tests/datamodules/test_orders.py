"""Orders as shops export them."""

import csv
import random
from collections import Counter
from datetime import datetime, timedelta
from pathlib import Path

import pandas as pd
import pytest

from datamodules.errors import UserError
from datamodules.files.dates import seconds

HEADER = ["customer_id", "order_id", "sku", "title", "quantity", "date"]
EVERYTHING = {"limit": "all", "train_size": "all", "validation_size": 10_000, "method": "per-candidate"}


def lines(customers=40, orders=300):
    chance = random.Random(0)
    rows = []
    for order in range(orders):
        customer = f"c{chance.randrange(customers)}"
        placed = datetime(2025, 1, 1) + timedelta(hours=7 * order)
        for item in chance.sample(range(60), chance.randint(2, 8)):
            rows.append([customer, f"o{order}", f"p{item}", f"Thing {item}", 1, placed.isoformat(" ")])
    return rows


def save(rows, header=HEADER, name="orders.csv"):
    with Path(name).open("w", newline="") as file:
        csv.writer(file).writerows([header, *rows])
    return name


def account(task):
    return task.summary()["account"]


@pytest.mark.parametrize("columns", [HEADER, [name for name in HEADER if name != "order_id"]])
def test_a_history_is_what_was_bought_before_the_targets_order_and_training_is_the_past(loaded, columns):
    rows = pd.DataFrame(lines(), columns=HEADER)
    task = loaded("rerank", data=save(rows[columns].to_numpy(), columns), **EVERYTHING)
    times = {}
    for split in ("train", "validation", "test"):
        for question in getattr(task, split):
            orders = [order for _, order in rows[rows.customer_id == question.group].groupby("date")]
            (asked,) = [
                order
                for before, order in enumerate(orders)
                if question.target in set(order.sku)
                and {sku for earlier in orders[:before] for sku in earlier.sku} == set(question.fields["context_ids"])
            ][-1:]
            assert set(question.fields["candidate_ids"]) & set(asked.sku) == {question.target}
            times.setdefault(split, []).append(asked.date.iloc[0])
    assert max(times["train"]) < min(times["validation"]) <= max(times["validation"]) < min(times["test"])
    past = rows[rows.date < sorted(set(rows.date))[240]].drop_duplicates(["customer_id", "sku"])
    assert dict(zip(task.catalogue.ids, task.catalogue.popularity, strict=True)) == Counter(past.sku)


def test_independent_orders_cannot_be_foreseen(smoke):
    """Each order is one whole kit, so a history that held the target's own order would give it away."""
    chance = random.Random(0)
    rows = [
        [f"c{customer}", f"o{customer}-{month}", f"p{kit}-{part}", f"Thing {kit * 4 + part}", 1, f"2025-0{month}-15"]
        for customer in range(150)
        for month in (1, 2)
        for kit in [chance.randrange(30)]
        for part in range(4)
    ]
    run = smoke("rerank", data=save(rows), method="floors", floors=["co-occurrence"], limit="all")
    assert run["results"][0]["metrics"]["recall@1"]["value"] < 0.2


def test_bundles_are_split_by_time_and_keep_their_repeats_and_new_items(loaded):
    rows = lines()
    rows += [["late", "again", *row[2:5], "2026-01-01"] for row in rows if row[1] == "o0"]
    rows += [["late", "new", sku, sku.title(), 1, "2026-01-02"] for sku in ("fresh", "novel")]
    task = loaded("bundles", data=save(rows), **EVERYTHING)
    placed = {row[1]: row[5] for row in rows}
    times = [sorted(placed[question.group] for question in split) for split in (task.train, task.validation, task.test)]
    assert times[0][-1] < times[1][0] <= times[1][-1] < times[2][0]
    assert {"again", "new"} < set(task.test.column("group"))
    assert task.source.counts == {
        "test orders that repeat a training order": 1,
        "test questions about an item that training never saw": 1,
    }


def test_without_times_equal_orders_count_once(loaded):
    kits = [row[1:4] for row in lines(orders=40)]
    rows = [[f"{order}-{copy}", *rest] for copy in range(5) for order, *rest in kits]
    task = loaded("bundles", data=save(rows, HEADER[1:4]), **EVERYTHING)
    names = [group.split("-")[0] for split in task.pools.keys() - {"bundles"} for group in set(task.pools[split].group)]
    assert len(names) == len(set(names)) == 40
    assert account(task)["left_out"] == {"of orders that repeat another": 4 * len(kits)}


@pytest.mark.parametrize("task", ["bundles", "rerank"])
def test_what_is_no_purchase_is_left_out_by_reason_and_changes_nothing(loaded, task):
    clean = loaded(task, data=save(lines()), **EVERYTHING)
    late = "2026-01-01 00:00:00"
    noise = [["c1", "r1", "p1", "Thing 1", quantity, late] for quantity in (-1, "0", "(2)", "3-", "\u22121,5")]
    noise += [["", "stock", "p1", "", 5, late], ["", "", "", "Total", 99, ""], lines()[0], HEADER]
    noise += [["bot", "huge", f"x{item}", f"Extra {item}", 1, late] for item in range(600)]
    noisy = loaded(task, data=save([*lines(), *noise]), **EVERYTHING)
    assert list(noisy.test) == list(clean.test)
    assert Counter(account(noisy)["left_out"]) - Counter(account(clean)["left_out"]) == {
        "returned or of quantity 0": 5,
        "without a title": 1,
        "without an item": 1,
        "that repeat an item of their order": 1,
        "of orders with more than 500 items": 600,
    }
    assert account(noisy)["read"] == len(lines()) + len(noise) - 1


def test_guests_have_bundles_and_no_history(loaded):
    rows = [[{"c0": "", "c1": "Guest"}.get(row[0], row[0]), *row[1:]] for row in lines()]
    guests = sum(row[0] in ("", "Guest") for row in rows)
    assert account(loaded("rerank", data=save(rows)))["left_out"]["of guests, without a customer"] == guests
    assert account(loaded("bundles", data="orders.csv"))["used"] == len(rows)


def test_losing_most_rows_stops_the_run_and_says_why(loaded):
    save([["" if number % 3 else row[0], *row[1:]] for number, row in enumerate(lines())])
    with pytest.raises(UserError, match=r"would be left out: [\d,]+ of guests.*user from 'customer_id'.*max_left_out"):
        loaded("rerank", data="orders.csv")
    assert len(loaded("rerank", data="orders.csv", max_left_out=1).test) == 4


@pytest.mark.parametrize("task", ["bundles", "rerank"])
def test_no_one_order_or_customer_makes_up_the_test(loaded, task):
    rows = lines() + [["c1", "big", f"x{item}", f"Extra {item}", 1, "2025-03-29 00:00:00"] for item in range(400)]
    rows += [
        ["bot", f"b{order}", f"x{item}", f"Extra {item}", 1, datetime(2025, 3, 30) + timedelta(minutes=5 * order)]
        for order in range(300)
        for item in (order, order + 1)
    ]
    customer_of = {row[1]: row[0] for row in rows}
    groups = loaded(task, data=save(rows), limit="all").test.column("group")
    assert max(Counter(customer_of.get(group, group) for group in groups).values()) < 0.3 * len(groups)


@pytest.mark.parametrize("task", ["bundles", "rerank"])
def test_the_real_export_runs_with_no_settings(loaded, shared, task):
    loaded_task = loaded(task, data=shared / "tables/orders.csv")
    found = account(loaded_task)
    assert (found["read"], found["left_out"]["returned or of quantity 0"]) == (142_083, 2951)
    assert (found["columns"]["order"], found["columns"]["title"]) == ("InvoiceNo", "Description")
    assert loaded_task.settings.split == "time"


@pytest.mark.parametrize(
    ("name", "uniform"), [("bundlerec_clothing", 0.25), ("bundlerec_electronic", 0.18), ("mango_outfits", 0.3)]
)
def test_a_count_gives_a_target_away_only_among_uniform_negatives(smoke, shared, name, uniform):
    def blind(**settings):
        data = shared / "bundles" / name
        run = smoke("bundles", data=data, method="floors", floors=["blind"], limit="all", **settings)
        return run["results"][0]["metrics"]["hit_rate"]["value"]

    assert blind() == pytest.approx(0.1, abs=0.05)
    assert blind(negatives="uniform") > uniform


def test_blind_finds_a_planted_shortcut(smoke):
    """Each order is of items that no other holds, so a target is an item that training has not seen."""
    rows = [[f"o{item // 2}", f"p{item}", f"Thing {item}"] for item in range(1000)]
    save(rows, HEADER[1:4])
    scores = [
        smoke("bundles", data="orders.csv", method="floors", floors=["blind"], limit="all", negatives=negatives)
        for negatives in ("uniform", "popularity")
    ]
    uniform, matched = (run["results"][0]["metrics"]["hit_rate"]["value"] for run in scores)
    assert uniform > 0.3 > 0.2 > matched


def complain(text, cause):
    return UserError(cause)


@pytest.mark.parametrize(
    "spelling", ["%a %d/%m/%Y", "%H:%M %d/%m/%Y", "%A, %B %d, %Y at %I:%M %p", "%a %b %d %H:%M:%S %Y", "%m-%d-%y %H:%M"]
)
def test_a_column_of_dates_is_read_in_one_format(spelling):
    days = [datetime(2024, 12, 30, 9), datetime(2025, 1, 5, 15), datetime(2025, 2, 20, 1), datetime(2025, 3, 1, 12)]
    times = list(seconds([day.strftime(spelling) for day in days], None, complain).values())
    assert [time // 86_400 for time in times] == [(day - datetime(1970, 1, 1)).days for day in days]


def test_zones_count_and_mixed_formats_are_refused():
    first, second = seconds(["2025-01-01T10:00:00+02:00", "2025-01-01 09:00:00 -0100"], None, complain).values()
    assert second - first == 7200
    for texts in (["2025-05-01", "20/02/2025"], ["45678", "2025-02-20"], ["13/01/2025", "01/13/2025"]):
        with pytest.raises(UserError, match="alike"):
            seconds(texts, None, complain)
