"""A shop's export of orders, a line per item: which lines are purchases, and what their items are called."""

import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from datamodules import splits
from datamodules.account import Account
from datamodules.catalogue import clean_title
from datamodules.errors import UserError
from datamodules.files.dates import are_numbers
from datamodules.files.tables import Table
from datamodules.settings import TaskSettings
from datamodules.sources.bundle_files import Items
from datamodules.sources.columns import check_mapping, open_table, text, times_of
from datamodules.text import visible

COLUMNS = ("order", "user", "time", "quantity", "split")
GUESTS = {"", "guest", "anonymous", "null", "none", "nan", "n/a"}
QUANTITY = re.compile(r"([(+\-\u2212]?) ?(\d[\d.,' ]*|[.,]\d+)(?:e[+-]?\d+)?(-?)\)?")
LARGEST_ORDER = 500
"""An order of more items than this is a stock transfer or a bot's."""
QUESTIONS_PER_ORDER = 5
ORDERS_PER_CUSTOMER = 20
"""When the times of the splits are chosen, one customer weighs as this many orders at most."""
TEST_SHARE = 0.1


class Purchases(NamedTuple):
    table: Table
    lines: pd.DataFrame
    """Has `row`, `item` as a number among the items, and those of COLUMNS that were found. `time` is a number."""
    items: Items
    dated: bool
    """Whether the times are seconds, and not numbers of an unknown unit."""


def order_tables(
    settings: TaskSettings, required: Sequence[str], more: dict[str, Sequence[str]] | None = None
) -> tuple[Table, Table]:
    """Gives the orders and the products, which are one table unless there is a catalogue."""
    titled = [] if settings.catalogue else ["title"]
    optional = [*COLUMNS, *([] if settings.catalogue else ["photo"])]
    orders = open_table(Path(settings.data), settings, [*required, "item", *titled], optional, more)
    catalogue = orders
    if settings.catalogue:
        # The two files may name the item differently.
        columns = {"item" if key == "catalogue_item" else key: header for key, header in _catalogue_last(settings)}
        more = {"item": ["id"]}
        catalogue = open_table(Path(settings.catalogue), settings, ["item", "title"], ["photo"], more, columns)
    if not {"title", "product_title"} & settings.columns.keys():
        catalogue.spellings["title"].insert(-1, "description")  # In an export of orders, `name` is often a person's.
    check_mapping(settings.columns, *dict.fromkeys([orders, catalogue]))
    return orders, catalogue


def _catalogue_last(settings: TaskSettings) -> list[tuple[str, str]]:
    return sorted(settings.columns.items(), key=lambda pair: pair[0] == "catalogue_item")


def frame_of(table: Table) -> pd.DataFrame:
    """Gives the cells as text, and each row's number as `row`."""
    numbers, rows = zip(*table, strict=True)
    columns = {name: [row.get(name, "") for row in rows] for name in table.headers}
    texts = {name: [cell if type(cell) is str else text(cell) for cell in cells] for name, cells in columns.items()}
    return pd.DataFrame({"row": numbers, **texts}, dtype=object)


def kept(
    lines: pd.DataFrame, unwanted: pd.Series, reason: str, account: Account, intended: bool = False
) -> pd.DataFrame:
    account.leave_out(reason, int(unwanted.sum()), intended)
    return lines[~unwanted.to_numpy(bool)]


def read_purchases(
    settings: TaskSettings, account: Account, required: Sequence[str], more: dict[str, Sequence[str]] | None = None
) -> Purchases:
    timed = settings.split == "time" or "time" in required
    orders, catalogue = order_tables(settings, [*required, *(["time"] if timed else [])], more)
    lines = frame_of(orders)
    products = lines if catalogue is orders else frame_of(catalogue)
    account.read = len(lines)
    account.columns = dict(orders.headers)
    if catalogue is not orders:
        account.columns |= {f"catalogue {name}": header for name, header in catalogue.headers.items()}
    products["title"] = products["title"].map(
        {title: clean_title(unicodedata.normalize("NFC", title)) for title in set(products["title"])}
    )

    lines = kept(lines, lines["item"] == "", "without an item", account)
    if "quantity" in lines:
        bought = {cell: _is_bought(orders, row, cell) for cell, row in _first_rows(lines, "quantity").items()}
        lines = kept(lines, ~lines["quantity"].map(bought).astype(bool), "returned or of quantity 0", account)
    if catalogue is orders:
        lines = products = kept(lines, lines["title"] == "", "without a title", account)
    else:
        products = _titled_products(catalogue, products)
        reason = f"without a title in {catalogue.path.name} (have the ids kept their leading zeros?)"
        lines = kept(lines, ~lines["item"].isin(set(products["item"])), reason, account)
    if "user" in lines:
        lines = lines.assign(user=lines["user"].where(~lines["user"].str.lower().isin(GUESTS), ""))
    for name in dict.fromkeys([*required, *(["time"] if timed else [])]):
        reason = {"user": "of guests, without a customer", "order": "without an order"}.get(name, f"without a {name}")
        lines = kept(lines, lines[name] == "", reason, account)
    account.check(orders.path, settings.max_left_out)

    items = _items(products, lines["item"].value_counts())
    lines = lines.assign(item=pd.Index(items.ids).get_indexer(lines["item"]))
    if not timed:
        return Purchases(orders, lines.assign(time=0.0), items, dated=False)
    written = _first_rows(lines, "time")
    seconds = lines["time"].map(times_of(orders, written, settings.date_format)).astype(float)
    dated = not are_numbers(written, settings.date_format)
    return Purchases(orders, lines.assign(time=seconds, written_time=lines["time"]), items, dated)


