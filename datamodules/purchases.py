"""The training purchases in their sequence, repeats included."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import xxhash
from scipy.sparse import csr_array

from datamodules.hashing import digest


@dataclass(frozen=True, eq=False)
class Purchases:
    """Each array has an entry per purchase. They are sorted by basket, and within a basket by time."""

    baskets: np.ndarray
    items: np.ndarray
    ages: np.ndarray
    """How many orders of the same basket came later. A bundle is a single order."""
    later_shares: np.ndarray
    """The share of all baskets' orders that came later. It is 0 where the data has no common clock."""

    @classmethod
    def of_bundles(cls, bundles: csr_array) -> "Purchases":
        baskets, items = bundles.nonzero()
        return cls(baskets.astype(int), items.astype(int), np.zeros(len(items), dtype=int), np.zeros(len(items)))

    @classmethod
    def of_histories(cls, histories: Sequence[np.ndarray]) -> "Purchases":
        """Each purchase is an order of its own."""
        lengths = [len(history) for history in histories]
        baskets = np.repeat(np.arange(len(histories)), lengths)
        ages = np.cumsum(lengths)[baskets] - 1 - np.arange(len(baskets))
        return cls(baskets, np.concatenate(histories), ages, np.zeros(len(baskets)))

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, rows: np.ndarray | slice) -> "Purchases":
        return Purchases(self.baskets[rows], self.items[rows], self.ages[rows], self.later_shares[rows])

    def of_basket(self, basket: int) -> "Purchases":
        return self[slice(*self.baskets.searchsorted([basket, basket + 1]))]

    def before_last_order(self, baskets: np.ndarray) -> "Purchases":
        """Leaves out the last order of these baskets, which is what their training questions ask about."""
        ages = self.ages - np.isin(self.baskets, baskets)
        return Purchases(self.baskets, self.items, ages, self.later_shares)[ages >= 0]

    def latest(self, count: int) -> "Purchases":
        """Keeps so many purchases of each basket."""
        stops = self.baskets.searchsorted(self.baskets, "right")
        return self[stops - np.arange(len(self)) <= count]

    @cached_property
    def starts_order(self) -> np.ndarray:
        """Tells for each purchase whether it is the first of its order."""
        return (np.diff(self.baskets, prepend=-1) != 0) | (np.diff(self.ages, prepend=-1) != 0)

    @cached_property
    def order_size(self) -> int:
        """The mean number of items in an order."""
        return max(1, round(len(self) / max(1, self.starts_order.sum())))

    @cached_property
    def fingerprint(self) -> str:
        arrays = (self.baskets, self.items, self.ages, self.later_shares)
        return digest([xxhash.xxh3_64_hexdigest(array.astype("<f8").data) for array in arrays])
