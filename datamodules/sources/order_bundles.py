"""Bundles from a shop's orders."""

from pathlib import Path

import numpy as np
import pandas as pd

from datamodules.hashing import digest
from datamodules.sources.bundle_files import Bundle, Items
from datamodules.sources.bundles import Bundles
from datamodules.sources.columns import split_of
from datamodules.sources.order_lines import (
    QUESTIONS_PER_ORDER,
    Purchases,
    distinct_lines,
    kept,
    only_bought,
    read_purchases,
    split_by_time,
)

HELD_OUT_PER_CUSTOMER = 5


class OrderBundles(Bundles):
    from_table = True
    split_kinds = ("published", "random", "cold", "time")
    questions_per_bundle = QUESTIONS_PER_ORDER

    def stored(self) -> tuple[Items, dict[str, Bundle]]:
        self.items_file = Path(self.settings.catalogue or self.path)
        # A column of bundles comes before one of orders.
        purchases = read_purchases(self.settings, self.account, ["order"], {"order": ["bundle", "bundle_id"]})
        lines = distinct_lines(purchases.lines, self.account)
        items = purchases.items
        if not self.settings.catalogue:
            lines, items = only_bought(lines, items)
        alone = lines.groupby("order")["item"].transform("size") == 1
        lines = kept(lines, alone, "of orders with a single item", self.account)
        self.account.check(self.path, self.settings.max_left_out)

        orders = _orders(lines)
        if self.settings.split == "time":
            orders["split"] = split_by_time(lines, self.path, self.account)
            trained = set(orders["content"][orders["split"] == "train"])
            repeats = orders["content"][orders["split"] == "test"].isin(trained)
            self.counts["test orders that repeat a training order"] = int(repeats.sum())
        else:
            orders["split"] = self._given_splits(purchases, lines)
            orders = self._without_repeats(orders)
        if "user" in orders:
            orders = self._without_heavy_buyers(orders)
        repeat = orders.groupby("content").cumcount()
        return items, {
            row.Index: Bundle(row.split, row.members, key=f"{row.content}/{number}")
            for row, number in zip(orders.itertuples(), repeat, strict=True)
        }

    def _given_splits(self, purchases: Purchases, lines: pd.DataFrame) -> pd.Series | None:
        if "split" not in lines or self.settings.split != "published":
            return None
        firsts = lines.drop_duplicates(["order", "split"])
        firsts = firsts.assign(split=[split_of(purchases.table, row.row, row.split) for row in firsts.itertuples()])
        firsts = firsts.drop_duplicates(["order", "split"])
        for row in firsts[firsts.duplicated("order")].itertuples():
            raise purchases.table.error(row.row, f"'{row.order}' is in two splits. Put all of its rows in one.")
        return firsts.set_index("order")["split"]

    def _without_repeats(self, orders: pd.DataFrame) -> pd.DataFrame:
        """Of equal orders one stays, and it is a held-out one if there is any."""
        precedence = orders["split"].map({"test": 0, "validation": 1}).fillna(2).to_numpy()
        orders = orders.iloc[np.argsort(precedence, kind="stable")]
        return self._without(orders, orders.duplicated("content"), "of orders that repeat another")

    def _without_heavy_buyers(self, orders: pd.DataFrame) -> pd.DataFrame:
        held_out = orders["split"].isin(["validation", "test"]) & (orders["user"] != "")
        surplus = orders.groupby(["user", "split"]).cumcount() >= HELD_OUT_PER_CUSTOMER
        reason = f"of held-out orders beyond {HELD_OUT_PER_CUSTOMER} of one customer"
        return self._without(orders, held_out & surplus, reason)

    def _without(self, orders: pd.DataFrame, unwanted: pd.Series, reason: str) -> pd.DataFrame:
        self.account.leave_out(reason, sum(map(len, orders["members"][unwanted])), intended=True)
        return orders[~unwanted]


def _orders(lines: pd.DataFrame) -> pd.DataFrame:
    """Gives a row per order, in a sequence that follows from their contents and times and not from their ids."""
    lines = lines.sort_values(["order", "item"])
    orders = lines.groupby("order").agg({"time": "max", **dict.fromkeys({"user"} & set(lines), "max")})
    starts = np.flatnonzero(~lines["order"].duplicated().to_numpy())
    orders["members"] = pd.Series(np.split(lines["item"].to_numpy(np.int32), starts[1:]), orders.index, dtype=object)
    orders["content"] = [digest(members.tolist()) for members in orders["members"]]
    return orders.sort_values(["content", "time"], kind="stable")
