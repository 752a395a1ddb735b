"""Bundles and purchase histories from a shop's own tables: a row per item of an order, and a catalogue."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from datamodules.catalogue import clean_title
from datamodules.files.dates import seconds
from datamodules.files.tables import Table
from datamodules.settings import TaskSettings
from datamodules.sources.bundle_files import Bundle, Items
from datamodules.sources.bundles import Bundles
from datamodules.sources.columns import check_mapping, open_table, split_of, text
from datamodules.sources.histories import Histories


def _read(
    settings: TaskSettings, required: Sequence[str], optional: Sequence[str]
) -> tuple[Table, pd.DataFrame, pd.DataFrame]:
    """The orders' table, its rows, and the products. Without a catalogue, the rows carry the titles."""
    own = [] if settings.catalogue else ["title"]
    orders = open_table(
        Path(settings.data), settings.columns, [*required, "item", *own], [*optional, *["photo"] * len(own)]
    )
    catalogue = orders
    if settings.catalogue:
        # The two files may name the item differently.
        mapping = (
            settings.columns | {"item": settings.columns["catalogue_item"]}
            if "catalogue_item" in settings.columns
            else settings.columns
        )
        catalogue = open_table(Path(settings.catalogue), mapping, ["item", "title"], ["photo"], {"item": ["id"]})
    check_mapping(settings.columns, *dict.fromkeys([orders, catalogue]))
    products: dict[str, tuple[str, str | None]] = {}
    for number, cells in catalogue:
        item, title = text(cells["item"]), clean_title(text(cells["title"]))
        if (
            title
            and products.setdefault(item, (title, text(cells.get("photo")) or None))[0] != title
            and settings.catalogue
        ):
            raise catalogue.error(number, f"an earlier row gives the item '{item}' another title. Keep one.")
    rows = []
    for number, cells in orders:
        row = {name: text(cells[name]) for name in (*required, "item")}
        if empty := [name for name, value in row.items() if not value]:
            raise orders.error(number, f"'{empty[0]}' is empty. Fill or remove the row.")
        if row["item"] not in products:
            raise orders.error(
                number,
                f"{catalogue.path.name} has no title for the item '{row['item']}'. Add it, "
                "and check that ids have kept their leading zeros.",
            )
        rows.append(
            {**row, "row": number, "split": split_of(orders, number, cells["split"]) if "split" in cells else ""}
        )
    listing = [(item, *products[item]) for item in sorted(products)]
    return orders, pd.DataFrame(rows), pd.DataFrame(listing, columns=["item", "title", "photo"], dtype=object)


class OrderBundles(Bundles):
    def stored(self) -> tuple[Items, dict[str, Bundle]]:
        self.items_file = Path(self.settings.catalogue or self.path)
        table, rows, products = _read(self.settings, ["bundle"], ["split"])
        number_of, members, splits = (
            {item: n for n, item in enumerate(products["item"])},
            dict[str, set[int]](),
            dict[str, str](),
        )
        for row in rows.itertuples():
            members.setdefault(row.bundle, set()).add(number_of[row.item])
            if splits.setdefault(row.bundle, row.split) != row.split:
                raise table.error(row.row, f"'{row.bundle}' is in two splits. Put all of its rows in one.")
        bundles = {
            name: Bundle(splits[name] or None, np.array(sorted(own), dtype=np.int32)) for name, own in members.items()
        }
        ids, titles, photos = (products[name].tolist() for name in ("item", "title", "photo"))
        return Items(ids, titles, photos, [None] * len(ids)), bundles


class OrderHistories(Histories):
    def stored(self) -> tuple[pd.DataFrame, pd.DataFrame]:
        self.items_file = Path(self.settings.catalogue or self.path)
        table, rows, products = _read(self.settings, ["user", "time"], [])
        texts = rows["time"].tolist()
        times = seconds(
            texts, self.settings.date_format, lambda own, cause: table.error(rows["row"][texts.index(own)], cause)
        )
        return rows.assign(time=rows["time"].map(times)), products
