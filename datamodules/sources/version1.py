"""Tables under `data_version: 1`, by which runs that were stored with it are repeated and asked again.

These rules leak, so nothing new uses them. docs/runs.md says how they differ from today's.
"""

from pathlib import Path

import numpy as np
import pandas as pd

from datamodules.catalogue import clean_title
from datamodules.hashing import digest
from datamodules.sources.base import Source
from datamodules.sources.bundle_files import Bundle, Items
from datamodules.sources.bundles import Bundles
from datamodules.sources.columns import split_of, times_of
from datamodules.sources.descriptions import description_group
from datamodules.sources.histories import Histories
from datamodules.sources.layouts import DescribedProducts, JudgedPairs
from datamodules.sources.order_bundles import OrderBundles
from datamodules.sources.order_histories import OrderHistories
from datamodules.sources.order_lines import frame_of, order_tables
from datamodules.sources.table import TableSource


class TableVersion1(TableSource):
    from_table = False

    def grouped(self, rows: pd.DataFrame) -> pd.DataFrame:
        rows["id"] = rows["id"].where(rows["id"] != "", rows["place"].astype(str))
        rows["content"] = [digest(str(fields).casefold()) for fields in rows["fields"]]
        groups = rows["content"]
        if isinstance(self.layout, JudgedPairs):
            groups = pd.Series([fields.get("query", "").casefold() or None for fields in rows["fields"]]).fillna(groups)
        elif isinstance(self.layout, DescribedProducts):
            groups = rows["target"].map(lambda description: description_group(description, 1))
        rows["group"] = rows["group"].where(rows["group"] != "", groups)
        return rows


def _products(rows: pd.DataFrame) -> pd.DataFrame:
    """An item has the first title that the file gives it."""
    rows = rows.assign(title=rows["title"].map(clean_title), photo=rows.get("photo", ""))
    rows = rows[rows["title"] != ""].drop_duplicates("item").sort_values("item")
    return rows.assign(photo=pd.Series([photo or None for photo in rows["photo"]], rows.index, dtype=object))


class BundlesVersion1(Bundles):
    def stored(self) -> tuple[Items, dict[str, Bundle]]:
        self.items_file = Path(self.settings.catalogue or self.path)
        orders, catalogue = order_tables(self.settings, ["order"], {"order": ["bundle", "bundle_id"]})
        lines = frame_of(orders)
        products = _products(frame_of(catalogue))
        lines["item"] = pd.Index(products["item"]).get_indexer(lines["item"])
        bundles = {}
        for name, order in lines[lines["item"] >= 0].groupby("order"):
            split = split_of(orders, order["row"].iloc[0], order["split"].iloc[0]) if "split" in order else None
            bundles[name] = Bundle(split, np.unique(order["item"]).astype(np.int32))
        ids, titles, photos = (products[name].tolist() for name in ("item", "title", "photo"))
        return Items(ids, titles, photos, [None] * len(ids)), bundles


class HistoriesVersion1(Histories):
    def stored(self) -> tuple[pd.DataFrame, pd.DataFrame]:
        self.items_file = Path(self.settings.catalogue or self.path)
        orders, catalogue = order_tables(self.settings, ["user", "time"])
        lines = frame_of(orders)
        seconds = times_of(orders, dict(zip(lines["time"], lines["row"], strict=True)), self.settings.date_format)
        return lines.assign(time=lines["time"].map(seconds)), _products(frame_of(catalogue))


READERS: dict[type[Source], type[Source]] = {
    TableSource: TableVersion1,
    OrderBundles: BundlesVersion1,
    OrderHistories: HistoriesVersion1,
}