def _first_rows(lines: pd.DataFrame, column: str) -> dict[str, int]:
    firsts = lines.drop_duplicates(column)
    return dict(zip(firsts[column], firsts["row"], strict=True))


def _is_bought(table: Table, row: int, quantity: str) -> bool:
    if not quantity:
        return True
    if not (match := QUANTITY.fullmatch(visible(quantity))):
        raise table.error(row, f"the quantity is '{quantity}'. Write a number, which is below 0 for a return.")
    return match[1] in ("", "+") and not match[3] and bool(re.search("[1-9]", match[2]))


def _titled_products(catalogue: Table, products: pd.DataFrame) -> pd.DataFrame:
    products = products[(products["title"] != "") & (products["item"] != "")]
    titles = products.drop_duplicates(["item", "title"])
    for row in titles[titles.duplicated("item")].itertuples():
        raise catalogue.error(row.row, f"an earlier row gives the item '{row.item}' another title. Keep one.")
    return products


def _items(products: pd.DataFrame, purchases: pd.Series) -> Items:
    """An item has the title and the photo that most of its lines give. Items are numbered by title, not by id."""

    def most_common(column: str) -> pd.Series:
        counts = products[products[column] != ""].groupby(["item", column]).size()
        return counts.sort_values(ascending=False, kind="stable").reset_index().groupby("item")[column].first()

    items = most_common("title").to_frame()
    items["photo"] = most_common("photo") if "photo" in products else None
    items = items.assign(purchases=purchases).sort_values(["title", "purchases"], kind="stable")
    photos = [photo if isinstance(photo, str) else None for photo in items["photo"]]
    return Items(items.index.tolist(), items["title"].tolist(), photos, [None] * len(items))


def distinct_lines(lines: pd.DataFrame, account: Account) -> pd.DataFrame:
    """Leaves a line per `order` and item, and no order that is too large to be a shopper's."""
    lines = kept(lines, lines.duplicated(["order", "item"]), "that repeat an item of their order", account, True)
    oversized = lines.groupby("order")["item"].transform("size") > LARGEST_ORDER
    return kept(lines, oversized, f"of orders with more than {LARGEST_ORDER} items", account, True)


def only_bought(lines: pd.DataFrame, items: Items) -> tuple[pd.DataFrame, Items]:
    """Drops the items that no line is left for, and numbers the others again."""
    bought, numbers = np.unique(lines["item"], return_inverse=True)
    return lines.assign(item=numbers), Items._make([column[item] for item in bought] for column in items)


def split_by_time(lines: pd.DataFrame, path: Path, account: Account) -> pd.Series:
    """Gives the split of each `order`, by the time of its last line."""
    columns = ["time", "written_time", *({"user"} & set(lines))]
    orders = lines.sort_values(["time", "written_time"]).groupby("order")[columns].last()
    if orders["time"].nunique() < 2:
        raise UserError(f"{path} has orders at only one time, so none comes after another. Use --set split=published.")
    weights = np.ones(len(orders))
    if "user" in orders:
        counts = orders.groupby("user")["time"].transform("size").where(orders["user"] != "", 1)
        weights = np.minimum(1, ORDERS_PER_CUSTOMER / counts.to_numpy(float))
    orders["split"] = splits.by_time(orders["time"].to_numpy(), weights, TEST_SHARE)
    starts = orders.sort_values("time").groupby("split")["written_time"].first()
    account.split = "by time: " + ", ".join(f"{name} from {starts[name]}" for name in splits.SPLITS if name in starts)
    return orders["split"]
