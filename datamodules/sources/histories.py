"""Reranking: given a user's purchases, find the next."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from datamodules.catalogue import Catalogue, incidence_of
from datamodules.errors import UserError
from datamodules.files.fetch import Remote, fetch
from datamodules.files.media import MediaFiles
from datamodules.hashing import stable_hash
from datamodules.purchases import Purchases
from datamodules.sources import amazon_files
from datamodules.sources.questions import Questions

HOME = "https://snap.stanford.edu/data/amazon/productGraph/categoryFiles"
LONGEST_HISTORY = 100
EARLIER = "/earlier"
"""After a user's name, it names their training question."""


class Histories(Questions):
    """A user's last purchase is the test question, and the one before it the training question."""

    demo_part = "histories"
    as_table = "datamodules.sources.order_histories:OrderHistories"

    def download(self) -> Path:
        if not (category := self.settings.dataset):
            raise UserError("This task has no official data. Pass a folder to --data, or use --task amazon_beauty.")
        return fetch(
            "amazon", [Remote(f"{HOME}/{name}.json.gz") for name in (f"reviews_{category}_5", f"meta_{category}")]
        )

    def stored(self) -> tuple[pd.DataFrame, pd.DataFrame]:
        """Purchases with `user`, `item` and `time`, and products with `item`, `title` and `photo`."""
        self.items_file, files = amazon_files.find_files(self.folder, self.settings.dataset)
        purchases = amazon_files.read_purchases(files)
        return purchases, amazon_files.read_products(self.items_file, files, set(purchases["item"].tolist()))

    def index(self) -> pd.DataFrame:
        purchases, products = self.stored()
        bought = set(purchases["item"].tolist())
        products = products[products["title"] != ""].drop_duplicates("item").sort_values("item")
        products = products[[item in bought for item in products["item"].tolist()]]
        ids = products["item"].tolist()
        photos = [place if isinstance(place, str) else None for place in products["photo"]]
        if not ids:
            raise UserError(f"{self.items_file} has a title for none of the bought items. Check that the ids match.")
        self._histories = histories = self._ordered(purchases, ids)
        earlier = [items[:-1] for items in histories.values()]
        self.catalogue = Catalogue(
            ids,
            products["title"].tolist(),
            MediaFiles(ids, photos, self.items_file.parent, self.settings.photos),
            MediaFiles(ids, [None] * len(ids), self.folder),
            incidence_of(earlier, len(ids)),
            [user + EARLIER for user in histories],
            histories=True,
            sequences=Purchases.of_histories(earlier),
        )
        rows = [
            (user + suffix, user + suffix, split, user, items[-back])
            for split, suffix, back in (("test", "", 1), ("train", EARLIER, 2))
            for user, items in histories.items()
            if len(items) > back
        ]
        return pd.DataFrame(rows, columns=["id", "group", "split", "basket", "target"]).assign(item=None)

    def _ordered(self, purchases: pd.DataFrame, ids: list[str]) -> dict[str, np.ndarray]:
        """A hash breaks ties in time, so the order of the file does not matter. A repeat counts at its latest."""
        rows = purchases.assign(number=pd.Index(ids).get_indexer(purchases["item"])).query("number >= 0")
        self.account.unit = "purchases"
        self.account.read = len(purchases)
        self.account.leave_out("of items without a title", len(purchases) - len(rows))
        self.account.leave_out("that a later one repeats", rows.duplicated(["user", "number"]).sum(), intended=True)
        ties = [
            stable_hash(f"{user}/{item}", 0)
            for user, item in zip(rows["user"].tolist(), rows["item"].tolist(), strict=True)
        ]
        rows = (
            rows.assign(tie=ties).sort_values(["user", "time", "tie"]).drop_duplicates(["user", "number"], keep="last")
        )
        tied = rows.duplicated(["user", "time"]) & ~rows.duplicated("user", keep="last")
        self.counts["users whose last purchase has the same time as one in their history"] = int(tied.sum())
        firsts = np.flatnonzero(~rows["user"].duplicated().to_numpy())
        return dict(
            zip(rows["user"].iloc[firsts].tolist(), np.split(rows["number"].to_numpy(), firsts[1:]), strict=True)
        )

    def given(self, basket: str, split: str, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        items = self._histories[basket]
        # A training question knows nothing of the test purchase, not even that it is no negative.
        known = items if split == "test" else items[:-1]
        return known[:-1][-LONGEST_HISTORY:], known

    def statistics(self, tested: Sequence[str]) -> list[dict[str, Any]]:
        """Rec-GPT4V counts only the users that it tests."""
        users = (group if group in self._histories else group.removesuffix(EARLIER) for group in tested)
        sample = [self._histories[user] for user in users]
        return [history_figures("all users", list(self._histories.values())), history_figures("tested users", sample)]


def history_figures(name: str, histories: list[np.ndarray]) -> dict[str, Any]:
    bought = np.concatenate(histories)
    items = len(np.unique(bought))
    sparsity = 100 - 100 * len(bought) / len(histories) / items
    return {"": name, "#Users": len(histories), "#Items": items, "#Interactions": len(bought), "Sparsity %": sparsity}
