"""The training purchases in their sequence, repeats included."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import xxhash


@dataclass(frozen=True, eq=False)
class Purchases:
    """Each array has an entry per purchase. They are sorted by basket, and within a basket by time."""

    baskets: np.ndarray
    items: np.ndarray
    ages: np.ndarray
    """How many orders of the same basket came later. A bundle is a single order."""

    @classmethod
    def of(cls, items: Sequence[np.ndarray], ages: Sequence[np.ndarray]) -> "Purchases":
        """Joins the items and the ages of each basket."""
        baskets = np.repeat(np.arange(len(items)), [len(basket) for basket in items])
        empty = np.zeros(0, dtype=np.int64)
        return cls(baskets, np.concatenate([empty, *items]), np.concatenate([empty, *ages]))

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, rows: np.ndarray | slice) -> "Purchases":
        return Purchases(self.baskets[rows], self.items[rows], self.ages[rows])

    def of_basket(self, basket: int) -> "Purchases":
        return self[slice(*self.baskets.searchsorted([basket, basket + 1]))]

    def before_last_order(self, baskets: np.ndarray) -> "Purchases":
        """Leaves out the last order of these baskets, which is what their training questions ask about."""
        shortened = np.isin(self.baskets, baskets)
        ages = self.ages - shortened
        return Purchases(self.baskets, self.items, ages)[ages >= 0]

    def latest(self, count: int) -> "Purchases":
        """Keeps so many purchases of each basket."""
        stops = self.baskets.searchsorted(self.baskets, "right")
        return self[stops - np.arange(len(self)) <= count]

    def fingerprint(self) -> str:
        return xxhash.xxh3_64_hexdigest(np.stack([self.baskets, self.items, self.ages]).tobytes())
