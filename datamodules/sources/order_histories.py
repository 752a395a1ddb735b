"""Reranking from a shop's orders: given what a customer bought before, find an item of their next order."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from datamodules.catalogue import Catalogue, incidence_of
from datamodules.errors import UserError
from datamodules.examples import Fields
from datamodules.files.media import MediaFiles
from datamodules.hashing import digest, stable_hash
from datamodules.purchases import Purchases
from datamodules.sources.bundle_files import Items
from datamodules.sources.histories import LONGEST_HISTORY, history_figures
from datamodules.sources.order_lines import (
    QUESTIONS_PER_ORDER,
    distinct_lines,
    kept,
    only_bought,
    read_purchases,
    split_by_time,
)
from datamodules.sources.questions import Questions
from datamodules.splits import SPLITS

CHECKOUT_SECONDS = 60
"""Without a column of orders, a customer's lines that lie this close in time are one order."""
DAY = 86_400


class OrderHistories(Questions):
    """A customer is asked about their last training order, and their first order of each later split."""

    from_table = True
    split_kinds = ("published", "time")

    def download(self) -> Path:
        raise NotImplementedError

    def index(self) -> pd.DataFrame:
        self.items_file = Path(self.settings.catalogue or self.path)
        _, lines, items, dated = read_purchases(self.settings, self.account, ["user", "time"])
        lines = distinct_lines(lines.assign(order=self._order_numbers(lines, dated)), self.account)
        self.account.check(self.path, self.settings.max_left_out)
        lines, items = only_bought(lines, items)
        lines = _in_sequence(lines, items)
        orders = self._orders(lines)
        orders["split"] = self._splits(lines, orders)
        orders["later_share"] = 1 - orders["end"][orders["split"] == "train"].rank(method="max", pct=True)
        asked = self._asked(orders)

        lines["split"] = lines["order"].map(orders["split"])
        lines["later_share"] = lines["order"].map(orders["later_share"])
        needed_until = lines["user"].map(asked.groupby("user")["stop"].max()).fillna(0)
        unused = (lines["split"] != "train") & (lines.index >= needed_until)
        kept(lines, unused, "after the training period that no question asks about or shows", self.account, True)
        self._items = lines["item"].to_numpy()
        self._order_places = (lines["order"].diff() != 0).cumsum().to_numpy()
        self._orders_asked = {str(row.Index): row for row in asked.itertuples()}
        self._training_orders = orders[orders["split"] == "train"]
        self._figures = lines.groupby("user")["item"].unique()
        self.catalogue = self._catalogue(items, lines[lines["split"] == "train"])
        return pd.DataFrame(self._questions(), columns=["id", "id_key", "group", "split", "basket", "target"]).assign(
            item=None
        )

    def _order_numbers(self, lines: pd.DataFrame, dated: bool) -> pd.Series:
        """Orders that one customer placed at the same time are one, since neither comes before the other."""
        lines = lines.sort_values(["user", "time"])
        named = lines["order"].where(lines["order"] != "") if "order" in lines else None
        gap = CHECKOUT_SECONDS if dated else 0
        if named is not None and named.groupby(lines["user"]).nunique().max() == 1:
            # Such a column says no more than the customer does. Only a purchase on another day is then a later one.
            self.counts["customers whose one order number is told apart by day"] = lines["user"].nunique()
            named = None
            gap = DAY // 2 if dated else 0
        starts = lines["time"]
        if named is not None:
            starts = lines.groupby(["user", named])["time"].transform("min").fillna(starts)
            gap = 0
        lines = lines.assign(start=starts).sort_values(["user", "start"])
        return (~(lines.groupby("user")["start"].diff() <= gap)).cumsum()

    def _orders(self, lines: pd.DataFrame) -> pd.DataFrame:
        """`first` and `stop` bound an order's lines, and its customer's history ends at `history_stop`."""
        by_order = lines.assign(place=lines.index).groupby("order", sort=False)
        orders = by_order.agg(user=("user", "first"), start=("time", "min"), end=("time", "max"))
        orders["first"] = by_order["place"].min()
        orders["stop"] = by_order["place"].max() + 1
        orders["history_start"] = orders.groupby("user")["first"].transform("min")
        # An order whose lines go on past the start of another is not yet history for that one.
        ended = orders[["user", "end", "stop"]].rename(columns={"stop": "history_stop"})
        earlier = pd.merge_asof(
            orders[["user", "start"]].reset_index().sort_values("start"),
            ended.sort_values(["end", "history_stop"]),
            left_on="start",
            right_on="end",
            by="user",
            allow_exact_matches=False,
        )
        orders["history_stop"] = earlier.set_index("order")["history_stop"].fillna(0).astype(int)
        return orders

    def _splits(self, lines: pd.DataFrame, orders: pd.DataFrame) -> pd.Series:
        if self.settings.split == "time":
            splits = split_by_time(lines, self.path, self.account).reindex(orders.index)
        else:
            self.account.split = "by customer: the last order is tested, and the one before it validated"
            from_last = orders.groupby("user").cumcount(ascending=False)
            splits = from_last.map({0: "test", 1: "validation"}).fillna("train")
        if (splits == "validation").any() and not (orders["history_stop"][splits == "train"] > 0).any():
            # Where nobody orders twice in training, learning needs those orders more than validation does.
            self.account.split = f"{self.account.split}; too few orders for validation, so those train too"
            return splits.replace("validation", "train")
        return splits

    def _asked(self, orders: pd.DataFrame) -> pd.DataFrame:
        returning = orders[orders["history_stop"] > 0]
        training = returning["split"] == "train"
        last_trained = returning[training].drop_duplicates("user", keep="last")
        first_held_out = returning[~training].drop_duplicates(["user", "split"])
        if not (first_held_out["split"] == "test").any():
            raise UserError(
                f"{self.path}: no customer of the latest orders has ordered before, so there is nothing to test. "
                "Export a longer period, or test on each customer's last order with --set split=published."
            )
        return pd.concat([last_trained, first_held_out])

    def _catalogue(self, items: Items, training: pd.DataFrame) -> Catalogue:
        baskets = training.groupby("user")["item"].agg(list).to_dict()
        users = sorted(baskets, key=baskets.__getitem__)
        return Catalogue(
            items.ids,
            items.titles,
            MediaFiles(items.ids, items.photos, self.items_file.parent, self.settings.photos),
            MediaFiles(items.ids, items.sounds, self.folder),
            incidence_of([np.array(baskets[user]) for user in users], len(items.ids)),
            users,
            histories=True,
            sequences=_purchases(training, users),
            repeats=True,
        )

    def _questions(self) -> Iterator[tuple[str, str, str, str, str, int]]:
        bought_again = 0
        for name, order in self._orders_asked.items():
            history = self._items[order.history_start : order.history_stop]
            members = self._items[order.first : order.stop]
            key = digest([history[-LONGEST_HISTORY:].tolist(), members.tolist()])
            targets = sorted(members.tolist(), key=lambda item: stable_hash(f"{key}/{item}", self.split_seed))
            stem = order.user if order.split == "test" else f"{order.user}/{order.split}"
            for number, target in enumerate(targets[:QUESTIONS_PER_ORDER], start=1):
                bought_again += order.split == "test" and target in history
                id_ = stem if number == 1 else f"{stem}/{number}"
                yield id_, f"{key}/{number}", order.user, order.split, name, target
        self.counts["test questions whose item the customer had bought before"] = bought_again

    def pools(self, index: pd.DataFrame) -> dict[str, pd.DataFrame]:
        """A customer rightly lies in several splits, since time keeps their orders apart."""
        return {split: index[index["split"] == split] for split in SPLITS}

    def validation_in_baskets(self) -> bool:
        return False

    def given(self, basket: str, split: str, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """An earlier purchase may be a negative. Else a candidate that stands in the history would be the target."""
        order = self._orders_asked[basket]
        latest_first = self._items[order.history_start : order.history_stop][::-1]
        return pd.unique(latest_first)[:LONGEST_HISTORY][::-1], self._items[order.first : order.stop]

    def more_fields(self, basket: str, context: np.ndarray) -> Fields:
        order = self._orders_asked[basket]
        history = slice(order.history_start, order.history_stop)
        items, from_end, counts = np.unique(self._items[history][::-1], return_index=True, return_counts=True)
        places = self._order_places[history][::-1]
        rows = items.searchsorted(context)
        fields = {
            "context_ages": (places[0] - places[from_end[rows]]).tolist(),
            "context_counts": counts[rows].tolist(),
        }
        return fields | ({"later_share": order.later_share} if order.split == "train" else {})

    def occasion(self, basket: str, target: int) -> str:
        order = self._orders_asked[basket]
        return f"{order.user}/{order.end}"

    def training_occasions(self, questions: pd.DataFrame) -> list[str]:
        return [f"{order.user}/{order.end}" for order in self._training_orders.itertuples()]

    def statistics(self, tested: Sequence[str]) -> list[dict[str, Any]]:
        sample = self._figures[list(dict.fromkeys(tested))]
        return [history_figures("all users", list(self._figures)), history_figures("tested users", list(sample))]


def _purchases(training: pd.DataFrame, users: list[str]) -> Purchases:
    """Turns the training lines, which are in sequence, into purchases whose baskets are numbered as `users`."""
    lines = training.assign(basket=pd.Index(users).get_indexer(training["user"])).sort_values("basket", kind="stable")
    places = (lines["order"].diff() != 0).cumsum()
    ages = places.groupby(lines["basket"]).transform("max") - places
    return Purchases(
        lines["basket"].to_numpy(), lines["item"].to_numpy(int), ages.to_numpy(), lines["later_share"].to_numpy()
    )


def _in_sequence(lines: pd.DataFrame, items: Items) -> pd.DataFrame:
    """Sorts by customer and order. Within an order a hash of the title decides, since the file's sequence must not."""
    ties = np.array([stable_hash(title, 0) for title in items.titles])
    lines = lines.assign(end=lines.groupby("order")["time"].transform("max"), tie=ties[lines["item"]])
    return lines.sort_values(["user", "end", "order", "tie", "item"], ignore_index=True)
